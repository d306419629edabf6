"""A row's settings as the sampling kernels see them, and the steps that turn its logits into scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from kernels_pallas.noise import gumbel
from kernels_pallas.scores import COLDEST, Scores, has_penalty, ordered, penalize, tempered

_FLOATS = 6  # The first fields of `Rows` are floats, and the rest are integers.


class Rows(NamedTuple):
    """Outside a kernel each field is [batch]. Inside it is a scalar (GPU) or a column (TPU)."""

    temperature: Array
    top_p: Array
    min_p: Array
    repetition: Array
    presence: Array
    frequency: Array
    top_k: Array  # 0 is off.
    seed_low: Array
    seed_high: Array
    step: Array
    biased: Array
    ends_barred: Array
    live: Array

    def tables(self) -> tuple[Float32[Array, "batch floats"], Int32[Array, "batch integers"]]:
        integers = [field.astype(jnp.int32) for field in self[_FLOATS:]]
        return jnp.stack(self[:_FLOATS], axis=1), jnp.stack(integers, axis=1)

    @classmethod
    def read(cls, floats: Any, integers: Any, column: Callable[[Any, int], Array]) -> "Rows":
        """The reverse of `tables`."""
        return cls(*(column(table, i) for table in (floats, integers) for i in range(table.shape[1])))

    @property
    def greedy(self) -> Array:
        return self.temperature < COLDEST

    @property
    def penalized(self) -> Array:
        return has_penalty(self.repetition, self.presence, self.frequency)

    def weight(self, x: Scores, best: Scores) -> Scores:
        """A probability, relative to that of the best token."""
        return jnp.exp(tempered(x, best, self.temperature))

    def noise(self, ids: Array) -> Scores:
        words = (jnp.broadcast_to(word, ids.shape) for word in (self.seed_low, self.seed_high, self.step, ids))
        return gumbel(*(lax.bitcast_convert_type(word, jnp.uint32) for word in words))


def any_row(flags: Array) -> Array:
    return flags if flags.ndim == 0 else jnp.max(jnp.where(flags, 1.0, 0.0)) > 0


def where_row(flags: Array, chosen: Scores, other: Scores) -> Scores:
    return jnp.where(jnp.broadcast_to(flags, chosen.shape), chosen, other)  # Mosaic GPU needs the broadcast.


def adjust(
    rows: Rows,
    logits: list[Scores],
    ids: list[Array],
    limit: int,
    *,
    bias: Callable[[], list[Array]],
    history: Callable[[], list[Array]],
    bar_ends: Callable[[list[Scores]], list[Scores]],
) -> list[Scores]:
    """Tiles of logits after the bias, the bars and the penalties. What no row needs is never read."""

    def add_bias(tiles: list[Scores]) -> list[Scores]:
        return [where_row(rows.biased != 0, x + b, x) for x, b in zip(tiles, bias(), strict=True)]

    def add_penalties(tiles: list[Scores]) -> list[Scores]:
        penalties = rows.repetition, rows.presence, rows.frequency
        return [penalize(x, h.astype(jnp.int32), *penalties) for x, h in zip(tiles, history(), strict=True)]

    tiles = logits
    for needed, step in (
        (rows.biased != 0, add_bias),
        (rows.ends_barred != 0, bar_ends),
        (rows.penalized, add_penalties),
    ):
        tiles = lax.cond(any_row(needed), step, list, tiles)
    return [jnp.where(i < limit, ordered(x), -jnp.inf) for x, i in zip(tiles, ids, strict=True)]
