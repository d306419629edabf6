"""The commands, in process. Expected results come from the Python calls, and perplexity from transformers' logits."""

import dataclasses
import inspect
import io
import json
import os
import pty
import re
import shutil
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import cli
from jaxllm.cli.options import AllSettings, Loading
from jaxllm.cli.replies import Stopwatch
from jaxllm.engine import bench, settings

FAMILIES = Path(__file__).parent / "fixtures" / "families"
LLAMA = FAMILIES / "llama"
MODEL = ["--model", str(LLAMA), "--backend", "xla"]
SHORT = [*MODEL, "--max-new-tokens", "6"]


@pytest.fixture(scope="module")
def model():
    return jaxllm.load(LLAMA, backend="xla")


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        return cli.run([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


def user(text):
    return {"role": "user", "content": text}


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def test_every_setting_and_load_option_is_a_flag():
    assert {field.name for field in dataclasses.fields(AllSettings)} == set(settings.NAMES)
    options = set(inspect.signature(jaxllm.load).parameters) - {"source", "unknown"}
    assert {field.name for field in dataclasses.fields(Loading)} == options | {"model", "verbose"}


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        (["Hello"], b"", [user("Hello")]),
        (["Hello", "--raw"], b"", "Hello"),
        (["Hello", "--system", "Be brief"], b"", [{"role": "system", "content": "Be brief"}, user("Hello")]),
        (["Summarise"], b"My notes\n", [user("My notes\n\nSummarise")]),
        (["-"], b"My notes\n", [user("My notes")]),
        (["--raw"], "\ufeffGrüß\r\ndich\r\n".encode(), "Grüß\ndich"),
    ],
)
def test_generate_prints_the_reply_and_its_speed(run, model, arguments, stdin, prompt):
    status, out, err = run("generate", *arguments, *SHORT, stdin=stdin)
    assert (status, out) == (0, jaxllm.generate(model, prompt, max_new_tokens=6).text + "\n")
    assert re.fullmatch(r"6 tokens \(length limit reached\), [\d,.]+ tokens/s, [\d,.]+ GB/s\n", err)


@pytest.fixture
def prompt_with(model, capsys, monkeypatch):
    """The prompt of `generate Hi --raw` with this stdin."""
    monkeypatch.setattr(jaxllm, "load", lambda *_, **__: model)

    def prompt_with(stdin):
        monkeypatch.setattr(sys, "stdin", stdin)
        assert cli.run(["generate", "Hi", "--raw", "--json", "--max-new-tokens", "0"]) == 0
        return model.tokenizer.decode(json.loads(capsys.readouterr().out)["prompt_tokens"])

    return prompt_with


def test_a_terminal_a_device_and_a_closed_stdin_are_not_read(prompt_with):
    ours, theirs = pty.openpty()
    os.write(ours, b"typed ahead\n\x04")
    with open(ours), open(theirs) as terminal, open(os.open(os.devnull, os.O_WRONLY)) as under_nohup:
        assert [prompt_with(stdin) for stdin in (terminal, under_nohup, None)] == ["Hi"] * 3
    assert prompt_with(terminal) == "Hi"


def test_a_slow_pipe_is_waited_for_with_a_note(prompt_with, monkeypatch):
    reading, writing = os.pipe()

    def write_once_noted(text):
        assert "< /dev/null" in text
        os.write(writing, b"Late\n")
        os.close(writing)

    monkeypatch.setattr("jaxllm.cli.console.QUIET_SECONDS", 0)
    monkeypatch.setattr("jaxllm.cli.console.note", write_once_noted)
    with open(reading) as pipe:
        assert prompt_with(pipe) == "Late\n\nHi"


def test_settings_reach_the_model(run, model):
    flags = "--temperature 1.5 --top-k 40 --seed 3 --presence-penalty 0.5 --penalize-prompt --eos-token-id 9 --json"
    _, out, _ = run("generate", "Hi", *SHORT, *flags.split(), "--logit-bias", '{"70": 4}', "--stop", "zz")
    given = dict(temperature=1.5, top_k=40, seed=3, presence_penalty=0.5, penalize_prompt=True, eos_token_id=[9])
    expected = jaxllm.generate(model, [user("Hi")], max_new_tokens=6, logit_bias={70: 4}, stop="zz", **given)
    fields = ("text", "tokens", "prompt_tokens", "finish_reason", "seed")
    assert records(out) == [{name: getattr(expected, name) for name in fields}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        {"top_logprobs": 2},
        {"temperature": 1.0, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
)
def test_results_that_text_cannot_hold_come_as_json(run, model, given):
    flags = [part for name, value in given.items() for part in (f"--{name.replace('_', '-')}", value)]
    _, out, _ = run("generate", "Hi", *SHORT, "--seed", 1, *flags)
    expected = jaxllm.generate(model, [[user("Hi")]], max_new_tokens=6, seed=1, **given)
    assert [record["tokens"] for record in records(out)] == [one.tokens for one in expected]
    assert records(out)[0].get("top_logprobs") == json.loads(json.dumps(expected[0].top_logprobs))


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["ngram", LLAMA])
def test_a_draft_changes_no_text(run, draft):
    plain = run("generate", "ab ab ab ab", *SHORT)
    assert run("generate", "ab ab ab ab", *SHORT, "--draft", draft)[:2] == plain[:2]


