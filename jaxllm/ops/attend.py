"""`attend`: query and key norms, RoPE, the cache's write and attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.cache.kv import LayerCache
from jaxllm.cache.span import Span
from jaxllm.layers import attention
from jaxllm.ops.cpu import attend as cpu
from jaxllm.ops.heads import split_heads
from jaxllm.weights.nodes import Heads


def attend(
    qkv: list[Float[Array, "batch time _"]], heads: Heads, span: Span, cache: LayerCache | None, backend: Backend
) -> tuple[Float[Array, "batch time heads*dim"], LayerCache | None]:
    """Attend over the cache, or over these tokens alone if there is none. Padding gives undefined results."""
    qkv = _without_gradient(qkv) if cache else qkv
    if backend.attend.name == "numba" and cache and cache[0].transposed:
        return cpu.attend(qkv, heads, span, cache)
    if backend.attend.name == "pallas" and cache:
        from jaxllm.ops.gpu import attend as gpu

        if gpu.reads(span, cache):
            return gpu.attend(qkv, heads, span, cache)
    q, k, v = split_heads(qkv, heads, span)
    if cache:
        cache = cache[0].write(k, span), cache[1].write(v, span)
        (k, k_affine), (v, v_affine) = (store.read_encoded(span) for store in cache)
        if k_affine:  # Codes are exact in bfloat16, while a share times a scale can be too small for float16.
            k, v = (x.astype("bfloat16" if heads.dtype == "bfloat16" else "float32") for x in (k, v))
    else:
        k_affine = v_affine = None
        k, v = (jnp.where(span.live[..., None, None], x, 0).swapaxes(1, 2).astype(heads.dtype) for x in (k, v))
    mixed = attention(q, k, v, span.mask(k.shape[2], heads.window), heads.scale, heads.cap, k_affine, v_affine)
    return mixed.reshape(qkv[0].shape), cache


@jax.custom_jvp
def _without_gradient(qkv: list[Array]) -> list[Array]:
    """A cache stores bits, so a gradient through it would silently lack the keys' and values' share."""
    return qkv


@_without_gradient.defjvp
def _refuse(*_: Any) -> Any:
    raise ValueError(
        "no gradient flows through a KV cache; give prefill, decode and generate_tokens "
        "jax.lax.stop_gradient(params), and differentiate forward or token_logprobs"
    )
