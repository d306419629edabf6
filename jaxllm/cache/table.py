"""The page table of a `KVCache`, in traced arrays. Rows share pages until they write to them.

Column c of the table only ever names the pages that the rows started with in that column. So a column has as many
pages as there are rows, and if two rows share one, another is unused.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.cache.batch import PageTable, PerSequence
from jaxllm.config import PAGE, SPARE_PAGE


class Unshared(NamedTuple):
    table: PageTable
    sources: PerSequence  # Pages to copy before the write.
    targets: PerSequence
    count: Int[Array, ""]


def own_pages(rows: int, columns: int) -> PageTable:
    """The table in which no row shares anything."""
    return SPARE_PAGE + 1 + jnp.arange(rows * columns, dtype=jnp.int32).reshape(rows, columns)


def unshare(table: PageTable, starts: PerSequence, ends: PerSequence) -> Unshared:
    """Give each row pages of its own for the positions from `starts` up to `ends`."""
    rows, columns = table.shape
    row_numbers = jnp.arange(rows, dtype=jnp.int32)

    def unshare_column(pages: PerSequence, candidates: PerSequence, first: Array) -> PerSequence:
        writes = (starts < first + PAGE) & (first < ends) & (starts < ends)
        # Of the rows on one page, one that does not write keeps it, or else the first.
        goes_before = ~writes[None] | (row_numbers[None] < row_numbers[:, None])
        moves = writes & ((pages[:, None] == pages[None]) & goes_before).any(axis=1)
        is_used = (candidates[:, None] == pages[None]).any(axis=1)
        unused_first = candidates[jnp.argsort(is_used, stable=True)]
        return jnp.where(moves, unused_first[jnp.cumsum(moves, dtype=jnp.int32) - 1], pages)

    firsts = jnp.arange(columns, dtype=jnp.int32) * PAGE
    unshared = jax.vmap(unshare_column, (1, 1, 0), 1)(table, own_pages(rows, columns), firsts)

    # Only a row's first page can hold tokens that it keeps.
    sources, targets = (one.at[row_numbers, starts // PAGE].get(mode="clip") for one in (table, unshared))
    copied = (sources != targets) & (starts % PAGE > 0)
    order = jnp.argsort(~copied, stable=True)
    return Unshared(unshared, sources[order], targets[order], copied.sum(dtype=jnp.int32))
