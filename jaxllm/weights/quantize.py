"""Round float matrices to 4 or 8 bits, with one float16 scale for each 32 inputs."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxllm.weights.quantized import CHUNK, Quantized, cut_planes

Mode = Literal["int8", "int4"]

BATCH = 8192  # Chunks rounded at a time: one compiled shape for every matrix, and temporaries that stay in cache.
# Where a chunk's largest weight may land, in codes below zero. That side has one code more than the other.
REACHES = {4: (8.0, 7.0, 7.35, 7.7, 8.35, 8.7), 8: (128.0, 127.0, 126.0, 125.0, 124.0, 123.0)}
# Small matrices that make choices, which an error would flip, and one that is not a product's.
KEPT_IN_FLOATS = ("router", "shared_router", "index_q", "index_k", "positions")
FLOAT16_MAX = float(np.finfo(np.float16).max)


def bits_for(spec: Any, mode: Mode) -> int | None:
    """The bits that `mode` gives the tensor of this `Spec`, or None if it stays as it is."""
    kind = spec.name.rpartition(".")[2]
    if len(spec.shape) == 1 or spec.is_table or kind in KEPT_IN_FLOATS:
        return None
    return 8 if kind == "head" or mode == "int8" else 4  # The head's errors go straight into the logits.


def quantize(matrix: Float[np.ndarray, "*experts outputs inputs"], bits: int) -> Quantized:
    """The result's arrays are on the host."""
    *outer, inputs = matrix.shape
    rows, padding = matrix.reshape(-1, inputs), -inputs % CHUNK
    chunks = (np.pad(rows, ((0, 0), (0, padding))) if padding else rows).reshape(-1, CHUNK)
    codes, scales = np.empty((len(chunks), 4 * bits), np.uint8), np.empty(len(chunks), np.float16)
    size = BATCH if jax.default_backend() == "cpu" else 16 * BATCH  # On an accelerator, each trip there costs more.
    for start in range(0, len(chunks), size):
        part = chunks[start : start + size]
        results = _round(part if len(part) == size else np.pad(part, ((0, size - len(part)), (0, 0))), bits)
        codes[start : start + size], scales[start : start + size] = (np.asarray(x)[: len(part)] for x in results)
    codes, scales = codes.reshape(*outer, -1), scales.reshape(*outer, -1)
    return Quantized(codes, scales, bits=bits, zero=2 ** (bits - 1), padding=padding)  # pyright: ignore[reportArgumentType]


@partial(jax.jit, static_argnames="bits")
def _round(chunks: Float[Array, "chunks 32"], bits: int) -> tuple[UInt8[Array, "chunks _"], Float[Array, " chunks"]]:
    """Try each reach, fit a scale to its codes by least squares, and keep the scale that leaves the least error."""
    zero, weights = (
        2 ** (bits - 1),
        chunks.T.astype(jnp.float32),
    )  # Chunks along the vector lanes, so that no sum crosses lanes.

    def codes_for(scale: Array) -> Array:
        return jnp.clip(jnp.round(weights * jnp.where(scale == 0, 0, 1 / scale)[None]), -zero, zero - 1)

    high, low = weights.max(0), weights.min(0)
    largest = jnp.where(high > -low, high, low)
    # Large weights count for more. Plain least squares clips them, which costs a model more than it saves.
    squares = jnp.square(weights / jnp.where(largest == 0, 1, largest)[None])
    importance = squares + squares.mean(0)[None]
    best, least = jnp.zeros_like(largest), jnp.full_like(largest, jnp.inf)
    for reach in REACHES[bits]:
        codes = codes_for(largest / -reach)
        scale = (importance * weights * codes).sum(0) / jnp.maximum((importance * codes * codes).sum(0), 1)
        error = (importance * jnp.square(weights - scale[None] * codes)).sum(0)
        best, least = jnp.where(error < least, scale, best), jnp.minimum(error, least)
    best = jnp.where(jnp.isfinite(chunks).all(1), best, jnp.nan)  # A broken checkpoint must stay visibly broken.
    scales = jnp.clip(best, -FLOAT16_MAX, FLOAT16_MAX).astype(jnp.float16)
    return cut_planes((codes_for(scales.astype(jnp.float32)) + zero).astype(jnp.uint8).T, bits), scales
