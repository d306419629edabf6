"""The KV cache of the pure functions: pages for each layer, a page table, and a length for each row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.core import Tracer
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxllm.cache.batch import RECURRENT, Batch, PageTable
from jaxllm.cache.state import Described, Layers, Layout, PageFormat, Recurrent, RecurrentState, SharedWith, copy_pages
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
    page_format: PageFormat = struct.field(pytree_node=False)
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
            layers=_create_layers(params, page_format, batch, capacity, shards, allocate),
            lengths=zeros((batch,), jnp.int32),
            overflowed=zeros((batch,), bool),
            long_rope=zeros((batch,), bool),
            table=None,
            capacity=capacity,
            page_format=page_format,
            shards=shards,
        )

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def layout(self) -> Layout:
        return self.page_format.layout

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self))

    @property
    def page_table(self) -> PageTable:
        if self.table is not None:
            return jnp.asarray(self.table)
        return self._own_pages(_columns(self.capacity))

    def page_tables(self, params: Described) -> dict[int, PageTable]:
        """All attention layers have one table. One with a window keeps its old pages too, so that `trim` works."""
        tables = (state.table for state in params.layer_states if not isinstance(state, SharedWith))
        return {table: self._own_pages(1) if table == RECURRENT else self.page_table for table in tables}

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
            copied = copy_pages([None if _is_recurrent(layer) else layer for layer in self.layers], *copies)
            layers = tuple(old if new is None else new for new, old in zip(copied, self.layers, strict=True))
            cache = cache.replace(table=table, layers=layers)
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
        if any(map(_is_recurrent, self.layers)):
            raise ValueError(
                "this model's recurrent state cannot be rewound; keep the earlier cache, and go on from it"
            )
        trimmed = jnp.clip(jnp.broadcast_to(jnp.asarray(lengths, jnp.int32), self.lengths.shape), 0, self.lengths)
        return self.replace(lengths=trimmed, overflowed=self.overflowed & (trimmed == self.lengths))

    def reorder(self, parents: ArrayLike | list[int]) -> "KVCache":
        """Let row i carry on from row `parents[i]`. No page moves, unless rows lie on several data shards."""
        rows = jnp.asarray(parents, jnp.int32)
        if rows.shape != (self.batch,) or not (
            isinstance(rows, Tracer) or set(rows.tolist()) <= set(range(self.batch))
        ):
            raise ValueError(f"parents must be {self.batch} row numbers below {self.batch}; got {parents}")
        cache = self._with_rows(lambda values: jnp.asarray(values)[rows])
        slots = self._in_whole_array(self._own_pages(1))[rows]
        if self.shards == 1:
            has_state = any(map(_is_recurrent, self.layers))
            layers = _moved(self.layers, None, slots, shards=1) if has_state else self.layers
            return cache.replace(table=self.page_table[rows], layers=layers)
        pages = self._in_whole_array(self.page_table)[rows]
        return cache.replace(table=None, layers=_moved(self.layers, pages, slots, self.shards))

    def grow(self, capacity: int, batch: int | None = None, donate: bool = False) -> "KVCache":
        """A cache with more room or more rows.

        With `donate`, this one is freed an array at a time, so the peak is the new cache plus one old layer.
        """
        capacity = max(capacity, self.capacity)
        rows = max(batch or 0, self.batch)
        if (capacity, rows) == (self.capacity, self.batch):
            return self
        added = ((0, rows - self.batch), (0, _columns(capacity) - _columns(self.capacity)))
        pages = jnp.pad(self._in_whole_array(self.page_table), added, constant_values=SPARE_PAGE)
        slots = jnp.pad(self._in_whole_array(self._own_pages(1)), (added[0], (0, 0)), constant_values=SPARE_PAGE)
        shards = 1 if rows % self.shards else self.shards
        cache = self._with_rows(lambda values: jnp.pad(values, added[:1])).replace(
            layers=_moved(self.layers, pages, slots, shards, donate), table=None, capacity=capacity, shards=shards
        )
        # A loop that carries a reordered cache needs its structure to stay the same.
        return cache if self.table is None else cache.replace(table=cache.page_table)

    def __repr__(self) -> str:
        lengths = "traced" if isinstance(self.lengths, Tracer) else self.lengths.tolist()
        return (
            f"KVCache({len(self.layers)} layers, {self.page_format.dtype}, layout={self.layout!r}, "
            f"capacity={self.capacity}, lengths={lengths}, {self.nbytes:,} bytes)"
        )

    def _check_made_for(self, params: Described) -> None:
        """A cache may come from another model, or have been restored from bytes into one of another size."""
        expected = _create_layers(
            params, self.page_format, self.batch, self.capacity, self.shards, jax.ShapeDtypeStruct
        )
        if _described(self.layers) != _described(expected):
            raise ValueError(
                f"this cache's arrays do not fit this model with {self.batch} rows of {self.capacity} tokens; "
                "make it with KVCache.create from the same params, and restore bytes into one made alike"
            )

    def _with_rows(self, change: Any) -> "KVCache":
        return self.replace(**{name: change(getattr(self, name)) for name in ("lengths", "overflowed", "long_rope")})

    def _own_pages(self, columns: int) -> PageTable:
        return jnp.tile(own_pages(self.batch // self.shards, columns), (self.shards, 1))

    def _in_whole_array(self, table: PageTable) -> PageTable:
        """A table's pages count from the start of their shard."""
        rows = self.batch // self.shards
        shard_of_row = jnp.arange(self.batch, dtype=jnp.int32) // rows
        return table + shard_of_row[:, None] * (rows * table.shape[1] + 1)


def _columns(capacity: int) -> int:
    return -(-capacity // PAGE)


def _is_recurrent(layer: Any) -> bool:
    return isinstance(layer, RecurrentState)


def _create_layers(
    params: Described, page_format: PageFormat, batch: int, capacity: int, shards: int, allocate: Callable[..., Any]
) -> Layers:
    """Each row has its pages or its one slot of state, and each shard has a spare one."""
    layers = []
    for state in params.layer_states:
        columns = 1 if isinstance(state, Recurrent) else _columns(capacity)
        layers.append(page_format.create(state, batch * columns + shards, allocate))
    return tuple(layers)


def _moved(layers: Layers, pages: PageTable | None, slots: PageTable, shards: int, donate: bool = False) -> Layers:
    """New arrays, in which each row has its own copy of the `pages`, if any are named, and of the `slots`."""

    def take(sources: PageTable, array: Array) -> Array:
        order = jnp.pad(sources.reshape(shards, -1), ((0, 0), (1, 0)), constant_values=SPARE_PAGE).ravel()
        new = _take_pages(array, order, is_split=shards > 1)
        # Under jit it is for the compiler to free the old array, and a restored one is NumPy's.
        if donate and isinstance(array, jax.Array) and not isinstance(new, Tracer):
            new.block_until_ready()
            array.delete()
        return new

    def move(layer: Any) -> Any:
        sources = slots if _is_recurrent(layer) else pages
        return layer if sources is None else jax.tree.map(functools.partial(take, sources), layer)

    return tuple(map(move, layers))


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
