"""What the decoder's kernels share: how they are launched, and how values are spread over a block's 128 threads."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

THREADS = 128
MULTIPROCESSORS = 132  # Of an H100. Work is cut to fill this many; other cards only balance a little worse.
LANE = plgpu.LoweringSemantics.Lane  # Layouts are spelt out. Having them inferred takes seconds for each program.


def launch(body: Callable[..., None], grid: dict[str, int], out_type: Any, **scratch: Any) -> Callable[..., Any]:
    """A kernel that may start while the one before it still runs. In it, `exp` and its kin are approximate.

    Until it calls `await_inputs`, it may read weights and nothing else, and write nothing outside its block.
    """

    def early(*refs: Any, **scratch: Any) -> None:
        plgpu.griddepcontrol_launch_dependents()
        with jax.enable_x64(False):
            body(*refs, **scratch)

    return plgpu.kernel(
        early,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=body.__name__,
        compiler_params=plgpu.CompilerParams(lowering_semantics=LANE, approx_math=True),
    )


def await_inputs() -> None:
    plgpu.griddepcontrol_wait()


def load(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Any, value: Array) -> None:
    """For results too small for their pattern of access to matter, which later versions of jax would object to."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def spread(vector: Array, shape: tuple[int, ...], axis: int, layout: Any = plgpu.Layout.WGMMA) -> Array:
    """Repeats a vector that runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)


def swizzled(*shape: int, dtype: Any) -> Any:
    """Shared memory for matrices, in the order that the tensor cores read and that spreads a column over the banks."""
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(8 * size * shape[-1])
    order = plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)  # pyright: ignore[reportAbstractUsage]
    return plgpu.SMEM(shape, dtype, transforms=order)


def warp_layout(size: int) -> Any:
    """For a vector too short for 128 threads: each warp holds all of it, several times unless 32 divides its size."""
    lanes = math.gcd(size, 32)
    run = math.gcd(size // lanes, 4)
    tiling = plgpu.Tiling(((lanes * run,), (run,)))
    lane_dims = (-2,) if lanes == 32 else (plgpu.Replicated(32 // lanes), -2)
    return plgpu.Layout.TILED(tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=lane_dims, vector_dim=-1)
