"""The state that a layer keeps between calls: how it declares it, and the arrays that hold it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.backend import Backend, CacheType
from jaxllm.cache.batch import FULL, RECURRENT
from jaxllm.cache.store import STORED, Store
from jaxllm.config import PAGE, Config
from jaxllm.weights.tiled import LANES, tile_count

# "tokens" stores a token's key in one run. "tiles" transposes keys and pads values for the CPU kernel's vectors.
Layout = Literal["tokens", "tiles"]


@dataclass(frozen=True)
class Paged:
    """A key and a value for each token. With a window, older ones are never read again."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None

    @property
    def table(self) -> int:
        return self.window or FULL


@dataclass(frozen=True)
class Pooled:
    """A float32 vector for each block of tokens. It lies in pages, as `[pages, 1, PAGE // block, dim]`."""

    block: int
    dim: int

    @property
    def table(self) -> int:
        return FULL


@dataclass(frozen=True)
class Recurrent:
    """Float32 arrays whose size does not grow with the sequence. They cannot be rewound."""

    window: tuple[int, ...]  # The shape of a convolution's last inputs.
    memory: tuple[int, ...] | None

    @property
    def table(self) -> int:
        return RECURRENT


@dataclass(frozen=True)
class SharedWith:
    """The layer reads what an earlier one wrote."""

    layer: int


State = Paged | Pooled | Recurrent | SharedWith


class KVPages(NamedTuple):
    keys: Store
    values: Store


class RecurrentState(NamedTuple):
    """Each array is `[slots, 1, ...]`. The second axis is the one that a mesh splits in pages, so these stay whole."""

    window: Any
    memory: Any


# The arrays of each state that the layers declare, in order. Most layers have one. A `SharedWith` has None.
Layers = tuple[KVPages | RecurrentState | Array | None, ...]


class Described(Protocol):
    """What a cache has to know of `Params`."""

    @property
    def config(self) -> Config: ...
    @property
    def backend(self) -> Backend: ...
    @property
    def layer_states(self) -> Sequence[State]: ...


@dataclass(frozen=True)
class PageFormat:
    dtype: CacheType
    layout: Layout

    @classmethod
    def of(cls, params: Described, dtype: Any = None, layout: Layout | None = None) -> "PageFormat":
        """By default, the type that `load` was given and the back end's layout."""
        name: Any = jnp.dtype(dtype or params.backend.kv_cache or params.config.dtype).name
        if name not in STORED or layout not in (None, "tokens", "tiles"):
            raise ValueError(
                f"a cache needs a type among {', '.join(STORED)} and the layout 'tokens' or 'tiles'; "
                f"got {name} and {layout!r}"
            )
        return cls(name, layout or ("tiles" if params.backend.attend.name == "numba" else "tokens"))

    def create(self, state: State, pages: int, allocate: Callable[[tuple[int, ...], str], Any]) -> Any:
        """One layer's pages, in arrays from `allocate(shape, dtype)`. A recurrent layer's page is a slot of state."""
        if isinstance(state, SharedWith):
            return None
        if isinstance(state, Pooled):
            return allocate((pages, 1, PAGE // state.block, state.dim), "float32")
        if isinstance(state, Recurrent):
            shapes = state.window, state.memory
            return RecurrentState(*(shape and allocate((pages, 1, *shape), "float32") for shape in shapes))

        def store(dim: int, shape: tuple[int, ...]) -> Store:
            data = allocate((pages, state.heads, *shape), STORED[self.dtype])
            affine = allocate((pages, state.heads, PAGE), "uint32") if self.dtype == "int8" else None
            return Store(data, affine, self.dtype, dim)

        if self.layout == "tokens":
            return KVPages(*(store(dim, (PAGE, dim)) for dim in (state.key_dim, state.value_dim)))
        keys = store(state.key_dim, (PAGE // LANES, state.key_dim, LANES))
        return KVPages(keys, store(state.value_dim, (PAGE, tile_count(state.value_dim) * LANES)))

    def page_bytes(self, state: State) -> int:
        arrays = jax.tree.leaves(self.create(state, 1, jax.ShapeDtypeStruct))
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def copy_pages(layers: Any, sources: Int[Array, " copies"], targets: Int[Array, " copies"], count: Any) -> Any:
    """Make the first `count` copies, in order, in every array of `layers`."""

    def copy(index: Any, layers: Any) -> Any:
        pages = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, sources[index], 1), layers)
        # Fused with the write, the read would keep XLA from updating in place.
        layers, pages = jax.lax.optimization_barrier((layers, pages))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=targets[index], axis=0)
        return jax.tree.map(write, layers, pages)

    return jax.lax.fori_loop(0, count, copy, layers)
