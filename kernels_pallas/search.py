"""Top-k, top-p, min-p and the draw without a sort, for both kernels.

Top-k is a bisection on the value. Top-p needs no cut at all: the draw is the survivor with the best noisy score, so
the best scorer is proposed, and if too much probability lies above it, it is dropped with everything below it. The
first proposal stands with probability at least p, and each later one halves what is left, on average.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from kernels_pallas.rows import Rows, any_row, where_row
from kernels_pallas.scores import LARGEST, Scores, tempered


class Tokens(NamedTuple):
    """Scores and their ids, wherever they lie. `sweep(step, carry)` folds `step(carry, x, ids)` over tiles of them."""

    sweep: Callable[[Callable[[Any, Scores, Array], Any], Any], Any]
    full: Callable[[float], Scores]  # A tile of one value.

    def sum(self, term: Callable[[Scores], Scores]) -> Scores:
        return across(jnp.sum, self.sweep(lambda total, x, _: total + term(x), self.full(0)))


class Draw(NamedTuple):
    token: Array  # A float, which holds any id exactly and which every back end can reduce.
    x: Scores
    score: Scores  # Minus infinity if no token was left.


def across(reduce: Callable[..., Array], tile: Array) -> Array:
    """Reduces a tile of one row to a scalar, or a tile of several rows to a column."""
    return reduce(tile) if tile.ndim == 1 else reduce(tile, axis=1, keepdims=True)


def search(tokens: Tokens, rows: Rows, best: Scores, at_least: Scores) -> Array:
    """The draw from whole rows. `at_least` is any lower bound on the top-k cut."""

    def sampled() -> Array:
        cut = top_k_cut(tokens, rows, best, at_least)
        total = lax.cond(any_row(rows.top_p < 1), lambda: mass_from(tokens, rows, best, cut), lambda: best)
        return draw(tokens, rows, best, cut, total, lambda x: mass_above(tokens, rows, best, x)).token

    return lax.cond(any_row(~rows.greedy), sampled, lambda: _argmax(tokens, lambda x, _: x).token)


def top_k_cut(tokens: Tokens, rows: Rows, best: Scores, at_least: Scores) -> Scores:
    """The k-th largest score. Each round moves a bound onto a real score, so ties end it early."""
    k = jnp.where(rows.greedy, 1, rows.top_k).astype(jnp.float32)

    def narrow(bounds: tuple[Scores, Scores]) -> tuple[Scores, Scores]:
        low, high = bounds
        middle = 0.5 * low + 0.5 * high
        middle = jnp.where((low < middle) & (middle < high), middle, low)

        def split(carry: tuple[Scores, ...], x: Scores, _: Array) -> tuple[Scores, ...]:
            count, above, below = carry
            up = x > middle
            above, below = jnp.where(up, jnp.minimum(above, x), above), jnp.where(up, below, jnp.maximum(below, x))
            return jnp.where(up, count + 1, count), above, below

        count, above, below = tokens.sweep(split, (tokens.full(0), tokens.full(jnp.inf), tokens.full(-jnp.inf)))
        count = across(jnp.sum, count)
        enough = count >= k
        nearest = across(jnp.max, where_row(enough, -above, below))
        nearest = jnp.where(enough, -nearest, nearest)
        # With k scores above the middle, or k - 1, the nearest one is the k-th.
        unsettled = low < high
        return jnp.where(unsettled & (count >= k - 1), nearest, low), jnp.where(unsettled & (count <= k), nearest, high)

    bounds = jnp.where(k == 1, best, jnp.maximum(at_least, -LARGEST)), jnp.where(k == 0, -jnp.inf, best)
    return lax.while_loop(lambda bounds: any_row(bounds[0] < bounds[1]), narrow, bounds)[1]


def mass_from(tokens: Tokens, rows: Rows, best: Scores, cut: Scores) -> Scores:
    return tokens.sum(lambda x: jnp.where(x >= cut, rows.weight(x, best), 0))


def mass_above(tokens: Tokens, rows: Rows, best: Scores, bound: Scores) -> Scores:
    return tokens.sum(lambda x: jnp.where(x > bound, rows.weight(x, best), 0))


def draw(tokens: Tokens, rows: Rows, best: Scores, cut: Scores, total: Scores, above: Callable[..., Scores]) -> Draw:
    """The best noisy score from `cut` up that top-p and min-p leave. `above(x)` is the part of `total` above x."""
    log_min_p = jnp.log(rows.min_p)

    def propose(carry: tuple[Draw, Scores, Scores]) -> tuple[Draw, Scores, Scores]:
        _, rejected, _ = carry

        def score(x: Scores, ids: Array) -> Scores:
            z = tempered(x, best, rows.temperature)
            noisy = where_row(rows.greedy, z, z + rows.noise(ids))
            return jnp.where((x >= cut) & (x > rejected) & (z >= log_min_p), noisy, -jnp.inf)

        drawn = _argmax(tokens, score)
        doubtful = (rows.top_p < 1) & (drawn.x < best) & (drawn.x > rejected)
        mass = lax.cond(any_row(doubtful), above, lambda x: x, drawn.x)
        refused = doubtful & (mass >= rows.top_p * total)
        return drawn, jnp.where(refused, drawn.x, rejected), jnp.where(refused, 1.0, 0.0)

    # jax 0.11.2 cannot lower `full_like` of a scalar for a GPU.
    start = Draw(best, best, best), jnp.full(best.shape, -jnp.inf, best.dtype), jnp.ones(best.shape, best.dtype)
    return lax.while_loop(lambda carry: any_row(carry[2] > 0), propose, start)[0]


def _argmax(tokens: Tokens, score: Callable[[Scores, Array], Scores]) -> Draw:
    """The lowest id among equals, and id 0 if every score is minus infinity."""

    def keep_better(kept: Draw, x: Scores, ids: Array) -> Draw:
        new = Draw(ids.astype(jnp.float32), x, score(x, ids))
        better = new.score > kept.score
        return Draw(*(jnp.where(better, *pair) for pair in zip(new, kept, strict=True)))

    lanes = tokens.sweep(keep_better, Draw(tokens.full(0), tokens.full(-jnp.inf), tokens.full(-jnp.inf)))
    top = across(jnp.max, lanes.score)
    token = across(jnp.min, jnp.where(lanes.score == top, lanes.token, LARGEST))
    return Draw(token, across(jnp.max, jnp.where(lanes.token == token, lanes.x, -jnp.inf)), top)
