"""The arrays behind the engine's pages."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxllm.cache.state import KVPages, PageFormat, SharedWith, copy_pages
from jaxllm.config import Config
from jaxllm.engine.memory.budget import table_of
from jaxllm.engine.memory.manager import MemoryConfig
from jaxllm.engine.sequence import Page, PageCopy
from jaxllm.model.params import Params
from jaxllm.ops import memory
from jaxllm.sharding import constrain, data_shards, on_each_shard, page_axes, sharding

PAGES_A_CALL = 16  # Copies and transfers come in lists of this length, so that each is one program.


class PagePool:
    """Each layer's pages, for all data shards. A group's arrays double when a page past their end is needed.

    With the CPU kernels they never have to: they start as large as they can get, and take memory only where written.
    """

    def __init__(self, params: Params, config: MemoryConfig, first_pages: Sequence[int]) -> None:
        self._params, self._config, self._mesh = params, config, params.backend.mesh
        self._shards = data_shards(self._mesh)
        states, page_format = params.layer_states, PageFormat.of(params)
        tables = [None if isinstance(state, SharedWith) else state.table for state in states]
        self._members = [
            [index for index, table in enumerate(tables) if table == table_of(group)] for group in config.groups
        ]
        self._sizes = list(first_pages)  # Pages on each shard.
        self.layers: list[Any] = [None] * len(states)
        for members, size in zip(self._members, self._sizes, strict=True):
            for index in members:
                self.layers[index] = page_format.create(states[index], self._shards * size, self._allocate)
        for group in range(len(config.groups)):
            if not memory.is_lazy(params.backend):
                self._give_back(group, 0, first_pages[group] * self._shards)
            self._copy(self._members[group][:1], [[]] * self._shards)  # Compiles it, before any request waits.

    def grow(self, extents: Sequence[int]) -> None:
        """Make room for so many pages of each group, a layer at a time."""
        if all(extent <= size for extent, size in zip(extents, self._sizes, strict=True)):
            return
        sizes = self._fitted_sizes(extents)
        for group in sorted(range(len(sizes)), key=lambda group: sizes[group] - self._sizes[group]):
            old, self._sizes[group] = self._sizes[group], sizes[group]
            for index in self._members[group] if old != sizes[group] else ():
                resized = _resize(self.layers[index], sizes[group], self._mesh, self._params.config)
                self.layers[index] = jax.block_until_ready(resized)
            for first in range(0, self._shards * sizes[group], sizes[group]):
                self._give_back(group, first + old, first + sizes[group])

    def copy(self, copies_by_shard: list[list[PageCopy]]) -> None:
        for group, members in enumerate(self._members):
            own = [[copy for copy in copies if copy.group == group] for copies in copies_by_shard]
            for first in range(0, max(map(len, own)), PAGES_A_CALL):
                self._copy(members, [copies[first : first + PAGES_A_CALL] for copies in own])

    def give_back(self, shard: int, pages: Iterable[Page]) -> None:
        """Return the memory of free pages to the system, where that can be done."""
        inside = sorted(page for page in pages if page.number < self._sizes[page.group])
        # Neighbours have the same difference between their number and their place in the list.
        for (group, _), run in itertools.groupby(enumerate(inside), lambda at: (at[1].group, at[1].number - at[0])):
            numbers = [page.number + shard * self._sizes[group] for _, page in run]
            self._give_back(group, numbers[0], numbers[-1] + 1)

    def page_shapes(self, group: int) -> list[jax.ShapeDtypeStruct]:
        """The parts of one page, in the order that `read` and `write` have them."""
        return [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in self._arrays(group)]

    def read(self, shard: int, group: int, numbers: list[int]) -> list[np.ndarray]:
        """Each array's part of up to `PAGES_A_CALL` pages."""
        index = self._index(shard, group, numbers)
        parts = [_read(self.layers[member], index) for member in self._members[group]]
        return [np.asarray(part)[: len(numbers)] for part in jax.tree.leaves(parts)]

    def write(self, shard: int, group: int, numbers: list[int], parts: list[np.ndarray]) -> None:
        """Each part has `PAGES_A_CALL` rows, of which those past `numbers` go to the spare page."""
        index, members = self._index(shard, group, numbers), self._members[group]
        layers = jax.tree.structure([self.layers[member] for member in members]).unflatten(parts)
        for member, pages in zip(members, layers, strict=True):
            self.layers[member] = _write(self.layers[member], index, pages, self._mesh, self._params.config)
        jax.block_until_ready(self.layers)  # The caller may use its buffers again.

    def _fitted_sizes(self, extents: Sequence[int]) -> list[int]:
        """Doubled where too small. If that passes the budget, what is left of it is shared out instead."""
        sizes = list(self._sizes)
        for group, extent in enumerate(extents):
            while sizes[group] < extent:
                sizes[group] *= 2

        def cost(sizes: Sequence[int]) -> int:
            return sum(size * group.page_bytes for size, group in zip(sizes, self._config.groups, strict=True))

        if cost(sizes) <= self._config.budget:
            return sizes
        return [max(extent * self._config.budget // cost(extents), extent) for extent in extents]

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        if memory.is_lazy(self._params.backend):
            return memory.reserve(shape, dtype)
        axes = page_axes(self._shards)
        return jnp.zeros(shape, dtype, device=self._mesh and sharding(self._mesh, self._params.config, axes, shape))

    def _arrays(self, group: int) -> list[Array]:
        return jax.tree.leaves([self.layers[member] for member in self._members[group]])

    def _give_back(self, group: int, first: int, end: int) -> None:
        for array in self._arrays(group):
            memory.give_back(array, first, end)

    def _index(self, shard: int, group: int, numbers: list[int]) -> Int[np.ndarray, " PAGES_A_CALL"]:
        padded = np.pad(np.array(numbers, np.int32), (0, PAGES_A_CALL - len(numbers)))
        return padded + np.int32(shard * self._sizes[group])

    def _copy(self, members: list[int], copies_by_shard: list[list[PageCopy]]) -> None:
        pairs = np.zeros((self._shards, 2, PAGES_A_CALL), np.int32)
        for shard, copies in enumerate(copies_by_shard):
            pairs[shard, :, : len(copies)] = [copy.source for copy in copies], [copy.target for copy in copies]
        pairs = pairs if self._mesh else jax.device_put(pairs)
        for index in members:
            self.layers[index] = _copy(self.layers[index], pairs, self._mesh, self._params.config)


def _placed(pages: KVPages, mesh: Mesh | None, config: Config) -> KVPages:
    return constrain(pages, mesh, config, page_axes(data_shards(mesh)))


@functools.partial(jax.jit, static_argnums=(2, 3), donate_argnums=0)
def _copy(pages: KVPages, pairs: Int[Array, "shards 2 copies"], mesh: Mesh | None, config: Config) -> KVPages:
    def own(pages: KVPages, pairs: Array) -> KVPages:
        sources, targets = pairs[0]
        return copy_pages(pages, sources, targets, jnp.count_nonzero(targets))

    return _placed(on_each_shard(own, mesh, len(pairs))(pages, pairs), mesh, config)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _resize(pages: KVPages, size: int, mesh: Mesh | None, config: Config) -> KVPages:
    def resized(array: Array) -> Array:
        return jnp.pad(array[:size], [(0, max(size - len(array), 0))] + [(0, 0)] * (array.ndim - 1))

    own = functools.partial(jax.tree.map, resized)
    return _placed(on_each_shard(own, mesh, data_shards(mesh))(pages), mesh, config)


@jax.jit
def _read(pages: KVPages, index: Int[Array, " pages"]) -> KVPages:
    return jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), pages)


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
def _write(pages: KVPages, index: Int[Array, " pages"], new: KVPages, mesh: Mesh | None, config: Config) -> KVPages:
    return _placed(jax.tree.map(lambda array, part: array.at[index].set(part), pages, new), mesh, config)
