"""Finds tool calls in a reply as it streams.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": ...}</tool_call>` anywhere. Llama 3 writes
`{"name": ..., "parameters": ...}` as the whole reply, or after `<|python_tag|>`.
"""

import json
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxllm.text.messages import Tools

_OPEN, _CLOSE, _PYTHON = "<tool_call>", "</tool_call>", "<|python_tag|>"
MARKERS = (_OPEN, _CLOSE, _PYTHON)  # Special tokens in some tokenizers: pass them to `TextStream` as `keep`.
MAX_DEPTH = 32  # A call that nests deeper stays text.

T = TypeVar("T")
Reading = Generator[None, str, T]  # Is sent characters until it has a result; "" is the end of the reply.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class ToolCallStream:
    """Splits text into calls and the rest. Whatever is not a well-formed call to one of `tools` stays text.

    The parser sees one character at a time, so it cannot matter how the text was cut into pieces.
    """

    def __init__(self, tools: Tools) -> None:
        self._names = {_name(tool) for tool in tools}
        self._text: list[str] = []
        self._calls: list[ToolCall] = []
        self._held: list[str] = []  # Read, but not yet known to be text or a call.
        self._next: str | None = None
        self._parser = self._reply()
        next(self._parser)

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """The plain text that is now safe to show, and the calls that are now complete."""
        for character in text:
            self._parser.send(character)
        result = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return result

    def flush(self) -> tuple[str, list[ToolCall]]:
        """Whatever was held back. Call it when the reply ends."""
        self._parser.send("")
        return self.push("")

    def _reply(self) -> Reading[None]:
        call, at_start = None, True
        while True:
            may_be_bare = at_start or call is not None
            while may_be_bare and ((character := (yield from self._peek())).isspace() or (call and character == ";")):
                self._take()
            character = yield from self._peek()
            at_start = not character
            if not character:
                self._next = None
                if call:  # Only separators follow the last call.
                    self._held.clear()
                call = None
            elif character == "<":
                call = yield from self._tagged_call()
            elif character == "{" and may_be_bare:
                call = yield from self._call(tagged=False)
            else:
                call = None
                self._take()
            if call:
                self._calls.append(call)
            else:
                self._text += self._held
            self._held.clear()

    def _tagged_call(self) -> Reading[ToolCall | None]:
        tag = yield from self._tag(_OPEN, _PYTHON)
        if tag is None:
            return None
        yield from self._spaces()
        call = yield from self._call(tagged=True)
        if call and tag == _OPEN:
            yield from self._spaces()
            # A reply may end without closing its last call.
            if (yield from self._peek()) and not (yield from self._tag(_CLOSE)):
                return None
        return call

    def _call(self, tagged: bool) -> Reading[ToolCall | None]:
        start = len(self._held)
        if not (yield from self._object()):
            return None
        try:
            call = json.loads("".join(self._held[start:]))
            json.dumps(call, allow_nan=False, ensure_ascii=False).encode()  # No NaN and no lone surrogate.
        except ValueError:
            return None
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {} if tagged and len(call) == 1 else None))
        is_call = isinstance(name, str) and name in self._names and isinstance(arguments, dict)
        return ToolCall(name, arguments) if is_call else None

    def _object(self) -> Reading[bool]:
        """Reads up to the brace that closes a JSON object. Gives up where it plainly is none, such as at a tag."""
        if (yield from self._peek()) != "{":
            return False
        depth, quoted, escaped = 0, False, False
        while (character := (yield from self._peek())) and character != ("\n" if quoted else "<"):
            self._take()
            if quoted:
                quoted, escaped = escaped or character != '"', not escaped and character == "\\"
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "}]")
                if not 0 < depth <= MAX_DEPTH:
                    return depth == 0
        return False

    def _tag(self, *tags: str) -> Reading[str | None]:
        """Reads as far as the text matches one of the tags."""
        seen = ""
        while seen not in tags:
            character = yield from self._peek()
            seen += character
            if not character or not any(tag.startswith(seen) for tag in tags):
                return None
            self._take()
        return seen

    def _spaces(self) -> Reading[None]:
        while (yield from self._peek()).isspace():
            self._take()

    def _peek(self) -> Reading[str]:
        if self._next is None:
            self._next = yield
        return self._next

    def _take(self) -> None:
        self._held.append(self._next or "")
        self._next = None


def _name(tool: Mapping[str, Any]) -> str:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError('a tool has no name; write it as {"type": "function", "function": {"name": ...}}')
    return function["name"]
