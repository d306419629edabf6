"""The sampler for TPU. Eight rows at a time stream through once, and their scores stay in VMEM for the search."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Float32, Int32, UInt16

from kernels_pallas.rows import Rows, adjust
from kernels_pallas.scores import LARGEST, Scores
from kernels_pallas.search import Tokens, across, search

ROWS = 8  # One to a sublane, as XLA lays the logits out, so that nothing is copied on the way in.
CHUNK = 4096  # Columns fetched per grid step.
TILE = 512  # Columns in registers at a time.
VMEM_BYTES = 16 * 2**20  # What every generation grants a kernel by default.


def draw(
    logits: Float[Array, "batch vocab"],
    rows: Rows,
    history: UInt16[Array, "batch vocab"],
    bias: Float32[Array, "batch vocab"],
    ends: Int32[Array, "batch ends"],
    *,
    limit: int,
    interpret: Any = False,
) -> tuple[Int32[Array, "batch"], Float32[Array, "batch"]]:
    """Each row's token, and its log-probability under the raw logits."""
    batch, vocab = logits.shape
    chunk = min(CHUNK, pl.cdiv(vocab, TILE) * TILE)
    groups, chunks = pl.cdiv(batch, ROWS), pl.cdiv(vocab, chunk)
    # The scores, three inputs that are double-buffered, and a megabyte for the small blocks and spills.
    if (needed := 4 * ROWS * chunk * (chunks + 3 * 2) + 2**20) > VMEM_BYTES:
        raise ValueError(f'a vocabulary of {vocab} needs {needed} bytes of VMEM, over {VMEM_BYTES}; use backend="xla"')
    if logits.dtype == jnp.float16:  # TPUs cannot load it.
        logits = logits.astype(jnp.float32)

    def whole_groups(x: Array) -> Array:
        return jnp.pad(x, ((0, groups * ROWS - batch), (0, 0)))

    # A row that is not live becomes greedy with default settings, so that it never prolongs a search.
    live = rows.live
    rows = Rows(*(jnp.where(live, field, jnp.zeros_like(field)) for field in rows))
    wanted = jnp.stack([live, rows.penalized & live, rows.biased], axis=1)
    wanted = jnp.any(whole_groups(wanted).reshape(groups, ROWS, 3), axis=1).astype(jnp.int32).reshape(-1)

    def streamed(which: int) -> pl.BlockSpec:
        # The pipeline does not fetch a block whose index is unchanged, so an unwanted input stays at (0, 0).
        return pl.BlockSpec((ROWS, chunk), lambda g, c, wanted: (g * wanted[3 * g + which], c * wanted[3 * g + which]))

    def per_row(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((ROWS, width), lambda g, c, wanted: (g, 0))

    tables = [whole_groups(table) for table in (*rows.tables(), ends)]
    token, log_total = pl.pallas_call(
        partial(_kernel, vocab, limit),
        out_shape=[jax.ShapeDtypeStruct((groups * ROWS, 1), dtype) for dtype in (jnp.int32, jnp.float32)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(groups, chunks),
            in_specs=[*map(streamed, range(3)), *(per_row(table.shape[1]) for table in tables)],
            out_specs=[per_row(1)] * 2,
            scratch_shapes=[
                pltpu.VMEM((chunks * chunk // TILE, ROWS, TILE), jnp.float32),
                pltpu.VMEM((3, ROWS, 1), jnp.float32),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="sample",
    )(wanted, logits, history, bias, *tables)
    token = jnp.where(live, token[:batch, 0], 0)
    raw = jnp.take_along_axis(logits, token[:, None], axis=1)[:, 0].astype(jnp.float32)
    return token, jnp.where(live, raw - log_total[:batch, 0], 0)


def _kernel(vocab: int, limit: int, wanted: Any, *refs: Any) -> None:
    logits, history, bias, floats, integers, ends, token, log_total, scores, running = refs
    group, chunk, last = pl.program_id(0), pl.program_id(1), pl.num_programs(1) - 1
    width = logits.shape[1]

    def bar_ends(tiles: list[Scores], ids: Array, barred: Array) -> list[Scores]:
        [x] = tiles
        for i in range(ends.shape[1]):
            x = jnp.where(ids == jnp.where(barred, ends[:, i : i + 1], -1), -jnp.inf, x)
        return [x]

    def sweep(step: Any, carry: Any) -> Any:
        def visit(tile: Array, carry: Any) -> Any:
            return step(carry, scores[tile], tile * TILE + lax.broadcasted_iota(jnp.int32, (ROWS, TILE), 1))

        return lax.fori_loop(0, pl.cdiv(limit, TILE), visit, carry)

    @pl.when(wanted[3 * group] != 0)
    def _() -> None:
        rows = Rows.read(floats, integers, lambda table, i: table[:, i : i + 1])
        live = rows.live != 0
        rows = rows._replace(repetition=jnp.where(live, rows.repetition, 1))

        @pl.when(chunk == 0)
        def _() -> None:
            for i, start in enumerate((-LARGEST, 0, -jnp.inf)):
                running[i] = jnp.full((ROWS, 1), start, jnp.float32)

        ids = chunk * width + lax.broadcasted_iota(jnp.int32, logits.shape, 1)
        raw = jnp.where(ids < vocab, logits[...].astype(jnp.float32), -jnp.inf)
        [x] = adjust(
            rows,
            [raw],
            [ids],
            limit,
            bias=lambda: [bias[...]],
            history=lambda: [history[...]],
            bar_ends=partial(bar_ends, ids=ids, barred=rows.ends_barred != 0),
        )
        for i in range(width // TILE):
            scores[chunk * (width // TILE) + i] = x[:, i * TILE : (i + 1) * TILE]
        peak = jnp.maximum(running[0], across(jnp.max, raw))
        total = running[1] * jnp.exp(running[0] - peak) + across(jnp.sum, jnp.exp(raw - peak))
        best = jnp.maximum(running[2], across(jnp.max, x))
        running[0], running[1], running[2] = peak, total, best

        @pl.when(chunk == last)
        def _() -> None:
            tokens = Tokens(sweep, lambda value: jnp.full((ROWS, TILE), value, jnp.float32))
            token[...] = search(tokens, rows, best, jnp.full_like(best, -jnp.inf)).astype(jnp.int32)
            log_total[...] = peak + jnp.log(total)
