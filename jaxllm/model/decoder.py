"""The one decoder. It never asks where it runs."""

import functools

import jax
from jaxtyping import Array, Bool, Float, Int

from jaxllm.backend import Backend
from jaxllm.cache.kv import KVCache, LayerCache
from jaxllm.cache.span import Span
from jaxllm.config import Config
from jaxllm.layers import Hidden, normalize, soft_cap
from jaxllm.model.embedding import embed_tokens
from jaxllm.model.experts import mixture
from jaxllm.model.params import Layer, Params
from jaxllm.ops.attend import attend
from jaxllm.ops.linear import linear, projections
from jaxllm.sharding import CACHE_AXES, constrain
from jaxllm.weights.nodes import Linear, Norm


def run_layers(
    params: Params, tokens: Int[Array, "batch time"], span: Span, cache: KVCache | None = None
) -> tuple[list[Hidden], KVCache | None]:
    """The embedding and then each layer's output. What padding gives is undefined."""
    config, backend, live = params.config, params.backend, span.live
    states, stores = [embed_tokens(params, tokens, span)], []
    for index, layer in enumerate(params.layers):
        x, store = _layer(states[-1], layer, span, live, cache and cache.layers[index], config, backend)
        states.append(x)
        stores.append(store)
    return states, cache and cache.replace(layers=constrain(tuple(stores), backend.mesh, config, CACHE_AXES))


def logits_of(params: Params, x: Float[Array, "*rows width"], live: Bool[Array, "*rows"]) -> Array:
    logits = soft_cap(linear(x, params.head, norm=params.final_norm, live=live), params.config.logit_cap)
    # Where whole rows of logits are wanted, the compiler would otherwise gather the head itself.
    return constrain(logits, params.backend.mesh, params.config, ("batch", *[None] * (x.ndim - 2), "vocab"))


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
    if layer.router:
        return x + mixture(normalize(x, layer.ffn_norm), layer, live, config, backend.mesh), cache
    hidden = linear(x, layer.ffn_in, norm=layer.ffn_norm, live=live)
    return add(x, hidden, layer.ffn_out, layer.ffn_out_norm), cache
