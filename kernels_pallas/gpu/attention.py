"""Attention over pages of keys and values, which reads only the pages that its queries see.

A block takes a tile of up to 64 queries, which belong to one sequence and share a key head. It walks their pages
with a running softmax. When that makes too few blocks, as in decoding, the pages are split among several, and
`_merge` weighs their results. Memory bandwidth limits decoding, and the tensor cores limit prefill.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from kernels_pallas.gpu.launch import MULTIPROCESSORS, await_inputs, launch, load, spread, store, swizzled, warp_layout
from kernels_pallas.gpu.tiles import KEYS

QUERIES = 64
MAX_STAGES = 2  # Pages in shared memory.
MAX_SPLITS = 16
MAX_COLUMNS = 256  # Of a product on the tensor cores. Wider values are cut into parts, and a block takes one.
SHARED_BYTES = 224 * 1024  # A block may have 227 KiB on Hopper. The rest is for barriers and reductions.
OF_KEYS, OF_VALUES = range(2)
HIDDEN = -1e30  # A finite floor keeps a query that sees no key from turning into NaN.
LOG2_E = math.log2(math.e)

TILE, BY_QUERY = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)


class Spans(NamedTuple):
    """A number for each tile of queries. They travel as one array, which XLA computes in one launch."""

    sequence: Any  # Its row of the page table.
    start: Any  # The position of its first token.
    count: Any  # Its tokens. With none, the tile reads no page and gives zeros.
    prefix: Any  # Every token sees the positions below this, all of which are in the cache.


def fits(group: int, dim: int, value_dim: int) -> bool:
    is_aligned = dim % 32 == 0 and value_dim % (32 * _value_parts(value_dim)) == 0
    return group <= QUERIES and is_aligned and _stages(dim, value_dim) > 0


def stored_rows(queries: int) -> int:
    """The rows that `attention` wants for a tile of so many queries. The spare ones may hold anything."""
    return queries + -queries % 8


def _value_parts(value_dim: int) -> int:
    return pl.cdiv(value_dim, MAX_COLUMNS)


def _stages(dim: int, value_dim: int) -> int:
    """The pages of 16-bit keys and values that fit in a block's shared memory, beside its queries and results."""
    row_bytes = 2 * (dim + value_dim // _value_parts(value_dim))
    return min((SHARED_BYTES - QUERIES * row_bytes) // (KEYS * row_bytes), MAX_STAGES)


def attention(
    q: Float[Array, "tiles kv_heads rows dim"],
    keys: Float[Array, "pages kv_heads KEYS dim"],
    values: Float[Array, "pages kv_heads KEYS value_dim"],
    table: Int32[Array, "sequences columns"],
    spans: Spans,
    sinks: Float32[Array, " heads"] | None,
    *,
    tile_tokens: int,
    group: int,
    scale: float,
    cap: float | None = None,
    window: int | None = None,
) -> Float[Array, "tiles kv_heads tile_tokens*group value_dim"]:
    """A token's `group` queries are neighbouring rows. A key that no query sees may be NaN, but no value may."""
    (tiles, kv_heads, rows, dim), value_dim = q.shape, values.shape[-1]
    used, stages, parts = tile_tokens * group, _stages(dim, value_dim), _value_parts(value_dim)
    part_dim = value_dim // parts
    splits = 2 * MULTIPROCESSORS // (tiles * kv_heads * parts)
    splits = max(min(splits, table.shape[1], MAX_SPLITS), 1)

    def attention(q_ref: Any, *refs: Any, q_tile: Any, out_tile: Any, kv_tiles: Any, q_ready: Any, ready: Any) -> None:
        keys_ref, values_ref, table_ref, spans_ref, sinks_ref, out_ref, mass_ref = refs
        part, split, block = map(lax.axis_index, ("part", "split", "block"))
        tile = tiles - 1 - lax.div(block, kv_heads)  # Late queries see most keys, so they start first.
        head = lax.rem(block, kv_heads)
        columns = pl.ds(part * part_dim if parts > 1 else 0, part_dim)
        await_inputs()
        span = Spans(*(spans_ref[field, tile] for field in range(len(spans))))
        plgpu.copy_gmem_to_smem(q_ref.at[tile, head], q_tile.at[:rows], q_ready)

        def first_seen(position: Array) -> Array:
            return jnp.maximum(position + 1 - window, 0) if window else 0 * position

        def end_seen(position: Array) -> Array:
            return jnp.maximum(jnp.minimum(position + 1, span.start + span.count), span.prefix)

        low = lax.div(first_seen(span.start), KEYS)
        high = lax.div(end_seen(span.start + tile_tokens - 1) + KEYS - 1, KEYS)
        per_split = lax.div(high - low + splits - 1, splits)
        low += split * per_split
        steps = jnp.where(span.count > 0, jnp.minimum(high - low, per_split), 0)

        def fetch(kind: int, step: Array | int) -> None:
            stage = step % stages

            @pl.when(step < steps)
            def _() -> None:
                page = table_ref[span.sequence, low + step]
                source = values_ref.at[page, head, :, columns] if kind == OF_VALUES else keys_ref.at[page, head]
                plgpu.copy_gmem_to_smem(source, kv_tiles[kind].at[stage], ready.at[kind * stages + stage])

        def times(left: Any, kind: int, step: Array) -> Array:
            """Multiplies by this step's page, and then asks for the next one that goes in its place."""
            stage = step % stages
            page = kv_tiles[kind].at[stage]
            right = page if kind == OF_VALUES else page.transpose((1, 0))

            def product(sums: Any) -> Array:
                plgpu.wgmma(sums, left, right)
                return sums[...]

            plgpu.barrier_wait(ready.at[kind * stages + stage])
            result = pl.run_scoped(product, plgpu.ACC((QUERIES, right.shape[1]), jnp.float32))
            fetch(kind, step + stages)
            return result

        for step in range(stages):
            fetch(OF_KEYS, step)
            fetch(OF_VALUES, step)
        row = plgpu.broadcasted_iota(jnp.int32, (QUERIES,), 0, layout=BY_QUERY)
        positions = span.start + lax.div(row, group)
        begins, ends = first_seen(positions), end_seen(positions)

        # The softmax starts from one logit without a value: the head's sink, or else one too low to count.
        zeros = plgpu.layout_cast(jnp.zeros(QUERIES, jnp.float32), BY_QUERY)
        sink = zeros + HIDDEN
        if sinks is not None:
            for member in range(group):
                logit = jnp.maximum(sinks_ref[head * group + member] * LOG2_E, HIDDEN)
                sink = jnp.where(lax.rem(row, group) == member, jnp.where(split == 0, logit, HIDDEN), sink)
        plgpu.barrier_wait(q_ready)

        def visit(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            mixed, before, mass = carry
            logits = times(q_tile, OF_KEYS, step)
            logits = cap * LOG2_E * jnp.tanh(logits * (scale / cap)) if cap else logits * (scale * LOG2_E)
            key, base = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=TILE), (low + step) * KEYS
            # Below any peak, so that a stale value has a weight of exactly zero.
            logits = jnp.where(key < spread(ends - base, logits.shape, 0), logits, 2 * HIDDEN)
            if window:
                logits = jnp.where(key >= spread(begins - base, logits.shape, 0), logits, 2 * HIDDEN)
            peak = jnp.maximum(before, logits.max(1))
            weights, fade = jnp.exp2(logits - spread(peak, logits.shape, 0)), jnp.exp2(before - peak)
            mixed = mixed * spread(fade, mixed.shape, 0) + times(weights.astype(q.dtype), OF_VALUES, step)
            return mixed, peak, mass * fade + weights.sum(1)

        nothing = plgpu.layout_cast(jnp.zeros((QUERIES, part_dim), jnp.float32), TILE)
        mixed, peak, mass = lax.fori_loop(0, steps, visit, (nothing, sink, zeros + 1))
        store(out_tile, (mixed * spread(1 / mass, mixed.shape, 0)).astype(q.dtype))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile.at[:used], out_ref.at[tile, head, split, :, columns])
        if splits > 1:
            mass_ref[tile, head, split, part] = peak + jnp.log2(mass)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    mixed, log_mass = launch(
        attention,
        {"part": parts, "split": splits, "block": tiles * kv_heads},  # Only the last axis may pass 65,535.
        [
            jax.ShapeDtypeStruct((tiles, kv_heads, splits, used, value_dim), q.dtype),
            jax.ShapeDtypeStruct((tiles, kv_heads, splits, parts, QUERIES), jnp.float32),
        ],
        q_tile=swizzled(QUERIES, dim, dtype=q.dtype),
        out_tile=plgpu.SMEM((QUERIES, part_dim), q.dtype),
        kv_tiles=[swizzled(stages, KEYS, width, dtype=q.dtype) for width in (dim, part_dim)],
        q_ready=plgpu.Barrier(),
        ready=plgpu.Barrier(num_barriers=2 * stages),
    )(q, keys, values, table, jnp.stack(spans), sinks)
    return _merge(mixed, log_mass) if splits > 1 else mixed[:, :, 0]


def _merge(
    mixed: Float[Array, "tiles kv_heads splits rows dim"], log_mass: Float32[Array, "tiles kv_heads splits parts _"]
) -> Float[Array, "tiles kv_heads rows dim"]:
    tiles, kv_heads, splits, rows, dim = mixed.shape

    def merge(mixed_ref: Any, mass_ref: Any, out_ref: Any) -> None:
        tile, head, row = map(lax.axis_index, ("tile", "head", "row"))
        await_inputs()
        logs = [mass_ref[tile, head, split, 0, row] for split in range(splits)]  # Parts have one softmax.
        results = [load(mixed_ref.at[tile, head, split, row], warp_layout(dim)) for split in range(splits)]
        peak = functools.reduce(jnp.maximum, logs)
        weights = [jnp.exp2(log - peak) for log in logs]
        total = sum(one.astype(jnp.float32) * weight for one, weight in zip(results, weights, strict=True))
        store(out_ref.at[tile, head, row], jnp.astype(total / sum(weights), mixed.dtype))

    out = jax.ShapeDtypeStruct((tiles, kv_heads, rows, dim), mixed.dtype)
    return launch(merge, {"tile": tiles, "head": kv_heads, "row": rows}, out)(mixed, log_mass)
