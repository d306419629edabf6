"""The parser of replies and the grammars of calls, without a model."""

import functools
import json
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.text.grammar import Answer, Vocabulary, has_token
from jaxllm.text.guide import compile_rules
from jaxllm.text.patterns import pattern
from jaxllm.text.reply import Reply, ReplySettings
from jaxllm.text.reply_formats import family_format
from jaxllm.text.reply_parser import Listener, ReplyParser
from jaxllm.text.response_template import described_format
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import ToolCall, choose_tools

FIXTURES = Path(__file__).parent / "fixtures"
BYTES = load_tokenizer(FIXTURES / "text" / "byte_level")
FROM_TRANSFORMERS = json.loads((FIXTURES / "replies.json").read_text())


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def tool(name, parameters=None, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


STRING = {"type": "string"}
PLACE = record("city", days={"type": "integer"}, city=STRING, tags={"type": "array", "items": STRING})
TOOLS = [tool("weather", PLACE), tool("weather_now")]
CALLS = [ToolCall("weather", {"city": '12"ü', "tags": ["a"], "days": 2}), ToolCall("weather_now", {})]
ARGUMENTS = r'{"city": "12\"ü", "tags": ["a"], "days": 2}'
OBJECT, EMPTY = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "weather_now", "arguments": {}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
LLAMA = OBJECT.replace("arguments", "parameters")
VALUES = {"city": '12"ü', "tags": '["a"]', "days": "2"}


def tags(form):
    return "".join(form.format(key, value, str(key == "city").lower()) for key, value in VALUES.items())


class Family(NamedTuple):
    template: str  # The texts that it is known by.
    calls: str
    thought: str = ""  # With "Hm." in it.
    answer: str = ""  # What comes before the answer.


THINK = "<think>\nHm.\n</think>\n\n"
HARMONY = "<|channel|><|message|>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|channel|>final<|message|>"
FAMILIES = {
    "Hermes": Family('<tool_call>"name"</think>', f"{HERMES}\n<tool_call>{EMPTY}</tool_call>", THINK),
    "Qwen XML": Family(
        "<tool_call><function=<think>",
        "<tool_call>\n<function=weather>\n"
        + tags("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=weather_now>\n</function>\n</tool_call>",
        THINK,
    ),
    "GLM": Family(
        "<tool_call><arg_key><think>",
        "<tool_call>weather\n"
        + tags("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call><tool_call>weather_now</tool_call>",
        "\n<think>Hm.</think>",
    ),
    "Gemma 4": Family(
        "<|tool_call><channel|>",
        '<|tool_call>call:weather{city:<|"|>12"ü<|"|>,tags:[<|"|>a<|"|>],days:2}<tool_call|>'
        "<|tool_call>call:weather_now{}<tool_call|>",
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "Harmony": Family(
        HARMONY, f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}", ANALYSIS, FINAL
    ),
    "Harmony, recipient first": Family(
        HARMONY, f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}", ANALYSIS, FINAL
    ),
    "LFM2": Family(
        "<|tool_call_start|>",
        """<|tool_call_start|>[weather(city='12"ü', tags=['a'], days=2), weather_now()]<|tool_call_end|>""",
    ),
    "OLMo 3": Family(
        "<functions><function_calls><think>",
        '<function_calls>weather(city="12\\"ü", tags=["a"], days=2)\nweather_now()</function_calls>',
        THINK,
    ),
    "Granite 3": Family("<|start_of_role|><|tool_call|><think>", f"<|tool_call|>[{OBJECT}, {EMPTY}]", THINK),
    "Mistral, a list": Family("[TOOL_CALLS]", f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "a1b2c3d4e"}}, {EMPTY}]'),
    "Mistral": Family(
        "[TOOL_CALLS][ARGS][THINK]",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather_now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        "[THINK]Hm.[/THINK]",
    ),
    "DeepSeek V3": Family(
        "<｜tool▁calls▁begin｜>```json</think>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>weather_now\n```json\n{}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        THINK,
    ),
    "DeepSeek V3.1": Family(
        "<｜tool▁calls▁begin｜>",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>weather_now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "DeepSeek V3.2": Family(
        "｜DSML｜",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n'
        + tags('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n')
        + '</｜DSML｜invoke>\n<｜DSML｜invoke name="weather_now">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    "Llama 3": Family('ipython"parameters"', LLAMA),
    "Llama 3, tagged": Family('ipython"parameters"', f"<|python_tag|>{LLAMA}"),
}
families = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


class Outcome(NamedTuple):
    reasoning: str
    text: str
    calls: list


def outcome(parts):
    """Also checks that the deltas of each whole call join to it."""
    calls = [call for part in parts for call in part.calls]
    deltas = [delta for part in parts for delta in part.call_deltas]
    for call in calls:
        (first,) = [delta for delta in deltas if delta.id == call.id]
        own = [delta for delta in deltas if delta.index == first.index]
        assert (own[0], first.name) == (first, call.name)
        assert all(delta.id is None and delta.name is None for delta in own[1:])
        assert json.loads("".join(delta.arguments for delta in own)) == call.arguments
    return Outcome("".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls)


def parse(family, *chunks, **choice):
    parser = ReplyParser(family_format(family.template), choose_tools(TOOLS, **choice), Listener())
    return outcome([*map(parser.push, chunks), parser.finish()])


@functools.cache
def tokenizer_for(family):
    """Its markers are special tokens, which have no text unless the parser asks for it."""
    markers = sorted(set(re.findall(r"<[|｜][^<>]+>|<\w+\|>|</?(?:think|tool_call)>|\[/?[A-Z_]+\]", "".join(family))))
    markers = [marker for marker in markers if marker != "<|end|>" and " " not in marker]
    return Tokenizer(BYTES.definition, BYTES.settings | {"extra_special_tokens": [*markers, "<|stop|>"]})


class Guided:
    """Replies as the engine makes them: each token must be one that the mask allows."""

    def __init__(self, family, tools=TOOLS, choice="auto", budget=None, **answer):
        self.tokenizer = tokenizer_for(family)
        (self.end,) = self.tokenizer.encode("<|stop|>", False)
        self.vocabulary = Vocabulary(self.tokenizer, self.tokenizer.size, [self.end])
        format, choice = family_format(family.template), choose_tools(tools, choice)
        rules = compile_rules(self.vocabulary, format, choice, Answer.of(answer), budget, can_mask=True)
        self.closer = next((one for one in (b"</parameter>", b"</arg_value>") if one.decode() in family.calls), None)
        self.settings = ReplySettings(format=format, choice=choice, rules=rules)

    def allowed(self, reply):
        row = np.full(-(-self.tokenizer.size // 32), 2**32 - 1, np.uint32)
        reply.fill(row)
        return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))

    def parts(self, text, written=""):
        reply, parts, unseen = Reply(self.vocabulary, self.settings, written=written), [], 0
        for token in self.tokenizer.encode(text, False):
            if token not in self.allowed(reply):
                raise LookupError(token)
            if not unseen:
                unseen, pauses = reply.free_tokens, reply.pause_tokens
            parts.append(reply.push(token))
            unseen = 0 if pauses is not None and has_token(pauses, token) else unseen - 1
            assert not (unseen and reply.has_mask), "a burst would have gone on without the mask"
        if self.end not in self.allowed(reply) or reply.must_go_on:
            raise LookupError(self.end)
        return [*parts, reply.finish(self.end)]

    def walk(self, random):
        """A reply of tokens that are chosen at random, with a leaning to those that close something."""
        pieces = [*map(self.tokenizer.piece, range(self.tokenizer.size))]
        leaning = np.array([3 * any(byte in b"\"'<>]})" for byte in piece) for piece in pieces])
        reply, parts, text = Reply(self.vocabulary, self.settings), [], b""
        for _ in range(3000):
            tokens = self.allowed(reply)
            weights = leaning[tokens] + 9 * (tokens == self.end)
            if self.closer:  # A string without quotes ends only at its whole closer.
                begun = max(size for size in range(len(self.closer)) if text.endswith(self.closer[:size]))
                goes_on = np.array([self.closer[begun:].startswith(pieces[one]) for one in tokens])
                weights = weights + (12 if begun else 4) * goes_on
            token = int(tokens[np.argmax(weights + random.gumbel(size=len(tokens)))])
            if token == self.end:
                return outcome([*parts, reply.finish(token)])
            parts.append(reply.push(token))
            text += pieces[token]
        pytest.fail(f"the reply never ended: {text[:300]!r}")


def expected_calls(family):
    return CALLS[: 1 if family_format(family.template).one_call else 2]


@families
def test_each_familys_reasoning_and_calls(family):
    reply, thought = family.thought + family.calls, "Hm." if family.thought else ""
    expected = Outcome(thought, "", expected_calls(family))
    assert parse(family, reply) == parse(family, *reply) == expected
    for choice in "auto", "required":
        assert outcome(Guided(family, choice=choice).parts(reply)) == expected
    assert outcome(Guided(family).parts(f"{family.thought}{family.answer}It is 4.")) == (thought, "It is 4.", [])
    assert parse(family, reply, parallel=False).calls == CALLS[:1]


@families
def test_a_call_that_was_cut_off_is_text(family):
    cut = family.calls[: family.calls.index("days")]
    reasoning, text, calls = parse(family, cut)
    assert not reasoning and not calls
    assert text == cut.replace("<|channel|>commentary json<|message|>", "")


@pytest.mark.parametrize("family", [family for family in FAMILIES.values() if family.thought])
def test_a_rehearsed_call_is_reasoning(family):
    reply = family.thought.replace("Hm.", f"I could write {family.calls} but I will not.") + family.answer + "No need."
    assert outcome(Guided(family).parts(reply)) == (f"I could write {family.calls} but I will not.", "No need.", [])


@families
def test_a_call_keeps_to_its_tool(family):
    guided = Guided(family)
    for wrong in ("days", "weeks"), ("2", "x"), ("city", "tags"), *[("weather", "whether")] * (family.calls != LLAMA):
        with pytest.raises(LookupError):
            guided.parts(family.calls.replace('12"', '"').replace("12\\", "\\").replace(*wrong))


@families
def test_arguments_stream(family):
    deltas = [delta for part in Guided(family).parts(family.calls) for delta in part.call_deltas]
    assert "ü" in [delta.arguments for delta in deltas]  # From the middle of a string.


@families
def test_a_schema_holds_for_the_answer_alone(family):
    guided, text = Guided(family, schema=PLACE), '{"city": "<think> <do> [TOOL"}'
    assert outcome(guided.parts(family.thought + family.answer + text))[1:] == (text, [])
    assert outcome(guided.parts(family.thought + family.calls)).calls == expected_calls(family)
    for wrong in family.thought + family.answer + "It is 4.", family.thought, family.thought[:-10]:
        with pytest.raises(LookupError):
            guided.parts(wrong)


NODE = record("next", next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "integer"}]})
PARAMETERS = [
    record("a", "b", a={"enum": ["x y", "1", 2, None]}, b={"type": "boolean"}, c={"type": "number", "maximum": 3}),
    record("a", "b", a={"type": "string", "minLength": 2, "maxLength": 4}, b={"type": "string", "format": "date"}),
    record("a", a={"type": ["string", "null"]}, b={"type": "array", "items": record("k", k={"const": "v"})}),
    record("a", a={"$ref": "#/$defs/node"}, b={"type": "array", "minItems": 1, "maxItems": 2})
    | {"$defs": {"node": NODE}},
    {"type": "object", "properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "boolean"}},
    record("p69", **{f"p{number}": {"const": number} for number in range(70)}),
]


@pytest.mark.parametrize("name", ["Hermes", "Qwen XML", "GLM", "Gemma 4", "LFM2"])
@pytest.mark.parametrize("parameters", PARAMETERS)
def test_random_calls_validate(name, parameters):
    family = FAMILIES[name]._replace(template=re.sub("</?think>|<channel\\|>", "", FAMILIES[name].template))
    guided, random = Guided(family, [tool("f", parameters)], "required"), np.random.default_rng(0)
    for _ in range(2):
        _, text, calls = guided.walk(random)
        assert calls and not text
        for call in calls:
            jsonschema.validate(call.arguments, parameters)


def test_what_pydantic_writes_is_answered():
    keys = {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "integer"}}
    ids = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    schema = record("ids", ids=ids, file={"type": "string", "format": "path"}, counts=keys)
    value = '{"ids": [1, 2], "file": "a/b", "counts": {"b": 1}}'
    call = f'<tool_call>{{"name": "f", "arguments": {value}}}</tool_call>'
    for guided, reply in (
        (Guided(FAMILIES["Hermes"], [], schema=schema), value),
        (Guided(FAMILIES["Hermes"], [tool("f", schema)]), call),
    ):
        _, text, calls = outcome(guided.parts(reply))
        assert (calls[0].arguments if calls else json.loads(text)) == json.loads(value)
        with pytest.raises(LookupError):
            guided.parts(reply.replace('"b"', '"c"'))


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced():
    parameters = record(city={"type": "string", "pattern": "(?=a)"})
    assert outcome(Guided(FAMILIES["Hermes"], [tool("weather", parameters, False)]).parts(HERMES)).calls == CALLS[:1]
    with pytest.raises(ValueError, match="'weather' is strict"):
        Guided(FAMILIES["Hermes"], [tool("weather", parameters)])


