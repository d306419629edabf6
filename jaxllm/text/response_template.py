"""Reads the `response_template` with which a checkpoint describes its replies, in transformers' form."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxllm.text import schemas
from jaxllm.text.arguments import (
    BARE_KEY,
    Malformed,
    Write,
    dumps,
    expect,
    parse_value,
    read_arguments,
    read_whole,
    typed,
)
from jaxllm.text.messages import REASONING_FIELDS
from jaxllm.text.patterns import Cursor, Reading, pattern
from jaxllm.text.reply_formats import PYTHON, Block, CallSyntax, Notation, ReplyFormat
from jaxllm.text.tools import Tool

_NEVER = r"[^\s\S]"
_CONTENTS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")
_SELF_DELIMITING = ("json", "python-call-list")  # Text that was cut off does not parse as these.


@dataclass(frozen=True)
class DescribedCalls:
    """The field `tool_calls`. Its calls are read once they are whole."""

    open: str
    close: str
    field: Mapping[str, Any] = dataclasses.field(hash=False)
    at_start = False

    @property
    def delimits_itself(self) -> bool:
        return self.close == _NEVER or self.field.get("content") in _SELF_DELIMITING

    def calls(self, body: str, captures: dict[str, str], tools: Mapping[str, Tool]) -> list[tuple[Any, Any]]:
        """The name and the arguments of each."""
        options = self.field.get("content_args", {})
        try:
            value = _content(body, self.field.get("content", "text"), options)
            if self.field.get("transform_each"):
                value = [_filled(self.field["transform"], captures | item) for item in value]
            elif self.field.get("transform") is not None:
                value = _filled(self.field["transform"], captures | {"content": value})
            functions = [item.get("function", item) for item in (value if isinstance(value, list) else [value])]
            calls = [(function["name"], function.get("arguments", {})) for function in functions]
            if "value_parser_by" in options:  # The model has said which values are strings.
                return calls
            is_quoted = self.field.get("content") in _SELF_DELIMITING
            return [(name, _cast(arguments, tools[name], is_quoted)) for name, arguments in calls]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Malformed from error


def described_format(template: Any, family: ReplyFormat) -> ReplyFormat:
    """The format that a `response_template` describes.

    Where it has the markers of the `family`, that is the format, since only there calls stream and follow a grammar.
    """
    try:
        described = _format(template)
    except (ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        cause = f"the checkpoint's response_template is malformed ({str(error)!r:.200})"
        raise ValueError(f"{cause}; mend it in tokenizer_config.json, or remove it") from error
    reasoning = described.reasoning
    if reasoning and not (family.reasoning and _overlap(family.reasoning.open, reasoning.open)):
        return dataclasses.replace(described, calls=family.calls) if _same_calls(described, family) else described
    return family if _same_calls(described, family) and (family.reasoning or family.calls) else described


def _same_calls(described: ReplyFormat, family: ReplyFormat) -> bool:
    def is_same(theirs: DescribedCalls, ours: CallSyntax) -> bool:
        has_tags = theirs.field.get("content") in ("xml-inline", "kv-lines")
        return _overlap(ours.open, theirs.open) and (has_tags != ours.is_object or ours.arguments == PYTHON)

    pairs = [(theirs, ours) for theirs in described.calls for ours in family.calls]
    return not described.calls or any(is_same(*pair) for pair in pairs)  # pyright: ignore[reportArgumentType]


def _overlap(ours: str, theirs: str) -> bool:
    """Whether their pattern spells the first marker of ours."""
    marker = re.match(r"[<\[]?[^<>\[\](]*[>\]]?", ours.replace("\\", ""))
    return marker is not None and marker[0] in theirs.replace("\\", "")


def _format(template: Mapping[str, Any]) -> ReplyFormat:
    if template.get("version", 1) != 1:
        raise ValueError(f"version {template['version']} is not known")
    fields = template["fields"]
    thinking = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
    content, calls = fields.get("content", {}), fields.get("tool_calls")
    answer = _block(content) if _marker(content, "open") else None
    if calls and calls.get("content", "text") not in _CONTENTS:
        raise ValueError(f"the content {calls['content']} is not known")
    return ReplyFormat(
        reasoning=_block(thinking) if thinking else None,
        calls=(DescribedCalls(_block(calls).open, _block(calls).close, calls),) if calls else (),
        skipped=None if answer else _marker(content, "close"),
        answer=answer,
        before_answer=answer.open_text if answer else "",
        start_anchor=_marker(template, "start_anchor") or template["start_anchor"],
    )


def _block(field: Mapping[str, Any]) -> Block:
    open, close = _marker(field, "open") or "^", _marker(field, "close") or _NEVER
    return Block(open, close, _example(open), _example(close))


def _marker(field: Mapping[str, Any], key: str) -> str | None:
    if key in field:
        texts = [field[key]] if isinstance(field[key], str) else field[key]
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    if f"{key}_pattern" not in field:
        return None
    source = field[f"{key}_pattern"]
    if key == "close":  # The parser drops this white space anyway, and need not wait to see where it ends.
        source = source.removesuffix(r"\s*")
    return pattern(source).source


def _example(source: str) -> str | None:
    """A text that the pattern matches, if it is little more than that text."""
    first = re.split(r"(?<!\\)\|", re.sub(r"\\[sn][*?]", "", source))[0]
    text = re.sub(r"\\(.)", r"\1", first.replace(r"\n", "\n"), flags=re.DOTALL)
    return text if text and pattern(source).whole.fullmatch(text) else None


def _content(text: str, kind: str, options: Mapping[str, Any]) -> Any:
    if kind == "json":
        return _json(text, options)
    if kind == "xml-inline":
        return _tags(text, options)
    if kind == "python-call-list":
        return read_whole(text, _read_call_list)
    strip = str.strip if options.get("strip", True) else str
    if kind == "kv-lines":
        lines = (
            strip(line).partition(options.get("kv_sep", ":")) for line in text.split(options.get("line_sep", "\n"))
        )
        return {strip(key): _inner(strip(value), options.get("value_parser")) for key, found, value in lines if found}
    casts = {"text": str, "int": int, "float": float, "bool": lambda word: word.lower() in ("true", "1")}
    return casts[kind](strip(text))


def _inner(text: str, parser: Mapping[str, Any] | None) -> Any:
    return text if parser is None else _content(text, parser.get("name", "text"), parser.get("args", {}))


def _json(text: str, options: Mapping[str, Any]) -> Any:
    quoted = text
    for open, close in options.get("string_delims", ()):
        strings = f"{re.escape(open)}(.*?){re.escape(close)}"
        quoted = re.sub(strings, lambda string: json.dumps(string[1]), quoted, flags=re.DOTALL)
    try:
        return parse_value(quoted, Notation(bare_keys=bool(options.get("unquoted_keys"))))
    except Malformed:
        if options.get("allow_non_json"):
            return _content(text, "text", options)
        raise


def _tags(text: str, options: Mapping[str, Any]) -> dict[str, Any]:
    tag, choice = pattern(options["tag_pattern"]), options.get("value_parser_by") or {}
    values: dict[str, list[Any]] = {}
    position = 0
    while position < len(text) and (found := tag.find(text, position, is_whole=True)):
        groups, position = found.groups, max(found.end, position + 1)
        parser = choice.get("parsers", {}).get(groups.get(choice.get("group", "")), options.get("value_parser"))
        values.setdefault(groups["key"], []).append(_inner(groups.get("value", ""), parser))
    merges = options.get("merge_duplicates")
    return {key: seen if merges and len(seen) > 1 else seen[-1] for key, seen in values.items()}


def _read_call_list(cursor: Cursor, write: Write) -> Reading[None]:
    start = r"\["
    while found := (yield from cursor.accept(pattern(rf"\s*{start}\s*(?P<name>{BARE_KEY})\s*"))):
        write(f'{"," if start == "," else "["}{{"name": {dumps(found.groups["name"])}, "arguments": ')
        yield from read_arguments(cursor, PYTHON, {}, write)
        write("}")
        start = ","
    yield from expect(cursor, r"\s*\]")
    write("]")


def _filled(shape: Any, values: Mapping[str, Any]) -> Any:
    """A `transform`, with the value of `a.b` in the place of each "{a.b}"."""
    if isinstance(shape, dict):
        return {key: _filled(item, values) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_filled(item, values) for item in shape]
    if not isinstance(shape, str) or not re.fullmatch(r"\{[\w.]+\}", shape):
        return shape
    value: Any = values
    for key in shape[1:-1].split("."):
        value = value[key]
    return value


def _cast(arguments: dict[str, Any], tool: Tool, is_quoted: bool) -> dict[str, Any]:
    """Strings become the numbers, booleans, lists and objects that the tool's schema asks for."""

    def cast(key: str, value: Any) -> Any:
        options = schemas.parameter(tool.parameters, key)
        kinds = [option.get("type") for option in options]
        if not isinstance(value, str) or all(kind in ("string", None) for kind in kinds):
            return value
        return value if is_quoted and "string" in kinds else typed(value, options)

    return {key: cast(key, value) for key, value in arguments.items()}
