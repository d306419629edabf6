"""Turns a reply's tokens into text, one at a time, and ends it at a stop string."""

import codecs
from collections.abc import Collection, Sequence

from jaxllm.text.stops import Stops
from jaxllm.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_NO_STOPS = Stops(())


class TextStream:
    """The text that tokens add to a prompt. A token costs the same however long the prompt and the reply are.

    After an empty prompt, or one that ends with a special token, the reply is a text of its own and loses
    SentencePiece's leading space as it does in `decode`. Pass no prompt tokens to get that for every chat reply.
    Special tokens have no text, except those that `keep` or `stops` spell out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_tokens: Sequence[int],
        stops: Stops = _NO_STOPS,
        keep: Collection[str] = (),
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._keep = keep
        self._stops = stops
        self._state = 0
        self._held = ""  # Text that may turn out to start a stop string.
        self._utf8 = _Utf8Decoder(errors="replace")
        tail = [int(token) for token in prompt_tokens[-3:]]
        self._at_start = not tail or tail[-1] in tokenizer.special_ids
        self._utf8.decode(b"".join(map(tokenizer.piece, tail)))  # The prompt may end inside a character.

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        if self.stopped:
            return ""
        piece = self._tokenizer.piece(token)
        if token in self._tokenizer.special_ids:
            marker = piece.decode(errors="replace")
            if marker not in self._keep and marker not in self._stops.strings:
                return ""
        if self._at_start and piece:
            self._at_start = False
            alone = self._tokenizer.decode([token], skip_special_tokens=False)
            piece = piece if "\ufffd" in alone else alone.encode()
        return self._release(self._utf8.decode(piece))

    def flush(self) -> str:
        """Whatever was held back. Call it when the reply ends."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._state, self._held = 0, ""
        return text

    def _release(self, text: str) -> str:
        if not self._stops:
            return text
        self._state, hidden, self.stopped = self._stops.scan(self._state, text)
        text = self._held + text
        end = len(text) - hidden
        self._held = "" if self.stopped else text[end:]
        return text[:end]