@pytest.mark.parametrize(
    "text", ['{"name": "Ann", "age": 3}', '{\n  "name": "weather"\n}', '{ "name":"weather", "age": 3}']
)
def test_an_answer_may_start_like_a_bare_call(text):
    guided = Guided(FAMILIES["Llama 3"], schema=record(name=STRING, age={"type": "integer"}))
    assert outcome(guided.parts(text)) == ("", text, [])
    assert outcome(guided.parts(LLAMA)).calls == CALLS[:1]


def test_allowed_tools():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    guided = Guided(FAMILIES["Hermes"], choice=choice)
    assert outcome(guided.parts(f"<tool_call>{EMPTY}</tool_call>")).calls == CALLS[1:]
    for wrong in HERMES, "No.":
        with pytest.raises(LookupError):
            guided.parts(wrong)


@pytest.mark.parametrize("family", [FAMILIES["Hermes"], FAMILIES["Harmony"]])
def test_a_budget_closes_the_reasoning(family):
    guided = Guided(family, [], budget=3)
    opening, closing = re.split(r"\s*Hm.\s*", family.thought)
    assert outcome(guided.parts(f"{opening}#$%{closing}{family.answer}Yes.")) == ("#$%", "Yes.", [])
    with pytest.raises(LookupError):
        guided.parts(f"{opening}#$%&{closing}{family.answer}Yes.")


