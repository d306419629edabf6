"""`attend` by the GPU kernels."""

import functools

import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from jaxllm.cache.kv import LayerCache
from jaxllm.cache.span import Span
from jaxllm.layers import rope_turns
from jaxllm.weights.nodes import Heads

FEW_TOKENS = 256  # Up to these, launches cost more than the work of turning and writing heads.


def reads(span: Span, cache: LayerCache) -> bool:
    from kernels_pallas.gpu.attention import fits

    keys = cache[0]
    is_plain = keys.dtype in ("bfloat16", "float16") and not keys.transposed and span.table is None
    return is_plain and fits(keys.dim, keys.capacity)


def writes(heads: Heads, span: Span) -> bool:
    turns_all = heads.rope is not None and 2 * len(heads.rope.frequencies) == heads.dim
    is_rms = heads.q_norm is None or (heads.q_norm.kind == "rms" and heads.q_norm.bias is None)
    is_few = len(span.starts) * span.time <= FEW_TOKENS
    return turns_all and is_rms and is_few and heads.query_scale is None and heads.dim % 64 == 0


def write(
    qkv: list[Float[Array, "batch time _"]], heads: Heads, span: Span, cache: LayerCache
) -> tuple[Float[Array, "batch kv_heads rows dim"], LayerCache]:
    """The queries, grouped, and the new cache."""
    from kernels_pallas.gpu.heads import write_heads

    assert heads.rope
    (keys, values), gains, settings = cache, None, {}
    if heads.q_norm and heads.k_norm:
        gains = heads.q_norm.scale, heads.k_norm.scale
        settings = {"gain_offset": heads.q_norm.offset, "epsilon": heads.q_norm.epsilon}
    joined = jnp.concatenate(qkv, axis=-1)  # XLA cancels this against the split of a joined projection.
    q, new_keys, new_values = sequential_vmap(functools.partial(write_heads, dtype=jnp.dtype(keys.dtype), **settings))(
        joined.reshape(*joined.shape[:2], -1, heads.dim),
        rope_turns(span.positions, heads.rope, span.totals),
        keys.data,
        values.data,
        _spans(span, cache),
        gains,
    )
    return q, (keys.replace(data=new_keys), values.replace(data=new_values))


def grouped(q: Float[Array, "batch time heads dim"], cache: LayerCache) -> Float[Array, "batch kv_heads rows dim"]:
    from kernels_pallas.gpu.attention import stored_rows

    (batch, time, _, dim), kv_heads = q.shape, cache[0].data.shape[1]
    q = q.astype(cache[0].dtype).reshape(batch, time, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)
    return jnp.pad(q, ((0, 0), (0, 0), (0, stored_rows(q.shape[2]) - q.shape[2]), (0, 0)))


def read(
    q: Float[Array, "batch kv_heads rows dim"], group: int, heads: Heads, span: Span, cache: LayerCache
) -> Float[Array, "batch time heads*dim"]:
    from kernels_pallas.gpu.attention import attention

    keys, values = (store.data.view(store.dtype) for store in cache)
    settings = {"scale": heads.scale, "cap": heads.cap, "window": heads.window}
    mixed = attention(q, keys, values, _spans(span, cache), time=span.time, group=group, **settings)
    by_token = mixed.reshape(*q.shape[:2], span.time, -1).swapaxes(1, 2)
    return by_token.reshape(len(q), span.time, -1).astype(jnp.float32)


def _spans(span: Span, cache: LayerCache) -> Int[Array, "4 batch"]:
    """A row whose slot does not exist is padding."""
    exists = (span.rows >= 0) & (span.rows < len(cache[0].data))
    fields = jnp.stack([span.rows, span.starts, span.counts, span.prefixes])
    return jnp.where(exists[None], fields, 0)
