"""OpenAI's `/v1/completions`. The reply is the model's raw text."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, NamedTuple

from jaxllm.engine.model import Model
from jaxllm.engine.prompts import split_prompts
from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece
from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json
from jaxllm.serve.protocols.choices import (
    IMPOSSIBLE,
    ChoicesBody,
    ChoicesReply,
    ScoredToken,
    TopCount,
    joined_text,
    scored_tokens,
    spelled,
)
from jaxllm.serve.query import Query

DEFAULT_TOKENS = 16


class CompletionBody(ChoicesBody):
    NEUTRAL: ClassVar = ChoicesBody.NEUTRAL | {"suffix": "", "add_special_tokens": True, "reasoning_effort": "none"}

    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: TopCount | None = None
    echo: bool = False

    @cached_property
    def query(self) -> Query:
        scores_prompt = self.echo and self.logprobs is not None
        if scores_prompt and self.logprobs not in (0, 1):
            raise ApiError(400, "with echo, logprobs can only be 0 or 1; ask for fewer", "logprobs")
        prompts, _ = split_prompts(self.prompt)
        settings = {
            "max_new_tokens": self.budget(DEFAULT_TOKENS),
            "stop": self.stop or None,
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
        }
        # An empty list is refused as an empty prompt.
        return self.make_query(prompts or [[]], settings, self.response_format.setting(), self.n, scores_prompt)

    def reply(self, model: Model, requests: list[Request]) -> "CompletionReply":
        return CompletionReply(model, requests, self)


class LogprobsRow(NamedTuple):
    """One token's entries. The fields have the names of the reply's columns."""

    tokens: str
    token_logprobs: float | None
    top_logprobs: dict[str, float] | None
    text_offset: int


class CompletionReply(ChoicesReply):
    def __init__(self, model: Model, requests: list[Request], body: CompletionBody) -> None:
        super().__init__(model, requests, body, "cmpl-", "text_completion")
        texts = [prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt) for prompt in body.query.prompts]
        self._prompts = {request: texts[request.index // body.n] for request in requests}
        self._to_echo = set(requests if body.echo else ())
        self._offsets = {request: len(text) for request, text in self._prompts.items()}

    def choice(self, request: Request, pieces: list[Piece]) -> Json | None:
        echoes = request in self._to_echo
        self._to_echo.discard(request)
        text = (self._prompts[request] if echoes else "") + joined_text(pieces)
        logprobs = None
        if request.wants_logprobs:
            rows = [*(self._prompt_rows(request) if echoes else ()), *self._new_rows(request, pieces)]
            logprobs = {column: [getattr(row, column) for row in rows] for column in LogprobsRow._fields}
        reason = pieces[-1].finish_reason
        if not (text or reason or logprobs):
            return None
        return {"index": request.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _prompt_rows(self, request: Request) -> Iterator[LogprobsRow]:
        text = self._prompts[request].encode()
        byte_offset = offset = 0
        for token, score in zip(request.prompt, [None, *(request.scores or ())], strict=False):
            piece = self.tokenizer.piece(token)
            if score is None:
                yield LogprobsRow(spelled(piece), None, None, 0)
            else:
                best = [(score.best_id, score.best_logprob)] if request.top_logprobs else []
                yield self._row(ScoredToken(token, score.logprob, best), offset)
            # The text may lack a BOS, and the space that SentencePiece puts before a word.
            shown = next(part for part in (piece, piece.removeprefix(b" "), b"") if text.startswith(part, byte_offset))
            byte_offset += len(shown)
            offset += _characters(shown)

    def _new_rows(self, request: Request, pieces: list[Piece]) -> Iterator[LogprobsRow]:
        for scored in scored_tokens(pieces):
            yield self._row(scored, self._offsets[request])
            if scored.token not in self.tokenizer.special_ids:
                self._offsets[request] += _characters(self.tokenizer.piece(scored.token))

    def _row(self, scored: ScoredToken, offset: int) -> LogprobsRow:
        top: dict[str, float] = {}
        for token, logprob in [*scored.best, (scored.token, scored.logprob)]:
            # Of two ids with one spelling, the likelier stays.
            top.setdefault(spelled(self.tokenizer.piece(token)), max(logprob, IMPOSSIBLE))
        return LogprobsRow(spelled(self.tokenizer.piece(scored.token)), max(scored.logprob, IMPOSSIBLE), top, offset)


def _characters(piece: bytes) -> int:
    """How many start in these bytes."""
    return sum(byte >> 6 != 0b10 for byte in piece)