def test_a_regex_keeps_its_spaces_and_a_grammar_its_own_rules():
    assert (
        outcome(Guided(FAMILIES["Hermes"], [], regex=r" \d/\d ").parts("Hm.</think> 1/2 ", "<think>")).text == " 1/2 "
    )
    guided = Guided(FAMILIES["Hermes"], [], grammar='start: T1+\nT1: "ab"\n%ignore " "')
    assert outcome(guided.parts("<think>Hm.</think>ab ab")) == ("Hm.", "ab ab", [])


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        ("Hermes", f"Let me see.\n{HERMES}\n{HERMES}\n", "Let me see.", [CALLS[0]] * 2),
        ("Hermes", f"a <{HERMES} b", "a < b", CALLS[:1]),
        ("Hermes", HERMES.removesuffix("</tool_call>"), "", CALLS[:1]),
        ("Hermes", '<tool_call>{"name": "weather_now"}</tool_call>', "", CALLS[1:]),
        ("Hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>', "", CALLS[:1]),
        (
            "Hermes",
            HERMES.replace(ARGUMENTS, r'{"a": "}</tool_call>\\"}'),
            "",
            [ToolCall("weather", {"a": "}</tool_call>\\"})],
        ),
        ("Hermes", HERMES.replace(ARGUMENTS, r'{"a": "\ud83e\udd8a"}'), "", [ToolCall("weather", {"a": "🦊"})]),
        ("Hermes", f'<tool_call>{{"name": 1</tool_call>{HERMES}', '<tool_call>{"name": 1</tool_call>', CALLS[:1]),
        ("Llama 3", f" {LLAMA}; {LLAMA}", "", [CALLS[0]] * 2),
        ("Llama 3", f"So: <|python_tag|>{LLAMA}", "So:", CALLS[:1]),
        ("Granite 3", "<response>Yes.</response>", "Yes.", []),
        (
            "Harmony",
            f"<|channel|>commentary<|message|>On it.<|end|><|start|>assistant{FAMILIES['Harmony'].calls}",
            "On it.",
            CALLS[:1],
        ),
    ],
)
def test_calls_among_text(name, reply, text, calls):
    assert parse(FAMILIES[name], reply) == parse(FAMILIES[name], *reply) == ("", text, calls)


