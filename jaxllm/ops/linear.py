"""`linear`: a norm, matrix products, biases, a gate and a residual."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxllm.layers import Projection, activate, add_bias, gated_ffn, matmul, normalize
from jaxllm.ops.cpu import linear as cpu
from jaxllm.ops.cpu.experts import gated as cpu_gated
from jaxllm.weights.banded import Banded
from jaxllm.weights.nodes import Linear, Norm
from jaxllm.weights.quantized import Matrix, Quantized, dense
from jaxllm.weights.tiled import Tiled

FEW_ROWS = 4  # Up to these, decoding a quantised matrix for each row is less work than writing it out once.


def _differentiable(op: Callable[..., Any]) -> Callable[..., Any]:
    """The GPU kernels have no derivatives, so a gradient takes XLA's way."""

    @functools.wraps(op)
    def either(x: Array, weights: Linear, **rest: Any) -> Any:
        if not weights.for_gpu:
            return op(x, weights, **rest)
        static = {"scale": rest.pop("scale")} if "scale" in rest else {}

        def call(x: Array, weights: Linear, rest: dict[str, Any]) -> Any:
            return op(x, weights, **rest, **static)

        def by_xla(x: Array, weights: Linear, rest: dict[str, Any]) -> Any:
            plain = tuple(one[jnp.arange(one.shape[0])] if isinstance(one, Banded) else one for one in weights.matrices)
            return call(x, weights.replace(matrices=plain, for_gpu=False), rest)

        by_kernels = jax.custom_jvp(call)
        by_kernels.defjvp(functools.partial(jax.jvp, by_xla))
        return by_kernels(x, weights, rest)

    return either


@_differentiable
def linear(
    x: Float[Array, "*rows inputs"],
    weights: Linear,
    *,
    norm: Norm | None = None,
    out_norm: Norm | None = None,
    residual: Float[Array, "*rows outputs"] | None = None,
    scale: float = 1.0,
    live: Bool[Array, "*rows"] | None = None,
    experts: Int[Array, "*rows"] | None = None,
) -> Float[Array, "*rows outputs"]:
    """`residual + scale * out_norm(gate(weights @ norm(x) + biases))`.

    `experts` picks each row's matrix from a stack. Where a token's experts share their input, `x` is `[tokens, 1, _]`.
    Rows that are not `live` may be skipped, and their results are then undefined.
    """
    matrix, *others = weights.matrices
    bias, gated = weights.biases and weights.biases[0], len(weights.outputs[0]) == 2
    if isinstance(matrix, Tiled) and not others:
        epilogue = weights.activation, gated, residual, out_norm, scale
        return cpu.linear(x, matrix, weights.dtype, norm, bias, live, experts, *epilogue)
    if weights.for_gpu and _gpu().fuses(_for_each(x, experts), matrix) and not others and out_norm is None:
        epilogue = weights.activation, gated, residual, scale
        return _gpu().linear(_for_each(x, experts), matrix, norm, bias, experts, *epilogue)
    results = projections(x, weights, norm=norm, live=live, experts=experts)
    if weights.activation and isinstance(matrix, Tiled):  # A gate and an up projection of different forms.
        gate, up = results
        y = cpu_gated(gate, up, weights.activation, live)
    else:
        y = activate(weights.activation, *results) if weights.activation else results[0]
    return add_branch(residual, normalize(y, out_norm), scale)


def add_branch(residual: Float[Array, "*shape"] | None, y: Float[Array, "*shape"], scale: float) -> Array:
    y = y if scale == 1 else y * scale
    return y if residual is None else residual + y


def feed_forward(
    x: Float[Array, "*rows width"],
    ffn_in: Linear,
    ffn_out: Linear,
    *,
    norm: Norm | None,
    out_norm: Norm | None,
    residual: Float[Array, "*rows width"] | None = None,
    scale: float = 1.0,
    live: Bool[Array, "*rows"],
) -> Float[Array, "*rows width"]:
    """`residual + scale * out_norm(gated_ffn(norm(x)))`. Packed, or without a gate, that is two calls of `linear`."""
    if ffn_in.joined or len(ffn_in.matrices) == 1:
        hidden = linear(x, ffn_in, norm=norm, live=live)
        return linear(hidden, ffn_out, out_norm=out_norm, residual=residual, scale=scale, live=live)
    assert ffn_in.activation
    gate, up = _as_functions(ffn_in)
    (down,) = _as_functions(ffn_out)
    y = gated_ffn(normalize(x, norm), gate, up, down, ffn_in.activation)
    return add_branch(residual, normalize(y, out_norm), scale)


