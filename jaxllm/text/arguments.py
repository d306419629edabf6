"""Reads a call's arguments in a model's own notation, and writes them out as JSON while they arrive."""

import json
import re
from collections.abc import Callable
from typing import Any

from jaxllm.text import schemas
from jaxllm.text.patterns import Cursor, Found, Reading, pattern
from jaxllm.text.reply_formats import JSON, Notation, Tags

MAX_DEPTH = 32  # A call that nests deeper stays text.
BARE_KEY = r"[^\s\x00-\x1f\"'<>=:,(){}\[\]]+"
TAGGED_KEY = r'[^\n"<>]+'

Write = Callable[[str], object]

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_UNICODE_ESCAPE = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}"
_ENDS_IN_STRING = re.compile(r"""(?=[\[{"])(?:[^"']|"(?:[^"\\]|\\.)*"|'[^']*')*+"(?:[^"\\]|\\.)*\\?""", re.DOTALL)
_TYPE_NAMES = {type(None): ("null",), bool: ("boolean",), int: ("integer", "number"), float: ("integer", "number")}
_TYPE_NAMES |= {list: ("array",), dict: ("object",), str: ("string",)}


class Malformed(ValueError):
    """What looked like a call is none."""


def dumps(value: Any) -> str:
    """Raises `Malformed` for NaN, infinity and lone surrogates, which a client could not read."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except ValueError as error:
        raise Malformed from error
    return text


def expect(cursor: Cursor, source: str) -> Reading[Found]:
    found = yield from cursor.accept(pattern(source))
    if not found:
        raise Malformed
    return found


def read_arguments(cursor: Cursor, style: Notation | Tags, parameters: schemas.Schema, write: Write) -> Reading[None]:
    if isinstance(style, Tags):
        yield from _read_tags(cursor, style, parameters, write)
    elif style.keywords:
        yield from expect(cursor, r"\(")
        yield from _Values(cursor, style, write).members(r"\)", "=", bare_keys=True, depth=1)
    else:
        yield from expect(cursor, r"\s*\{")
        yield from _Values(cursor, style, write).members(r"\}", ":", style.bare_keys, depth=1)


def read_whole(text: str, read: Callable[[Cursor, Write], Reading[None]]) -> Any:
    """The value that `read` finds in a text, of which it must leave nothing."""
    cursor, parts = Cursor(), []
    cursor.append(text.strip())
    cursor.has_ended = True
    next(read(cursor, parts.append), None)
    if cursor.unread:
        raise Malformed
    return json.loads("".join(parts))


def parse_value(text: str, notation: Notation) -> Any:
    return read_whole(text, lambda cursor, write: _Values(cursor, notation, write).value(0))


def typed(text: str, options: list[schemas.Schema]) -> Any:
    """The value that a text without quotes stands for, where it has to follow one of these schemas."""
    listed = [value for option in options for value in schemas.choices(option) or ()]
    if text in listed:
        return text
    try:
        value = parse_value(text, Notation(quotes="\"'"))
    except Malformed:
        return text
    kinds = [option.get("type") for option in options if not schemas.is_plain_string(option)]
    is_wanted = value in listed or any(kind is None or kind in _TYPE_NAMES[type(value)] for kind in kinds)
    return value if is_wanted else text


def _read_tags(cursor: Cursor, tags: Tags, parameters: schemas.Schema, write: Write) -> Reading[None]:
    key_pattern = pattern(f"{tags.before_key}(?P<key>{TAGGED_KEY}){tags.after_key}")
    close = [pattern((r"\n?" if tags.has_newline else "") + re.escape(tags.close))]
    write("{")
    comma = ""
    while found := (yield from cursor.accept(key_pattern)):
        key = found.groups["key"]
        write(f"{comma}{dumps(key)}: ")
        comma = ", "
        options = schemas.parameter(parameters, key)
        if all(map(schemas.is_plain_string, options)):
            write('"')
            is_closed = yield from cursor.until(close, lambda text: write(dumps(text)[1:-1]))
            rest = '"'
        else:
            parts: list[str] = []
            is_json = not any(map(schemas.is_free_text, options))
            while is_closed := (yield from cursor.until(close, parts.append)):
                if not (is_json and _ENDS_IN_STRING.fullmatch("".join(parts))):
                    break
                parts.append(is_closed.match[0])
            value = typed("".join(parts), options)
            if isinstance(value, str) and all(option.get("type") not in ("string", None) for option in options):
                raise Malformed
            rest = dumps(value)
        if not is_closed:
            raise Malformed
        write(rest)
    write("}")


class _Values:
    def __init__(self, cursor: Cursor, notation: Notation, write: Write) -> None:
        self._cursor, self._notation, self._write = cursor, notation, write
        self._quote = "|".join(re.escape(quote) for quote in (*notation.quotes, notation.raw_quote) if quote)

    def value(self, depth: int) -> Reading[None]:
        constants = "true|false|null" if self._notation == JSON else "|".join(_CONSTANTS)
        found = yield from expect(self._cursor, rf"\s*(?P<start>[\[{{]|{self._quote}|{_NUMBER}|{constants})")
        start = found.groups["start"]
        if start in "[{" and depth >= MAX_DEPTH:
            raise Malformed
        if start == "{":
            yield from self.members(r"\}", ":", self._notation.bare_keys, depth + 1)
        elif start == "[":
            yield from self._items(r"\]", "[]", lambda: self.value(depth + 1))
        elif start in _CONSTANTS:
            self._write(dumps(_CONSTANTS[start]))
        elif start[-1].isdigit():
            self._write(dumps(_loads(start)))
        else:
            yield from self._string(start)

    def members(self, close: str, colon: str, bare_keys: bool, depth: int) -> Reading[None]:
        def member() -> Reading[None]:
            bare = f"|(?P<bare>{BARE_KEY})" if bare_keys else ""
            key = (yield from expect(self._cursor, rf"\s*(?:(?P<quote>{self._quote}){bare})")).groups
            if "bare" in key:
                self._write(dumps(key["bare"]))
            else:
                yield from self._string(key["quote"])
            yield from expect(self._cursor, rf"\s*{colon}")
            self._write(": ")
            yield from self.value(depth)

        yield from self._items(close, "{}", member)

    def _items(self, close: str, brackets: str, read_item: Callable[[], Reading[None]]) -> Reading[None]:
        self._write(brackets[0])
        is_first = True
        while not (yield from self._cursor.accept(pattern(rf"\s*{close}"))):
            if not is_first:
                yield from expect(self._cursor, r"\s*,")
                self._write(", ")
            is_first = False
            yield from read_item()
        self._write(brackets[1])

    def _string(self, quote: str) -> Reading[None]:
        def write_text(text: str) -> None:
            self._write(dumps(text)[1:-1])

        stops = [pattern(re.escape(quote))]
        if quote != self._notation.raw_quote:
            stops.append(pattern(rf"\\(?:{_UNICODE_ESCAPE}|.)" + (r"|\n" if self._notation == JSON else "")))
        self._write('"')
        while (found := (yield from self._cursor.until(stops, write_text))) and found.match[0] != quote:
            write_text(self._unescaped(found.match[0]))
        if not found:
            raise Malformed
        self._write('"')

    def _unescaped(self, escape: str) -> str:
        if self._notation == JSON or len(escape) > 2 or escape[1] in '"\\/bfnrt':
            return _loads(f'"{escape}"')
        return "'" if escape == "\\'" else escape


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Malformed from error
