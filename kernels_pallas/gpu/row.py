"""How a block of 128 threads reads one row of the sampler's inputs."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from kernels_pallas.rows import Rows, adjust
from kernels_pallas.scores import Scores
from kernels_pallas.search import Tokens

LANES = 128
SWEEP = 2048  # Columns in registers at a time when one block reads a whole row.


def _layout(width: int) -> Any:
    # One element a thread at a time: wider loads would need rows to be aligned, and a vocabulary may be odd.
    return plgpu.Layout.WG_STRIDED((width,), vec_size=1)


def full(value: float, width: int = LANES, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(width, value, dtype), _layout(width))


def iota(width: int = LANES) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=_layout(width))


def load(ref: Any) -> Array:
    return plgpu.load(ref, layout=_layout(ref.shape[0]), optimized=False)


class Row:
    def __init__(self, limit: int, logits: Any, history: Any, bias: Any, ends: Any, floats: Any, integers: Any) -> None:
        self.index = lax.axis_index("row")
        self.settings = Rows.read(floats, integers, lambda table, i: table[self.index, i])
        self.limit, self.vocab = limit, logits.shape[1]
        self.logits, self.history, self.bias, self.ends = logits, history, bias, ends

    @property
    def noisy(self) -> Array:
        """Whether any token can win, however low its rank."""
        return ~self.settings.greedy & (self.settings.top_k == 0)

    def tiles(self, starts: list[Array], width: int) -> tuple[list[Scores], list[Scores], list[Array]]:
        """Raw logits, scores and ids. A tile that would pass the row's end moves back, and bars what it repeats."""
        moved = [jnp.minimum(start, self.vocab - width) for start in starts]
        ids = [start + iota(width) for start in moved]

        def read(ref: Any) -> list[Array]:
            return [load(ref.at[self.index, pl.ds(start, width)]) for start in moved]

        def bar_ends(tiles: list[Scores]) -> list[Scores]:
            def bar(i: Array, tiles: list[Scores]) -> list[Scores]:
                end = self.ends[self.index, i]
                return [jnp.where(tile_ids == end, -jnp.inf, x) for x, tile_ids in zip(tiles, ids, strict=True)]

            return lax.fori_loop(0, self.ends.shape[1], bar, tiles)

        loaded = zip(read(self.logits), ids, starts, strict=True)
        raw = [jnp.where(tile_ids >= start, x.astype(jnp.float32), -jnp.inf) for x, tile_ids, start in loaded]
        readers = {"bias": lambda: read(self.bias), "history": lambda: read(self.history), "bar_ends": bar_ends}
        return raw, adjust(self.settings, raw, ids, self.limit, **readers), ids

    def whole(self) -> Tokens:
        width = min(SWEEP, self.vocab // LANES * LANES)

        def sweep(step: Any, carry: Any) -> Any:
            def visit(tile: Array, carry: Any) -> Any:
                _, [x], [ids] = self.tiles([tile * width], width)
                return step(carry, x, ids)

            return lax.fori_loop(0, pl.cdiv(self.limit, width), visit, carry)

        return Tokens(sweep, lambda value: full(value, width))