@pytest.mark.parametrize(
    "reply",
    [
        " \n",
        "a < b <tool_",
        "Models write <think>this</think>.",
        f"For example {LLAMA}",
        '{"name": "weather"}',
        '{"name": "Ann", "parameters": {}}',
        "<|python_tag|>print(1)",
        HERMES.replace("weather", "other"),
        HERMES.replace('"weather"', "[]"),
        HERMES.replace(ARGUMENTS, "[]"),
        HERMES.replace("ü", r"\ud800"),
        *(HERMES.replace("2}", value + "}") for value in ("NaN", "1e999", "'a'", "True")),
        pytest.param(HERMES.replace("2}", "9" * 5000 + "}"), id="long number"),
        pytest.param(HERMES.replace("2}", "[" * 20_000 + "]" * 20_000 + "}"), id="deep"),
    ],
)
@pytest.mark.parametrize("name", ["Hermes", "Llama 3"])
def test_anything_else_comes_back_as_text(name, reply):
    assert parse(FAMILIES[name], reply) == ("", reply, [])


def test_text_arrives_without_delay():
    parser = ReplyParser(family_format(FAMILIES["Hermes"].template), choose_tools(TOOLS), Listener())
    assert [parser.push(text).reasoning for text in ("<think>", "a </th", "is", "</think>")] == ["", "a", " </this", ""]
    assert parser.push("a b <tool").text == "a b"
    assert parser.push(HERMES.removeprefix("<tool")).calls == CALLS[:1]


