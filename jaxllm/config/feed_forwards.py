"""The ways in which a layer transforms each token on its own."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Dense:
    """A feed-forward that every token passes whole."""

    hidden: int


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation: `g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)`, with `g = min(gate, limit)`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts:
    """A feed-forward that routes each token to a few of its experts.

    The router scores every expert, the `per_token` best are chosen, and their scores become their routing weights.
    """

    count: int
    per_token: int
    hidden: int
    normalize: bool  # Whether the chosen experts' routing weights are scaled to sum to 1.
    dense_layers: tuple[int, ...] = ()

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: bool = False  # Added to the scores for choosing experts, but not for weighting them.
    groups: int = 1  # Of neighbouring experts. A group's score is the sum of its two best.
    groups_per_token: int = 1  # Experts are chosen from so many of the best groups.
    normalize_epsilon: float = 0.0  # Added to the sum that `normalize` divides by.
    routing_scale: float = 1.0  # Multiplies the routing weights last.

    biased: bool = False  # The router and the routed experts.
    clamp: ClampedSwiglu | None = None  # The routed experts' activation, in place of the config's.

    shared_hidden: int = 0  # The size of a dense feed-forward that every token passes too, if there is one.
    shared_router: bool = False  # Whether that one is weighted by the sigmoid of a logit of its own.
    # Gemma 4's block. The router and the routed experts each norm their own input, the routed and the shared result are
    # normed before they are added, the logits are divided by the root of the width, and each expert has its own scale.
    own_norms: bool = False

    def __post_init__(self) -> None:
        if self.shared_router and not self.shared_hidden:
            raise ValueError("shared_router weights the shared expert, so it needs a shared_hidden")
        if (self.groups, self.groups_per_token) == (1, 1):
            return
        if not 1 <= self.groups_per_token <= self.groups:
            raise ValueError(f"A token cannot choose {self.groups_per_token} of {self.groups} groups of experts.")
        size, rest = divmod(self.count, self.groups)
        if rest or size < 2:
            raise ValueError(f"{self.count} experts do not make {self.groups} equal groups of two or more.")
        if self.per_token > self.groups_per_token * size:
            raise ValueError(f"{self.groups_per_token} groups of {size} have fewer than {self.per_token} experts.")
