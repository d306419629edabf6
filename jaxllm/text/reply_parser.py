"""The one parser of replies. It splits text into reasoning, the answer and calls, as a `ReplyFormat` describes them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxllm.text.arguments import Malformed, dumps, expect, read_arguments
from jaxllm.text.patterns import Cursor, Found, Pattern, Reading, pattern
from jaxllm.text.reply_formats import JSON, CallSyntax, ReplyFormat
from jaxllm.text.response_template import DescribedCalls
from jaxllm.text.tools import CallDelta, ToolCall, ToolChoice, new_call_id


@dataclass(slots=True)
class Parsed:
    """What a stretch of the reply added."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_deltas: list[CallDelta] = field(default_factory=list)


class Listener:
    """Is told where the parts of a reply start. This one asks nothing of them."""

    streams_calls = False  # A call that has opened is sure to be well formed, so its parts can be given out.
    owns_answer = False  # All of the answer is text, whatever markers it spells.
    keeps_spaces = False  # So is the white space that it starts with.

    def reasoning_opened(self) -> None:
        pass

    def reasoning_closed(self, rest: str) -> bool:
        """Whether the text that has arrived after the marker may stay."""
        return True

    def call_opened(self, text: str) -> bool:
        """Whether the text from the marker on, as far as it has arrived, may be a call."""
        return True

    def allows(self, call: ToolCall) -> bool:
        return True


class _Trimmed:
    """Holds white space back until more text follows it."""

    def __init__(self, drops_leading: bool) -> None:
        self.drops_leading = drops_leading
        self.is_empty = True
        self.spaces = ""

    def shown(self, text: str, holds: bool = True) -> str:
        text = self.spaces + text
        if self.is_empty and self.drops_leading:
            text = text.lstrip()
        shown = text.rstrip() if holds else text
        self.spaces = text[len(shown) :]
        self.is_empty = self.is_empty and not shown
        return shown


