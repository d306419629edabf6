"""What generating and scoring give back."""

from dataclasses import dataclass, field
from typing import Literal

from jaxllm.text.tools import CallDelta, ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
Best = list[tuple[int, float]]  # The likeliest ids with their log-probabilities, best first.


@dataclass(frozen=True, repr=False)
class Generation:
    text: str | None  # The answer, without the end token or the stop string. None if there is no tokenizer.
    tokens: list[int]
    prompt_tokens: list[int]
    finish_reason: FinishReason
    seed: int = field(compare=False)
    logprobs: list[float] | None = None
    top_logprobs: list[Best] | None = None
    cached_tokens: int = field(default=0, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None  # What the model thought before it answered.
    reasoning_tokens: int = 0  # How many of `tokens` that took.
    stop_string: str | None = None  # The one that ended the reply.

    def __repr__(self) -> str:
        shown = repr(self.tokens if self.text is None else self.text)
        shown = shown if len(shown) <= 200 else f"{shown[:150]} … {shown[-40:]}"
        calls = f", tool_calls={self.tool_calls}" if self.tool_calls else ""
        return f"Generation({shown}, {len(self.tokens)} tokens, finish_reason={self.finish_reason!r}{calls})"


@dataclass(slots=True)
class Piece:
    """A part of one generation. Joined, its pieces equal it."""

    text: str | None
    tokens: list[int]
    index: int = 0  # Which generation, if there are several.
    logprobs: list[float] | None = None
    top_logprobs: list[Best] | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # Only the last piece has these two.
    generation: Generation | None = field(default=None, repr=False)
    reasoning: str | None = None
    call_deltas: list[CallDelta] = field(default_factory=list)  # Calls as they arrive. `tool_calls` has them whole.


@dataclass(frozen=True)
class Score:
    """One entry for each scored token."""

    tokens: list[int]
    logprobs: list[float]
    is_greedy: list[bool]
