"""What `attend` does to queries, keys and values before they meet."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.cache.batch import Batch
from jaxllm.cache.state import KVPages
from jaxllm.config import Attention
from jaxllm.layers import across, normalize, rope
from jaxllm.weights.nodes import Heads, Norm

# Queries, keys and values. A layer that reads another's cache has only the first.
Projections = list[Float[Array, "tokens _"]]
ByHead = Float[Array, "tokens heads dim"]


def queries(qkv: Projections, heads: Heads, config: Attention, batch: Batch) -> ByHead:
    q = _normed_and_rotated(qkv[0], heads.q_norm, config, batch)
    return q if heads.query_scale is None else q * across(heads.query_gains(), q)


def keys_and_values(qkv: Projections, heads: Heads, config: Attention, batch: Batch) -> tuple[ByHead, ByHead]:
    """Values are always finite, since a weight of zero would not hide a NaN from tokens that must not see it.

    The key of such a value becomes NaN instead, which a mask does hide.
    """
    k = _normed_and_rotated(qkv[1], heads.k_norm, config, batch)
    v = qkv[2].reshape(len(k), config.kv_heads, config.value_dim)
    is_finite = jnp.isfinite(2 * v).all(axis=-1, keepdims=True)  # With room to round up.
    return jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)


def write_cache(qkv: Projections, heads: Heads, config: Attention, batch: Batch, pages: KVPages) -> KVPages:
    k, v = keys_and_values(qkv, heads, config, batch)
    slots = batch.slots(config.window)
    return KVPages(pages.keys.write(k, slots), pages.values.write(v, slots))


def _normed_and_rotated(x: Float[Array, "tokens _"], norm: Norm | None, config: Attention, batch: Batch) -> ByHead:
    x = normalize(x.reshape(len(x), -1, config.head_dim), norm)
    if config.rope is None:
        return x
    return rope(x[:, None], batch.positions[:, None], config.rope, batch.total_lengths)[:, 0]
