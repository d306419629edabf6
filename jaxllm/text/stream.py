"""Turns a reply's tokens into text, one at a time."""

import codecs
from collections.abc import Collection, Sequence

from jaxllm.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """The text that tokens add to a prompt. A token costs the same however long the prompt and the reply are.

    After an empty prompt, or one that ends with a special token, the reply is a text of its own and loses
    SentencePiece's leading space as it does in `decode`. Pass no prompt tokens to get that for every chat reply.
    Special tokens have no text, except those in `keep`.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_tokens: Sequence[int], keep: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._keep = keep
        self._utf8 = _Utf8Decoder(errors="replace")
        tail = [int(token) for token in prompt_tokens[-3:]]
        self._at_start = not tail or tail[-1] in tokenizer.special_ids
        self._utf8.decode(b"".join(map(tokenizer.piece, tail)))  # The prompt may end inside a character.

    def push(self, token: int) -> str:
        """The characters that are now whole."""
        if token in self._tokenizer.special_ids and token not in self._keep:
            return ""
        piece = self._tokenizer.piece(token)
        if self._at_start and piece:
            self._at_start = False
            alone = self._tokenizer.decode([token], skip_special_tokens=False)
            piece = piece if "\ufffd" in alone else alone.encode()
        return self._utf8.decode(piece)

    def flush(self) -> str:
        """Stands for a character that the reply ended in the middle of."""
        return self._utf8.decode(b"", final=True)
