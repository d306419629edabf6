"""Reasoning and tools through the engine and the commands, with a model that recites known replies."""

import io
import json
import sys
import time
from pathlib import Path

import jax
import pytest
import rigged
import small
from conftest import watching_steps
from serving import CITY, TOOLS, say

import jaxllm
from jaxllm import ToolCall, cli
from jaxllm.cli import compiling
from jaxllm.text.tokenizer import Tokenizer

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
ZURICH = ToolCall("weather", {"city": "Zürich"})
THOUGHT, ANSWER = "Two and two. STOP there.", "It is 4. STOP Done."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return rigged.write(tmp_path_factory.mktemp("rigged"))


@pytest.fixture(scope="module")
def model(folder):
    return jaxllm.load(folder, backend="xla", max_batch=1)


@pytest.fixture
def configure(model, monkeypatch):
    def configure(template="hermes", **settings):
        settings = model.tokenizer.settings | settings | {"chat_template": rigged.TEMPLATES.get(template, template)}
        monkeypatch.setattr(model, "tokenizer", Tokenizer(model.tokenizer.definition, settings))

    return configure


def ask(model, prompt, **settings):
    """Also checks that the pieces join to the result."""
    pieces = list(jaxllm.stream(model, say(prompt) if isinstance(prompt, str) else prompt, **settings))
    result = pieces[-1].generation
    assert "".join(piece.text for piece in pieces) == result.text
    assert "".join(piece.reasoning or "" for piece in pieces) == (result.reasoning or "")
    assert [call for piece in pieces for call in piece.tool_calls] == result.tool_calls
    deltas = [delta for piece in pieces for delta in piece.call_deltas]
    for index, call in enumerate(result.tool_calls):
        own = [delta for delta in deltas if delta.index == index]
        assert (own[0].id, own[0].name) == (call.id, call.name)
        assert json.loads("".join(delta.arguments for delta in own)) == call.arguments
    return result


def test_reasoning_is_apart_and_plain_text_is_not_parsed(model):
    result = ask(model, "sum")
    assert (result.reasoning, result.reasoning_tokens, result.text, result.stop_string) == (THOUGHT, 3, ANSWER, None)
    raw = jaxllm.generate(model, "sum\n")
    assert (raw.reasoning, raw.text) == (None, f"<think>{THOUGHT}</think>{ANSWER}")
    assert ask(model, "sleet").reasoning is None and model.reasons


def test_a_stop_string_applies_to_the_answer(model):
    result = ask(model, "sum", stop=["zebra", "STOP"])
    assert (result.reasoning, result.text, result.stop_string) == (THOUGHT, "It is 4. ", "STOP")


def test_calls(model):
    assert ask(model, "rehearse", tools=TOOLS).text == "No need."
    result = ask(model, "both", tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == (
        "On it.",
        [ZURICH, ToolCall("now", {})],
        "tool_calls",
    )
    assert ask(model, "both", tools=TOOLS, parallel_tool_calls=False).tool_calls == [ZURICH]
    named = {"type": "function", "function": {"name": "now"}}
    assert ask(model, "sum", tools=TOOLS, tool_choice=named).tool_calls == [ToolCall("now", {})]
    unseen = ask(model, "umbrella", tools=TOOLS, tool_choice="none")
    assert not unseen.tool_calls and unseen.prompt_tokens == ask(model, "umbrella").prompt_tokens


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_only_a_call_gives_up_bursts_and_it_is_masked_from_its_first_token(model, draft):
    with watching_steps() as steps:
        result = ask(model, "disobey", tools=TOOLS, draft=draft)
    assert result.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    call_starts = len(result.prompt_tokens) + len(rigged.THINKS_OF_CALLING)  # Where its marker is computed.
    draws = {work.start: work.draws for (work,) in steps if work.start >= len(result.prompt_tokens)}
    assert all((count == 1) == (start >= call_starts) for start, count in draws.items())
    assert call_starts in draws and call_starts - 2 not in draws


@pytest.mark.slow
@pytest.mark.parametrize("shards", [0, 2])
def test_rows_that_pause_share_a_batch_with_others(model, folder, shards):
    together = jaxllm.load(folder, max_batch=4, mesh=small.mesh(shards, 1) if shards else None)
    prompts = [say(cue) for cue in ("disobey", "sum", "both", "fox", "rehearse", "umbrella")]
    options = {"tools": TOOLS, "max_reasoning_tokens": 4, "repetition_penalty": 1.001}
    expected = [jaxllm.generate(model, prompt, **options) for prompt in prompts]
    assert jaxllm.generate(together, prompts, **options) == expected


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"schema": CITY}, '{"city": "Oslo"}'),
        ({"schema": CITY, "tools": TOOLS, "stop": "wanted"}, '{"city": "Oslo"}'),
        ({"regex": "4[.]0"}, "4.0"),
        ({"grammar": 'start: "no" "!"'}, "no!"),
    ],
)
def test_a_constraint_follows_a_block_that_the_template_opened(model, configure, settings, text):
    configure("opened")
    result = ask(model, "opened", **settings)
    assert (result.reasoning, result.text) == ("A city is wanted.", text)


