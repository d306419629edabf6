"""The layers of a transformer, as plain JAX functions. All of them add up and return float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import Activation, Rope
from jaxllm.weights.nodes import Norm

Affine = tuple[Float[Array, "batch kv_heads past"], Float[Array, "batch kv_heads past"]]  # Scales and zero points.

Hidden = Float[Array, "batch time width"]
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # jax.nn.gelu takes erfc, which GPU kernels lack.
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def rms_norm(x: Float[Array, "*rows width"], scale: Float[Array, " width"], epsilon: float = 1e-6) -> Array:
    return normalize(x, Norm(scale, epsilon=epsilon))


def normalize(x: Float[Array, "*rows width"], norm: Norm | None) -> Float[Array, "*rows width"]:
    if norm is None:
        return x
    x = x.astype(jnp.float32)
    if norm.kind == "layer":
        x -= x.mean(-1, keepdims=True)
    square = jnp.square(x).mean(-1, keepdims=True)
    square = jnp.maximum(square, norm.epsilon**2) if norm.kind == "rms_clamped" else square + norm.epsilon
    return add_bias(x * jax.lax.rsqrt(square) * across(norm.scale.astype(jnp.float32) + norm.offset, x), norm.bias)


def matmul(
    x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"], as_sum: bool = False
) -> Float[Array, "*rows outputs"]:
    """Multiply at the weight's precision. As a plain sum, XLA fuses it with whatever computes the weight."""

    def product(x: Array) -> Array:
        if not as_sum:
            return _einsum("...i,oi->...o", x, weight)
        factors = x.astype(weight.dtype)[..., None, :], jnp.expand_dims(weight, range(x.ndim - 1))
        return jnp.multiply(*(factor.astype(jnp.float32) for factor in factors)).sum(-1)

    return within_range(product, x, weight.dtype)


def within_range(product: Callable[[Array], Array], x: Float[Array, "*rows inputs"], dtype: DTypeLike) -> Array:
    """Activations can pass float16's range, so large rows are scaled down for a product in that type."""
    if jnp.dtype(dtype) != jnp.float16:
        return product(x)
    shrink = jax.lax.stop_gradient(jnp.maximum(jnp.abs(x).max(-1, keepdims=True).astype(jnp.float32) / 2**15, 1))
    return product(x.astype(jnp.float32) / shrink) * shrink


def activate(activation: Activation, gate: Float[Array, "*shape"], up: Array | float = 1.0) -> Float[Array, "*shape"]:
    return ACTIVATIONS[activation](gate) * up


def gated_ffn(
    x: Float[Array, "*rows width"],
    gate: Float[Array, "hidden width"],
    up: Float[Array, "hidden width"],
    down: Float[Array, "width hidden"],
    activation: Activation = "silu",
) -> Float[Array, "*rows width"]:
    return matmul(activate(activation, matmul(x, gate), matmul(x, up)), down)


def rope_turns(
    positions: Int[Array, "batch time"], settings: Rope, totals: Int[Array, " batch"] | None = None
) -> Float[Array, "batch time 2 pairs"]:
    """Cosines and sines. `totals` are the sequences' whole lengths, by which LongRoPE picks its frequencies."""
    frequencies = np.array([[settings.frequencies]], np.float32)
    if settings.long_frequencies:
        long = (positions.max(-1) + 1 if totals is None else totals) > settings.long_after
        frequencies = jnp.where(long[:, None, None], np.array([[settings.long_frequencies]], np.float32), frequencies)
    angles = positions[..., None].astype(jnp.float32) * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=2) * settings.scale


def rope(
    x: Float[Array, "batch time heads dim"],
    positions: Int[Array, "batch time"],
    settings: Rope | None = None,
    totals: Int[Array, " batch"] | None = None,
) -> Float[Array, "batch time heads dim"]:
    """Turn each head by its position: every dimension, with base 10,000, unless `settings` says otherwise."""
    cos, sin = jnp.split(rope_turns(positions, settings or Rope.plain(x.shape[-1]), totals), 2, axis=2)
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch kv_heads past dim"],
    v: Float[Array, "batch kv_heads past dim"],
    mask: Bool[Array, "batch time past"],
    scale: float | None = None,
    cap: float | None = None,
    k_affine: Affine | None = None,
    v_affine: Affine | None = None,
) -> Float[Array, "batch time heads dim"]:
    """Grouped-query attention at the precision of `k` and `v`. `scale` is `dim ** -0.5` by default.

    Where `k` and `v` are codes, their scales and zero points apply to the products, so they are never decoded.
    """
    batch, time, _, dim = q.shape
    groups = q.reshape(batch, time, k.shape[1], -1, dim)
    scores = _einsum("btkgd,bkpd->bkgtp", groups, k)
    if k_affine:
        gain, zero = (x[:, :, None, None] for x in k_affine)
        scores = gain * scores + zero * groups.sum(-1, keepdims=True).transpose(0, 2, 3, 1, 4)
    scores = soft_cap(scores * (dim**-0.5 if scale is None else scale), cap)
    # A finite floor keeps a padding row, which may see nothing, from turning into NaN.
    shares = jax.nn.softmax(jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min))
    if v_affine:
        gain, zero = (x[:, :, None, None] for x in v_affine)
        mixed = _einsum("bkgtp,bkpd->bkgtd", gain * shares, v) + (zero * shares).sum(-1, keepdims=True)
    else:
        mixed = _einsum("bkgtp,bkpd->bkgtd", shares, v)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


def sinusoids(positions: Int[Array, "batch time"], width: int) -> Float[Array, "batch time width"]:
    frequencies = np.float32(10_000.0 ** -np.linspace(0, 1, width // 2))
    angles = positions[..., None].astype(jnp.float32) * frequencies[None, None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def add_bias(x: Float[Array, "*rows width"], bias: Float[Array, " width"] | None) -> Float[Array, "*rows width"]:
    return x if bias is None else x + across(bias, x).astype(x.dtype)


def across(vector: Float[Array, " width"], x: Float[Array, "*rows width"]) -> Float[Array, "*ones width"]:
    """Give `vector` the rank of `x`, for programs that forbid implicit rank promotion."""
    return jnp.expand_dims(vector, range(x.ndim - 1))


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    # Accelerators round float32 products to fewer bits unless told not to.
    precision = "highest" if y.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x.astype(y.dtype), y, precision=precision, preferred_element_type=jnp.float32)
