"""The nodes of the parameter tree: weights that an op takes together."""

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

    def query_gains(self) -> Float[Array, " dim"]:
        assert self.query_scale is not None
        return jax.nn.softplus(self.query_scale)
