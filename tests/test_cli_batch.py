"""Batch files, in process."""

import fcntl
import io
import json
import random
from pathlib import Path

import pytest
from test_formats_fuzz import ODD, mutated

import jaxllm
from jaxllm import cli
from jaxllm.cli import batch, batch_input
from jaxllm.cli.batch_output import BatchOutput, Run
from jaxllm.cli.prompts import Framing
from jaxllm.engine.settings import NAMES

ROOT = Path(__file__).parent.parent
LLAMA = ROOT / "tests" / "fixtures" / "families" / "llama"
ROWS = [{"id": f"n{n}", "prompt": f"Grüß 世界\u2028{n}", "max_new_tokens": 2 + n % 3} for n in range(5)]


@pytest.fixture(scope="module")
def model():
    return jaxllm.load(LLAMA, backend="xla", max_batch=2)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(model, output, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jaxllm, "load", lambda *_, **__: model)

    def run(content, *flags):
        (tmp_path / "in.jsonl").write_bytes(content if isinstance(content, bytes) else lines(content))
        files = ["--input", tmp_path / "in.jsonl", "--output", output]
        status = cli.run([str(part) for part in ["generate", "--model", LLAMA, *files, *flags]])
        return status, capsys.readouterr().err

    return run


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def results(path):
    return sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda result: result["line"])


def test_each_row_gets_what_generate_gives(run, output, model):
    asked = [{"role": "user", "content": "Hi"}]
    rows = [
        {"id": 0, "prompt": "Hi", "temperature": None},
        {"messages": asked, "seed": 7, "logit_bias": {"70": 3}},
        {"prompt": [5, 6], "temperature": 0, "logprobs": True},
        {"prompt": "Hi", "num_return_sequences": 2.0},
        {"prompt": "Hi", "max_new_tokens": 0},
    ]
    assert run(rows, "--temperature", 1.5, "--max-new-tokens", 5)[0] == 0
    first, second, third, fourth, fifth = results(output)

    def tokens(prompt, **settings):
        return jaxllm.generate(model, prompt, **{"temperature": 1.5, "max_new_tokens": 5} | settings).tokens

    assert first["id"] == 0 and first["tokens"] == tokens(asked, seed=first["seed"])
    assert second["tokens"] == tokens(asked, seed=7, logit_bias={70: 3})
    assert third["tokens"] == tokens([5, 6], temperature=0) and len(third["logprobs"]) == 5
    assert [one["tokens"] == tokens(asked, seed=one["seed"]) for one in fourth["sequences"]] == [True, True]
    assert fourth["sequences"][0]["tokens"] != first["tokens"]
    assert (fifth["text"], fifth["finish_reason"]) == ("", "length")


@pytest.mark.slow
def test_rows_with_beams_run_beside_the_others(run, output, model):
    widths = [2, 1, 3, 2, 1]
    assert run([row | {"num_beams": width} for row, width in zip(ROWS, widths, strict=True)], "--raw")[0] == 0
    for row, width, result in zip(ROWS, widths, results(output), strict=True):
        expected = jaxllm.generate(model, row["prompt"], num_beams=width, max_new_tokens=row["max_new_tokens"])
        assert result["tokens"] == expected.tokens


def test_bad_rows_get_errors_and_the_others_go_on(run, output, monkeypatch):
    monkeypatch.setattr(batch_input, "MAX_LINE", 50_000)
    bad = {
        b'{"prompt": "Hi"': "not valid JSON",
        b'"Hi"': "not a JSON object",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": ["a", "b"]}': "either",
        b'{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}': "either",
        b'{"id": "\\ud800\\u009b", "prompt": ""}': "empty",
        b'{"prompt": "Hi", "temprature": 1}': "did you mean temperature",
        b'{"prompt": "Hi", "model": "other"}': "no setting 'model'",
        b'{"prompt": "Hi", "draft": "other"}': "draft is 'other'",
        b'{"prompt": "Hi", "schema": "schema.json"}': "schema",
        b'{"messages": [{"role": "User", "content": "Hi"}]}': "write it as 'user'",
        b'{"prompt": [999]}': "999",
        b"[" * 40_000: "nested too deeply",
        b" " * 120_000 + b"{}": "longer than",
    }
    status, err = run(b"\n" + b"\n".join(bad) + b"\n" + lines(ROWS[:1]))
    *failed, good = results(output)
    assert status == 1 and f"{len(bad)} bad" in err and (good["line"], len(good["tokens"])) == (len(bad) + 2, 2)
    for number, (result, cause) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert result["error"].startswith(f"line {number}: ") and cause in result["error"]
    assert failed[5]["id"] == "\ud800\x9b" and "\x9b" not in output.read_text("utf-8")


