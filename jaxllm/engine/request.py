"""One sequence's way through the scheduler."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from jaxllm.engine.results import Best, FinishReason, Generation, Piece
from jaxllm.sampling import Sampling
from jaxllm.sampling.bans import Bans
from jaxllm.text.grammar import Grammar
from jaxllm.text.stream import TextStream
from jaxllm.text.tools import ToolCallStream

NAN_LOGITS = "the model gave NaN logits; its weights are probably damaged, so fetch or save them again"


class Drafter(Protocol):
    def propose(self, request: "Request", room: int) -> list[int]: ...


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling  # One row, with its end tokens.
    budget: int
    index: int = 0
    wants_logprobs: bool = False
    top_logprobs: int = 0
    text: TextStream | None = None
    calls: ToolCallStream | None = None
    grammar: Grammar | None = None
    bans: Bans | None = None
    drafter: Drafter | None = None
    scored_from: int | None = None  # The first token of the prompt that is to be scored, if any. Never 0.
    streamed: bool = False  # Someone is waiting for the first piece.
    on_progress: Callable[[], None] | None = None  # Called by the thread that drives the scheduler.

    tokens: list[int] = field(default_factory=list)  # The prompt, then what has been generated.
    pieces: list[Piece] = field(default_factory=list)
    scores: list[tuple[float, bool, int, float]] = field(default_factory=list)  # As `score_targets` gives them.
    cached_tokens: int = 0
    finished: bool = False
    error: Exception | None = None

    def __post_init__(self) -> None:
        assert self.sampling.eos_ids is not None
        self.tokens = self.tokens or list(self.prompt)
        self.eos_ids = frozenset(self.sampling.eos_ids[0].tolist()) - {-1}

    @property
    def remaining(self) -> int:
        return self.budget - (len(self.tokens) - len(self.prompt))

    @property
    def generation(self) -> Generation:
        """The result of a finished request, or its error."""
        if self.error:
            raise self.error
        generation = self.pieces[-1].generation
        assert generation is not None
        return generation

    def accept(self, token: int, logprob: float, best: Best) -> None:
        if math.isnan(logprob):
            raise ValueError(NAN_LOGITS)
        ended = token in self.eos_ids
        if self.top_logprobs:  # The two are rounded apart, and clients compare them to tell a greedy token.
            best = [(other, logprob if other == token else value) for other, value in best]
        if self.grammar and not ended:
            self.grammar.advance(token)
        piece = self._piece(self.text and ("" if ended else self.text.push(token)), [token], [logprob], [best])
        self.tokens.append(token)
        if ended or (self.text and self.text.stopped):
            self.finish("stop", piece)
        elif self.remaining <= 0:
            self.finish("length", piece)
        else:
            self.pieces.append(piece)

    def finish(self, reason: FinishReason, last: Piece | None = None) -> None:
        last = last or self._piece(self.text and "", [], [], [])
        if self.text:
            rest = self._piece(self.text.flush(), [], [], [])
            held, calls = self.calls.flush() if self.calls else ("", [])
            last.text, last.tool_calls = f"{last.text}{rest.text}{held}", [*last.tool_calls, *rest.tool_calls, *calls]
            reason = "stop" if self.text.stopped else reason
        pieces = [*self.pieces, last]
        calls = [call for piece in pieces for call in piece.tool_calls]
        last.finish_reason = "tool_calls" if calls and reason == "stop" else reason
        low, high = self.sampling.seed[0].tolist()
        last.generation = Generation(
            text=self.text and "".join(piece.text or "" for piece in pieces),
            tokens=self.tokens[len(self.prompt) :],
            prompt_tokens=self.prompt,
            finish_reason=last.finish_reason,
            seed=low | high << 32,
            logprobs=[x for piece in pieces for x in piece.logprobs or ()] if self.wants_logprobs else None,
            top_logprobs=[x for piece in pieces for x in piece.top_logprobs or ()] if self.top_logprobs else None,
            cached_tokens=self.cached_tokens,
            tool_calls=calls,
        )
        self.pieces.append(last)
        self.finished = True

    def finish_scoring(self) -> None:
        """Called once the whole prompt is scored. A request with a budget goes on."""
        if any(math.isnan(score[0]) for score in self.scores):
            self.fail(ValueError(NAN_LOGITS))
        elif not self.budget and not self.finished:
            self.finish("length")

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.error, self.finished = error, True

    def cancel(self) -> None:
        """Safe from any thread. The slot is free for the next step."""
        self.fail(RuntimeError("the request was cancelled"))

    def _piece(self, text: str | None, tokens: list[int], logprobs: list[float], best: list[Best]) -> Piece:
        text, calls = self.calls.push(text) if self.calls and text else (text, [])
        top = [row[: self.top_logprobs] for row in best] if self.top_logprobs else None
        return Piece(text, tokens, self.index, logprobs if self.wants_logprobs else None, top, calls)