class ReplyParser:
    """Whatever is not a well-formed call to one of the tools stays text. A call inside reasoning is reasoning."""

    def __init__(self, format: ReplyFormat, choice: ToolChoice, listener: Listener, written: str = "") -> None:
        """`written` is the start of the reply, where the prompt holds one."""
        self.in_reasoning = False
        self.has_reasoned = False
        self.is_done = False  # It has the only call that was asked for.
        self._format, self._choice, self._listener = format, choice, Listener()
        self._tools = {tool.name: tool for tool in choice.tools}
        self._cursor = Cursor()
        self._out = Parsed()
        self._answer, self._thought = _Trimmed(drops_leading=False), _Trimmed(drops_leading=True)
        self._ends_with_call = False
        self._call_count = 0
        self._call_start = 0  # From where the text is given back if the call that is being read turns out to be none.
        self._readers: dict[Pattern, Callable[[Found], Reading[None]]] = {}
        self._anywhere: list[Pattern] = []  # The other markers count only at the start.
        self._add_markers()
        self.at_start = bool(self._readers)  # No text has come yet, or none since the last marker between messages.
        self._parser = self._parse()
        self.push(written)
        if not self._cursor.holds:
            self._cursor.drop_unread()
        self._answer.spaces = self._thought.spaces = ""
        self._listener = listener

    @property
    def is_undecided(self) -> bool:
        """Whether the last text may be the start of a marker, or of a call."""
        return self._cursor.holds or bool(self._cursor.unread)

    def push(self, text: str) -> Parsed:
        self._cursor.append(text)
        next(self._parser, None)
        parsed, self._out = self._out, Parsed()
        return parsed

    def finish(self, last_text: str = "", end_token: str = "") -> Parsed:
        """Gives whatever was held back. A `response_template` may count on seeing the end token."""
        end_token = end_token if self._format.start_anchor else ""
        self._cursor.has_ended = True
        parsed = self.push(last_text + end_token)
        parsed.text += "" if self._ends_with_call else self._answer.spaces
        parsed.text, parsed.reasoning = parsed.text.removesuffix(end_token), parsed.reasoning.removesuffix(end_token)
        return parsed

    def _add_markers(self) -> None:
        def add(source: str, read: Callable[[Found], Reading[None]], anywhere: bool = True) -> None:
            self._readers[pattern(source)] = read
            self._anywhere += [pattern(source)] if anywhere else []

        format = self._format
        if format.reasoning:
            # A model may well write about `<think>` in its answer.
            add(format.reasoning.open, self._read_reasoning, anywhere=bool(format.start_anchor))
            if not format.start_anchor:
                add(format.reasoning.close, self._skip, anywhere=False)
        if format.skipped:
            add(format.skipped, self._skip)
        if format.answer:
            add(format.answer.open, self._read_answer)
        for syntax in format.calls if self._tools else ():
            add(syntax.open, partial(self._read_calls, syntax), anywhere=not syntax.at_start)

    def _parse(self) -> Reading[None]:
        cursor = self._cursor
        while not self.is_done and (yield from cursor.peek()):
            if self.at_start:
                found = yield from cursor.accept(*self._readers)
            else:
                markers = [] if self._listener.owns_answer and not self._ends_with_call else self._anywhere
                found = yield from cursor.until(markers, self._write_outside)
            if found:
                yield from self._readers[found.pattern](found)
            elif self.at_start:
                self._write_outside(cursor.take(1))

    def _write_outside(self, text: str) -> None:
        self.at_start = self.at_start and text.isspace()
        if not self._format.answer:
            self._write_answer(text)

    def _write_answer(self, text: str) -> None:
        shown = self._answer.shown(text, holds=self.at_start or bool(self._tools) or bool(self._format.answer))
        self._ends_with_call = self._ends_with_call and not shown
        self._out.text += shown

    def _write_reasoning(self, text: str) -> None:
        self._out.reasoning += self._thought.shown(text)

    def _after_marker(self) -> None:
        if self._answer.is_empty:
            self._answer.spaces = ""
            self._answer.drops_leading = not self._listener.keeps_spaces

    def _skip(self, marker: Found) -> Reading[None]:
        self.at_start = True
        self._after_marker()
        yield from self._go_on(marker)

    def _go_on(self, marker: Found) -> Reading[None]:
        """A marker of no width would be found again at once."""
        if marker.start == marker.end and (yield from self._cursor.peek()):
            self._write_outside(self._cursor.take(1))

    def _read_answer(self, marker: Found) -> Reading[None]:
        assert self._format.answer
        self._after_marker()
        self.at_start = False
        closers = [] if self._listener.owns_answer else [pattern(self._format.answer.close)]
        closer = yield from self._cursor.until(closers, self._write_answer)
        self._answer.spaces = ""
        if closer and marker.start == marker.end:
            yield from self._go_on(closer)

    def _read_reasoning(self, marker: Found) -> Reading[None]:
        assert self._format.reasoning
        self.in_reasoning = self.has_reasoned = True
        self._listener.reasoning_opened()
        self._thought.spaces = "" if self._thought.is_empty else "\n"
        self._after_marker()
        closer = yield from self._cursor.until([pattern(self._format.reasoning.close)], self._write_reasoning)
        if closer:
            self.in_reasoning = False
            self._after_marker()
            if not self._listener.reasoning_closed(self._cursor.unread):
                self._cursor.drop_unread()
            if marker.start == marker.end:
                yield from self._go_on(closer)

    def _read_calls(self, syntax: CallSyntax | DescribedCalls, marker: Found) -> Reading[None]:
        cursor = self._cursor
        cursor.holds, self._call_start = True, marker.start
        try:
            if isinstance(syntax, CallSyntax):
                yield from self._read_call_block(syntax)
            else:
                yield from self._read_described_calls(syntax, marker)
            cursor.holds = False
        except Malformed:
            cursor.holds, cursor.position = False, self._call_start
            if self._call_start == marker.start:  # Its marker is text, and what follows is read again.
                self._write_outside(cursor.take(max(marker.end - marker.start, 1)))

    def _read_call_block(self, syntax: CallSyntax) -> Reading[None]:
        if syntax.open:
            self._announce_call()
        yield from self._read_call(syntax)
        while not self.is_done and not (syntax.close and (yield from self._cursor.accept(pattern(syntax.close)))):
            if syntax.separator is None:
                return
            yield from expect(self._cursor, syntax.separator)
            yield from self._read_call(syntax)

    def _announce_call(self) -> None:
        if not self._listener.call_opened(self._cursor.text[self._call_start :]):
            raise Malformed

    def _read_call(self, syntax: CallSyntax) -> Reading[None]:
        names = "|".join(map(re.escape, sorted(self._tools, key=len, reverse=True)))
        head = yield from self._cursor.accept(pattern(f"{syntax.before_name}(?P<name>{names}){syntax.after_name}"))
        if not head:
            yield from self._read_unusual_call(syntax)
            return
        if not syntax.open:  # Without a marker, only the name of a tool tells a call from other JSON.
            self._announce_call()
        name, call_id, parts = head.groups["name"], new_call_id(), []
        is_streamed = self._listener.streams_calls

        def write(text: str) -> None:
            parts.append(text)
            if is_streamed:
                self._add_delta(text)

        if is_streamed:
            self._open_delta(call_id, name)
        yield from read_arguments(self._cursor, syntax.arguments, self._tools[name].parameters, write)
        yield from expect(self._cursor, syntax.after_arguments)
        if not is_streamed:
            self._open_delta(call_id, name)
            self._add_delta("".join(parts))
        self._add_call(ToolCall(name, json.loads("".join(parts)), call_id))

    def _read_unusual_call(self, syntax: CallSyntax) -> Reading[None]:
        """An object whose keys come in another order, or that has no arguments."""
        if not syntax.is_object or (self._listener.streams_calls and not syntax.open):
            raise Malformed
        parts: list[str] = []
        yield from read_arguments(self._cursor, JSON, {}, parts.append)
        call = json.loads("".join(parts))
        nothing = {} if syntax.open and len(call) == 1 else None
        self._add_whole_calls([(call.get("name"), call.get("arguments", call.get("parameters", nothing)))])

    def _read_described_calls(self, syntax: DescribedCalls, marker: Found) -> Reading[None]:
        parts: list[str] = []
        closer = yield from self._cursor.until([pattern(syntax.close)], parts.append)
        if not closer and not syntax.delimits_itself:
            raise Malformed
        captures = marker.groups | (closer.groups if closer else {})
        self._add_whole_calls(syntax.calls("".join(parts), captures, self._tools))

    def _add_whole_calls(self, found: list[tuple[Any, Any]]) -> None:
        if not all(isinstance(name, str) and name in self._tools and isinstance(value, dict) for name, value in found):
            raise Malformed
        calls = [(ToolCall(name, arguments), dumps(arguments)) for name, arguments in found]
        if not calls or not all(self._listener.allows(call) for call, _ in calls):
            raise Malformed
        for call, arguments in calls[: 1 if self._choice.is_single else None]:
            self._open_delta(call.id, call.name)
            self._add_delta(arguments)
            self._add_call(call)

    def _open_delta(self, call_id: str, name: str) -> None:
        self._out.call_deltas.append(CallDelta(self._call_count, call_id, name, ""))
        self._call_count += 1

    def _add_delta(self, text: str) -> None:
        deltas = self._out.call_deltas
        last = deltas.pop() if deltas else CallDelta(self._call_count - 1, None, None, "")
        deltas.append(CallDelta(last.index, last.id, last.name, last.arguments + text))

    def _add_call(self, call: ToolCall) -> None:
        self._out.calls.append(call)
        self._call_start = self._cursor.position
        self._answer.spaces = ""
        self._after_marker()
        self._ends_with_call = True
        self.at_start = False
        self.is_done = self._choice.is_single