@pytest.mark.slow
def test_a_schema_comes_inline_or_in_a_file(run, tmp_path):
    schema = '{"enum": ["red", "green"]}'
    (tmp_path / "schema.json").write_text(schema, encoding="utf-8-sig")
    for value in schema, tmp_path / "schema.json":
        assert json.loads(run("generate", "Colour?", *MODEL, "--schema", value)[1]) in ("red", "green")


def test_a_model_without_a_template_continues_the_text(run, model, tmp_path):
    base = shutil.copytree(LLAMA, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    expected = jaxllm.generate(model, "Hello", max_new_tokens=6).text + "\n"
    assert run("generate", "Hello", *SHORT, "--model", base)[:2] == (0, expected)
    assert run("chat", *SHORT, "--model", base, stdin=b"Hello\n")[:2] == (0, expected)


def test_a_terminal_gets_no_control_characters(run, model, monkeypatch):
    for control in "\x1b", "\x07":
        (token,) = model.tokenizer.encode(control, add_special_tokens=False)[-1:]
        arguments = "generate", "Hi", *SHORT, "--logit-bias", json.dumps({token: 1000})
        assert run(*arguments)[1] == control * 6 + "\n"
        with monkeypatch.context() as patch:
            patch.setattr(sys.stdout, "isatty", lambda: True)
            assert run(*arguments)[1] == "\n"
    assert "\x1b" not in run("score", "no\x1b[2Jfile")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "Hi", "--temprature", "1"], "--temperature"),
        (["generate", "Hi", "--top-k", "many"], "--top-k"),
        (["generate", "Hi", *MODEL, "--top-p", "7"], "top_p is 7"),
        (["generate", "Hi", "--model", "./absent"], "absent does not exist"),
        (["generate", ""], "the prompt is empty"),
        (["generate"], "the prompt is empty"),
        (["generate", "Hi", *MODEL, "--raw", "--system", "Be brief"], "--raw"),
        (["generate", "Hi", "--schema", "{type"], "--schema is not valid JSON"),
        (["generate", "Hi", "--schema", "absent.json"], "absent.json: No such file"),
        (["generate", "Hi", "--mesh", "data=2,data=2"], "data=2,model=4"),
        (["generate", "Hi", "--mesh", "model=4096"], "needs 4096 devices"),
        (["generate", "Hi", "--resume"], "--input"),
        (["score", FAMILIES], "Is a directory"),
        (["score", LLAMA / "model.safetensors"], "not UTF-8"),
        (["score", "-", *MODEL], "too short"),
        (["score", __file__, *MODEL, "--window", "2000"], "holds 1024"),
        (["score", __file__, *MODEL, "--window", "8", "--stride", "9"], "skip"),
        (["serve", "--api-key", ""], "empty"),
    ],
)
def test_a_mistake_is_one_line(run, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert re.fullmatch(r"jaxllm: error: .*\n", err) and cause in err


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line_and_verbose_names_the_back_ends(run, model, monkeypatch):
    monkeypatch.setattr(jaxllm, "load", lambda *_, **__: warnings.warn("slow\n  here", stacklevel=1) or model)
    err = run("generate", "Hi", *SHORT, "--verbose")[2]
    assert err.startswith(f"jaxllm: warning: slow here\n{model}\n{model.backend}\n")


def test_chat_undoes_and_resets(run, model):
    def replies(*turns):
        chat = jaxllm.Chat(model, "Be brief")
        return [chat.send(turn, max_new_tokens=6).text for turn in turns]

    typed = b"/undo\none\ntwo\n/undo\n\n/help\nthree\n/reset\nfour\\\nlines\n/exit\nunread\n"
    status, out, _ = run("chat", *SHORT, "--system", "Be brief", stdin=typed)
    expected = [*replies("one", "two"), replies("one", "three")[1], *replies("four\nlines")]
    assert (status, out) == (0, "\n".join(expected) + "\n")


def test_perplexity_is_that_of_transformers_logits(run, model, monkeypatch):
    with np.load(LLAMA / "reference.npz") as reference:
        tokens, logits = reference["tokens"], reference["logits"].astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    monkeypatch.setattr(type(model.tokenizer), "encode", lambda *_: tokens.tolist())
    (result,) = records(run("score", "-", *MODEL, "--json", stdin=b"text")[1])
    assert result["perplexity"] == pytest.approx(np.exp(-logprobs[range(len(tokens) - 1), tokens[1:]].mean()), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("stride", "moved"), [(5, 5), (16, 15)])
def test_windows_score_each_token_once(run, model, stride, moved):
    text = "The quick brown fox jumps over the lazy dog, and then it sleeps until the morning."
    ids, logprobs = model.tokenizer.encode(text), []
    assert ids[0] == model.tokenizer.bos_id and len(ids) > 32
    for at in range(1, len(ids)):
        start = next(start for start in range(0, len(ids), moved) if at < start + 16)
        logprobs += jaxllm.score(model, [ids[0], *ids[start + 1 : at + 1]]).logprobs[-1:]
    (result,) = records(run("score", "-", *MODEL, "--json", "--window", 16, "--stride", stride, stdin=text.encode())[1])
    assert result["tokens"] == len(logprobs)
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "options"), [("orbax", {"quantize": "int8"}), ("hf", {"dtype": "bfloat16"})])
def test_convert_keeps_the_chosen_form(run, tmp_path, format, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert run("convert", LLAMA, tmp_path / "out", "--format", format, *flags)[0] == 0
    saved, expected = jaxllm.load(tmp_path / "out", backend="xla"), jaxllm.load(LLAMA, backend="xla", **options)
    for a, b in zip(jax.tree.leaves(saved.params), jax.tree.leaves(expected.params), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
    assert saved.tokenizer.has_chat_template


@pytest.mark.parametrize("format", ["orbax", "hf"])
@pytest.mark.parametrize("name", ["out.gguf", "out.Q4_0.GGUF", "model.safetensors", "model.pt", "model.tar.gz"])
def test_a_name_that_promises_another_format_is_refused(run, model, tmp_path, name, format):
    status, _, err = run("convert", "./absent", tmp_path / name, "--format", format)  # Before the source is opened.
    assert status == 2 and "'orbax' or 'hf'" in err
    with pytest.raises(ValueError, match="'orbax' or 'hf'"):
        jaxllm.save(model, tmp_path / name, format)
    assert not any(tmp_path.iterdir())


def test_other_dots_in_a_folders_name_are_free(run, tmp_path):
    assert run("convert", LLAMA, tmp_path / "llama3.2-0.5b", "--format", "hf")[0] == 0
    assert (tmp_path / "llama3.2-0.5b" / "model.safetensors").is_file()


def test_serve_hands_over_the_model_and_the_key(run, monkeypatch):
    calls = []
    monkeypatch.setattr("jaxllm.serve.serve", lambda model, **options: calls.append((model.max_batch, options)))
    monkeypatch.setenv("JAXLLM_API_KEY", "secret")
    assert run("serve", *MODEL, "--max-batch", 3)[0] == 0
    assert calls == [(3, {"host": "127.0.0.1", "port": 8000, "api_key": "secret"})]


def test_a_missing_extra_is_reported_before_the_model_loads(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    status, _, err = run("serve", "--model", "./absent")
    assert status == 2 and "pip install fastapi" in err


def test_the_stopwatch_leaves_compiling_out(monkeypatch):
    clock = iter([100.0, 110.0])
    monkeypatch.setattr("jaxllm.cli.replies.time", types.SimpleNamespace(time=lambda: next(clock)))
    with (stopwatch := Stopwatch()).running():
        for start, end in (102.0, 103.0), (101.0, 105.0), (107.0, 108.0):
            jax.monitoring.record_event_time_span("/jax/core/compile/jaxpr_trace_duration", start, end)
    assert stopwatch.seconds == 5


def test_a_step_reads_neither_the_embedding_nor_unchosen_experts(model):
    assert bench.bytes_read(model.packed) == model.packed.nbytes - 301 * 36 * 4
    mixture = jaxllm.load(FAMILIES / "qwen3-moe", backend="xla")
    config, experts = mixture.config, mixture.config.experts
    unchosen = (config.layers - len(experts.dense_layers)) * (experts.count - experts.per_token) * 3 * experts.hidden
    unread = 4 * config.width * (unchosen + config.vocab * (not config.tied_head))
    assert bench.bytes_read(mixture.packed) == pytest.approx(mixture.packed.nbytes - unread)


@pytest.mark.slow
def test_bench_relates_its_speeds_to_the_limits(run, model, monkeypatch):
    now, results = [0.0], []

    def generate(model, prompts, **settings):
        results.extend(jaxllm.generate(model, prompts, **settings))
        now[0] += 0.001 * (len(prompts[0]) - 1) + 0.01 * len(results[-1].tokens)

    monkeypatch.setattr(bench, "generate", generate)
    monkeypatch.setattr(bench, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    (report,) = records(run("bench", *MODEL, "--batch", 2, "--prompt-tokens", 91, "--new-tokens", 5, "--json")[1])
    (decode, prefill), limits = report["results"], report["limits"]
    assert (decode["tokens_per_second"], prefill["tokens_per_second"]) == pytest.approx((200, 910))
    assert decode["share_of_bandwidth"] * limits["bytes_per_second"] == pytest.approx(
        100 * bench.bytes_read(model.packed)
    )
    layers, head = 2 * 36 * (36 + 12 + 12 + 36 + 3 * 50), 301 * 36
    assert prefill["share_of_arithmetic"] * limits["operations_per_second"] == pytest.approx(20 * (91 * layers + head))
    assert max(result.cached_tokens for result in results) <= 1
