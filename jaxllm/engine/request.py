"""One result in the making: its settings, and the text that its tokens become."""

import contextlib
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jaxllm.engine.results import Best, FinishReason, Generation, Piece
from jaxllm.engine.sequence import TokenScore
from jaxllm.sampling import Sampling
from jaxllm.sampling.bans import Bans
from jaxllm.text.grammar import TokenMask
from jaxllm.text.reply import Reply
from jaxllm.text.reply_parser import Parsed
from kernels_pallas.scores import has_penalty

if TYPE_CHECKING:
    from jaxllm.engine.beams import Search

MAX_TOP_LOGPROBS = 20
NEVER = 2**31 - 1  # As `min_new_tokens`.
ALL_ALLOWED = 2**32 - 1  # A word of the sampler's mask.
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
    reply: Reply | None = None  # None without a tokenizer, and once it is finished.
    answer_budget: float = math.inf  # A second budget, for the tokens that are not reasoning.
    bans: Bans | None = None
    drafter: Drafter | None = None
    messages_end: int | None = None  # The tokens of the prompt that a chat's next turn will start with too.
    search: "Search | None" = None
    scored_from: int | None = None  # The first token of the prompt that is to be scored, if any. Never 0.
    owner: str | None = None  # Prefixes are shared only between requests of one owner.
    streamed: bool = False  # Someone is waiting for the first piece.
    on_progress: Callable[[], None] | None = None  # Called on the engine's thread.

    tokens: list[int] = field(default_factory=list)  # The prompt, then what has been generated.
    pieces: list[Piece] = field(default_factory=list)
    scores: list[TokenScore] | None = None  # Once the whole prompt is scored.
    cached_tokens: int = 0
    finished: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        assert self.sampling.eos_ids is not None
        self.tokens = self.tokens or list(self.prompt)
        self.eos_ids = frozenset(self.sampling.eos_ids[0].tolist()) - {-1}
        penalties = self.sampling.repetition_penalty, self.sampling.presence_penalty, self.sampling.frequency_penalty
        self.is_penalized = bool(has_penalty(*penalties).any())
        self.is_biased = bool(self.sampling.bias_ids[0, 0] >= 0)

    @property
    def is_constrained(self) -> bool:
        """Whether the host says before each token which ids may come next."""
        return bool(self.bans or (self.reply and self.reply.has_mask))

    @property
    def max_draws(self) -> float:
        """How many tokens may be sampled before the host sees them, if none of them is among the `pause_tokens`."""
        return 1 if self.bans else self.reply.free_tokens if self.reply else math.inf

    @property
    def pause_tokens(self) -> TokenMask | None:
        """The host has to see one of these at once, since the next token may need a mask."""
        return self.reply.pause_tokens if self.reply and not self.bans else None

    @property
    def min_new_tokens(self) -> int:
        if self.reply and self.reply.must_go_on:
            return NEVER
        return 0 if self.reply and self.reply.has_mask else int(self.sampling.min_new_tokens[0])

    def allowed_after(self, tokens: list[int], vocab: int) -> TokenMask:
        allowed = np.full(-(-vocab // 32), ALL_ALLOWED, np.uint32)
        if self.reply:
            self.reply.fill(allowed)
        if self.bans:
            self.bans.mask(allowed, tokens, len(self.prompt))
        return allowed

    @property
    def remaining(self) -> float:
        reasoning_tokens = self.reply.reasoning_tokens if self.reply else 0
        return min(self.budget, self.answer_budget + reasoning_tokens) - (len(self.tokens) - len(self.prompt))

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
        parsed = self.reply.push(token) if self.reply and not ended else Parsed()
        piece = self._piece(parsed, [token], [logprob], [best])
        self.tokens.append(token)
        if ended or (self.reply and self.reply.has_ended):
            self.finish("stop", piece)
        elif self.remaining <= 0:
            self.finish("length", piece)
        else:
            self.pieces.append(piece)

    def finish(self, reason: FinishReason, last: Piece | None = None) -> None:
        last, reply = last or self._piece(Parsed(), [], [], []), self.reply
        if reply:
            rest = reply.finish(next((token for token in last.tokens if token in self.eos_ids), None))
            last.text = f"{last.text}{rest.text}"
            last.reasoning = f"{last.reasoning or ''}{rest.reasoning}" or None
            last.tool_calls += rest.calls
            last.call_deltas += rest.call_deltas
            reason = "stop" if reply.stop_string else reason
        pieces = [*self.pieces, last]
        calls = [call for piece in pieces for call in piece.tool_calls]
        last.finish_reason = "tool_calls" if calls and reason == "stop" else reason
        low, high = self.sampling.seed[0].tolist()
        last.generation = Generation(
            text=reply and "".join(piece.text or "" for piece in pieces),
            tokens=self.tokens[len(self.prompt) :],
            prompt_tokens=self.prompt,
            finish_reason=last.finish_reason,
            seed=low | high << 32,
            logprobs=[x for piece in pieces for x in piece.logprobs or ()] if self.wants_logprobs else None,
            top_logprobs=[x for piece in pieces for x in piece.top_logprobs or ()] if self.top_logprobs else None,
            cached_tokens=self.cached_tokens,
            tool_calls=calls,
            reasoning="".join(piece.reasoning or "" for piece in pieces) or None,
            reasoning_tokens=reply.reasoning_tokens if reply else 0,
            stop_string=reply and reply.stop_string,
        )
        self.pieces.append(last)
        self.reply = None  # Its grammars can be large, and the result may be kept for long.
        self.finished = True

    def accept_scores(self, scores: list[TokenScore]) -> None:
        """A request with a budget then goes on."""
        if any(math.isnan(score.logprob) for score in scores):
            raise ValueError(NAN_LOGITS)
        self.scores = scores
        if not self.budget:
            self.finish("length")

    def fail(self, error: BaseException) -> None:
        for request in self.search.requests if self.search and not self.finished else [self]:
            if not request.finished:
                request.error = error
                request.finished = True

    def cancel(self) -> None:
        """Safe from any thread. Its pages are free for the next step."""
        self.fail(RuntimeError("the request was cancelled"))

    @contextlib.contextmanager
    def owning_faults(self) -> Generator[None, None, None]:
        """For work that is this request's alone, so that a fault in it fails no other."""
        try:
            yield
        except BaseException as error:  # A panic in a library is no Exception.
            self.fail(error)

    def report_progress(self) -> None:
        if self.on_progress:
            self.on_progress()

    def _piece(self, parsed: Parsed, tokens: list[int], logprobs: list[float], best: list[Best]) -> Piece:
        return Piece(
            text=parsed.text if self.reply else None,
            tokens=tokens,
            index=self.index,
            logprobs=logprobs if self.wants_logprobs else None,
            top_logprobs=[row[: self.top_logprobs] for row in best] if self.top_logprobs else None,
            tool_calls=parsed.calls,
            reasoning=parsed.reasoning or None,
            call_deltas=parsed.call_deltas,
        )
