"""Guesses at the next tokens, for speculative decoding. A wrong guess costs time and never changes a token."""

import itertools

from jaxllm.engine.engine import Engine
from jaxllm.engine.request import Request
from jaxllm.engine.sequence import shared_length
from jaxllm.engine.step import MAX_DRAWS

NGRAM = 3


class Drafts:
    """Lengthens drafts while they are accepted, and shortens them while they are not."""

    def __init__(self) -> None:
        self._length = 4
        self._last: tuple[int, list[int]] = (0, [])

    def propose(self, request: Request, room: int) -> list[int]:
        start, draft = self._last
        if draft:
            accepted = shared_length(draft, request.tokens[start:])
            longer, shorter = min(2 * self._length, MAX_DRAWS - 1), (self._length + accepted + 1) // 2
            self._length = longer if accepted == len(draft) else shorter
        length = min(self._length, room)
        self._last = len(request.tokens), self._guess(request, length) if length > 0 else []
        return self._last[1]

    def _guess(self, request: Request, length: int) -> list[int]:
        raise NotImplementedError


class NgramDrafts(Drafts):
    """What followed the last few tokens when they came before."""

    def __init__(self) -> None:
        super().__init__()
        self._ends: dict[tuple[int, ...], list[int]] = {}
        self._indexed = NGRAM

    def _guess(self, request: Request, length: int) -> list[int]:
        tokens = request.tokens
        for end in range(self._indexed, len(tokens)):
            self._ends.setdefault(tuple(tokens[end - NGRAM : end]), []).append(end)
        self._indexed = max(len(tokens), NGRAM)

        def match(end: int) -> int:
            most = min(end, MAX_DRAWS)
            return next((back for back in range(most) if tokens[end - 1 - back] != tokens[-1 - back]), most)

        latest = self._ends.get(tuple(tokens[-NGRAM:]), [])[-8:]
        matched, end = max(((match(end), end) for end in latest), default=(0, 0))
        # A short match is often chance, so it earns only a short draft. One that reaches the end repeats itself.
        return [tokens[end + index % (len(tokens) - end)] for index in range(min(length, 2 * (matched - NGRAM) + 1))]


class ModelDrafts(Drafts):
    """A smaller model's continuation. It draws with the same noise, so it agrees as often as it can."""

    def __init__(self, engine: Engine, vocab: int) -> None:
        """`vocab` is the larger model's. Either may have more spare rows than the other."""
        super().__init__()
        self._engine, self._vocab = engine, vocab

    def _guess(self, request: Request, length: int) -> list[int]:
        known = len(request.tokens)
        if known + length > self._engine.max_computed or max(request.tokens) >= self._engine.params.config.vocab:
            return []
        drawn = known - len(request.prompt)
        draft = Request(
            request.prompt, request.sampling, drawn + length, tokens=list(request.tokens), owner=request.owner
        )
        self._engine.submit([draft])
        self._engine.run_until(lambda: draft.finished)
        return list(itertools.takewhile(lambda token: token < self._vocab, draft.generation.tokens[drawn:]))
