"""The sampler for Hopper and later GPUs: two launches, and usually one pass over the logits.

`_survey` spreads a row over blocks. Each thread keeps a shortlist of the best few tokens that it sees, and a floor: the
best that it let go. `_choose` gives each row one block, merges the shortlists and draws from them. That draw is exact
if nothing at or under the floor could have changed it. Otherwise the block searches the whole row.

Rows with top-k, and greedy rows, rank tokens by score. The others rank them by score plus noise.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32, UInt16

from kernels_pallas import search
from kernels_pallas.gpu.launch import LANE
from kernels_pallas.gpu.row import LANES, Row, full, iota, load
from kernels_pallas.rows import Rows
from kernels_pallas.scores import LARGEST, Scores

# A lane is an id modulo the row's threads, so neighbouring ids never compete for one. The chance that four of the best
# 50 share one of 2048 lanes is 3 in 100,000, and that nine share one of the 128 merged lanes far less.
SURVEY_DEPTH = 3
MERGED_DEPTH = 8
UNROLL = 8  # Loads that a thread has in flight.

Entry = tuple[Array, ...]  # A tile's (rank, id), and then its score where that is not the rank.


class Shortlist(NamedTuple):
    entries: list[Entry]  # Best first, in each lane.
    floor: Scores

    @classmethod
    def empty(cls, depth: int, noisy: bool) -> "Shortlist":
        entry = full(-jnp.inf), full(0, dtype=jnp.int32), full(-jnp.inf)
        return cls([entry if noisy else entry[:2]] * depth, full(-jnp.inf))

    def insert(self, new: Entry) -> "Shortlist":
        entries = []
        for old in self.entries:
            better, pairs = new[0] > old[0], list(zip(new, old, strict=True))
            entries.append(tuple(jnp.where(better, a, b) for a, b in pairs))
            new = tuple(jnp.where(better, b, a) for a, b in pairs)
        return Shortlist(entries, jnp.maximum(self.floor, new[0]))


class Totals(NamedTuple):
    """Sums over a lane, a block or a row. Each is relative to the maximum before it."""

    raw_peak: Scores
    raw_mass: Scores
    best: Scores
    mass: Scores  # At the row's temperature, and only for noisy rows.
    floor: Scores

    def combined(self, settings: Rows) -> "Totals":
        raw_peak, best = jnp.max(self.raw_peak), jnp.max(self.best)
        raw_mass = jnp.sum(self.raw_mass * jnp.exp(self.raw_peak - raw_peak))
        mass = jnp.sum(self.mass * settings.weight(self.best, best))
        return Totals(raw_peak, raw_mass, best, mass, jnp.max(self.floor))


_NOTHING = -LARGEST, 0.0, -jnp.inf, 0.0, -jnp.inf  # The `Totals` of no tokens.


def draw(
    logits: Float[Array, "batch vocab"],
    rows: Rows,
    history: UInt16[Array, "batch vocab"],
    bias: Float32[Array, "batch vocab"],
    ends: Int32[Array, "batch ends"],
    *,
    limit: int,
    interpret: Any = None,
) -> tuple[Int32[Array, "batch"], Float32[Array, "batch"]]:
    """Each row's token, and its log-probability under the raw logits."""
    batch, vocab = logits.shape
    if vocab < LANES:
        padding = (0, 0), (0, LANES - vocab)
        logits = jnp.pad(logits, padding, constant_values=-jnp.inf)
        history, bias = jnp.pad(history, padding), jnp.pad(bias, padding)
    # A large batch fills the GPU anyway, and fewer blocks a row leave less to merge.
    blocks = min(32 if batch <= 32 else 16, pl.next_power_of_2(pl.cdiv(vocab, LANES * UNROLL)))
    inputs = logits, history, bias, ends, *rows.tables()
    array, dtypes = jax.ShapeDtypeStruct, (jnp.float32, jnp.int32, jnp.float32)
    parameters = plgpu.CompilerParams(lowering_semantics=LANE)
    kernel = partial(plgpu.kernel, compiler_params=parameters, interpret=interpret)
    surveyed = kernel(
        partial(_survey, limit),
        out_type=[
            array((batch, len(Totals._fields), LANES), jnp.float32),
            *(array((batch, blocks, SURVEY_DEPTH, LANES), dtype) for dtype in dtypes),
        ],
        grid=(batch, blocks),
        grid_names=("row", "block"),
    )(*inputs)
    token, logprob = kernel(
        partial(_choose, limit),
        out_type=[array((batch,), jnp.int32), array((batch,), jnp.float32)],
        scratch_types=[plgpu.SMEM((MERGED_DEPTH * LANES,), dtype) for dtype in (jnp.float32, jnp.int32)],
        grid=(batch,),
        grid_names=("row",),
    )(*inputs, *surveyed)
    return token, logprob


