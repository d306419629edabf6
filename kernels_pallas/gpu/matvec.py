"""A matrix of 16-bit floats times a few vectors, with the norm before it and the bias, gate and residual after it.

A block owns a few outputs. It asks for all their weights at once, into registers, and only then waits for the kernel
before it, so memory stays busy from one kernel to the next.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32

from kernels_pallas.gpu.launch import THREADS, await_inputs, launch, load, spread, store

BLOCK_WEIGHTS = 32_768  # 128 registers a thread.


def fits(inputs: int) -> bool:
    return inputs % 8 == 0 and 2 * THREADS <= inputs <= BLOCK_WEIGHTS


def matvec(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "stack parts outputs inputs"],
    *,
    experts: Int32[Array, " rows"] | None = None,
    gain: Float32[Array, " inputs"] | None = None,
    gain_offset: float = 0,
    epsilon: float = 0,
    bias: Float32[Array, "parts outputs"] | None = None,
    activate: Callable[..., Array] | None = None,
    residual: Float32[Array, "rows outputs"] | None = None,
    dtype: Any = jnp.float32,
) -> Float[Array, "rows outputs"]:
    """With a `gain`, `x` passes an RMS norm first. `activate` makes one result of the parts' results.

    `experts` picks each row's matrix from the stack. Otherwise all rows share the first.
    """
    stack, parts, outputs, inputs = weights.shape
    owned = math.gcd(outputs, _power_of_2(BLOCK_WEIGHTS // (parts * inputs), most=16))  # Outputs of a block.
    run = _power_of_2(inputs // THREADS, most=8)  # Neighbouring inputs that a thread loads at once.
    width = THREADS * run
    tiling = plgpu.Tiling(((1, width), (32 * run,), (run,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    # The last piece moves back to end with the row, and what it repeats is zeroed.
    pieces = [pl.ds(0, inputs // width * width), *([pl.ds(inputs - width, width)] if inputs % width else [])]

    def vector(ref: Any) -> list[Array]:
        return [load(ref.at[piece], layout.reduce(0)).astype(jnp.float32) for piece in pieces]

    def matvec(x_ref: Any, weights_ref: Any, optional: Any, out_ref: Any) -> None:
        experts_ref, gain_ref, bias_ref, residual_ref = optional
        own = pl.ds(lax.axis_index("block") * owned, owned)
        rows, chosen = range(len(x)), 0
        if experts is not None:
            await_inputs()
            rows = [lax.axis_index("row")]
            chosen = jnp.clip(experts_ref[rows[0]], 0, stack - 1)
        tiles = [[load(weights_ref.at[chosen, part, own, piece], layout) for piece in pieces] for part in range(parts)]
        await_inputs()
        for row in rows:
            v = vector(x_ref.at[row])
            if inputs % width:
                at = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout.reduce(0))
                v[1] = jnp.where(at >= -inputs % width, v[1], 0)
            scale = 1.0
            if gain is not None:
                scale = lax.rsqrt(jnp.square(jnp.concatenate(v)).sum() / inputs + epsilon)
                v = [piece * (g + gain_offset) for piece, g in zip(v, vector(gain_ref), strict=True)]
            results = []
            for part, tile in enumerate(tiles):
                terms = [w.astype(jnp.float32) * spread(p, w.shape, 1, layout) for w, p in zip(tile, v, strict=True)]
                y = jnp.concatenate(terms, axis=1).sum(1) * scale
                results.append(y if bias is None else y + load(bias_ref.at[part, own], layout.reduce(1)))
            y = activate(*results) if activate else results[0]
            if residual is not None:
                y += load(residual_ref.at[row, own], layout.reduce(1))
            if owned == 1:  # Mosaic stores a single number only as a scalar.
                out_ref[row, own.start] = y.sum().astype(dtype)
            else:
                store(out_ref.at[row, own], y.astype(dtype))

    out = jax.ShapeDtypeStruct((len(x), outputs), dtype)
    grid = {"block": outputs // owned} | ({} if experts is None else {"row": len(x)})
    return launch(matvec, grid, out)(x, weights, (experts, gain, bias, residual))


def _power_of_2(size: int, most: int) -> int:
    """The largest one up to both, and at least 1."""
    return 1 << max(min(size, most), 1).bit_length() - 1
