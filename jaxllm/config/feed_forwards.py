"""The ways in which a layer transforms each token on its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dense:
    """A feed-forward that every token passes whole."""

    hidden: int


@dataclass(frozen=True)
class Experts:
    """A feed-forward that routes each token to a few of its experts."""

    count: int
    per_token: int
    hidden: int
    normalize: bool  # Whether the chosen experts' routing weights are scaled to sum to 1.
    dense_layers: tuple[int, ...] = ()
