"""A quantised matrix times some rows. Its codes are decoded in registers, on their way to the tensor cores.

The matrix comes in tiles of 64 outputs and 256 inputs, each one run of memory. A tile's codes are `[64, bits * 8]`
words: input i of an output starts at bit `i // 8 * bits` of every eighth word from word `i % 8` on. Its factors are
`[groups, 64]`, and a value is `scale * group_scale * (code - zero) - min * group_min`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, UInt32

from kernels_pallas.gpu.launch import MULTIPROCESSORS, await_inputs, launch, load, spread, store, swizzled
from kernels_pallas.gpu.tiles import COLUMNS, INPUTS, OUTPUTS

MAX_ROWS = 64  # In a block.
STAGES = 3
ONE = 0x3F800000  # The bits of 1.0.
BLOCKS = 8 * MULTIPROCESSORS  # Three fit on each at once. More and shorter ones end more evenly.

TILE, BY_OUTPUT = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)
Factor = Float[Array, "bands tiles groups 64"]


class Tiles(NamedTuple):
    codes: UInt32[Array, "bands tiles 64 bits*8"]
    scales: Factor
    group_scales: Factor | None
    mins: Factor | None
    group_mins: Factor | None


def matmul(x: Float[Array, "rows inputs"], matrix: Tiles, zero: int) -> Float32[Array, "rows outputs"]:
    """Inputs are split among blocks until there are enough of those, and XLA adds up their shares."""
    (rows, inputs), (bands, tiles) = x.shape, matrix.codes.shape[:2]
    own_rows, used = min(rows + -rows % 8, MAX_ROWS), min(rows, MAX_ROWS)
    x = jnp.pad(x, ((0, -rows % own_rows), (0, tiles * INPUTS - inputs)))
    share = pl.cdiv(tiles, max(BLOCKS // (bands * len(x) // own_rows), 1))
    splits, stages = pl.cdiv(tiles, share), min(STAGES if own_rows <= 32 else 2, share)

    def matmul(
        x_ref: Any, refs: Tiles, out_ref: Any, *, x_tiles: Any, out_tile: Any, staged: Tiles, ready: Any
    ) -> None:
        band, split, block = map(lax.axis_index, ("band", "split", "rows"))
        own = pl.ds(block * own_rows, own_rows)
        steps = jnp.minimum(share, tiles - split * share)

        def fetch_weights(step: Array | int) -> None:
            tile, stage = split * share + step, step % stages
            for source, target in zip(*map(jax.tree.leaves, (refs, staged)), strict=True):
                plgpu.copy_gmem_to_smem(source.at[band, tile], target.at[stage], ready.at[stage])

        def fetch_inputs(step: Array | int) -> None:
            source, stage = x_ref.at[own, pl.ds((split * share + step) * INPUTS, INPUTS)], step % stages
            plgpu.copy_gmem_to_smem(source, x_tiles.at[stage], ready.at[stage])

        for step in range(stages):
            pl.when(step < steps)(functools.partial(fetch_weights, step))
        await_inputs()
        for step in range(stages):
            pl.when(step < steps)(functools.partial(fetch_inputs, step))

        def products(sums: Any) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage = step % stages
                plgpu.barrier_wait(ready.at[stage])
                plgpu.wgmma(sums, _decode(staged, (stage,), zero, x.dtype), x_tiles.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < steps)
                def _() -> None:
                    plgpu.commit_smem()  # The copy engine must not overtake the reads of this stage.
                    fetch_weights(step + stages)
                    fetch_inputs(step + stages)

            return sums[...]

        sums = pl.run_scoped(products, plgpu.ACC((OUTPUTS, own_rows), jnp.float32))
        store(out_tile.transpose((1, 0)), plgpu.layout_cast(sums, plgpu.Layout.WGMMA_TRANSPOSED))
        plgpu.commit_smem()
        out = out_ref.at[split, pl.ds(own.start, used), pl.ds(band * OUTPUTS, OUTPUTS)]
        plgpu.copy_smem_to_gmem(out_tile.at[:used], out)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    staged = jax.tree.map(lambda part: plgpu.SMEM((stages, *part.shape[2:]), part.dtype), matrix)
    shares = launch(
        matmul,
        {"band": bands, "split": splits, "rows": len(x) // own_rows},
        jax.ShapeDtypeStruct((splits, len(x) // own_rows * used, bands * OUTPUTS), jnp.float32),
        x_tiles=swizzled(stages, own_rows, INPUTS, dtype=x.dtype),
        out_tile=plgpu.SMEM((own_rows, OUTPUTS), jnp.float32),
        staged=staged._replace(codes=swizzled(*staged.codes.shape, dtype=jnp.uint32)),
        ready=plgpu.Barrier(num_arrivals=1 + len(jax.tree.leaves(matrix)), num_barriers=stages),
    )(x, matrix)
    return shares[:, :rows].sum(0)


def expand(matrix: Tiles, zero: int, dtype: Any) -> Float[Array, "outputs inputs"]:
    """The whole matrix, for so many rows that decoding it for each block of them would cost more."""
    bands, tiles = matrix.codes.shape[:2]

    def expand(refs: Tiles, out_ref: Any, *, staged: Any) -> None:
        band, tile = lax.axis_index("band"), lax.axis_index("tile")
        staged[...] = _decode(refs, (band, tile), zero, dtype)
        plgpu.commit_smem()
        await_inputs()
        plgpu.copy_smem_to_gmem(staged, out_ref.at[pl.ds(band * OUTPUTS, OUTPUTS), pl.ds(tile * INPUTS, INPUTS)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    out = jax.ShapeDtypeStruct((bands * OUTPUTS, tiles * INPUTS), dtype)
    return launch(expand, {"band": bands, "tile": tiles}, out, staged=swizzled(OUTPUTS, INPUTS, dtype=dtype))(matrix)


def _decode(refs: Tiles, at: tuple[Array, ...], zero: int, dtype: Any) -> Float[Array, "64 256"]:
    """A code put at the top of the mantissa of 1.0 makes `1 + code / 2**bits`, one multiply-add from its value."""
    bits, codes = refs.codes.shape[-1] // COLUMNS, load(refs.codes.at[at], TILE)
    words = [codes[:, word * COLUMNS : (word + 1) * COLUMNS] for word in range(bits)]
    # An instruction takes one constant. Hiding that this is one lets a single instruction both mask and merge.
    one = jnp.minimum(lax.optimization_barrier(words[0] | ONE), ONE)
    groups = max(ref.shape[-2] for ref in refs[1:] if ref is not None)
    runs = INPUTS // COLUMNS // groups

    def factor(group: int, *parts: Any) -> Array:
        present = [ref.at[*at, group * ref.shape[-2] // groups] for ref in parts if ref is not None]
        return functools.reduce(jnp.multiply, [load(ref, BY_OUTPUT).astype(jnp.float32) for ref in present])

    def mantissas(run: int) -> Array:
        word, low = divmod(run * bits, 32)
        shift = 23 - bits - low
        moved = words[word] << shift if shift >= 0 else words[word] >> -shift
        if low + bits > 32:
            moved |= words[word + 1] << (32 + shift)
        return lax.bitcast_convert_type(moved & ((2**bits - 1) << (23 - bits)) | one, jnp.float32)

    values = []
    for group in range(groups):
        scale = factor(group, refs.scales, refs.group_scales)
        offset = scale * -(2**bits + zero)
        if refs.mins is not None:
            offset -= factor(group, refs.mins, refs.group_mins)
        gain, offset = (spread(vector, (OUTPUTS, COLUMNS), 0) for vector in (scale * 2**bits, offset))
        values += [(mantissas(group * runs + run) * gain + offset).astype(dtype) for run in range(runs)]
    return jnp.concatenate(values, axis=1)