def test_a_constrained_reply_cannot_end_in_its_reasoning(model, configure):
    configure("opened")
    assert ask(model, "sleet").reasoning == "Take boots."
    result = ask(model, "sleet", regex="ok", max_reasoning_tokens=5)
    assert (result.reasoning_tokens, result.text, result.finish_reason) == (5, "ok", "stop")


def test_budgets_and_efforts(model):
    result = ask(model, "sum", max_reasoning_tokens=2)
    assert (result.reasoning, result.reasoning_tokens, result.text) == ("Two and two. STOP", 2, ANSWER)
    for effort, reasoning in ("none", None), ("low", THOUGHT):
        result = ask(model, "sum", reasoning_effort=effort)
        assert model.tokenizer.decode(result.prompt_tokens).startswith(f"Effort: {effort}.")
        assert (result.reasoning, result.text) == (reasoning, ANSWER)


def test_a_default_budget_does_not_cut_the_reasoning_off(model, monkeypatch):
    monkeypatch.setitem(jaxllm.engine.settings.DEFAULTS, "max_new_tokens", 2)
    assert ask(model, "sum").text == ANSWER
    assert len(jaxllm.generate(model, "sum\n").tokens) == len(ask(model, "sum", max_new_tokens=2).tokens) == 2
    monkeypatch.setitem(model.defaults, "max_new_tokens", 3)  # Two of them are the markers.
    result = ask(model, "sum")
    assert (result.reasoning, result.text, result.finish_reason) == (THOUGHT, "It is", "length")


def test_a_continued_message_keeps_its_place(model):
    for field, text in ("content", "<think>Hm.\n"), ("reasoning_content", "Hm.\n"):
        messages = [*say("opened"), {"role": "assistant", "content": "", field: text}]
        result = ask(model, messages, continue_final_message=field)
        assert (result.reasoning, result.text) == ("A city is wanted.", '{"city": "Oslo"}')


def test_a_checkpoints_response_template(model, configure):
    calls = {"open": "[TOOL_CALLS]", "close": "<|im_end|>", "content": "json"}
    described = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {"close": "<|im_end|>"}}}
    configure("unknown", response_template=described)
    assert ask(model, "mistral", tools=TOOLS).tool_calls == [ZURICH]
    for city, calls in ("Zürich", [ZURICH]), ("Oslo", []):
        strict = {"name": "weather", "strict": True, "parameters": {"properties": {"city": {"const": city}}}}
        assert ask(model, "mistral", tools=[{"type": "function", "function": strict}]).tool_calls == calls
    with pytest.raises(ValueError, match="cannot be forced"):
        ask(model, "mistral", tools=TOOLS, tool_choice="required")


