"""An embedding of the token for each layer, as in Gemma 4."""

from typing import Any

from flax import struct
from jaxtyping import Array, Bool, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.config import LayerInputs
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare
from jaxllm.ops.groups import norm_groups
from jaxllm.ops.linear import linear
from jaxllm.ops.look_up import look_up
from jaxllm.weights.nodes import Linear, Norm


class Sources(struct.PyTreeNode):
    table: Any
    projection: Linear
    norm: Norm


class Gate(struct.PyTreeNode):
    inward: Linear
    outward: Linear
    norm: Norm


def sources(config: LayerInputs, declare: Declare) -> Sources:
    if config.vocab < declare.config.vocab:
        raise ValueError(f"the embeddings for each layer cover {config.vocab} of the {declare.config.vocab} tokens")
    all_layers = "channels", declare.config.layers * config.dim
    return Sources(
        table=declare.tensor("inputs_table", ("table", config.vocab), all_layers),
        projection=declare.linear(declare.tensor("inputs_projection", all_layers, declare.width)),
        norm=declare.norm("inputs_norm", ("channels", config.dim)),
    )


def gate(config: LayerInputs, declare: Declare) -> Gate:
    dim, width = ("channels", config.dim), declare.width
    return Gate(
        inward=declare.linear(declare.tensor("layer_input_gate", dim, width), activation=declare.config.activation),
        outward=declare.linear(declare.tensor("layer_input_out", width, dim)),
        norm=declare.norm("layer_input_norm"),
    )


def embed(
    config: LayerInputs, weights: Sources, x: Hidden, batch: Batch, backend: Backend
) -> Float[Array, "tokens layers dim"]:
    """Half from a table and half from the token's usual embedding `x`."""
    projected = linear(x, weights.projection, live=batch.live) * x.shape[1] ** -0.5
    both = norm_groups(projected, weights.norm, config.dim, batch, backend)
    both += look_up(weights.table, batch.tokens) * config.dim**0.5
    return both.reshape(len(x), -1, config.dim) * 0.5**0.5


def add(weights: Gate, x: Hidden, inputs: Float[Array, "tokens dim"], live: Bool[Array, " tokens"]) -> Hidden:
    gated = linear(x, weights.inward, live=live) * inputs
    return linear(gated, weights.outward, out_norm=weights.norm, residual=x, live=live)
