"""`attend`: query and key norms, RoPE, the cache's write and attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import KVPages
from jaxllm.config import PAGE, Attention, FloatType
from jaxllm.layers import MASKED, attention
from jaxllm.ops.cpu import attend as cpu
from jaxllm.ops.heads import ByHead, Projections, keys_and_values, queries, write_cache
from jaxllm.sharding import on_each_shard
from jaxllm.weights.nodes import Heads

Mixed = Float[Array, "tokens heads*value_dim"]
Unpaged = tuple[ByHead, ByHead]  # The keys and values of a call without a cache.
Selected = UInt32[Array, "tokens words"]  # A bit for each position of a token's sequence: whether it may see it.

BLOCK_PAGES = 4  # The reference reads so many pages of each sequence at a time.
MIN_TILE, MAX_TILE = 8, 128  # Queries of one sequence that it takes together.


def attend_any(
    qkv: Projections,
    heads: Heads,
    config: Attention,
    batch: Batch,
    kept: Any,
    dtype: FloatType,
    backend: Backend,
    selected: Selected | None = None,
) -> tuple[Mixed, Any]:
    """`attend` if the batch has a cache, and otherwise `attend_whole`."""
    if batch.page_tables:
        return attend(qkv, heads, config, batch, kept, dtype, backend, selected)
    return attend_whole(qkv, heads, config, batch, kept, dtype, selected)


def attend(
    qkv: Projections,
    heads: Heads,
    config: Attention,
    batch: Batch,
    pages: KVPages,
    dtype: FloatType,
    backend: Backend,
    selected: Selected | None = None,
) -> tuple[Mixed, KVPages]:
    """Write the new keys and values, if there are any, and attend over the cache. Padding gives undefined results."""
    qkv = without_gradient(qkv)
    if backend.attend.name == "numba" and pages.keys.transposed:
        return cpu.attend(qkv, heads, config, batch, pages, selected)
    if backend.attend.name == "pallas" and selected is None:
        from jaxllm.ops.gpu import attend as gpu

        if gpu.reads(config, pages):
            return gpu.attend(qkv, heads, config, batch, pages)

    def reference(qkv: Projections, batch: Batch, pages: KVPages, selected: Selected | None) -> tuple[Mixed, KVPages]:
        if config.kv_layer is None:
            pages = write_cache(qkv, heads, config, batch, pages)
        return _over_pages(queries(qkv, heads, config, batch), heads, config, batch, pages, dtype, selected), pages

    return on_each_shard(reference, backend.mesh, batch.shards)(qkv, batch, pages, selected)


def attend_whole(
    qkv: Projections,
    heads: Heads,
    config: Attention,
    batch: Batch,
    shared: Unpaged | None,
    dtype: FloatType,
    selected: Selected | None = None,
) -> tuple[Mixed, Unpaged]:
    """Attend over a padded batch of whole sequences. It needs no cache, and has a gradient."""

    def rows(x: Array) -> Array:
        return x.reshape(-1, batch.max_query, *x.shape[1:])

    unpaged = shared or keys_and_values(qkv, heads, config, batch)
    q = rows(queries(qkv, heads, config, batch))
    k, v = (rows(jnp.where(batch.live[:, None, None], x, 0)).swapaxes(1, 2).astype(dtype) for x in unpaged)
    first, end = map(rows, batch.visible(config.window))
    mask = _mask(jnp.arange(batch.max_query, dtype=jnp.int32)[None], first, end)
    if selected is not None:
        mask &= _bits(rows(selected))[..., : batch.max_query]
    mixed = attention(q, k, v, mask, config.scale, config.cap, sinks=_sinks(heads, q))
    return mixed.reshape(len(batch.tokens), -1), unpaged


def _over_pages(
    q: ByHead,
    heads: Heads,
    config: Attention,
    batch: Batch,
    pages: KVPages,
    dtype: FloatType,
    selected: Selected | None,
) -> Mixed:
    """Tiles of queries walk their pages a block at a time, so the work follows the lengths and not the capacity."""
    usual_run = len(batch.tokens) // len(batch.query_lengths)
    size = min(batch.max_query, max(usual_run, MIN_TILE), MAX_TILE)
    tiles = batch.query_tiles(size)
    places = jnp.arange(size, dtype=jnp.int32)[None]
    tokens = tiles.starts[:, None] + places
    q, first, end = (jnp.take(x, tokens, axis=0, mode="clip") for x in (q, *batch.visible(config.window)))
    end = jnp.where(places < tiles.counts[:, None], end, 0)
    table = batch.page_table(config.window)[tiles.sequences]
    block_pages = min(BLOCK_PAGES, table.shape[1])
    first_column = first[:, :1] // PAGE

    def add_block(block: Any, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        mixed, logsumexp = so_far
        column = first_column + jnp.int32(block) * block_pages
        columns = column + jnp.arange(block_pages, dtype=jnp.int32)[None]
        numbers = jnp.take_along_axis(table, columns, axis=1, mode="clip")
        k, k_affine = pages.keys.read(numbers)
        v, v_affine = pages.values.read(numbers)
        if k_affine:  # Codes are exact in bfloat16, while a weight times a scale can be too small for float16.
            k, v = (x.astype("bfloat16" if dtype == "bfloat16" else "float32") for x in (k, v))
        mask = _mask(column * PAGE + jnp.arange(block_pages * PAGE, dtype=jnp.int32)[None], first, end)
        if selected is not None:
            words = column * (PAGE // 32) + jnp.arange(block_pages * PAGE // 32, dtype=jnp.int32)[None]
            mask &= _bits(selected.at[tokens[:, :, None], words[:, None]].get(mode="clip"))
        # To this block's softmax, all earlier keys together are one sink.
        added, total = attention(
            q, k, v, mask, config.scale, config.cap, k_affine, v_affine, sinks=logsumexp, return_logsumexp=True
        )
        return mixed * jnp.exp(logsumexp - total)[..., None] + added, total

    nothing = jnp.zeros((*q.shape[:3], config.value_dim), jnp.float32), _sinks(heads, q)
    if block_pages == table.shape[1]:
        mixed, _ = add_block(0, nothing)
    else:
        blocks = -(-(end - first_column * PAGE).max() // (block_pages * PAGE))
        mixed, _ = jax.lax.fori_loop(0, blocks, add_block, nothing)
    return jnp.take(mixed.reshape(tokens.size, -1), tiles.place_of_token, axis=0, mode="clip")


def _mask(
    keys: Int[Array, "rows past"], first: Int[Array, "rows time"], end: Int[Array, "rows time"]
) -> Bool[Array, "rows time past"]:
    return (first[:, :, None] <= keys[:, None]) & (keys[:, None] < end[:, :, None])


def _bits(words: UInt32[Array, "rows time words"]) -> Bool[Array, "rows time 32*words"]:
    bits = words[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None, None] & 1
    return jax.lax.collapse(bits, 2) > 0


def _sinks(heads: Heads, q: Float[Array, "rows time heads dim"]) -> Float[Array, "rows time heads"]:
    return jnp.broadcast_to(jnp.float32(MASKED) if heads.sinks is None else heads.sinks, q.shape[:3])


@jax.custom_jvp
def without_gradient(inputs: Any) -> Any:
    """A cache stores bits, so a gradient through it would silently lack the keys' and values' part."""
    return inputs


@without_gradient.defjvp
def _refuse(*_: Any) -> Any:
    raise ValueError(
        "no gradient flows through a KV cache; give prefill, decode and generate_tokens "
        "jax.lax.stop_gradient(params), and differentiate forward or token_logprobs"
    )