def test_any_row_gives_a_job_or_an_error(model):
    rng, outcomes = random.Random(0), set()
    rich = {"id": 1, "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "stop": ["a"]}
    rich |= {"logit_bias": {"5": 1}, "eos_token_id": [2], "chat_template_kwargs": {"a": 1}, "seed": [1]}
    rows = [{"prompt": "Hi", name: value} for name in (*NAMES, "id", "prompt", "messages") for value in ODD]
    for fields in rows + [mutated(rich, rng) for _ in range(300)]:
        row = batch._prepared(batch_input.Line(1, 1, json.dumps(fields)), model, Framing(), {}, Run("", "", 0))
        assert (row.job is None) != (row.error is None)
        json.dumps(row.id, allow_nan=False)
        outcomes.add(row.job is None)
    assert outcomes == {True, False}


def test_any_earlier_output_is_taken_up_or_refused_whole(output):
    rng, outcomes = random.Random(0), set()
    stored = results(ROOT / "checkpoints" / "batch-v1.jsonl")
    for _ in range(300):
        file = io.BytesIO(content := lines(mutated(stored, rng)))
        earlier = BatchOutput(file, stored[0]["run"]["input"], stored[0]["run"]["options"], None, last_line=4)
        try:
            earlier.take_up(output)
        except ValueError as error:
            assert str(output) in str(error)
        assert file.getvalue() == content
        outcomes.add(earlier.rows == len(stored))
    assert outcomes == {True, False}


def test_a_file_as_people_save_it_reads_like_a_clean_one(run, output):
    def outcome(content):
        output.unlink(missing_ok=True)
        assert run(content, "--temperature", 1, "--seed", 1)[0] == 0
        return [(result["id"], result["tokens"]) for result in results(output)]

    messy = b"\xef\xbb\xbf" + lines(ROWS).replace(b"\n", b" \r\n\r\n").rstrip()
    assert outcome(messy) == outcome(ROWS)


def test_resuming_from_any_cut_completes_the_file_with_the_same_seeds(run, output):
    rows = [*ROWS[:2], {"prompt": ""}, *ROWS[2:]]
    assert run(rows, "--temperature", 1)[0] == 1
    whole, expected = output.read_bytes(), results(output)
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in ends[0], ends[0] + 1, ends[2] - 1, ends[2] + 40, ends[-1]:
        output.write_bytes(whole[:cut])
        assert run(rows, "--temperature", 1, "--resume")[0] == 1
        assert results(output) == expected


def test_an_output_is_never_lost(run, output):
    def refusal(*arguments):
        before = output.read_bytes()
        status, err = run(*arguments)
        assert status == 2 and output.read_bytes() == before
        return err

    assert run(ROWS, "--seed", 1, "--resume")[0] == 0
    written = output.read_bytes()
    output.write_bytes(written[:-5])
    assert "already exists" in refusal(ROWS)
    assert "different input" in refusal(ROWS[::-1], "--resume")
    assert "same flags" in refusal(ROWS, "--resume", "--top-k", 3)
    assert "--seed 1" in refusal(ROWS, "--resume", "--seed", 2)
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal(ROWS, "--resume")
    output.write_bytes(written.replace(b'"version": 1', b'"version": 2'))
    assert "newer" in refusal(ROWS, "--resume")
    for other in b"my notes", lines(ROWS), written * 2:
        output.write_bytes(other)
        assert "not as jaxllm wrote it" in refusal(ROWS, "--resume")


@pytest.mark.parametrize("arguments", [(ROWS, "--top-p", 7), (json.dumps(ROWS, indent=2).encode(),)])
def test_a_mistake_in_the_flags_or_the_whole_file_is_one_error_and_leaves_no_output(run, output, arguments):
    status, err = run(*arguments)
    assert (status, err.count("\n"), output.exists()) == (2, 1, False)


def test_few_rows_are_held_and_each_is_flushed_as_it_finishes(run, output, model, monkeypatch):
    prepare, held = batch.prepare, []

    def counting(*arguments, **settings):
        held.append(len(held) - output.read_bytes().count(b"\n"))
        return prepare(*arguments, **settings)

    monkeypatch.setattr(batch, "prepare", counting)
    assert run(ROWS * 8)[0] == 0
    assert len(results(output)) == 40 and model.max_batch < max(held) <= 2 * model.max_batch + 1


def test_the_stored_sample_of_version_1_resumes(run, output):
    sample = ROOT / "checkpoints" / "batch-v1.jsonl"
    output.write_bytes(sample.read_bytes().splitlines(keepends=True)[0])
    assert run(sample.with_name("batch-input.jsonl").read_bytes(), "--max-new-tokens", 4, "--resume")[0] == 1
    for result, stored in zip(results(output), results(sample), strict=True):
        assert result.pop("logprobs", []) == pytest.approx(stored.pop("logprobs", []), abs=1e-4)
        assert result == stored
