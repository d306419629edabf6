"""The weights of a mixture of experts, and what its router decides."""

from typing import NamedTuple

from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxllm.weights.nodes import Linear, Norm


class ExpertWeights(struct.PyTreeNode):
    """What some mixtures have besides a router and the stacks of matrices. `Experts` says what each is for."""

    selection_bias: Float[Array, " experts"] | None = None

    # Each has all of the first expert's, and then the next one's.
    gate_bias: Float[Array, " experts*hidden"] | None = None
    up_bias: Float[Array, " experts*hidden"] | None = None
    down_bias: Float[Array, " experts*width"] | None = None

    shared_in: Linear | None = None
    shared_out: Linear | None = None

    router_norm: Norm | None = None
    expert_norm: Norm | None = None
    expert_scales: Float[Array, " experts"] | None = None
    expert_out_norm: Norm | None = None
    shared_out_norm: Norm | None = None


class Routing(NamedTuple):
    """The experts that each token chose."""

    experts: Int[Array, "tokens per_token"]
    weights: Float[Array, "tokens per_token"]
    live: Bool[Array, "tokens per_token"]


class Shared(NamedTuple):
    """The shared expert's result. If it has a logit, the sigmoid of that is its weight."""

    result: Float[Array, "tokens width"] | None = None
    logit: Float[Array, "tokens 1"] | None = None
