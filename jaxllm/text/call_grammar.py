"""The grammar of a model's calls, in llguidance's Lark form: its own markers, around arguments that follow a schema.

llguidance's lexer never goes back. So whatever must be read to tell two choices apart is one terminal, such as a comma
with the key after it.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxllm.text import schemas
from jaxllm.text.arguments import BARE_KEY, TAGGED_KEY
from jaxllm.text.grammar import GrammarError, json_rule, lark_regex
from jaxllm.text.reply_formats import JSON, CallSyntax, Notation, Tags
from jaxllm.text.schemas import Schema
from jaxllm.text.tools import Tool

MAX_PROPERTIES = 64  # A rule's parameter has a bit for each. Those of a larger object keep their order.
MAX_CHARACTERS = 2**22  # Of a grammar. Each argument that refers to its schema's definitions repeats them.
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ANY = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)


def regex(source: str) -> str:
    """White space is bounded, so that a weak model cannot loop on it."""
    return lark_regex(source.replace(r"\s*", r"(?:\n{1,2}[ \t]{0,16}| )?")) if source else ""


SPACE = r"\s*"


class Lark:
    """Collects rules and terminals, and names them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._size = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def terminal(self, *parts: str) -> str:
        """Nothing, if the parts are all empty."""
        body = " ".join(filter(None, parts))
        return body and self._define("T", body)

    def rule(self, *options: str) -> str:
        return self._define("r", " | ".join(options))

    def _define(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.add(f"{self._names[prefix, body]}: {body}")
        return self._names[prefix, body]

    def add(self, line: str) -> None:
        self._size += len(line)
        if self._size > MAX_CHARACTERS:
            raise GrammarError("the JSON schema is too complex")
        self.lines.append(line)


def calls_rule(
    lark: Lark, syntaxes: Sequence[CallSyntax], tools: Sequence[Tool], is_single: bool, lead: str = ""
) -> str:
    """A rule for the rest of a reply, from its first call on. `lead` is part of a terminal that comes before that."""
    options = []
    for syntax in syntaxes:
        arguments = [_Arguments(lark, tool).rule(syntax.arguments) for tool in tools]

        def call(*before: str, syntax: CallSyntax = syntax, arguments: list[str] = arguments) -> str:
            heads = (
                lark.terminal(*before, regex(syntax.before_name), text(tool.name), regex(syntax.after_name))
                for tool in tools
            )
            named = lark.rule(*(f"{head} {rule}" for head, rule in zip(heads, arguments, strict=True)))
            return f"{named} {lark.terminal(regex(syntax.after_arguments))}"

        first, close = call(lead, regex(SPACE), regex(syntax.open)), lark.terminal(regex(syntax.close))
        if is_single:
            options.append(f"{first} {close}")
        elif syntax.separator is None:
            options.append(f"{first} {close} ({call(regex(SPACE), regex(syntax.open))} {close})*")
        else:
            options.append(f"{first} ({call(regex(syntax.separator))})* {close}")
    last_spaces = lark.terminal(lark_regex(r"[ \t\n]{1,2}"))
    return f"{lark.rule(*options)} {last_spaces}?"


def bare_calls_rule(lark: Lark, tools: Sequence[Tool]) -> str:
    """Llama's calls without a marker, where a JSON answer may come instead.

    The two start alike, so until the tool is named the terminals are those of JSON, and no longer.
    """

    def call(tool: Tool) -> str:
        name = f'{text(text("name"))} ":" " "? {text(text(tool.name))}'
        arguments = f'{text(text("parameters"))} ":" " "? {_Arguments(lark, tool).rule(JSON)}'
        return f'"{{" {name} "," " "? {arguments} "}}"'

    return lark.rule(*map(call, tools))


class _Arguments:
    """One tool's. They may come in any order: a model that was held to one would leave out those that it had passed."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._root = tool.parameters
        self._values: dict[str, str] = {}

    def rule(self, style: Notation | Tags) -> str:
        schema = schemas.resolved(self._root, self._root)
        if not schemas.constraints(schema) <= _OBJECT_KEYWORDS:
            if isinstance(style, Notation) and not style.keywords:
                return self._json(schema | {"type": "object"})
            if self._tool.is_strict:
                extra = min(schemas.constraints(schema) - _OBJECT_KEYWORDS)
                raise GrammarError(f"the schema of {self._tool.name!r} has {extra} at its top; list its properties")
        if isinstance(style, Tags):
            return self._tagged(schema, style)
        if style.keywords:
            return self._object(schema, style, "()", "=", bare_keys=True)
        return self._object(schema, style, "{}", ":", style.bare_keys)

    def _json(self, schema: Any) -> str:
        base = "#/$defs/root"
        inner = schemas.enforceable(schema, self._root, base)
        if base in json.dumps(inner):
            root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
            inner = {"allOf": [inner], "$defs": {"root": schemas.enforceable(root, self._root, base)}}
        return self._lark.rule(json_rule(inner, is_lenient=not self._tool.is_strict))

    def _members(self, schema: Schema, any_key: str, member: Callable[[str | None, str, Any, bool], str]) -> str:
        """`member(key, other_keys, schema, is_first)` gives one member. A key of None is one of `other_keys`."""
        lark, listed = self._lark, schemas.properties(schema)
        needed = schema.get("required")
        required = list(dict.fromkeys(map(str, needed))) if isinstance(needed, list) else []
        extra = schema.get("additionalProperties", "properties" not in schema)
        listed = {key: listed.get(key, extra or True) for key in (*required, *listed) if listed.get(key) is not False}
        others = f"({regex(any_key)} & ~({' | '.join(map(text, listed))}))" if listed else regex(any_key)
        if not listed and extra is not False:
            return lark.rule(f"({member(None, others, extra, True)} ({member(None, others, extra, False)})*)?")
        if not listed or len(listed) > MAX_PROPERTIES:
            return self._ordered_members(listed, required, member)

        first, more = lark.new_name(), lark.new_name()
        complete = f" %if is_ones([0:{len(required)}])" if required else ""
        for name, is_first in (first, True), (more, False):
            options = [f'""{complete}']
            for bit, (key, inner) in enumerate(listed.items()):
                options.append(f"{member(key, others, inner, is_first)} {more}::set_bit({bit}) %if bit_clear({bit})")
            if extra is not False:
                options.append(f"{member(None, others, extra, is_first)} {more}::_")
            lark.add(f"{name}::_ : " + "\n    | ".join(options))
        return f"{first}::0x0"

    def _ordered_members(self, listed: dict[str, Any], required: list[str], member: Callable[..., str]) -> str:
        none_yet, after_one = '""', '""'  # The rest of the members, before and after the first that is written.
        for key, inner in reversed(listed.items()):
            skips = key not in required
            none_yet = self._lark.rule(f"{member(key, '', inner, True)} {after_one}", *[none_yet] * skips)
            after_one = self._lark.rule(f"{member(key, '', inner, False)} {after_one}", *[after_one] * skips)
        return none_yet

    def _object(self, schema: Schema, notation: Notation, brackets: str, colon: str, bare_keys: bool) -> str:
        lark = self._lark

        def member(key: str | None, others: str, inner: Any, is_first: bool) -> str:
            if key is None:
                name = others if bare_keys else f'"\\"" {others} "\\""'
            else:
                name = text(key) if bare_keys and re.fullmatch(BARE_KEY, key) else self._literal(key, notation)
            head = lark.terminal(regex(SPACE if is_first else r",\s*"), name, text(colon), regex(" ?"))
            return f"{head} {self._value(inner, notation)}"

        members = self._members(schema, BARE_KEY if bare_keys else r'[^"\\\x00-\x1f]+', member)
        return lark.rule(f"{text(brackets[0])} {members} {lark.terminal(regex(SPACE), text(brackets[1]))}")

    def _value(self, schema: Any, notation: Notation) -> str:
        if notation == JSON:
            return self._json(schema)
        key = json.dumps(schema)
        if key not in self._values:  # The name comes first, since a schema can hold itself.
            self._values[key] = self._lark.new_name()
            options = schemas.branches(schema, self._root)
            options = options if all(map(schemas.constraints, options)) else _ANY
            body = " | ".join(self._branch(option, notation) for option in options)
            self._lark.add(f"{self._values[key]}: {body}")
        return self._values[key]

    def _branch(self, schema: Schema, notation: Notation) -> str:
        """What the notation's own rules cannot enforce is written as JSON, which its reader takes too."""
        lark, kind, limits = self._lark, schema.get("type"), schemas.constraints(schema)
        if (values := _listed_values(schema)) is not None:
            return lark.terminal(" | ".join(self._literal(value, notation) for value in values))
        if schemas.is_plain_string(schema):
            return lark.terminal(_quoted_string(schema, notation))
        if kind == "object" and limits <= _OBJECT_KEYWORDS:
            return self._object(schema, notation, "{}", ":", notation.bare_keys)
        if kind == "array" and limits <= {"type", "items"} and not isinstance(schema.get("items"), list):
            item, comma = self._value(schema.get("items", {}), notation), lark.terminal(regex(r",\s*"))
            return f'"[" ({item} ({comma} {item})*)? "]"'
        return self._json(schema)

    def _literal(self, value: Any, notation: Notation) -> str:
        spellings = [json.dumps(value, ensure_ascii=False)]
        if notation != JSON and spellings[0] in _PYTHON_CONSTANTS:
            spellings.append(_PYTHON_CONSTANTS[spellings[0]])
        elif isinstance(value, str) and notation.raw_quote and notation.raw_quote not in value:
            spellings = [f"{notation.raw_quote}{value}{notation.raw_quote}"]
        elif isinstance(value, str) and "'" in notation.quotes:
            spellings.append("'" + spellings[0][1:-1].replace("'", "\\'") + "'")
        return f"({' | '.join(map(text, spellings))})"

    def _tagged(self, schema: Schema, tags: Tags) -> str:
        lark = self._lark
        close = f'"\\n"? {text(tags.close)}' if tags.has_newline else text(tags.close)

        def value(option: Schema) -> str:
            if (values := _listed_values(option)) is not None:
                spelled = (text(one) if isinstance(one, str) else self._literal(one, Notation("'")) for one in values)
                return lark.terminal(f"({' | '.join(spelled)})", close)
            return f"{self._json(option)} {lark.terminal(close)}"

        def member(key: str | None, others: str, inner: Any, _is_first: bool) -> str:
            # Were the newline after the key optional, a value that starts with one would be read a character short.
            after_key = regex(tags.after_key.removesuffix("?"))
            head = lark.terminal(regex(tags.before_key), others if key is None else text(key), after_key)
            options = schemas.branches(inner, self._root)
            free = list(filter(schemas.is_free_text, options))
            if not free:
                return f"{head} {lark.rule(*map(value, options))}"
            bounds = free[0] if len(options) == 1 else {}
            end = text("\n" + tags.close) if tags.has_newline and bounds.get("minLength") else close
            return f"{head} {lark.terminal(_raw_string(bounds, tags.close), end)}"

        return lark.rule(self._members(schema, TAGGED_KEY, member))


def _listed_values(schema: Schema) -> list[Any] | None:
    if schemas.choices(schema) is None and schema.get("type") in ("boolean", "null"):
        return [None] if schema["type"] == "null" else [True, False]
    return schemas.choices(schema)


def _repeats(schema: Schema) -> str:
    return f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"


def _raw_string(schema: Schema, close: str) -> str:
    return f"({lark_regex(f'(?s:.){_repeats(schema)}')} & ~(/(?s:.*)/ {text(close)} /(?s:.*)/))"


def _quoted_string(schema: Schema, notation: Notation) -> str:
    if quote := notation.raw_quote:
        return f"{text(quote)} {_raw_string(schema, quote)} {text(quote)}"
    escape = r"""\\["'\\/bfnrt]|\\u[0-9a-cA-CefEF][0-9a-fA-F]{3}"""
    strings = (rf"{quote}(?:[^{quote}\\]|{escape}){_repeats(schema)}{quote}" for quote in notation.quotes)
    return lark_regex("|".join(strings))
