"""The KV cache: a store of keys and one of values per layer, and a length per row."""

import math
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax.core import Tracer
from jax.sharding import NamedSharding
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxllm.backend import Backend
from jaxllm.cache.span import Span
from jaxllm.cache.store import STORED, Store
from jaxllm.cache.table import claim, own_slots
from jaxllm.config import Config
from jaxllm.sharding import CACHE_AXES, sharding
from jaxllm.weights.tiled import LANES, tile_count
from kernels_pallas.gpu.tiles import KEYS as GPU_TILE

# "tokens" stores a token's key in one run. "tiles" transposes keys and pads values for the CPU kernel's vectors.
Layout = Literal["tokens", "tiles"]
LayerCache = tuple[Store, Store]


class Described(Protocol):
    @property
    def config(self) -> Config: ...
    @property
    def backend(self) -> Backend: ...


class KVCache(struct.PyTreeNode):
    layers: tuple[LayerCache, ...]
    lengths: Int[Array, " batch"]
    overflowed: Bool[Array, " batch"]  # Whether a write was refused for want of room.
    table: Int[Array, "batch stored"] | None
    capacity: int = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, params: Described, batch: int, capacity: int, dtype: Any = None, layout: Layout | None = None
    ) -> "KVCache":
        """An empty cache, by default of the type that `load` was given and in the back end's layout."""
        config, backend = params.config, params.backend
        name: Any = jnp.dtype(dtype or backend.kv_cache or config.dtype).name
        if name not in STORED or layout not in (None, "tokens", "tiles") or min(batch, capacity) < 1:
            raise ValueError(
                f"a cache needs a batch and capacity of 1 or more, a type among {', '.join(STORED)} and the layout "
                f"'tokens' or 'tiles'; got {batch}, {capacity}, {name} and {layout!r}"
            )
        if config.positions == "learned":  # A row that runs out of positions is then flagged like any full one.
            capacity = min(capacity, config.context)
        tiles, dim = tile_count(capacity), config.head_dim
        keys = values = (_whole(capacity, GPU_TILE if backend.attend.name == "pallas" else 1), dim)
        if layout == "tiles" or (layout is None and backend.attend.name == "numba"):
            keys, values = (tiles, dim, LANES), (tiles * LANES, tile_count(dim) * LANES)

        def zeros(shape: tuple[int, ...], dtype: Any, *axes: str) -> Array:
            return jnp.zeros(shape, dtype, device=backend.mesh and sharding(backend.mesh, config, axes, shape))

        def store(shape: tuple[int, ...]) -> Store:
            heads = (batch, config.kv_heads)
            affine = zeros((*heads, values[0]), jnp.uint32, *CACHE_AXES) if name == "int8" else None
            return Store(zeros((*heads, *shape), STORED[name], *CACHE_AXES), affine, name, dim)

        layers = tuple((store(keys), store(values)) for _ in range(config.layers))
        return cls(layers, zeros((batch,), jnp.int32), zeros((batch,), bool), None, capacity)

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def layout(self) -> Layout:
        return "tiles" if self.layers[0][0].transposed else "tokens"

    @property
    def nbytes(self) -> int:
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(self))

    def reserve(
        self, counts: Int[Array, " rows"], time: int, slots: Int[Array, " rows"] | None = None
    ) -> tuple[Span, "KVCache"]:
        """Make room for new tokens, which each layer then writes. A row that does not fit takes none and is flagged."""
        starts = self.lengths if slots is None else self.lengths.at[slots].get(mode="fill", fill_value=0)
        fits = starts + counts <= self.capacity
        span = Span.create(starts, jnp.where(fits, counts, 0), time)

        def by_slot(values: Array) -> Array:
            return values if slots is None else jnp.zeros(self.batch, values.dtype).at[slots].set(values, mode="drop")

        lengths = self.lengths + by_slot(span.counts)
        table = None if self.table is None else claim(self.table, self.lengths, lengths, time)
        cache = self.replace(lengths=lengths, overflowed=self.overflowed | by_slot(~fits), table=table)
        return span.replace(slots=slots, table=table if table is None or slots is None else table[slots]), cache

    def trim(self, lengths: ArrayLike | list[int]) -> "KVCache":
        """Drop each row's tokens past its length; a longer length changes nothing. No key or value is copied."""
        trimmed = jnp.clip(jnp.broadcast_to(jnp.asarray(lengths, jnp.int32), self.lengths.shape), 0, self.lengths)
        return self.replace(lengths=trimmed, overflowed=self.overflowed & (trimmed == self.lengths))

    def reorder(self, parents: ArrayLike | list[int]) -> "KVCache":
        """Let row i carry on from row `parents[i]`. Only the beam table moves."""
        rows = jnp.asarray(parents, jnp.int32)
        if rows.shape != (self.batch,) or not (
            isinstance(rows, Tracer) or set(rows.tolist()) <= set(range(self.batch))
        ):
            raise ValueError(f"parents must be {self.batch} row numbers below {self.batch}; got {parents}")
        table = own_slots(self.batch, self.layers[0][0].capacity) if self.table is None else self.table
        return self.replace(lengths=self.lengths[rows], overflowed=self.overflowed[rows], table=table[rows])

    def grow(self, capacity: int, batch: int | None = None, donate: bool = False) -> "KVCache":
        """A cache with more room or more rows.

        With `donate`, this one is freed a store at a time, so the peak is the new cache plus one old layer.
        """
        capacity, rows = max(capacity, self.capacity), max(batch or 0, self.batch)
        if (capacity, rows) == (self.capacity, self.batch):
            return self
        stored = _whole(capacity, math.gcd(self.layers[0][0].capacity, LANES if self.layout == "tiles" else GPU_TILE))

        def grown(array: Array) -> Array:
            larger = _padded(array, (rows, array.shape[1], stored // LANES if array.ndim == 5 else stored))
            if donate:
                larger.block_until_ready()
                array.delete()
            return larger

        return KVCache(
            jax.tree.map(grown, self.layers),
            _padded(self.lengths, (rows,)),
            _padded(self.overflowed, (rows,)),
            None if self.table is None else _padded(self.table, (rows, stored)),
            capacity,
        )

    def __repr__(self) -> str:
        lengths = "traced" if isinstance(self.lengths, Tracer) else self.lengths.tolist()
        return (
            f"KVCache({len(self.layers)} layers, {self.layers[0][0].dtype}, layout={self.layout!r}, "
            f"capacity={self.capacity}, lengths={lengths}, {self.nbytes:,} bytes)"
        )


def _whole(tokens: int, tile: int) -> int:
    return tokens + -tokens % tile


def _padded(array: Array, leading: tuple[int, ...]) -> Array:
    shape = leading + array.shape[len(leading) :]
    widths = tuple((0, new - old) for new, old in zip(shape, array.shape, strict=True))
    shards = None if isinstance(array, Tracer) else array.sharding
    kept = isinstance(shards, NamedSharding) and shape[0] % (len(array) // shards.shard_shape(array.shape)[0]) == 0
    return jax.jit(jnp.pad, static_argnums=1, out_shardings=shards if kept else None)(array, widths)
