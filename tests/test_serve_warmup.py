"""Warming up, and drafts in the server."""

import pytest
import rigged
import serving
from conftest import no_compiling, watching_steps
from serving import say

import jaxllm
from jaxllm import cli
from jaxllm.engine.stats import engine_stats
from jaxllm.engine.warmup import warm_up


def test_the_command_hands_over_its_flags(monkeypatch):
    calls = []
    monkeypatch.setattr("jaxllm.serve.serve", lambda model, **options: calls.append(options))
    monkeypatch.setenv("JAXLLM_API_KEY", "several words")
    command = ["serve", "--model", str(serving.FOLDER)]
    flags = ["--api-key", "a", "--api-key", "b", "--cors-origin", "*", "--draft", str(serving.FOLDER), "--no-warm-up"]
    assert (cli.run(command), cli.run([*command, *flags])) == (0, 0)
    assert calls[0]["api_key"] == "several words"
    assert (calls[1]["api_key"], calls[1]["cors_origins"], calls[1]["warm_up"]) == (["a", "b"], ["*"], False)
    assert isinstance(calls[1]["draft"], jaxllm.Model)


@pytest.mark.slow
def test_nothing_compiles_after_warming_up_and_drafts_are_used(tmp_path):
    (tmp_path / "model").mkdir()
    model = jaxllm.load(rigged.write(tmp_path / "model"), max_batch=4, prompt_cache=tmp_path / "cache")
    draft = jaxllm.load(tmp_path / "model", max_batch=4, max_context=900)  # So that its programs are its own.
    warm_up(model, draft)
    assert engine_stats(model.engine).idle_pages == 0
    assert not list(tmp_path.glob("cache/*.kv"))

    model = jaxllm.load(tmp_path / "model", max_batch=4)
    with no_compiling(), watching_steps() as steps, serving.inside(model, draft=draft) as client:
        for padding, n in (0, 1), (700, 1), (0, 3), (300, 9):
            for fields in {}, {"tools": serving.TOOLS}, {"regex": "Take a coat.", "frequency_penalty": 0.5}:
                body = {"messages": say("drizzle " + "x" * padding), "n": n, "cache_salt": str((n, fields))} | fields
                choices = client.post("/v1/chat/completions", json=body).json()["choices"]
                assert [choice["message"]["content"] for choice in choices] == ["Take a coat."] * n
    assert any(work.draws > 1 and len(work.tokens) > 1 for step in steps for work in step)
