"""What some models have around their mixers and feed-forwards."""

from dataclasses import dataclass
from typing import NewType

Multiplier = NewType("Multiplier", int)  # Below 2**63.


@dataclass(frozen=True)
class Streams:
    """Several residual streams. Each mixer and feed-forward reads a gated mean of them, and adds to each."""

    count: int
    rank: int  # The gates pass through so few numbers.


@dataclass(frozen=True)
class LayerInputs:
    """A small embedding of the token for each layer, which that layer gates and adds at its end."""

    vocab: int
    dim: int


@dataclass(frozen=True)
class NGrams:
    """Embeddings of the token's last n-grams, which a layer adds to the streams before its mixer.

    An n-gram's hash is the exclusive or of its tokens times their multipliers. Each head has a part of the table to
    itself, in which it takes the hash's remainder. The heads are shared out equally among the n from 2 up.
    """

    multipliers: tuple[Multiplier, ...]  # For the token, the one before it, and so on.
    head_rows: tuple[int, ...]
    rows: int  # Of the whole table, which may be padded.
    head_dim: int
    boundary_id: int  # No n-gram reaches back past this token. It stands for those that are missing.
    taps: int  # Of a convolution over the result. They lie as many tokens apart as the longest n-gram has.
