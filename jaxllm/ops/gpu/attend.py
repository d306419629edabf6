"""`attend` by the GPU kernels."""

import functools

import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from jaxllm.cache.kv import LayerCache
from jaxllm.cache.span import Span
from jaxllm.layers import rope_turns
from jaxllm.ops.heads import split_heads
from jaxllm.weights.nodes import Heads
from kernels_pallas.gpu import attention
from kernels_pallas.gpu.heads import write_heads

FEW_TOKENS = 256  # Up to these, XLA's several launches cost more than the work of turning and writing heads.

Projections = list[Float[Array, "batch time _"]]
Written = tuple[Float[Array, "batch kv_heads rows dim"], LayerCache]  # The queries, grouped, and the new cache.


def reads(span: Span, cache: LayerCache) -> bool:
    keys = cache[0]
    is_plain = keys.dtype in ("bfloat16", "float16") and not keys.transposed and span.table is None
    return is_plain and attention.fits(keys.dim, keys.capacity)


def attend(
    qkv: Projections, heads: Heads, span: Span, cache: LayerCache
) -> tuple[Float[Array, "batch time heads*dim"], LayerCache]:
    exists = (span.rows >= 0) & (span.rows < len(cache[0].data))  # A row whose slot does not is padding.
    spans = jnp.where(exists[None], jnp.stack([span.rows, span.starts, span.counts, span.prefixes]), 0)
    q, cache = (
        _write(qkv, heads, span, cache, spans) if _writes(heads, span) else _write_by_xla(qkv, heads, span, cache)
    )
    keys, values = (store.data.view(store.dtype) for store in cache)
    settings = {"group": qkv[0].size // qkv[1].size, "scale": heads.scale, "cap": heads.cap, "window": heads.window}
    mixed = attention.attention(q, keys, values, spans, time=span.time, **settings)
    return mixed.reshape(*q.shape[:2], span.time, -1).swapaxes(1, 2).reshape(qkv[0].shape).astype(jnp.float32), cache


def _writes(heads: Heads, span: Span) -> bool:
    turns_all = heads.rope is not None and 2 * len(heads.rope.frequencies) == heads.dim
    is_rms = heads.q_norm is None or (heads.q_norm.kind == "rms" and heads.q_norm.bias is None)
    is_few = len(span.starts) * span.time <= FEW_TOKENS
    return turns_all and is_rms and is_few and heads.query_scale is None and heads.dim % 64 == 0


def _write(qkv: Projections, heads: Heads, span: Span, cache: LayerCache, spans: Int[Array, "4 batch"]) -> Written:
    assert heads.rope
    (keys, values), gains, norm = cache, None, {}
    if heads.q_norm and heads.k_norm:
        gains = heads.q_norm.scale, heads.k_norm.scale
        norm = {"gain_offset": heads.q_norm.offset, "epsilon": heads.q_norm.epsilon}
    # XLA cancels this against the split of a joined projection.
    joined = jnp.concatenate(qkv, axis=-1).reshape(len(span.starts), span.time, -1, heads.dim)
    turns = rope_turns(span.positions, heads.rope, span.totals)
    write = sequential_vmap(functools.partial(write_heads, dtype=jnp.dtype(keys.dtype), **norm))
    q, new_keys, new_values = write(joined, turns, keys.data, values.data, spans, gains)
    return q, (keys.replace(data=new_keys), values.replace(data=new_values))


def _write_by_xla(qkv: Projections, heads: Heads, span: Span, cache: LayerCache) -> Written:
    q, k, v = split_heads(qkv, heads, span)
    batch, time, kv_heads, dim = k.shape
    q = q.astype(cache[0].dtype).reshape(batch, time, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, attention.stored_rows(q.shape[2]) - q.shape[2]), (0, 0)))
    return q, (cache[0].write(k, span), cache[1].write(v, span))
