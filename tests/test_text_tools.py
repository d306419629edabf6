from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.text.stream import TextStream
from jaxllm.text.tools import MARKERS, ToolCall, ToolCallStream

TOOLS = [{"type": "function", "function": {"name": "weather"}}, {"name": "time"}]
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
LLAMA = '{"name": "weather", "parameters": {"city": "Zürich"}}'
CALL = ToolCall("weather", {"city": "Zürich"})


def parse(*chunks):
    stream = ToolCallStream(TOOLS)
    results = [*map(stream.push, chunks), stream.flush()]
    return "".join(text for text, _ in results), [call for _, calls in results for call in calls]


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (HERMES, "", [CALL]),
        (f"Let me see. {HERMES}\n{HERMES}\n", "Let me see. ", [CALL, CALL]),
        (f"a <{HERMES} b", "a < b", [CALL]),
        (HERMES.removesuffix("</tool_call>"), "", [CALL]),
        ('<tool_call>{"name": "time"}</tool_call>', "", [ToolCall("time", {})]),
        (HERMES.replace("Zürich", r"}\"</tool_call>\\"), "", [ToolCall("weather", {"city": '}"</tool_call>\\'})]),
        (f'<tool_call>{{"name": 1</tool_call>{HERMES}', '<tool_call>{"name": 1</tool_call>', [CALL]),
        (f" {LLAMA}", "", [CALL]),
        (f"{LLAMA}; {LLAMA}", "", [CALL, CALL]),
        (f"So: <|python_tag|>{LLAMA}", "So: ", [CALL]),
    ],
)
def test_calls(reply, text, calls):
    assert parse(reply) == parse(*reply) == (text, calls)


@pytest.mark.parametrize(
    "reply",
    [
        " \n",
        "a < b <tool_",
        f"For example {LLAMA}",
        '{"name": "weather"}',
        "<|python_tag|>print(1)",
        HERMES[:30],
        HERMES.replace("weather", "other"),
        HERMES.replace('"weather"', "[]"),
        HERMES.replace("}}", "}} and"),
        HERMES.replace('{"city": "Zürich"}', "[]"),
        HERMES.replace("Zürich", r"\ud800"),
        *(HERMES.replace('"Zürich"', value) for value in ("NaN", "1e999", "'a'")),
        pytest.param(HERMES.replace('"Zürich"', "9" * 5000), id="long number"),
        pytest.param(HERMES.replace('"Zürich"', "[" * 31 + "]" * 31), id="33 levels"),
        pytest.param(HERMES.replace('"Zürich"', "[" * 20_000 + "]" * 20_000), id="deep"),
    ],
)
def test_anything_else_comes_back_as_text(reply):
    assert parse(reply) == (reply, [])


def test_text_and_calls_arrive_without_delay():
    stream = ToolCallStream(TOOLS)
    assert stream.push("a b <tool") == ("a b ", [])
    assert stream.push(HERMES.removeprefix("<tool")) == ("", [CALL])


@settings(max_examples=200)
@given(
    parts=st.lists(st.sampled_from([HERMES, LLAMA, HERMES[:40], LLAMA[20:], *MARKERS, *'{}[]"\\<; \na'])),
    cuts=st.lists(st.integers(0, 200)),
)
def test_any_chunking_gives_the_same_result(parts, cuts):
    reply = "".join(parts)
    text, calls = parse(*(reply[start:end] for start, end in pairwise([0, *sorted(cuts), None])))
    assert (text, calls) == parse(reply)
    assert text.count("Zürich") + len(calls) == reply.count("Zürich")
    assert calls or text == reply


def test_tags_that_are_special_tokens():
    tokenizer = load_tokenizer(Path(__file__).parent / "fixtures" / "text" / "byte_level")
    stream = TextStream(tokenizer, [], keep=MARKERS)
    assert parse(*map(stream.push, tokenizer.encode(f"ok{HERMES}<|end|>"))) == ("ok", [CALL])


def test_a_tool_needs_a_name():
    with pytest.raises(ValueError, match="no name"):
        ToolCallStream([{"type": "function", "function": {}}])