def test_harmony_ends_at_a_call_and_not_between_messages(model, configure, monkeypatch):
    ends = {"<|return|>": "[INST]", "<|call|>": "[/INST]", "<|end|>": "[ARGS]"}
    definition = model.tokenizer.definition
    for new, old in ends.items():
        definition = definition.replace(old, new)
    template = "{# <|channel|><|message|> #}{{ messages[0].content }}"
    monkeypatch.setattr(model, "tokenizer", Tokenizer(definition, {"chat_template": template}))
    final, call, inner = map(model.tokenizer.backend.token_to_id, ends)
    monkeypatch.setitem(model.defaults, "eos_token_id", [final, inner])
    for prompt, expected in (say("Hi"), {final, call}), ("Hi", {final, inner}):
        assert jaxllm.engine.settings.prepare(model, prompt).requests[0].eos_ids == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        (say("a"), {"reasoning_effort": "huge"}, "reasoning_effort is 'huge'"),
        (say("a"), {"max_reasoning_tokens": -1}, "max_reasoning_tokens is -1"),
        (say("a"), {"max_reasoning_tokens": 0, "num_beams": 2}, "num_beams"),
        (say("a"), {"tools": TOOLS, "tool_choice": "required", "min_new_tokens": 9}, "min_new_tokens"),
        ("a", {"max_reasoning_tokens": 5}, "needs messages"),
        ("a", {"reasoning_effort": "low"}, "must be messages"),
        ("a", {"regex": "("}, "regex is invalid"),
        ("a", {"grammar": "start: missing"}, "grammar is invalid"),
        ("a", {"regex": "a", "schema": {}}, "schema does not work with regex"),
    ],
)
def test_mistakes(model, prompt, settings, cause):
    with pytest.raises(ValueError, match=cause):
        jaxllm.stream(model, prompt, **settings)


def test_a_chat_gives_earlier_reasoning_and_calls_back(model):
    chat = jaxllm.Chat(model)
    (call,) = chat.send("umbrella", tools=TOOLS).tool_calls
    assert chat.messages[-1]["tool_calls"][0]["id"] == call.id
    prompt = model.tokenizer.decode(chat.send("sleet", tools=TOOLS).prompt_tokens)
    assert "<think>I need the weather.</think><tool_call>" in prompt


@pytest.fixture
def run(model, folder, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(jaxllm, "load", lambda *_, **__: model)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), encoding="utf-8"))
        return cli.run([*map(str, arguments), "--model", str(folder)]), *capsys.readouterr()

    return run


def test_a_command_prints_reasoning_apart_and_says_when_it_was_cut_off(run, monkeypatch):
    _, out, err = run("generate", "sum")
    assert out == f"{ANSWER}\n" and err.startswith(f"{THOUGHT}\n\n")
    assert "before the answer" in run("generate", "sum", "--max-new-tokens", 3)[2]
    assert json.loads(run("generate", "sum", "--json", "--reasoning-effort", "low")[1])["reasoning"] == THOUGHT
    out = run("generate", "sum", "--tools", json.dumps(TOOLS), "--tool-choice", "now")[1]
    assert json.loads(out)["tool_calls"] == [{"name": "now", "arguments": {}}]
    Path("yes.lark").write_text('start: "yes"')
    assert run("generate", "sum", "--grammar", "yes.lark")[1] == run("generate", "sum", "--regex", "yes")[1] == "yes\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\x1b[2mTwo and\x1b[0m" in run("chat", stdin="sum\n")[2]


def test_a_batch_is_completed_in_the_version_that_it_was_begun_in(run):
    Path("in.jsonl").write_text('{"prompt": "sleet"}\n{"prompt": "sum", "reasoning": "mine"}\n')
    command = "generate", "--input", "in.jsonl", "--output", "out.jsonl", "--resume"
    run(*command)
    first, second = Path("out.jsonl").read_text().splitlines(keepends=True)
    assert json.loads(second).items() >= {"input_reasoning": "mine", "reasoning": THOUGHT, "text": ANSWER}.items()
    Path("out.jsonl").write_text(first.replace('"version": 3', '"version": 2'))
    run(*command)
    row = json.loads(Path("out.jsonl").read_text().splitlines()[1])
    assert (row["reasoning"], row["run"]["version"]) == ("mine", 2)
    assert row["text"] == f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"


