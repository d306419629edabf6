"""`select`: the keys that an indexer lets each query see."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.config import PAGE, SPARE_PAGE, IndexedAttention
from jaxllm.ops.attend import MAX_TILE, MIN_TILE, Selected
from jaxllm.ops.cpu import select as cpu
from jaxllm.sharding import on_each_shard

BlockKeys = Float[Array, "pages 1 blocks dim"]
BLOCK_PAGES = 16  # The reference scores so many pages of each sequence at a time.


def select(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens dim"],
    config: IndexedAttention,
    batch: Batch,
    keys: BlockKeys | None,
    backend: Backend,
) -> tuple[Selected, BlockKeys | None]:
    """A finished block scores `sum(relu(q @ key))` over the heads. The best fill the budget, the earlier among equals.

    A block's key is the `k` of its last token. Without a cache, `keys` is None.
    """
    q, k = jax.lax.stop_gradient((q, k))
    if keys is None:
        blocks = -(-batch.max_query // PAGE) * PAGE // config.block
        ends = k.reshape(-1, batch.max_query, k.shape[1])[:, config.block - 1 :: config.block]
        ends = jnp.pad(ends, ((0, 0), (0, blocks - ends.shape[1]), (0, 0)))
        scores = _scores(q.reshape(len(ends), batch.max_query, *q.shape[1:]), ends)
        return _best(scores.reshape(len(q), blocks), batch.positions, config), None
    if backend.attend.name == "numba":
        return cpu.select(q, k, config, batch, keys)

    def reference(q: Array, k: Array, batch: Batch, keys: BlockKeys) -> tuple[Selected, BlockKeys]:
        page, offset = jnp.divmod(batch.slots(None), PAGE)
        ends_block = (offset + 1) % config.block == 0
        keys = keys.at[jnp.where(ends_block, page, SPARE_PAGE), 0, offset // config.block].set(k)
        words = batch.page_table(None).shape[1] * PAGE // 32
        selected = jax.lax.cond(
            batch.lengths.max() > config.budget,
            lambda: _best(_scores_over_pages(q, batch, keys), batch.positions, config),
            lambda: ~jnp.zeros((len(q), words), jnp.uint32),
        )
        return selected, keys

    return on_each_shard(reference, backend.mesh, batch.shards)(q, k, batch, keys)


def _scores(
    q: Float[Array, "rows time heads dim"], keys: Float[Array, "rows blocks dim"]
) -> Float[Array, "rows time blocks"]:
    return jax.nn.relu(jnp.einsum("rthd,rbd->rthb", q, keys, precision="highest")).sum(2)


def _scores_over_pages(
    q: Float[Array, "tokens heads dim"], batch: Batch, keys: BlockKeys
) -> Float[Array, "tokens blocks"]:
    size = min(batch.max_query, max(len(q) // len(batch.query_lengths), MIN_TILE), MAX_TILE)
    tiles = batch.query_tiles(size)
    tiled = jnp.take(q, tiles.starts[:, None] + jnp.arange(size, dtype=jnp.int32)[None], axis=0, mode="clip")
    table, per_page = batch.page_table(None)[tiles.sequences], keys.shape[2]
    pages = min(BLOCK_PAGES, table.shape[1])

    def add_pages(index: Any, scores: Array) -> Array:
        column = jnp.minimum(jnp.int32(index) * pages, table.shape[1] - pages)
        own = keys[jax.lax.dynamic_slice_in_dim(table, column, pages, axis=1)].reshape(len(table), -1, keys.shape[3])
        return jax.lax.dynamic_update_slice_in_dim(scores, _scores(tiled, own), column * per_page, axis=2)

    scores = jnp.zeros((len(table), size, table.shape[1] * per_page), jnp.float32)
    scores = jax.lax.fori_loop(0, -(-batch.lengths.max() // (pages * PAGE)), add_pages, scores)
    return jnp.take(scores.reshape(len(table) * size, -1), tiles.place_of_token, axis=0, mode="clip")


def _best(
    scores: Float[Array, "tokens blocks"], positions: Int[Array, " tokens"], config: IndexedAttention
) -> Selected:
    tokens, blocks = scores.shape
    is_finished = jnp.arange(blocks, dtype=jnp.int32)[None] < (positions[:, None] + 1) // config.block
    _, best = jax.lax.top_k(jnp.where(is_finished, scores, -1), min(config.budget // config.block, blocks))
    chosen = (~is_finished).at[jnp.arange(tokens, dtype=jnp.int32)[:, None], best].set(True)
    bits = jnp.repeat(chosen, config.block, axis=1).reshape(tokens, -1, 32).astype(jnp.uint32)
    return (bits << jnp.arange(32, dtype=jnp.uint32)[None, None]).sum(-1, dtype=jnp.uint32)
