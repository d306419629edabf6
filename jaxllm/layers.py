"""The layers of a transformer, as plain JAX functions. All of them add up and return float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import Activation, Rope
from jaxllm.weights.nodes import Norm

Affine = tuple[Float[Array, "batch kv_heads past"], Float[Array, "batch kv_heads past"]]  # Scales and zero points.

Hidden = Float[Array, "tokens width"]
Projection = Callable[[Array], Array]
MASKED = -1e30  # A finite logit, so that a query which sees nothing gives zeros and not NaN.
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),  # jax.nn.gelu takes erfc, which GPU kernels lack.
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def rms_norm(
    x: Float[Array, "*rows width"], scale: Float[Array, " width"], epsilon: float = 1e-6, *, clamped: bool = False
) -> Float[Array, "*rows width"]:
    """`scale * x / sqrt(mean(x²) + epsilon)`. If `clamped`, epsilon is a floor of the root instead."""
    x = x.astype(jnp.float32)
    square = jnp.square(x).mean(-1, keepdims=True)
    square = jnp.maximum(square, epsilon**2) if clamped else square + epsilon
    return x * jax.lax.rsqrt(square) * across(scale.astype(jnp.float32), x)


def normalize(x: Float[Array, "*rows width"], norm: Norm | None) -> Float[Array, "*rows width"]:
    """Apply a norm of any kind, or none."""
    if norm is None:
        return x
    x = x.astype(jnp.float32)
    if norm.kind == "layer":
        x -= x.mean(-1, keepdims=True)
    scale = norm.scale.astype(jnp.float32) + norm.offset
    return add_bias(rms_norm(x, scale, norm.epsilon, clamped=norm.kind == "rms_clamped"), norm.bias)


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
    gate: Float[Array, "hidden width"] | Projection,
    up: Float[Array, "hidden width"] | Projection,
    down: Float[Array, "width hidden"] | Projection,
    activation: Activation = "silu",
) -> Float[Array, "*rows width"]:
    """`down(activation(gate(x)) * up(x))`. Each of the three is a matrix, or a function that stands for one."""

    def project(x: Array, weight: Array | Projection) -> Array:
        return weight(x) if callable(weight) else matmul(x, weight)

    return project(activate(activation, project(x, gate), project(x, up)), down)


def rope_angles(
    positions: Int[Array, "*tokens"], settings: Rope, totals: Int[Array, "*tokens"]
) -> Float[Array, "*tokens 2 pairs"]:
    """Cosines and sines. `totals` has the length of each token's sequence, by which LongRoPE picks its frequencies."""
    positions = positions[..., None].astype(jnp.float32)
    frequencies = across(np.array(settings.frequencies, np.float32), positions)
    if settings.long_frequencies:
        long_frequencies = across(np.array(settings.long_frequencies, np.float32), positions)
        frequencies = jnp.where(totals[..., None] > settings.long_after, long_frequencies, frequencies)
    if settings.max_length is not None:  # A traced length cannot raise.
        frequencies = jnp.where(totals[..., None] > settings.max_length, jnp.nan, frequencies)
    angles = positions * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2) * settings.scale


def rope(
    x: Float[Array, "batch time heads dim"],
    positions: Int[Array, "batch time"],
    settings: Rope | None = None,
    totals: Int[Array, " batch"] | None = None,
) -> Float[Array, "batch time heads dim"]:
    """Rotate each head by its position: every dimension, with base 10,000, unless `settings` says otherwise."""
    totals = positions.max(-1) + 1 if totals is None else totals
    angles = rope_angles(positions, settings or Rope.plain(x.shape[-1]), totals[:, None])
    cos, sin = jnp.split(angles, 2, axis=2)
    first, second, rest = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch kv_heads past dim"],
    v: Float[Array, "batch kv_heads past value_dim"],
    mask: Bool[Array, "batch time past"],
    scale: float | None = None,
    cap: float | None = None,
    k_affine: Affine | None = None,
    v_affine: Affine | None = None,
    *,
    sinks: Float[Array, "batch time heads"] | None = None,
    return_logsumexp: bool = False,
) -> Any:
    """Grouped-query attention, `softmax(scale * q @ k) @ v`, at the precision of `k` and `v`.

    `scale` is `dim ** -0.5` by default. Where `k` and `v` are codes, their scales and zero points apply to the
    products, so they are never decoded. `sinks` are logits that take part in the softmax and have no value. With
    `return_logsumexp`, the logarithm of the softmax's denominator `[batch, time, heads]` comes second.
    """
    batch, time, heads, dim = q.shape

    def grouped(x: Array) -> Float[Array, "batch kv_heads group time _"]:
        return x.reshape(batch, time, k.shape[1], heads // k.shape[1], -1).transpose(0, 2, 3, 1, 4)

    def by_head(x: Array) -> Float[Array, "batch time heads _"]:
        return x.transpose(0, 3, 1, 2, 4).reshape(batch, time, heads, -1)

    logits = _einsum("bkgtd,bkpd->bkgtp", grouped(q), k)
    if k_affine:
        gain, zero = (x[:, :, None, None] for x in k_affine)
        logits = gain * logits + zero * grouped(q).sum(-1, keepdims=True)
    logits = soft_cap(logits * (dim**-0.5 if scale is None else scale), cap)
    logits = jnp.where(mask[:, None, None], logits, 2 * MASKED)

    sink = jnp.float32(MASKED) if sinks is None else grouped(sinks)
    peak = jax.lax.stop_gradient(jnp.maximum(logits.max(-1, keepdims=True), sink))
    weights = jnp.exp(logits - peak)
    denominator = weights.sum(-1, keepdims=True) + jnp.exp(sink - peak)
    weights /= denominator
    if v_affine:
        gain, zero = (x[:, :, None, None] for x in v_affine)
        mixed = _einsum("bkgtp,bkpd->bkgtd", gain * weights, v) + (zero * weights).sum(-1, keepdims=True)
    else:
        mixed = _einsum("bkgtp,bkpd->bkgtd", weights, v)
    if return_logsumexp:
        return by_head(mixed), by_head(peak + jnp.log(denominator))[..., 0]
    return by_head(mixed)


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


def sinusoids(positions: Int[Array, " tokens"], width: int) -> Float[Array, "tokens width"]:
    frequencies = (10_000.0 ** -np.linspace(0, 1, width // 2)).astype(np.float32)
    angles = positions[..., None].astype(jnp.float32) * frequencies[None]
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def add_bias(x: Float[Array, "*rows width"], bias: Float[Array, " width"] | None) -> Float[Array, "*rows width"]:
    return x if bias is None else x + across(bias, x).astype(x.dtype)


def across(vector: Float[Array | np.ndarray, " width"], x: Float[Array, "*rows width"]) -> Float[Array, "*ones width"]:
    """Give `vector` the rank of `x`, for programs that forbid implicit rank promotion."""
    return jnp.expand_dims(vector, range(x.ndim - 1))


def _einsum(subscripts: str, x: Array, y: Array) -> Array:
    # Accelerators round float32 products to fewer bits unless told not to.
    precision = "highest" if y.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x.astype(y.dtype), y, precision=precision, preferred_element_type=jnp.float32)
