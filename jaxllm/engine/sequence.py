"""What the scheduler knows of a sequence, and the plan that it makes for a step."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class TokenScore(NamedTuple):
    logprob: float
    is_greedy: bool
    best_id: int  # The likeliest token in its place.
    best_logprob: float


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # The prompt, and then what has been generated.
    prompt_length: int
    max_length: int  # It samples until it has so many tokens.
    scored_from: int | None = None  # The first token of the prompt that is to be scored, if any. Never 0.
    owner: str | None = None  # It shares prefixes only with sequences of the same owner.
    scores: dict[int, TokenScore] = field(default_factory=dict)  # By position.

    draft: list[int] = field(default_factory=list)  # A guess at the next tokens, for the next step to check.
    single_steps: bool = False  # Its next token is awaited, so no step that it is in may loop.
    constrained: bool = False  # The host masks each of its tokens, so it samples one in a step.
    max_draws: float = math.inf  # The host has to see its tokens after so many.
    paused: bool = False  # It keeps its pages and takes no part in steps: a beam that waits for the others.
    runs_alone: bool = False  # It could not finish beside others.

    page_tables: list[list[int]] | None = None  # One for each group of layers with pages. None until it starts.
    state: "Page | None" = None  # Of the recurrent layers, after the `computed` tokens.
    state_before_draft: "Page | None" = None  # To go back to, unless the whole draft is accepted.
    replayed: int = 0  # Accepted tokens that are computed again, since the state went back.
    computed: int = 0  # Tokens whose keys and values are in its pages.
    cached_tokens: int | None = None  # Tokens that it found computed when it first started.
    long_rope: bool = False  # Whether its keys have LongRoPE's long frequencies.
    reuse_points: set[int] = field(default_factory=set)  # Lengths from which another is likely to carry on.

    def forget_pages(self) -> None:
        self.page_tables = self.state = self.state_before_draft = None
        self.computed = self.replayed = 0

    @property
    def identity(self) -> tuple[str | None, bool]:
        """What must be equal, apart from the tokens, for two sequences to share a prefix."""
        return self.owner, self.long_rope

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.uncomputed == 1 + self.replayed

    @property
    def first_unscored(self) -> int | None:
        wanted = range(self.scored_from, self.prompt_length) if self.scored_from else ()
        return next((position for position in wanted if position not in self.scores), None)


class Page(NamedTuple):
    group: int
    number: int


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int


class Work(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    start: int  # The position of its first token.
    tokens: list[int]  # A chunk of the sequence, and then its draft.
    draws: int  # The most tokens that it may sample: none, one, one more than its draft, or a burst's worth.


@dataclass
class Plan:
    work: list[Work] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)  # To be made first, in order.
    sequences: int = 0  # How many are running, with or without work in this step.


def shared_length(first: list[int] | tuple[int, ...], second: list[int] | tuple[int, ...]) -> int:
    """How many leading tokens are the same, in two lists or two tuples."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Slices compare far faster than a loop does.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
