"""Regular expressions over text that is still arriving, and a cursor that waits until they are decided.

A reader of such text is a generator, which yields whenever it needs more. Its result never depends on where the text
was cut into pieces.
"""

import itertools
import re
from collections.abc import Callable, Generator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

MORE = "\ud800"  # Stands for the text that has not arrived. No decoded text holds a lone surrogate.
LOOKBEHIND = 32  # Characters that are kept before the cursor.

_PARTS = re.compile(
    r"""(?P<end>\$|\\Z)
      | (?P<structure>\(\?(?:P<\w+>|<?[=!]|[a-z-]*[:)]|>)|[()|*+?^]|\{\d*,?\d*\}|\\[AbB])
      | \[\^?\]?(?:\\.|[^\]\\])*\] | \\x.. | \\u.... | \\U........ | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_LOOKS_AHEAD = re.compile(r"\(\?(?:[=!]|P=)|\\[1-9]")


class Found(NamedTuple):
    pattern: "Pattern"
    start: int
    end: int
    is_decided: bool  # No text that follows can change it.
    match: re.Match[str]

    @property
    def groups(self) -> dict[str, str]:
        named = self.match.groupdict().items()
        return {name.rpartition("_")[0]: text for name, text in named if text is not None}


class Pattern:
    """A regular expression in which `.` matches a newline too, and several groups may have one name."""

    def __init__(self, source: str) -> None:
        self.source = source
        numbers = itertools.count()
        self.whole = re.compile(re.sub(r"\(\?P<(\w+)>", lambda m: f"(?P<{m[1]}_{next(numbers)}>", source), re.DOTALL)

    @cached_property
    def _partial(self) -> re.Pattern[str]:
        """Each character of the pattern may also be `MORE`, and past that everything matches."""
        if _LOOKS_AHEAD.search(self.whole.pattern):  # What it looks at leaves no trace, so it waits for the end.
            return re.compile(".*", re.DOTALL)

        def widened(part: re.Match[str]) -> str:
            if part["end"]:
                return rf"(?:\n?{MORE}|\Z)"
            return part["structure"] or rf"(?:{part[0]}|{MORE}|\Z)"

        return re.compile(_PARTS.sub(widened, self.whole.pattern), re.DOTALL)

    def find(self, text: str, start: int = 0, is_whole: bool = False, anchored: bool = False) -> Found | None:
        """The first match, or the first place where one may still come about."""
        regex, subject = (self.whole, text) if is_whole else (self._partial, text + MORE)
        match = regex.match(subject, start) if anchored else regex.search(subject, start)
        return match and Found(self, match.start(), match.end(), match.end() <= len(text), match)


pattern = lru_cache(maxsize=512)(Pattern)


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False
        self.holds = False  # While set, nothing is forgotten, so a reader can go back to an earlier position.

    def append(self, text: str) -> None:
        forgotten = 0 if self.holds else max(self.position - LOOKBEHIND, 0)
        self.text = self.text[forgotten:] + text
        self.position -= forgotten

    @property
    def unread(self) -> str:
        return self.text[self.position :]

    def drop_unread(self) -> None:
        self.text = self.text[: self.position]

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def take(self, count: int) -> str:
        self.position += count
        return self.text[self.position - count : self.position]

    def accept(self, *patterns: Pattern) -> Reading[Found | None]:
        """Reads past the longest of the patterns that match here, if one does."""
        while (found := self._first(patterns, anchored=True)) and not found.is_decided:
            yield
        if found:
            self.position = found.end
        return found

    def until(self, patterns: Sequence[Pattern], write: Callable[[str], object]) -> Reading[Found | None]:
        """Reads past the first match, and writes the text before it as soon as that is known to be no part of it."""
        while True:
            found = self._first(patterns, anchored=False)
            if (end := found.start if found else len(self.text)) > self.position:
                write(self.take(end - self.position))
            if found and found.is_decided:
                self.position = found.end
                return found
            if self.has_ended:
                return None
            yield

    def _first(self, patterns: Sequence[Pattern], anchored: bool) -> Found | None:
        """One that is undecided reaches past the text, so it is the longest of those that start together."""
        finds = (one.find(self.text, self.position, self.has_ended, anchored) for one in patterns)
        return min(filter(None, finds), key=lambda found: (found.start, -found.end), default=None)
