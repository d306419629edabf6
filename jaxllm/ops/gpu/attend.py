"""`attend` by the GPU kernels: the batch is cut into tiles of queries, each of which reads one sequence's pages."""

import functools

import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from jaxllm.cache.batch import Batch, QueryTiles
from jaxllm.cache.state import KVPages
from jaxllm.config import Attention
from jaxllm.layers import rope_angles
from jaxllm.ops.heads import Projections, queries, write_cache
from jaxllm.weights.nodes import Heads, Norm
from kernels_pallas.gpu import attention
from kernels_pallas.gpu import heads as fused
from kernels_pallas.gpu.tiles import KEYS

FEW_TOKENS = 256  # Up to these, XLA's several launches cost more than the work of rotating and writing heads.

Written = tuple[Float[Array, "tiles kv_heads rows dim"], KVPages]  # The queries in their tiles, and the new pages.


def reads(config: Attention, pages: KVPages) -> bool:
    keys = pages.keys
    is_plain = keys.dtype in ("bfloat16", "float16") and not keys.transposed and keys.data.shape[2] == KEYS
    return is_plain and attention.fits(config.group, config.head_dim, config.value_dim)


def attend(
    qkv: Projections, heads: Heads, config: Attention, batch: Batch, pages: KVPages
) -> tuple[Float[Array, "tokens heads*value_dim"], KVPages]:
    size = min(batch.max_query, attention.QUERIES // config.group)
    tiles = batch.query_tiles(size)
    write = _write_by_kernel if _fuses(heads, config, batch) else _write_by_xla
    q, pages = write(qkv, heads, config, batch, pages, tiles, size)
    spans = attention.Spans(
        sequence=tiles.sequences,
        start=(batch.past_lengths - batch.query_starts)[tiles.sequences] + tiles.starts,
        count=tiles.counts,
        prefix=jnp.minimum(batch.prefix_lengths, batch.lengths)[tiles.sequences],
    )
    keys, values = (store.data.view(store.dtype) for store in pages)
    sinks = None if heads.sinks is None else heads.sinks.astype(jnp.float32)
    settings = {"group": config.group, "scale": config.scale, "cap": config.cap, "window": config.window}
    table = batch.page_table(config.window)
    mixed = attention.attention(q, keys, values, table, spans, sinks, tile_tokens=size, **settings)
    mixed = mixed.reshape(len(q), config.kv_heads, size, -1).swapaxes(1, 2).reshape(len(q) * size, -1)
    if not _is_decoding(batch):
        mixed = jnp.take(mixed, tiles.place_of_token, axis=0, mode="clip")
    return mixed.astype(jnp.float32), pages


def _is_decoding(batch: Batch) -> bool:
    """Token i is then all of tile i, so no launch has to move it there or back."""
    return batch.max_query == 1 and len(batch.tokens) == len(batch.query_lengths)


def _norms(heads: Heads, config: Attention) -> list[Norm | None]:
    return [heads.q_norm, heads.k_norm] if config.kv_layer is None else [heads.q_norm]


def _fuses(heads: Heads, config: Attention, batch: Batch) -> bool:
    """Whether the `heads` kernel can do all that this layer asks for, and is worth it."""
    norms = _norms(heads, config)
    are_alike = len({norm and (norm.epsilon, norm.offset) for norm in norms}) == 1
    are_rms = all(norm.kind == "rms" and norm.bias is None for norm in norms if norm)
    rope_fits = config.rope is None or fused.fits(len(config.rope.frequencies))
    return are_alike and are_rms and rope_fits and heads.query_scale is None and len(batch.tokens) <= FEW_TOKENS


def _write_by_kernel(
    qkv: Projections, heads: Heads, config: Attention, batch: Batch, pages: KVPages, tiles: QueryTiles, size: int
) -> Written:
    norm = {"gain_offset": heads.q_norm.offset, "epsilon": heads.q_norm.epsilon} if heads.q_norm else {}
    write = functools.partial(
        fused.write_heads,
        tiles=len(tiles.counts),
        tile_tokens=size,
        kv_heads=config.kv_heads,
        group=config.group,
        dim=config.head_dim,
        dtype=jnp.dtype(pages.keys.dtype),
        **norm,
    )
    joined = jnp.concatenate(qkv, axis=-1)  # XLA cancels this against the split of a joined projection.
    angles = config.rope and rope_angles(batch.positions, config.rope, batch.total_lengths)
    stores = (pages.keys.data, pages.values.data) if config.kv_layer is None else ()
    targets = fused.Targets(jnp.where(batch.live, tiles.place_of_token, fused.PADDING), batch.slots(config.window))
    gains = tuple(one.scale.astype(jnp.float32) for one in _norms(heads, config) if one)
    q, stores = sequential_vmap(write)(joined, angles, stores, targets, gains)
    if stores:
        pages = KVPages(*(store.replace(data=data) for store, data in zip(pages, stores, strict=True)))
    return q, pages


def _write_by_xla(
    qkv: Projections, heads: Heads, config: Attention, batch: Batch, pages: KVPages, tiles: QueryTiles, size: int
) -> Written:
    q = queries(qkv, heads, config, batch).astype(pages.keys.dtype)
    if not _is_decoding(batch):
        q = jnp.take(q, tiles.starts[:, None] + jnp.arange(size, dtype=jnp.int32)[None], axis=0, mode="clip")
    rows = size * config.group
    q = q.reshape(len(q), size, config.kv_heads, -1).swapaxes(1, 2).reshape(len(q), config.kv_heads, rows, -1)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, attention.stored_rows(rows) - rows), (0, 0)))
    return q, write_cache(qkv, heads, config, batch, pages) if config.kv_layer is None else pages
