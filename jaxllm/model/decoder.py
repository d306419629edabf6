"""The one decoder. It never asks where it runs."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxllm.backend import Backend
from jaxllm.cache.kv import KVCache, LayerCache
from jaxllm.cache.span import Span
from jaxllm.config import Config, Experts
from jaxllm.layers import normalize, sinusoids, soft_cap
from jaxllm.model.params import Layer, Params
from jaxllm.ops.attend import attend
from jaxllm.ops.linear import embed, linear, projections
from jaxllm.sharding import constrain
from jaxllm.weights.nodes import Linear, Norm

Hidden = Float[Array, "batch time width"]


def run_layers(
    params: Params, tokens: Int[Array, "batch time"], span: Span, cache: KVCache | None = None
) -> tuple[list[Hidden], KVCache | None]:
    """The embedding and then each layer's output. What padding gives is undefined."""
    config, backend, live = params.config, params.backend, span.live
    states, stores = [_embed(params, tokens, span)], []
    for index, layer in enumerate(params.layers):
        x, store = _layer(states[-1], layer, span, live, cache and cache.layers[index], config, backend)
        states.append(x)
        stores.append(store)
    return states, cache and cache.replace(layers=constrain(tuple(stores), backend.mesh, config, ("batch", "kv_heads")))


def logits_of(params: Params, x: Float[Array, "*rows width"], live: Bool[Array, "*rows"]) -> Array:
    return soft_cap(linear(x, params.head, norm=params.final_norm, live=live), params.config.logit_cap)


def _embed(params: Params, tokens: Int[Array, "batch time"], span: Span) -> Hidden:
    config = params.config
    x = embed(params.embedding or params.head, tokens) * config.embedding_scale
    if config.positions == "sinusoidal":
        x += sinusoids(span.positions, config.width)
    if params.positions is not None:
        x += params.positions[span.positions].astype(jnp.float32)
    # A traced id cannot raise, and JAX would clamp it to another token's. NaN at least shows.
    known = (tokens >= 0) & (tokens < config.vocab)
    return jnp.where(span.live[..., None], jnp.where(known[..., None], x, jnp.nan), 0)


@functools.partial(jax.jit, static_argnames=("config", "backend"))  # Layers that are alike are traced once.
def _layer(
    x: Hidden,
    layer: Layer,
    span: Span,
    live: Bool[Array, "batch time"],
    cache: LayerCache | None,
    config: Config,
    backend: Backend,
) -> tuple[Hidden, LayerCache | None]:
    def add(x: Hidden, inner: Array, weights: Linear, norm: Norm | None) -> Hidden:
        if norm is None:
            return linear(inner, weights, residual=x, live=live)
        return x + normalize(linear(inner, weights, live=live), norm)

    x = constrain(x, backend.mesh, config, ("batch",))
    qkv = projections(x, layer.qkv, norm=layer.attention_norm, live=live)
    mixed, cache = attend(qkv, layer.heads, span, cache, backend)
    x = constrain(add(x, mixed, layer.attention_out, layer.attention_out_norm), backend.mesh, config, ("batch",))
    if layer.router and config.experts:
        return x + _mixture(normalize(x, layer.ffn_norm), layer, layer.router, config.experts, live), cache
    hidden = linear(x, layer.ffn_in, norm=layer.ffn_norm, live=live)
    return add(x, hidden, layer.ffn_out, layer.ffn_out_norm), cache


def _mixture(x: Hidden, layer: Layer, router: Linear, experts: Experts, live: Bool[Array, "batch time"]) -> Hidden:
    shares, chosen = jax.lax.top_k(jax.nn.softmax(linear(x, router, live=live)), experts.per_token)
    if experts.normalize:
        shares /= shares.sum(-1, keepdims=True)
    x, live = (jnp.repeat(array[:, :, None], experts.per_token, axis=2) for array in (x, live))
    hidden = linear(x, layer.ffn_in, live=live, experts=chosen)
    return (linear(hidden, layer.ffn_out, live=live, experts=chosen) * shares[..., None]).sum(2)
