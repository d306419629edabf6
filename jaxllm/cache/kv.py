"""The KV cache of the pure functions: pages for each layer, a page table, and a length for each row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxllm.cache.batch import FULL, Batch, PageTable
from jaxllm.cache.state import Described, Layers, Layout, Paged, PageFormat, copy_pages
from jaxllm.cache.store import Store
from jaxllm.cache.table import own_pages, unshare
from jaxllm.config import PAGE, SPARE_PAGE
from jaxllm.sharding import data_shards, page_axes, sharding


class KVCache(struct.PyTreeNode):
    layers: Layers
    lengths: Int[Array, " batch"]
    overflowed: Bool[Array, " batch"]  # Whether a write was refused for want of room.
    long_rope: Bool[Array, " batch"]  # Whether the row's keys have LongRoPE's long frequencies.
    table: PageTable | None  # None while every row has the pages that it started with.
    capacity: int = struct.field(pytree_node=False)
    shards: int = struct.field(pytree_node=False, default=1)  # Of a mesh's data axis. Each has its rows' pages.

    @classmethod
    def create(
        cls, params: Described, batch: int, capacity: int, dtype: Any = None, layout: Layout | None = None
    ) -> "KVCache":
        """An empty cache, by default of the type that `load` was given and in the back end's layout."""
        config, mesh = params.config, params.backend.mesh
        page_format = PageFormat.of(params, dtype, layout)
        if min(batch, capacity) < 1:
            raise ValueError(f"a cache needs a batch and capacity of 1 or more; got {batch} and {capacity}")
        if config.positions == "learned":  # A row that runs out of positions is then refused like any full one.
            capacity = min(capacity, config.context)
        shards = 1 if batch % data_shards(mesh) else data_shards(mesh)

        def zeros(shape: tuple[int, ...], dtype: Any, axes: Any = ()) -> Array:
            return jnp.zeros(shape, dtype, device=mesh and sharding(mesh, config, axes, shape))

        allocate = functools.partial(zeros, axes=page_axes(shards))
        return cls(
            layers=page_format.create_layers(params, _page_count(batch, capacity, shards), allocate),
            lengths=zeros((batch,), jnp.int32),
            overflowed=zeros((batch,), bool),
            long_rope=zeros((batch,), bool),
            table=None,
            capacity=capacity,
            shards=shards,
        )

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def layout(self) -> Layout:
        return "tiles" if self._first_store.transposed else "tokens"

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self))

    @property
    def page_table(self) -> PageTable:
        if self.table is not None:
            return jnp.asarray(self.table)
        return jnp.tile(own_pages(self.batch // self.shards, _columns(self.capacity)), (self.shards, 1))

    def page_tables(self, params: Described) -> dict[int, PageTable]:
        """Every layer has the same table. One with a window keeps its old pages too, so that `trim` always works."""
        windows = (state.window or FULL for state in params.layer_states if isinstance(state, Paged))
        return dict.fromkeys(windows, self.page_table)

    def reserve(
        self, params: Described, tokens: Int[Array, "batch time"], counts: Int[Array, " batch"]
    ) -> tuple[Batch, "KVCache"]:
        """Make room for new tokens, which each layer then writes. A row that cannot take them takes none."""
        self._check_made_for(params)
        fits = self.lengths + counts <= self.capacity
        is_count = (counts >= 0) & (counts <= tokens.shape[1])  # A traced one has not been checked.
        counts = jnp.where(fits & is_count & ~self.would_be_stale(params, counts), counts, 0)
        lengths = self.lengths + counts
        cache = self.replace(lengths=lengths, overflowed=self.overflowed | ~fits)
        if (after := params.config.long_rope_after) is not None:
            cache = cache.replace(long_rope=jnp.where(counts > 0, lengths > after, self.long_rope))
        if self.table is not None:
            table, *copies = unshare(self.page_table, self.lengths, lengths)
            cache = cache.replace(table=table, layers=copy_pages(self.layers, *copies))
        batch = Batch.padded(
            tokens,
            counts,
            self.shards,
            past_lengths=self.lengths,
            prefix_lengths=jnp.where(params.config.prefix_lm & (self.lengths == 0), counts, 0),
            page_tables=cache.page_tables(params),
        )
        return batch, cache

    def would_be_stale(self, params: Described, counts: Any) -> Any:
        """The rows for which so many more tokens would change LongRoPE's frequencies under their cached keys."""
        if (after := params.config.long_rope_after) is None:
            return counts < 0
        return (counts > 0) & (self.lengths > 0) & (self.long_rope != (self.lengths + counts > after))

    def trim(self, lengths: ArrayLike | list[int]) -> "KVCache":
        """Drop each row's tokens past its length; a longer length changes nothing. No key or value is copied."""
        trimmed = jnp.clip(jnp.broadcast_to(jnp.asarray(lengths, jnp.int32), self.lengths.shape), 0, self.lengths)
        return self.replace(lengths=trimmed, overflowed=self.overflowed & (trimmed == self.lengths))

    def reorder(self, parents: ArrayLike | list[int]) -> "KVCache":
        """Let row i carry on from row `parents[i]`. Only the table moves, unless rows lie on several data shards."""
        rows = jnp.asarray(parents, jnp.int32)
        if rows.shape != (self.batch,) or not (
            isinstance(rows, Tracer) or set(rows.tolist()) <= set(range(self.batch))
        ):
            raise ValueError(f"parents must be {self.batch} row numbers below {self.batch}; got {parents}")
        cache = self._with_rows(lambda values: jnp.asarray(values)[rows])
        if self.shards == 1:
            return cache.replace(table=self.page_table[rows])
        return cache._moved(self._pages_in_whole_array()[rows], self.shards, donate=False)

    def grow(self, capacity: int, batch: int | None = None, donate: bool = False) -> "KVCache":
        """A cache with more room or more rows.

        With `donate`, this one is freed an array at a time, so the peak is the new cache plus one old layer.
        """
        capacity = max(capacity, self.capacity)
        rows = max(batch or 0, self.batch)
        if (capacity, rows) == (self.capacity, self.batch):
            return self
        added = ((0, rows - self.batch), (0, _columns(capacity) - _columns(self.capacity)))
        sources = jnp.pad(self._pages_in_whole_array(), added, constant_values=SPARE_PAGE)
        cache = self._with_rows(lambda values: jnp.pad(values, added[:1])).replace(capacity=capacity)
        cache = cache._moved(sources, 1 if rows % self.shards else self.shards, donate)
        # A loop that carries a reordered cache needs its structure to stay the same.
        return cache if self.table is None else cache.replace(table=cache.page_table)

    def __repr__(self) -> str:
        lengths = "traced" if isinstance(self.lengths, Tracer) else self.lengths.tolist()
        return (
            f"KVCache({len(self.layers)} layers, {self._first_store.dtype}, layout={self.layout!r}, "
            f"capacity={self.capacity}, lengths={lengths}, {self.nbytes:,} bytes)"
        )

    @property
    def _first_store(self) -> Store:
        return next(pages.keys for pages in self.layers if pages)

    def _check_made_for(self, params: Described) -> None:
        """A cache may come from another model, or have been restored from bytes into one of another size."""
        page_format = PageFormat(self._first_store.dtype, self.layout)
        expected = page_format.create_layers(
            params, _page_count(self.batch, self.capacity, self.shards), jax.ShapeDtypeStruct
        )
        if _described(self.layers) != _described(expected):
            raise ValueError(
                f"this cache's arrays do not fit this model with {self.batch} rows of {self.capacity} tokens; "
                "make it with KVCache.create from the same params, and restore bytes into one made alike"
            )

    def _with_rows(self, change: Any) -> "KVCache":
        return self.replace(**{name: change(getattr(self, name)) for name in ("lengths", "overflowed", "long_rope")})

    def _pages_in_whole_array(self) -> PageTable:
        shard_of_row = jnp.arange(self.batch, dtype=jnp.int32) // (self.batch // self.shards)
        return self.page_table + shard_of_row[:, None] * (len(self._first_store.data) // self.shards)

    def _moved(self, sources: PageTable, shards: int, donate: bool) -> "KVCache":
        """New arrays, in which each row has its own copy of the pages that `sources` names."""
        order = jnp.pad(sources.reshape(shards, -1), ((0, 0), (1, 0)), constant_values=SPARE_PAGE).ravel()

        def moved(array: Array) -> Array:
            new = _take_pages(array, order, is_split=shards > 1)
            # Under jit it is for the compiler to free the old array, and a restored one is NumPy's.
            if donate and isinstance(array, jax.Array) and not isinstance(new, Tracer):
                new.block_until_ready()
                array.delete()
            return new

        return self.replace(layers=jax.tree.map(moved, self.layers), table=None, shards=shards)


def _columns(capacity: int) -> int:
    return -(-capacity // PAGE)


def _page_count(batch: int, capacity: int, shards: int) -> int:
    return batch * _columns(capacity) + shards  # Each shard has a spare one.


def _described(layers: Layers) -> Layers:
    return jax.tree.map(lambda array: (array.shape, array.dtype), layers)


def _take_pages(array: Array, order: Int[Array, " pages"], is_split: bool) -> Array:
    """The result keeps the array's sharding, except over pages unless `is_split`."""
    placed = jax.typeof(array).sharding if isinstance(array, Tracer) else getattr(array, "sharding", None)
    if not isinstance(placed, NamedSharding) or not any(placed.spec):
        return jnp.asarray(array).at[order].get(mode="clip")
    pages, *others = placed.spec
    placed = placed.update(spec=PartitionSpec(pages if is_split else None, *others))
    if placed.mesh.explicit_axes:
        return array.at[order].get(mode="clip", out_sharding=placed)
    return jax.device_put(array.at[order].get(mode="clip"), placed)
