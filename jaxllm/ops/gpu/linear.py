"""`linear` by the GPU kernels. Many rows of floats are left to XLA, whose matrix products are as fast as any."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.config import Activation
from jaxllm.layers import activate, matmul, normalize, within_range
from jaxllm.weights.banded import Banded
from jaxllm.weights.nodes import Norm
from jaxllm.weights.quantized import Matrix
from kernels_pallas.gpu import quantized
from kernels_pallas.gpu.matvec import fits, matvec

VECTORS = 2  # Up to so many rows, a matrix of floats goes to the fused kernel.
ROWS_PER_EXPERT = 4  # The same for a stack of experts, where each row reads its own matrix.
DECODED_ROWS = 256  # Above so many, a quantised matrix is written out once instead of being decoded for each block.


def fuses(x: Float[Array, "*rows inputs"], matrix: Matrix) -> bool:
    most = VECTORS if len(matrix.shape) == 2 else ROWS_PER_EXPERT * matrix.shape[0]
    return isinstance(matrix, jax.Array) and math.prod(x.shape[:-1]) <= most and fits(x.shape[-1])


def linear(
    x: Float[Array, "*rows inputs"],
    matrix: Float[Array, "*experts stacked inputs"],
    norm: Norm | None,
    bias: Float[Array, " stacked"] | None,
    experts: Int[Array, "*rows"] | None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Float[Array, "*rows outputs"] | None = None,
    scale: float = 1.0,
) -> Float[Array, "*rows outputs"]:
    *rows, inputs = x.shape
    parts = 2 if gated else 1
    # Every block reads all of x. What the next product would round to bfloat16 anyway travels as that.
    narrow = jnp.bfloat16 if matrix.dtype == jnp.bfloat16 else jnp.float32
    if norm and norm.kind == "rms" and norm.bias is None:
        fused_norm = {"gain": norm.scale, "gain_offset": norm.offset, "epsilon": norm.epsilon}
    else:
        x, fused_norm = normalize(x, norm).astype(narrow), {}

    def finish(*results: Array) -> Array:
        y = activate(activation, *results) if activation else results[0]
        return y if scale == 1 else y * scale

    y = matvec(
        x.reshape(-1, inputs),
        matrix.reshape(-1, parts, matrix.shape[-2] // parts, inputs),
        experts=None if experts is None else experts.ravel(),
        bias=None if bias is None else bias.reshape(parts, -1),
        activate=finish,
        residual=None if residual is None else residual.reshape(math.prod(rows), -1),
        dtype=narrow if activation and residual is None else jnp.float32,
        **fused_norm,
    )
    return y.reshape(*rows, -1).astype(jnp.float32)


def times(x: Float[Array, "*rows inputs"], matrix: Banded, dtype: str) -> Float[Array, "*rows outputs"]:
    (outputs, inputs), stored = matrix.shape, matrix.tiles
    tiles = quantized.Tiles(stored.codes, stored.scales, stored.group_scales, stored.mins, stored.group_mins)
    if math.prod(x.shape[:-1]) > DECODED_ROWS:
        return matmul(x, quantized.expand(tiles, stored.zero, dtype)[:outputs, :inputs])

    def product(x: Array) -> Array:
        y = quantized.matmul(x.reshape(-1, inputs).astype(dtype), tiles, stored.zero)
        return y[:, :outputs].reshape(*x.shape[:-1], outputs)

    return within_range(product, x, dtype)
