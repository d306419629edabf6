"""Finds any of many stop strings in text that arrives in pieces (the Aho-Corasick automaton)."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

MAX_CHARACTERS = 200_000  # Of all the stop strings together.


class Stops:
    """A state stands for the longest end of the text so far that starts a stop string. The first state is 0."""

    def __init__(self, strings: tuple[str, ...]) -> None:
        if sum(map(len, strings)) > MAX_CHARACTERS:
            raise ValueError(f"the stop strings have more than {MAX_CHARACTERS:,} characters in all; give fewer")
        self.strings = frozenset(strings)
        self._children: list[dict[str, int]] = [{}]
        self._depth = [0]
        self._match = [0]  # The length of the longest stop string that ends here.
        for string in strings:
            state = 0
            for character in string:
                if character not in self._children[state]:
                    self._children[state][character] = len(self._children)
                    self._children.append({})
                    self._depth.append(self._depth[state] + 1)
                    self._match.append(0)
                state = self._children[state][character]
            self._match[state] = len(string)

        self._fallback = [0] * len(self._children)  # The state of the next longest such end.
        queue = deque(self._children[0].values())
        while queue:
            parent = queue.popleft()
            for character, state in self._children[parent].items():
                self._fallback[state] = self._step(self._fallback[parent], character)
                self._match[state] = self._match[state] or self._match[self._fallback[state]]
                queue.append(state)

    def __bool__(self) -> bool:
        return bool(self.strings)

    def _step(self, state: int, character: str) -> int:
        while state and character not in self._children[state]:
            state = self._fallback[state]
        return self._children[state].get(character, 0)

    def scan(self, state: int, text: str) -> tuple[int, int, int]:
        """The next state, how many of the last characters seen must not be shown, and the length of a stop or 0."""
        for index, character in enumerate(text):
            state = self._step(state, character)
            if self._match[state]:
                return state, self._match[state] + len(text) - index - 1, self._match[state]
        return state, self._depth[state], 0


class StopStream:
    """Ends one text at its first stop string."""

    def __init__(self, stops: Stops) -> None:
        self.found: str | None = None
        self._stops = stops
        self._state = 0
        self._held = ""  # Text that may turn out to start a stop string.

    def push(self, text: str) -> str:
        """The text that is now safe to show."""
        if not self._stops:
            return text
        if self.found:
            return ""
        self._state, hidden, length = self._stops.scan(self._state, text)
        text = self._held + text
        end = len(text) - hidden
        self.found = text[end : end + length] or None
        self._held = "" if self.found else text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


_shared = lru_cache(maxsize=4)(Stops)


def stops_for(strings: Sequence[str]) -> Stops:
    """The matcher for these strings. Calls that repeat them, as the rows of a batch file do, share one."""
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError("stop must hold only strings that are not empty; leave it out to have none")
    return _shared(tuple(strings))