def _survey(limit: int, *refs: Any) -> None:
    row, (totals_ref, *entry_refs) = Row(limit, *refs[:6]), refs[6:]
    settings, block, stride = row.settings, lax.axis_index("block"), entry_refs[0].shape[1] * LANES

    def survey(noisy: bool) -> None:
        unroll = 2 if noisy else UNROLL  # Noise is bound by arithmetic, not by memory.

        def visit(i: Array, carry: tuple[Shortlist, Totals]) -> tuple[Shortlist, Totals]:
            shortlist, (raw_peak, raw_mass, best, mass, floor) = carry
            raw, scores, ids = row.tiles([(i * unroll + j) * stride + block * LANES for j in range(unroll)], LANES)
            peak = reduce(jnp.maximum, raw, raw_peak)
            raw_mass = sum((jnp.exp(x - peak) for x in raw), raw_mass * jnp.exp(raw_peak - peak))
            if noisy:
                before, best = best, reduce(jnp.maximum, scores, best)
                mass = sum((settings.weight(x, best) for x in scores), mass * settings.weight(before, best))
            for x, tile in zip(scores, ids, strict=True):
                entry = (x + settings.temperature * settings.noise(tile), tile, x) if noisy else (x, tile)
                shortlist = shortlist.insert(entry)
            return shortlist, Totals(peak, raw_mass, best, mass, floor)

        start = Shortlist.empty(SURVEY_DEPTH, noisy), Totals(*map(full, _NOTHING))
        shortlist, totals = lax.fori_loop(0, pl.cdiv(row.vocab, stride * unroll), visit, start)
        for depth, entry in enumerate(shortlist.entries):
            for ref, tile in zip(entry_refs, entry, strict=False):
                ref[row.index, block, depth] = tile
        totals = totals._replace(floor=shortlist.floor, best=totals.best if noisy else shortlist.entries[0][0])
        for i, total in enumerate(totals.combined(settings)):
            totals_ref[row.index, i, block] = total

    pl.when(settings.live != 0)(lambda: lax.cond(row.noisy, partial(survey, True), partial(survey, False)))


def _choose(limit: int, *refs: Any) -> None:
    row, (totals_ref, *entry_refs, token_ref, logprob_ref, scores_ref, ids_ref) = Row(limit, *refs[:6]), refs[6:]
    settings, blocks = row.settings, entry_refs[0].shape[1]

    def merge(noisy: bool) -> Scores:
        """Puts the row's shortlist in shared memory, from where it loads as one tile, and gives its floor."""
        unroll = 1 if noisy else min(blocks, 2)

        def visit(i: Array, shortlist: Shortlist) -> Shortlist:
            places = [(row.index, i * unroll + j, depth) for j in range(unroll) for depth in range(SURVEY_DEPTH)]
            entries = [tuple(load(ref.at[place]) for ref in entry_refs[: 3 if noisy else 2]) for place in places]
            return reduce(Shortlist.insert, entries, shortlist)

        shortlist = lax.fori_loop(0, blocks // unroll, visit, Shortlist.empty(MERGED_DEPTH, noisy))
        for depth, entry in enumerate(shortlist.entries):
            scores_ref[pl.ds(depth * LANES, LANES)] = entry[2 if noisy else 0]
            ids_ref[pl.ds(depth * LANES, LANES)] = entry[1]
        return jnp.max(shortlist.floor)

    def choose() -> tuple[Array, Scores]:
        by_block = (jnp.where(iota() < blocks, load(totals_ref.at[row.index, i]), x) for i, x in enumerate(_NOTHING))
        totals = Totals(*by_block).combined(settings)
        floor = jnp.maximum(totals.floor, lax.cond(row.noisy, partial(merge, True), partial(merge, False)))
        token = _decide(row, load(scores_ref), load(ids_ref), totals._replace(floor=floor))
        raw = row.logits[row.index, token].astype(jnp.float32)
        return token, raw - totals.raw_peak - jnp.log(totals.raw_mass)

    drawn = lax.cond(settings.live != 0, choose, lambda: (jnp.int32(0), jnp.float32(0)))
    token_ref[row.index], logprob_ref[row.index] = drawn


def _decide(row: Row, scores: Scores, ids: Array, totals: Totals) -> Array:
    settings, best = row.settings, totals.best
    listed = search.Tokens(lambda step, carry: step(carry, scores, ids), partial(full, width=len(scores)))
    cut = search.top_k_cut(listed, settings, best, jnp.float32(-jnp.inf))
    listed_mass = search.mass_from(listed, settings, best, cut)
    mass = jnp.where(row.noisy, totals.mass, listed_mass)

    def mass_above(x: Scores) -> Scores:
        # The row is read again only if the mass that is not on the shortlist could tip the balance.
        least, allowed = search.mass_above(listed, settings, best, x), settings.top_p * mass
        unsure = (least < allowed) & (least + (mass - listed_mass) >= allowed)
        return lax.cond(unsure, lambda: search.mass_above(row.whole(), settings, best, x), lambda: least)

    drawn = search.draw(listed, settings, best, cut, mass, mass_above)
    lowest_rank = jnp.where(row.noisy, best + settings.temperature * drawn.score, cut)
    exact = (lowest_rank > totals.floor) | (totals.floor == -jnp.inf)
    token = lax.cond(~exact, lambda: search.search(row.whole(), settings, best, cut), lambda: drawn.token)
    return token.astype(jnp.int32)