def test_a_chat_is_saved_and_loaded(run):
    typed = '/set system Be brief.\n/set stop STOP\n/set logit-bias {"5": 1}\n/set top_k 1\n'
    typed += "sum\n/save a.json\n/save a.json\n"
    assert run("chat", stdin=typed)[:2] == (0, "It is 4. \n")
    assert json.loads(Path("a.json").read_text()) == json.loads((CHECKPOINTS / "chat-v1.json").read_text())
    status, out, err = run("chat", stdin=f"/load {CHECKPOINTS}/chat-v1.json\n/set top_k\n/set\n//again\n/save b.json\n")
    assert (status, out) == (0, "It is 4. \n")
    assert 'system "Be brief."\nstop ["STOP"]\nlogit_bias {"5": 1}\n' in err
    contents = [message["content"] for message in json.loads(Path("b.json").read_text())["messages"]]
    assert contents == ["Be brief.", "sum", "It is 4. ", "/again", "It is 4. "]


@pytest.mark.parametrize(
    ("typed", "content", "cause"),
    [
        ("/clear all", "", "there is no command /clear"),
        ("/undo 2", "", "takes nothing"),
        ("/set temperature -1", "", "temperature is -1"),
        ("/set temperature warm", "", "not valid JSON"),
        ("/set colour red", "", "there is no setting 'colour'"),
        ("/save", "", "needs the name"),
        ("/save a", "notes", "already exists"),
        ("/save missing/a", "", "no folder"),
        ("/load missing", "", "No such file"),
        ("/load a", "[1]", "not a chat"),
        ("/load a", '{"format": "jaxllm-chat", "version": 2}', "newer"),
        ("/load a", '{"format": "jaxllm-chat", "version": 1, "settings": {}, "messages": [1]}', "no role"),
        ("/load a", '{"format": "jaxllm-chat", "version": 1, "settings": {"draft": "x"}, "messages": []}', "'draft'"),
    ],
)
def test_a_bad_command_is_refused(run, typed, content, cause):
    Path("a").write_text(content)
    status, out, err = run("chat", stdin=f"{typed}\nsum\n")
    assert (status, out, Path("a").read_text()) == (2, "", content) and cause in err


def test_a_full_context_loses_its_oldest_turns(run):
    turns = [f"sleet {number}{'.' * 120}" for number in range(8)]
    status, out, err = run("chat", "--system", "Be brief.", stdin="\n".join([*turns, "/save a.json\n"]))
    assert (status, out) == (0, "Take boots.\n" * 8) and err.count("no longer sees its oldest 2 turns") == 2
    system, *kept = json.loads(Path("a.json").read_text())["messages"]
    assert system["role"] == "system" and 2 <= len(kept) < 16
    assert [message["content"] for message in kept[::2]] == turns[-len(kept) // 2 :]


def test_a_terminal_is_told_of_a_long_compile(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(compiling, "SLOW_SECONDS", 0)
    said = []
    monkeypatch.setattr(compiling, "_say_once", lambda: said.append(True))
    with compiling.noticing():
        time.sleep(2 * compiling.POLL_SECONDS)
    assert not said

    def waits_to_be_noticed(x):
        deadline = time.monotonic() + 30
        while not said and time.monotonic() < deadline:
            time.sleep(0.01)
        return x

    with compiling.noticing():
        jax.jit(waits_to_be_noticed).trace(1)
    assert said


def test_version(capsys):
    project = (CHECKPOINTS.parent / "pyproject.toml").read_text()
    assert cli.run(["--version"]) == 0
    name, version = capsys.readouterr().out.split()
    assert name == "jaxllm" and f'version = "{version}"' in project