@st.composite
def cut_replies(draw):
    family = draw(st.sampled_from(list(FAMILIES.values())))
    whole = family.thought + family.answer + family.calls
    spans = st.tuples(st.integers(0, len(whole)), st.integers(0, 60)).map(lambda at: whole[at[0] : sum(at)])
    parts = st.sampled_from([family.thought, family.answer, family.calls, *'{}[]"\\<; \na']) | spans
    reply = "".join(draw(st.lists(parts, max_size=6)))
    cuts = sorted(draw(st.lists(st.integers(0, len(reply)), max_size=40)))
    return family, [reply[start:end] for start, end in pairwise([0, *cuts, None])]


@settings(max_examples=250)
@given(cut_replies())
def test_any_cutting_of_a_reply_parses_alike(case):
    family, chunks = case
    reply = "".join(chunks)
    found = parse(family, *chunks)
    assert found == parse(family, reply) == parse(family, *reply)
    assert (found.reasoning + found.text + repr(found.calls)).count("ü") == reply.count("ü")


@pytest.mark.parametrize("case", FROM_TRANSFORMERS["cases"], ids=lambda case: case["name"])
def test_a_response_template_parses_as_in_transformers(case):
    format, message = described_format(case["template"], family_format("")), case["message"]
    *_, anchor = pattern(format.start_anchor).whole.finditer(case["prompt"])
    reply = case["reply"].removesuffix("<|end|>")
    calls = [ToolCall(**call["function"]) for call in message.get("tool_calls", [])]
    for chunks in [reply], reply:
        choice = choose_tools(FROM_TRANSFORMERS["tools"])
        parser = ReplyParser(format, choice, Listener(), case["prompt"][anchor.end() :])
        found = outcome([*map(parser.push, chunks), parser.finish(end_token=case["reply"][len(reply) :])])
        assert found == (message.get("thinking", ""), message.get("content", ""), calls)


