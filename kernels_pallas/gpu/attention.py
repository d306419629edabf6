"""Attention over a cache, which reads only the keys that its queries see and never holds all their scores.

A block takes 64 queries that share a key head, and walks their keys a tile at a time with a running softmax. When
that makes too few blocks, as in decoding, the keys are split among several, and `_merge` weighs their results.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from kernels_pallas.gpu.launch import MULTIPROCESSORS, await_inputs, launch, load, spread, store, swizzled, warp_layout
from kernels_pallas.gpu.tiles import KEYS

QUERIES = 64
STAGES = 2  # Tiles in shared memory.
MAX_SPLITS = 16
OF_KEYS, OF_VALUES = range(2)
HIDDEN = -1e30  # A finite floor keeps a query that sees no key from turning into NaN.
LOG2_E = math.log2(math.e)

TILE, BY_QUERY = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)


def fits(dim: int, capacity: int) -> bool:
    return dim % 32 == 0 and dim <= 256 and capacity % KEYS == 0


def stored_rows(queries: int) -> int:
    """The rows that `attention` wants for so many queries. The spare ones may hold anything."""
    return queries + -queries % (8 if queries < QUERIES else QUERIES)


def attention(
    q: Float[Array, "batch kv_heads rows dim"],
    keys: Float[Array, "slots kv_heads capacity dim"],
    values: Float[Array, "slots kv_heads capacity dim"],
    spans: Int32[Array, "4 batch"],
    *,
    time: int,
    group: int,
    scale: float,
    cap: float | None = None,
    window: int | None = None,
) -> Float[Array, "batch kv_heads time*group dim"]:
    """A token's `group` queries are neighbouring rows. `spans` has each sequence's slot, start, count, prefix."""
    batch, kv_heads, rows, dim = q.shape
    tiles, used = pl.cdiv(rows, QUERIES), min(time * group, QUERIES)
    splits = 2 * MULTIPROCESSORS // (batch * kv_heads * tiles) if tiles == 1 else 1
    splits = max(min(splits, keys.shape[2] // KEYS, MAX_SPLITS), 1)

    def attention(q_ref: Any, *refs: Any, q_tile: Any, out_tile: Any, kv_tiles: Any, q_ready: Any, ready: Any) -> None:
        *stores, spans_ref, out_ref, mass_ref = refs
        sequence, head, split = map(lax.axis_index, ("sequence", "head", "split"))
        first = (tiles - 1 - lax.axis_index("tile")) * QUERIES  # Late queries see most keys, so they start first.
        await_inputs()
        slot, start, count, prefix = (spans_ref[field, sequence] for field in range(4))
        copied = min(rows, QUERIES)
        plgpu.copy_gmem_to_smem(q_ref.at[sequence, head, pl.ds(first, copied)], q_tile.at[:copied], q_ready)

        def seen(row: Array) -> tuple[Array, Array]:
            position = start + lax.div(row, group)
            end = jnp.minimum(jnp.maximum(position + 1, prefix), start + count)
            return jnp.maximum(position + 1 - window, 0) if window else 0 * position, end

        low, high = lax.div(seen(first)[0], KEYS), lax.div(seen(first + QUERIES - 1)[1] + KEYS - 1, KEYS)
        share = lax.div(high - low + splits - 1, splits)
        low += split * share
        steps = jnp.where(first < count * group, jnp.minimum(high - low, share), 0)

        def fetch(kind: int, step: Array | int) -> None:
            stage = kind * STAGES + step % STAGES
            source = stores[kind].at[slot, head, pl.ds((low + step) * KEYS, KEYS)]
            pl.when(step < steps)(lambda: plgpu.copy_gmem_to_smem(source, kv_tiles.at[stage], ready.at[stage]))

        def times(left: Any, kind: int, step: Array) -> Array:
            """Multiplies by this step's tile, and then asks for the next one that goes in its place."""
            stage = kind * STAGES + step % STAGES
            right = kv_tiles.at[stage] if kind == OF_VALUES else kv_tiles.at[stage].transpose((1, 0))

            def product(sums: Any) -> Array:
                plgpu.wgmma(sums, left, right)
                return sums[...]

            plgpu.barrier_wait(ready.at[stage])
            result = pl.run_scoped(product, plgpu.ACC((QUERIES, right.shape[1]), jnp.float32))
            fetch(kind, step + STAGES)
            return result

        for step in range(STAGES):
            fetch(OF_KEYS, step)
            fetch(OF_VALUES, step)
        begins, ends = seen(first + plgpu.broadcasted_iota(jnp.int32, (QUERIES,), 0, layout=BY_QUERY))
        plgpu.barrier_wait(q_ready)

        def visit(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            mixed, before, mass = carry
            scores = times(q_tile, OF_KEYS, step)
            scores = cap * LOG2_E * jnp.tanh(scores * (scale / cap)) if cap else scores * (scale * LOG2_E)
            key, base = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=TILE), (low + step) * KEYS
            scores = jnp.where(key < spread(ends - base, scores.shape, 0), scores, HIDDEN)
            if window:
                scores = jnp.where(key >= spread(begins - base, scores.shape, 0), scores, HIDDEN)
            peak = jnp.maximum(before, scores.max(1))
            shares, fade = jnp.exp2(scores - spread(peak, scores.shape, 0)), jnp.exp2(before - peak)
            mixed = mixed * spread(fade, mixed.shape, 0) + times(shares.astype(q.dtype), OF_VALUES, step)
            return mixed, peak, mass * fade + shares.sum(1)

        nothing = plgpu.layout_cast(jnp.zeros(QUERIES, jnp.float32), BY_QUERY)
        empty = plgpu.layout_cast(jnp.zeros((QUERIES, dim), jnp.float32), TILE), nothing + HIDDEN, nothing
        mixed, peak, mass = lax.fori_loop(0, steps, visit, empty)
        mass = jnp.maximum(mass, 1)  # Only where no key was read is it less.
        store(out_tile, (mixed * spread(1 / mass, mixed.shape, 0)).astype(q.dtype))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile.at[:used], out_ref.at[sequence, head, split, pl.ds(first, used)])
        if splits > 1:
            mass_ref[sequence, head, split] = peak + jnp.log2(mass)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    mixed, log_mass = launch(
        attention,
        {"tile": tiles, "split": splits, "sequence": batch, "head": kv_heads},
        [
            jax.ShapeDtypeStruct((batch, kv_heads, splits, tiles * used, dim), q.dtype),
            jax.ShapeDtypeStruct((batch, kv_heads, splits, QUERIES), jnp.float32),
        ],
        q_tile=swizzled(QUERIES, dim, dtype=q.dtype),
        out_tile=plgpu.SMEM((QUERIES, dim), q.dtype),
        kv_tiles=swizzled(2 * STAGES, KEYS, dim, dtype=q.dtype),
        q_ready=plgpu.Barrier(),
        ready=plgpu.Barrier(num_barriers=2 * STAGES),
    )(q, keys, values, spans)
    return _merge(mixed, log_mass) if splits > 1 else mixed[:, :, 0, : time * group]


def _merge(
    mixed: Float[Array, "batch kv_heads splits rows dim"], log_mass: Float32[Array, "batch kv_heads splits _"]
) -> Float[Array, "batch kv_heads rows dim"]:
    batch, kv_heads, splits, rows, dim = mixed.shape

    def merge(mixed_ref: Any, mass_ref: Any, out_ref: Any) -> None:
        sequence, head, row = map(lax.axis_index, ("sequence", "head", "row"))
        await_inputs()
        logs = [mass_ref[sequence, head, split, row] for split in range(splits)]
        parts = [load(mixed_ref.at[sequence, head, split, row], warp_layout(dim)) for split in range(splits)]
        peak = functools.reduce(jnp.maximum, logs)
        shares = [jnp.exp2(log - peak) for log in logs]
        total = sum(part.astype(jnp.float32) * share for part, share in zip(parts, shares, strict=True))
        store(out_ref.at[sequence, head, row], jnp.astype(total / sum(shares), mixed.dtype))

    out = jax.ShapeDtypeStruct((batch, kv_heads, rows, dim), mixed.dtype)
    return launch(merge, {"sequence": batch, "head": kv_heads, "row": rows}, out)(mixed, log_mass)
