"""Ops on a row that is cut into equal groups, such as heads or residual streams."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.layers import across, add_bias, normalize
from jaxllm.ops.cpu import groups as cpu
from jaxllm.ops.linear import linear
from jaxllm.weights.nodes import Linear, Norm
from jaxllm.weights.quantized import dense
from jaxllm.weights.tiled import Tiled


def norm_groups(
    x: Float[Array, "tokens groups*size"], norm: Norm, size: int, batch: Batch, backend: Backend
) -> Float[Array, "tokens groups*size"]:
    """Norm each `size` numbers apart. The norm's weights cover the whole row, or one group."""
    repeats = x.shape[1] // len(norm.scale)
    bias = None if norm.bias is None else jnp.tile(norm.bias, repeats)
    if batch.page_tables and backend.attend.name == "numba":  # XLA's sums would let a row's bits depend on its batch.
        return add_bias(cpu.norm_groups(x, norm, size, batch.live), bias)
    plain = norm.replace(scale=jnp.ones(size, jnp.float32), bias=None, offset=0.0)
    normed = normalize(x.reshape(len(x), -1, size), plain).reshape(x.shape)
    return add_bias(normed * across(jnp.tile(norm.scale + norm.offset, repeats), normed), bias)


def linear_by_group(
    x: Float[Array, "tokens groups inputs"], weights: Linear, live: Bool[Array, " tokens"]
) -> Float[Array, "tokens groups outputs"]:
    """Each group times its own matrix of a stack."""
    (stack,) = weights.matrices
    if isinstance(stack, Tiled):
        groups = jnp.broadcast_to(jnp.arange(x.shape[1], dtype=jnp.int32)[None], x.shape[:2])
        return linear(x, weights, live=jnp.broadcast_to(live[:, None], x.shape[:2]), experts=groups)
    matrices = dense(stack, jnp.float32)  # pyright: ignore[reportArgumentType]
    return jnp.einsum("tgi,goi->tgo", x, matrices, precision="highest" if weights.dtype == "float32" else None)