def test_a_response_template_with_a_familys_markers_keeps_its_grammar():
    family = family_format(FAMILIES["Hermes"].template)
    calls = {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "content": "json"}
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "tool_calls": calls}
    assert described_format({"start_anchor": "a", "fields": fields}, family) is family
    other = fields | {"tool_calls": calls | {"open_pattern": "<do>"}}
    assert described_format({"start_anchor": "a", "fields": other}, family).calls[0].open == "<do>"


@pytest.mark.parametrize(
    "template",
    [
        [1],
        {"fields": {}},
        {"start_anchor": "a", "fields": {}, "version": 2},
        {"start_anchor": "a", "fields": {"thinking": {"open_pattern": "("}}},
        {"start_anchor": "a", "fields": {"tool_calls": {"open": "a", "content": "yaml"}}},
    ],
)
def test_a_malformed_response_template(template):
    with pytest.raises(ValueError, match="response_template is malformed"):
        described_format(template, family_format(""))


def rendered(template, *messages, **variables):
    tokenizer = BYTES.with_chat_template(template)
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **variables)


def calling(*ids, **more):
    calls = [{"id": one, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}} for one in ids]
    return {"role": "assistant", "tool_calls": calls} | more


def test_any_call_id_suits_mistral():
    template = "[TOOL_CALLS]{% for m in messages %}{% for c in m.tool_calls %} {{ c.id }}{% endfor %}"
    template += " {{ m.tool_call_id }}{% endfor %}"
    ids = "call_0123456789abcdef", "a1b2c3d4e", None
    results = [{"role": "tool", "content": "", "tool_call_id": one} for one in ids]
    seen = rendered(template, calling(*ids), *results).split()[1:]
    assert seen[:3] == seen[3:] and len(set(seen)) == 3 and seen[1] == ids[1]
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", one) for one in seen)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_reaches_each_template(key):
    message = {"role": "assistant", "content": "Yes.", key: "Hm."}
    for read in "reasoning_content", "reasoning", "thinking":
        assert rendered(f"{{{{ messages[0].{read} }}}}", message) == "Hm."
    assert rendered("{# [THINK] #}{{ messages[0].content }}", message) == "[THINK]Hm.[/THINK]Yes."
    harmony = "{# <|channel|><|message|> #}{{ messages[0].thinking }}|{{ messages[0].content }}|{{ reasoning_effort }}"
    assert rendered(harmony, calling("a", **message), reasoning_effort="none") == "Hm.\nYes.||low"


def test_smollm3_gets_the_tools_under_its_own_name():
    template = "{% for tool in xml_tools %}{{ tool.function.name }};{% endfor %}"
    assert rendered(template, {"role": "user", "content": "Hi"}, tools=TOOLS) == "weather;weather_now;"


def test_a_refusal_is_text():
    message = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert rendered("{{ messages[0].content }}", message) == "No."


def test_a_template_that_writes_no_calls_gets_them_as_text():
    template = "{# <|tool_call_start|> #}{{ messages[0].content }}"
    assert rendered(template, calling("a", "b")) == "<|tool_call_start|>[f(a=1), f(a=1)]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([{"type": "function", "function": {}}],), "no name"),
        (([tool("f", [])],), "JSON schema"),
        (({},), "list"),
        ((TOOLS, "any"), "tool_choice is"),
        ((TOOLS, tool("other")), "not in tools"),
        (([], "required"), "no tools"),
        ((TOOLS, "auto", 1), "parallel_tool_calls"),
    ],
)
def test_bad_tools(arguments, message):
    with pytest.raises(ValueError, match=message):
        choose_tools(*arguments)
