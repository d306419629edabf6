"""The nodes of the parameter tree: weights that an op takes together."""

import math
from typing import Literal, NamedTuple

import jax
from flax import struct
from jaxtyping import Array, Float

from jaxllm.config import Activation, FloatType, NormKind
from jaxllm.weights.banded import Banded
from jaxllm.weights.quantized import Matrix
from jaxllm.weights.tiled import Tiled


class Norm(struct.PyTreeNode):
    scale: Float[Array, " width"]
    bias: Float[Array, " width"] | None = None
    kind: NormKind = struct.field(pytree_node=False, default="rms")
    epsilon: float = struct.field(pytree_node=False, default=1e-6)
    offset: float = struct.field(pytree_node=False, default=0.0)


class Linear(struct.PyTreeNode):
    """Matrices `[*experts, outputs, inputs]` that read the same input.

    An activation applies to the first one's result, which then gates the second one's, if there is a second.
    Packing joins neighbouring matrices into one; `joined` then has the outputs that went into each.
    """

    matrices: tuple[Matrix | Tiled | Banded, ...]
    biases: tuple[Float[Array, " outputs"], ...] | None = None
    activation: Activation | None = struct.field(pytree_node=False, default=None)
    dtype: FloatType = struct.field(pytree_node=False, default="float32")  # The precision of the products.
    joined: tuple[tuple[int, ...], ...] | None = struct.field(pytree_node=False, default=None)
    for_gpu: bool = struct.field(pytree_node=False, default=False)  # Whether it was packed for the GPU kernels.

    @property
    def outputs(self) -> tuple[tuple[int, ...], ...]:
        return self.joined or tuple((matrix.shape[-2],) for matrix in self.matrices)


class Heads(struct.PyTreeNode):
    """The weights that attention applies to its heads."""

    q_norm: Norm | None = None
    k_norm: Norm | None = None
    query_scale: Float[Array, " dim"] | None = None
    sinks: Float[Array, " heads"] | None = None
    joint_q_norm: Norm | None = None
    joint_k_norm: Norm | None = None

    def query_gains(self) -> Float[Array, " dim"]:
        assert self.query_scale is not None
        return jax.nn.softplus(self.query_scale)


class Convolution(struct.PyTreeNode):
    """Each channel has its own. `taps` has all channels' weights for the oldest token first, and the newest last."""

    taps: Float[Array, " taps*channels"]
    bias: Float[Array, " channels"] | None = None


class Recurrence(struct.PyTreeNode):
    """The weights between a recurrent mixer's projections."""

    convolution: Convolution
    log_rate: Float[Array, " heads"]
    time_step_bias: Float[Array, " heads"]
    skip: Float[Array, " heads"] | None = None
    norm: Norm | None = None  # Of each head's result.
    joint_norm: Norm | None = None  # Of the results of each group of heads together.


class Rule(NamedTuple):
    """How `recur` writes and reads its memory."""

    key_heads: int
    key_dim: int
    is_delta: bool  # The delta rule. Keys then have length 1, and queries `key_dim ** -0.5`.
    gate: Literal["silu", "sigmoid"] = "silu"
    tiled_heads: bool = False
    min_time_step: float = 0.0
    max_time_step: float = math.inf