@_differentiable
def projections(
    x: Float[Array, "*rows inputs"],
    weights: Linear,
    *,
    norm: Norm | None = None,
    live: Bool[Array, "*rows"] | None = None,
    experts: Int[Array, "*rows"] | None = None,
) -> list[Float[Array, "*rows _"]]:
    """Each matrix's own result, before any activation."""

    def product(matrix: Any, bias: Array | None) -> Array:
        if isinstance(matrix, Tiled):
            return cpu.linear(x, matrix, weights.dtype, norm, bias, live, experts)
        if weights.for_gpu and _gpu().fuses(_for_each(x, experts), matrix):
            return _gpu().linear(_for_each(x, experts), matrix, norm, bias, experts)
        if experts is not None:
            return _by_expert(_for_each(normalize(x, norm), experts), matrix, experts, weights.dtype)
        return add_bias(_times(normalize(x, norm), matrix, weights.dtype), bias)

    products = map(product, weights.matrices, weights.biases or [None] * len(weights.matrices))
    joined = zip(products, weights.outputs, strict=True)
    return [part for y, outputs in joined for part in jnp.split(y, np.cumsum(outputs[:-1], dtype=int), axis=-1)]


def embed(weights: Linear, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows width"]:
    return dense(weights.matrices[0][tokens], jnp.float32)


def _as_functions(weights: Linear) -> list[Projection]:
    def project(matrix: Any, bias: Array | None, x: Array) -> Array:
        return add_bias(_times(x, matrix, weights.dtype), bias)

    biases = weights.biases or [None] * len(weights.matrices)
    return [functools.partial(project, *pair) for pair in zip(weights.matrices, biases, strict=True)]


def _for_each(x: Float[Array, "... inputs"], experts: Int[Array, "*rows"] | None) -> Float[Array, "*rows inputs"]:
    return x if experts is None else jnp.broadcast_to(x, (*experts.shape, x.shape[-1]))


def _gpu() -> Any:
    from jaxllm.ops.gpu import linear  # Pallas is slow to import.

    return linear


def _times(x: Float[Array, "*rows inputs"], matrix: Matrix | Banded, dtype: str) -> Float[Array, "*rows outputs"]:
    if isinstance(matrix, Banded):
        return _gpu().times(x, matrix, dtype)
    return matmul(x, dense(matrix, dtype), as_sum=isinstance(matrix, Quantized) and x.size <= FEW_ROWS * x.shape[-1])


def _by_expert(x: Float[Array, "*rows inputs"], stack: Matrix, experts: Int[Array, "*rows"], dtype: str) -> Array:
    """Grouped products: sort the rows into blocks that share an expert, and multiply each block by its matrix.

    `lax.ragged_dot` has no quantised form, and on a CPU it multiplies every row by every expert.
    """
    count, chosen = stack.shape[0], experts.reshape(-1)
    size = max(len(chosen) // count, 1)
    blocks = min(len(chosen), len(chosen) // size + count)
    ranks = jnp.cumsum(jax.nn.one_hot(chosen, count, dtype=jnp.int32), axis=0)
    needed = -(-ranks[-1] // size)
    places = (jnp.cumsum(needed) - needed)[chosen] * size + ranks[jnp.arange(len(chosen), dtype=jnp.int32), chosen] - 1
    rows = jnp.zeros((blocks * size, x.shape[-1]), x.dtype).at[places].set(x.reshape(len(chosen), -1))
    owners = jnp.zeros(blocks, jnp.int32).at[places // size].set(chosen)
    y = jax.lax.map(lambda b: _times(b[0], stack[b[1]], dtype), (rows.reshape(blocks, size, -1), owners))
    return y.reshape(blocks * size, -1)[places].reshape(*experts.shape, -1)
