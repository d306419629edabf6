"""The nodes of the parameter tree: weights that an op takes together."""

from flax import struct
from jaxtyping import Array, Float

from jaxllm.config import Activation, FloatType, NormKind
from jaxllm.weights.quantized import Matrix


class Norm(struct.PyTreeNode):
    scale: Float[Array, " width"]
    bias: Float[Array, " width"] | None = None
    kind: NormKind = struct.field(pytree_node=False, default="rms")
    epsilon: float = struct.field(pytree_node=False, default=1e-6)
    offset: float = struct.field(pytree_node=False, default=0.0)


class Linear(struct.PyTreeNode):
    """Matrices `[*experts, outputs, inputs]` that read the same input.

    An activation applies to the first one's result, which then gates the second one's, if there is a second.
    """

    matrices: tuple[Matrix, ...]
    biases: tuple[Float[Array, " outputs"], ...] | None = None
    activation: Activation | None = struct.field(pytree_node=False, default=None)
    dtype: FloatType = struct.field(pytree_node=False, default="float32")  # The precision of the products.
