"""Several residual streams (hyper-connections, as in Qwen4). A row of the hidden state has them one after another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.config import Streams
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare
from jaxllm.ops.groups import norm_groups
from jaxllm.ops.linear import linear, projections
from jaxllm.weights.nodes import Linear, Norm

AllStreams = Float[Array, "tokens count*width"]


class Gates(struct.PyTreeNode):
    norm: Norm
    down: Linear  # To the reading gates' rank, and to a weight for each stream if anything is written.
    up: Linear


class Reading(NamedTuple):
    x: Hidden
    write_weights: Float[Array, "tokens count"] | None


def parameters(config: Streams, declare: Declare, name: str, writes: bool = True) -> Gates:
    streams, rank = ("channels", config.count * declare.config.width), ("rank", config.rank)
    down = [declare.tensor(f"{name}_down", rank, streams)]
    if writes:
        down.append(declare.tensor(f"{name}_write", ("streams", config.count), streams))
    up = declare.tensor(f"{name}_up", streams, rank)
    return Gates(declare.norm(f"{name}_norm", streams), declare.linear(*down), declare.linear(up))


def read(config: Streams, gates: Gates, x: AllStreams, batch: Batch, backend: Backend) -> Reading:
    """The mean of the normed streams, each number under a gate of its own."""
    count = config.count
    normed = norm_groups(x, gates.norm, x.shape[1] // count, batch, backend)
    low, *writes = projections(normed, gates.down, live=batch.live)
    gated = jax.nn.sigmoid(linear(jax.nn.silu(low / count), gates.up, live=batch.live)) * normed
    first, *others = jnp.split(gated, count, axis=1)
    return Reading(sum(others, first) / count, 2 * jax.nn.sigmoid(writes[0] / count) if writes else None)


def write(x: AllStreams, reading: Reading, branch: Hidden) -> AllStreams:
    assert reading.write_weights is not None
    return x + (reading.write_weights[:, :, None] * branch[:, None]).reshape(x.shape)
