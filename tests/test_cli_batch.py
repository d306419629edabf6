"""Batch files, in process."""

import csv
import dataclasses
import fcntl
import io
import json
import random
import shutil
from pathlib import Path

import pytest
import small
from safetensors.numpy import load_file, save_file
from test_formats_fuzz import ODD, mutated

import jaxllm
from jaxllm import cli
from jaxllm.cli import batch, batch_identity, batch_input
from jaxllm.cli.batch_identity import Identity, load_identified
from jaxllm.cli.batch_output import BatchOutput, Run
from jaxllm.cli.options import Loading
from jaxllm.cli.prompts import Framing
from jaxllm.engine.settings import NAMES
from jaxllm.formats.checkpoint import Lazy
from jaxllm.model.params import specs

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
    monkeypatch.setattr(jaxllm, "load", loading_as(model))

    def run(content, *flags):
        (tmp_path / "in.jsonl").write_bytes(content if isinstance(content, bytes) else lines(content))
        files = ["--input", tmp_path / "in.jsonl", "--output", output]
        status = cli.run([str(part) for part in ["generate", "--model", LLAMA, *files, *flags]])
        return status, capsys.readouterr().err

    return run


def loading_as(model):
    """A quicker `load`. It asks for every tensor, but gives a model that is already there."""

    def load(checkpoint, **_):
        for name in specs(checkpoint.config):
            checkpoint.read(name)
        return model

    return load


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
        json.dumps(row.copied, allow_nan=False)
        outcomes.add(row.job is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_any_earlier_output_is_taken_up_or_refused_whole(output, version):
    rng, outcomes = random.Random(0), set()
    stored = results(ROOT / "checkpoints" / f"batch-v{version}.jsonl")
    run = stored[0]["run"]
    identity = Identity(run.get("model", ""), run["options"], run["options"])
    for _ in range(300):
        file = io.BytesIO(content := lines(mutated(stored, rng)))
        earlier = BatchOutput(file, run["input"], identity, None, last_line=4)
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


PEOPLE = [
    {"id": "007", "prompt": 'Say "hi", then;\tgo\non', "temperature": 0.5, "max_new_tokens": 3, "topic": "a, b"},
    {"id": "b", "prompt": " 12", "stop": "5", "logprobs": True, "topic": ""},
    {"id": "c", "messages": [{"role": "user", "content": "Grüß"}], "stop": ["a", "b"], "topic": "true"},
]


def table(rows, **dialect):
    def cell(value):
        return value if isinstance(value, str) else json.dumps(value).replace("true", "TRUE")

    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    return file.getvalue()


@pytest.fixture
def answers(run, output):
    """The results, less what says where they came from."""

    def answers(content, status=0):
        output.unlink(missing_ok=True)
        content = content.encode() if isinstance(content, str) else content
        assert run(content, "--temperature", 1, "--seed", 1, "--max-new-tokens", 4)[0] == status
        return [{name: one[name] for name in one if name not in ("line", "run")} for one in results(output)]

    return answers


FORMS = {
    "csv": table(PEOPLE),
    "tsv": table(PEOPLE, delimiter="\t"),
    "all quoted": table(PEOPLE, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "German Excel": "\ufeffsep=;\r\n" + table(PEOPLE, delimiter=";").replace("0.5;3", "0,5;3,00") + ";;;;\r\n",
    "titled": "My prompts,,\n\n"
    + table(PEOPLE).replace("prompt,temperature,max_new_tokens", "Prompt,TEMPERATURE ,Max new tokens"),
    "array": json.dumps(PEOPLE),
    "indented array": "\ufeff" + json.dumps(PEOPLE, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in PEOPLE),
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_and_arrays_give_what_json_lines_give(answers, form):
    expected = answers(PEOPLE)
    assert answers(FORMS[form]) == expected
    assert [(one["id"], one["topic"]) for one in expected] == [("007", "a, b"), ("b", ""), ("c", "true")]


def test_a_table_of_prompts_alone_keeps_its_commas_and_a_padded_one_loses_its_padding(answers):
    assert answers('prompt\nOne, two\n"3, 4"\n') == answers([{"prompt": "One, two"}, {"prompt": "3, 4"}])
    assert answers('id, prompt\na, "One, two"\n') == answers([{"id": "a", "prompt": "One, two"}])


def test_a_cell_that_could_be_misread_is_an_error(answers):
    cells = {
        b"One, two,,1": "4 cells and the header 3",
        b"Hi,1.000,": "'1.000'",
        b"Hi,1.23457E+11,": "'1.23457E+11'",
        b'Hi,,"2,0"': "'2,0'",
        b"caf\xe9,,": "not UTF-8",
        b",1,": "either",
    }
    failed = answers(b"prompt,seed,eos_token_id\n" + b"\n".join(cells), status=1)
    for number, (result, cause) in enumerate(zip(failed, cells.values(), strict=True), 2):
        assert result["error"].startswith(f"line {number}: ") and cause in result["error"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"question,answer\nHi,Hello\n", 'a column named "prompt"'),
        (b"prompt,temprature\nHi,1\n", "did you mean temperature"),
        (b"prompt,Prompt\nHi,Ho\n", "two columns"),
        (b'prompt\tid\nHi\t1\n"Hi" she said\t2\n', "row 3 cannot be read"),
        (b'prompt,id\n"Hi,1\nHo,2\n', "row 2 cannot be read"),
        (b'[{"prompt": "Hi"},\n]', "not valid JSON"),
        ("prompt\nHi".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(run, content, cause):
    status, err = run(content)
    assert status == 2 and "in.jsonl: " in err and cause in err


def test_extra_fields_are_copied_and_replace_no_result(answers):
    extra = {"label": {"a": [1.0]}, "step": 2, "prompt_id": 3, "note": None}
    plain, bad = answers([{"prompt": "Hi"}, {"prompt": ""}], status=1)
    rows = [{"prompt": "Hi", "text": "gold", "run": 1, "score": float("nan")} | extra, {"prompt": ""} | extra]
    assert answers(rows, status=1) == [
        plain | extra | {"input_text": "gold", "input_run": 1, "score": None},
        bad | extra,
    ]


def test_a_near_miss_of_a_setting_is_an_error(answers):
    misses = {"Temperature": "temperature", "topP": "top_p", "top-k": "top_k", "sede": "seed", "stops": "stop"}
    misses |= {"max_tokens": "max_new_tokens", "n": "num_return_sequences", "system_prompt": "system"}
    failed = answers([{"prompt": "Hi", name: 1} for name in misses], status=1)
    for result, meant in zip(failed, misses.values(), strict=True):
        assert f"did you mean {meant}?" in result["error"]


def test_a_row_may_have_its_own_system_message(answers):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert answers("system,prompt\nBe brief,Hi\n") == answers([{"messages": messages}])


def test_openais_batch_lines_give_what_our_rows_give(answers, model):
    def line(url, **body):
        return {"custom_id": "r", "method": "POST", "url": f"/v1/{url}", "body": {"model": "gpt-4o", **body}}

    asked, rule = {"role": "user", "content": "Hi"}, {"content": "Be brief"}
    theirs = [
        line("chat/completions", messages=[rule | {"role": "developer"}, asked], max_tokens=2, tool_choice="auto"),
        line("chat/completions", messages=[asked], max_completion_tokens=3, n=2, response_format={"type": "text"}),
        line("completions", prompt="Hi", temperature=0, logprobs=0, logit_bias={"70": 3}, user="me"),
    ]
    ours = [
        {"messages": [rule | {"role": "system"}, asked], "max_new_tokens": 2},
        {"messages": [asked], "max_new_tokens": 3, "num_return_sequences": 2},
        {"prompt": model.tokenizer.encode("Hi"), "temperature": 0, "logprobs": True, "logit_bias": {"70": 3}},
    ]
    assert answers(theirs) == answers([row | {"id": "r", "custom_id": "r"} for row in ours])
    refused = {
        "/v1/embeddings": line("embeddings", input="Hi"),
        "tool_choice asks": line("chat/completions", messages=[asked], tool_choice="required"),
        "response_format": line("chat/completions", messages=[asked], response_format={"type": "json_schema"}),
    }
    for result, cause in zip(answers(list(refused.values()), status=1), refused, strict=True):
        assert result["id"] == "r" and cause in result["error"]


@pytest.mark.slow
def test_openais_response_format_is_a_schema(answers):
    form = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": [1, 2]}}}
    (result,) = answers([{"body": {"messages": [{"role": "user", "content": "Hi"}], "response_format": form}}])
    assert result["text"] in ("1", "2")


def test_resuming_follows_the_weights_and_not_their_name(run, output, tmp_path):
    first, second, renamed = (shutil.copytree(LLAMA, tmp_path / name) for name in ("a/final", "b/final", "other"))

    def train(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"] = tensors["model.layers.1.mlp.up_proj.weight"] * 1.01
        save_file(tensors, folder / "model.safetensors")

    def resume(folder):
        status, err = run(ROWS, "--resume", "--model", folder)
        return status, "other weights" in err

    assert resume(first) == (0, False)
    output.write_bytes(begun := output.read_bytes().splitlines(keepends=True)[0])
    train(second)
    assert resume(second) == (2, True)
    train(first)
    assert resume(first) == (2, True) and output.read_bytes() == begun
    assert resume(renamed) == (0, False) and len(results(output)) == len(ROWS)


def test_the_digest_follows_the_template_the_config_and_a_file_that_a_flag_names(tmp_path):
    folder, settings = shutil.copytree(LLAMA, tmp_path / "model"), tmp_path / "settings.json"
    loading = Loading(model=str(folder), backend="xla", generation_config=str(settings))
    config = json.loads((folder / "config.json").read_text())
    edits = [
        (settings, "{}"),
        (settings, '{"repetition_penalty": 1.5}'),
        (folder / "chat_template.jinja", "{{ messages[0].content }}"),
        (folder / "config.json", json.dumps(config | {"rms_norm_eps": 0.1})),
    ]
    digests = set()
    for path, text in edits:
        path.write_text(text)
        digests.add(load_identified(loading, Framing(), {})[1].model)
    assert len(digests) == len(edits)


def test_the_digest_of_large_weights_reads_little_and_sees_each_tensor_and_new_tokens(model, monkeypatch):
    stored, fetched = small.checkpoint(dataclasses.replace(small.DENSE, layers=1, vocab=4096, hidden=2048)), []
    monkeypatch.setattr(jaxllm, "load", loading_as(model))

    def digest(changed=None, rows=slice(None)):
        def read(name):
            tensor = stored.read(name).copy()
            tensor[rows] += name == changed
            return Lazy(tensor.shape, tensor.dtype, lambda index: fetched.append(tensor[index].size) or tensor[index])

        monkeypatch.setattr(batch_identity, "open_checkpoint", lambda *_: dataclasses.replace(stored, read=read))
        return load_identified(Loading(), Framing(), {})[1].model

    names = list(specs(stored.config))
    assert digest() and sum(fetched) < 0.1 * sum(stored.read(name).size for name in names)
    assert len({digest(), digest(), digest("embedding", -10), *map(digest, names)}) == 2 + len(names)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["checkpoints/v1-int8", "tests/fixtures/gguf/llama-Q4_0.gguf"])
def test_the_digest_is_the_same_on_any_back_end_or_mesh(source):
    choices = {"backend": "auto"}, {"backend": "xla", "max_batch": 1}, {"mesh": "model=2"}
    assert len({load_identified(Loading(model=str(ROOT / source), **one), Framing(), {})[1] for one in choices}) == 1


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
    output.write_bytes(written.replace(b'"version": 3', b'"version": 4'))
    assert "newer" in refusal(ROWS, "--resume")
    for other in b"my notes", lines(ROWS), written * 2:
        output.write_bytes(other)
        assert "not as jaxllm wrote it" in refusal(ROWS, "--resume")


@pytest.mark.parametrize("arguments", [(ROWS, "--top-p", 7), (json.dumps(ROWS, indent=2).encode()[:-5],)])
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


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_stored_sample_of_each_version_resumes(run, output, version):
    sample = ROOT / "checkpoints" / f"batch-v{version}.jsonl"
    output.write_bytes(sample.read_bytes().splitlines(keepends=True)[0])
    assert run(sample.with_name("batch-input.jsonl").read_bytes(), "--max-new-tokens", 4, "--resume")[0] == 1
    for result, stored in zip(results(output), results(sample), strict=True):
        assert result.pop("logprobs", []) == pytest.approx(stored.pop("logprobs", []), abs=1e-4)
        assert result == stored
