"""How each family of models writes its reasoning and its calls. The chat template tells which family it is.

Most texts here are regular expressions, which both the parser and the grammar of a call are made from.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllm.text.response_template import DescribedCalls

Functions = list[dict[str, Any]]  # Each has a name and arguments.


@dataclass(frozen=True)
class Block:
    """A part of a reply between two markers."""

    open: str
    close: str
    open_text: str | None  # What to write for each, where that is known.
    close_text: str | None

    @classmethod
    def between(cls, open_text: str, close_text: str) -> "Block":
        return cls(re.escape(open_text), re.escape(close_text), open_text, close_text)


@dataclass(frozen=True)
class Notation:
    """Arguments as JSON, or as one of its relatives."""

    quotes: str = '"'  # Of strings with backslash escapes.
    raw_quote: str | None = None  # Of strings without.
    bare_keys: bool = False
    keywords: bool = False  # The arguments are `(key=value)`, and not an object.


@dataclass(frozen=True)
class Tags:
    """Arguments one by one, each between tags. A string is written as it is, and any other value as JSON."""

    before_key: str
    after_key: str
    close: str  # Plain text.
    has_newline: bool = False  # Between a value and `close`.


JSON = Notation()
PYTHON = Notation(quotes="\"'", keywords=True)


@dataclass(frozen=True)
class CallSyntax:
    """`open`, then calls with `separator` between them, then `close`."""

    open: str
    before_name: str = ""
    after_name: str = ""
    arguments: Notation | Tags = JSON
    after_arguments: str = ""
    separator: str | None = None  # None where each call has an `open` of its own.
    close: str = ""
    is_object: bool = False  # A call is one JSON object, which holds its name.
    at_start: bool = False  # Only where no text comes before it.
    write: Callable[[Functions], str] | None = None  # For the templates that leave earlier calls out.


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Block | None = None
    calls: "tuple[CallSyntax | DescribedCalls, ...]" = ()
    one_call: bool = False  # The template takes back only one call in a message.
    skipped: str | None = None  # Markers that stand between the parts, and mean nothing more.
    answer: Block | None = None  # Where there is one, the text outside all blocks is dropped.
    after_reasoning: str = ""  # Plain text, which a constrained reply has to write before it goes on.
    before_answer: str | None = ""  # The same, before its answer. None if that is not known.
    end_tokens: tuple[str, ...] = ()  # They end a turn, whether or not the model's configs list them.
    inner_tokens: tuple[str, ...] = ()  # They do not.
    efforts: tuple[tuple[str, str], ...] = ()  # The template's own word for an effort that it does not know.
    start_anchor: str | None = None  # Only in a checkpoint's `response_template`.

    def spelled_among(self, tokens: Iterable[str]) -> set[str]:
        """Those of the tokens that are part of a marker, so that the parser has to see their text."""
        markers = repr((self.reasoning, self.calls, self.skipped, self.answer)).replace("\\", "")
        return {token for token in tokens if token in markers}


def _objects(open: str, **others: Any) -> CallSyntax:
    """Calls that are JSON objects."""
    syntax = CallSyntax(open, r'\s*\{\s*"name":\s*"', r'",\s*"arguments":\s*', JSON, r"\s*\}", is_object=True)
    return dataclasses.replace(syntax, **others)


def _object_list(open: str, close: str = "", **others: Any) -> CallSyntax:
    return _objects(rf"{open}\s*\[", separator=",", close=rf"\s*\]{close}", **others)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_hermes(calls: Functions) -> str:
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


def _write_lfm(calls: Functions) -> str:
    def python(call: dict[str, Any]) -> str:
        return f"{call['name']}({', '.join(f'{key}={_json(value)}' for key, value in call['arguments'].items())})"

    return f"<|tool_call_start|>[{', '.join(map(python, calls))}]<|tool_call_end|>"


_HERMES = _objects("<tool_call>", close=r"\s*</tool_call>", write=_write_hermes)
_GRANITE = _object_list(r"<\|tool_call\|>", write=lambda calls: f"<|tool_call|>{_json(calls)}")
_MISTRAL_LIST = _object_list(r"\[TOOL_CALLS\]", after_arguments=r'(?:,\s*"id":\s*"[a-zA-Z0-9]{9}")?\s*\}')
_QWEN_XML = CallSyntax(
    "<tool_call>",
    before_name=r"\s*<function=",
    after_name=">",
    arguments=Tags(r"\s*<parameter=", r">\n?", "</parameter>", has_newline=True),
    after_arguments=r"\s*</function>",
    close=r"\s*</tool_call>",
)
_GLM = CallSyntax(
    "<tool_call>",
    before_name=r"\s*",
    arguments=Tags(r"\s*<arg_key>", r"</arg_key>\s*<arg_value>", "</arg_value>"),
    after_arguments=r"\s*</tool_call>",
)
_GEMMA = CallSyntax(
    r"<\|tool_call>",
    before_name="call:",
    arguments=Notation(raw_quote='<|"|>', bare_keys=True),
    close=r"<tool_call\|>",
)
_LFM = CallSyntax(
    r"<\|tool_call_start\|>\[", r"\s*", "", PYTHON, separator=",", close=r"\s*\]<\|tool_call_end\|>", write=_write_lfm
)
_OLMO = CallSyntax("<function_calls>", r"\s*", "", PYTHON, separator="", close=r"\s*</function_calls>")
_MISTRAL = CallSyntax(r"\[TOOL_CALLS\]", after_name=r"(?:\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]")
_DEEPSEEK_V3_1 = CallSyntax(
    "<｜tool▁calls▁begin｜>",
    before_name=r"\s*<｜tool▁call▁begin｜>",
    after_name="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    separator="",
    close=r"\s*<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = dataclasses.replace(
    _DEEPSEEK_V3_1,
    before_name=r"\s*<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name=r"\n```json\n",
    after_arguments=r"\n```<｜tool▁call▁end｜>",
)
_DEEPSEEK_V3_2 = CallSyntax(
    "(?:<｜DSML｜function_calls>|<｜DSML｜tool_calls>)",
    before_name=r'\s*<｜DSML｜invoke name="',
    after_name='">',
    arguments=Tags(r'\s*<｜DSML｜parameter name="', '" string="(?:true|false)">', "</｜DSML｜parameter>"),
    after_arguments=r"\s*</｜DSML｜invoke>",
    separator="",
    close=r"\s*(?:</｜DSML｜function_calls>|</｜DSML｜tool_calls>)",
)
_LLAMA_TAGGED = _objects(
    r"<\|python_tag\|>",
    before_name=r'\s*\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*"',
    after_name=r'"\s*,\s*"(?:parameters|arguments)"\s*:\s*',
)
_LLAMA = (dataclasses.replace(_LLAMA_TAGGED, open="", separator=r"\s*;", at_start=True), _LLAMA_TAGGED)

_HARMONY_BODY = r" ?(?:<\|constrain\|> ?)?(?:json|code)?<\|message\|>"
_HARMONY = ReplyFormat(
    reasoning=Block.between("<|channel|>analysis<|message|>", "<|end|>"),
    calls=(
        CallSyntax(r"<\|channel\|>(?:commentary|analysis) to=functions\.", after_name=_HARMONY_BODY),
        CallSyntax(
            r"to=functions\.", after_name=rf"<\|channel\|>(?:commentary|analysis){_HARMONY_BODY}", at_start=True
        ),
    ),
    one_call=True,
    skipped=rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_HARMONY_BODY}|<\|end\|>",
    after_reasoning="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    end_tokens=("<|return|>", "<|call|>"),
    inner_tokens=("<|end|>",),
    efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
)

# The first entry whose texts are all in the template is the one.
_FAMILIES: list[tuple[tuple[str, ...], ReplyFormat]] = [
    (("<|channel|>", "<|message|>"), _HARMONY),
    (("<|tool_call>",), ReplyFormat(calls=(_GEMMA,), end_tokens=("<turn|>", "<|tool_response>"))),
    (("<tool_call>", "<function="), ReplyFormat(calls=(_QWEN_XML,))),
    (("<tool_call>", "<arg_key>"), ReplyFormat(calls=(_GLM,), end_tokens=("<|observation|>", "<|user|>"))),
    (("<tool_calls>[",), ReplyFormat(calls=(_object_list("<tool_calls>", "</tool_calls>"),))),
    (("<tool_call>", '"name"'), ReplyFormat(calls=(_HERMES,))),
    (("<|tool_call_start|>",), ReplyFormat(calls=(_LFM,))),
    (("List of tools: ", "<|im_start|>"), ReplyFormat(calls=(_LFM,))),  # The earlier templates write no calls.
    (("<function_calls>", "<functions>"), ReplyFormat(calls=(_OLMO,))),
    (("[TOOL_CALLS]", "[ARGS]"), ReplyFormat(calls=(_MISTRAL,))),
    (("[TOOL_CALLS]",), ReplyFormat(calls=(_MISTRAL_LIST,))),
    (("｜DSML｜",), ReplyFormat(calls=(_DEEPSEEK_V3_2,))),
    (("<｜tool▁calls▁begin｜>", "```json"), ReplyFormat(calls=(_DEEPSEEK_V3,))),
    (("<｜tool▁calls▁begin｜>",), ReplyFormat(calls=(_DEEPSEEK_V3_1,))),
    (("<|tool_call|>", "<|start_of_role|>"), ReplyFormat(calls=(_GRANITE,), skipped="</?response>")),
    (("<TOOLCALL>",), ReplyFormat(calls=(_object_list("<TOOLCALL>", "</TOOLCALL>"),))),
    (("ipython", '"parameters"'), ReplyFormat(calls=_LLAMA, one_call=True, end_tokens=("<|eom_id|>",))),
]
_REASONING = [
    Block.between("<think>", "</think>"),
    Block.between("[THINK]", "[/THINK]"),
    Block.between("<|channel>thought", "<channel|>"),
]


def family_format(template: str) -> ReplyFormat:
    """The format that goes with a chat template. For one that is not known, it has no reasoning or no calls."""
    template = template.replace('\\"', '"')
    found = next((entry for texts, entry in _FAMILIES if all(text in template for text in texts)), ReplyFormat())
    blocks = (
        block for block in _REASONING if any(str(text) in template for text in (block.open_text, block.close_text))
    )
    return dataclasses.replace(found, reasoning=found.reasoning or next(blocks, None))
