"""The one decoder. It never asks where it runs."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxllm.backend import Backend
from jaxllm.cache.kv import KVCache, LayerCache
from jaxllm.cache.span import Span
from jaxllm.config import Config
from jaxllm.layers import normalize, sinusoids, soft_cap
from jaxllm.model.params import Layer, Params
from jaxllm.ops.attend import attend
from jaxllm.ops.linear import embed, linear, projections
from jaxllm.sharding import CACHE_AXES, constrain, sharding, tensor_sharding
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
    return states, cache and cache.replace(layers=constrain(tuple(stores), backend.mesh, config, CACHE_AXES))


def logits_of(params: Params, x: Float[Array, "*rows width"], live: Bool[Array, "*rows"]) -> Array:
    logits = soft_cap(linear(x, params.head, norm=params.final_norm, live=live), params.config.logit_cap)
    # Where whole rows of logits are wanted, the compiler would otherwise gather the head itself.
    return constrain(logits, params.backend.mesh, params.config, ("batch", *[None] * (x.ndim - 2), "vocab"))


def _embed(params: Params, tokens: Int[Array, "batch time"], span: Span) -> Hidden:
    config = params.config
    x = _look_up(params.embedding or params.head, tokens, config, params.backend.mesh) * config.embedding_scale
    if config.positions == "sinusoidal":
        x += sinusoids(span.positions, config.width)
    if params.positions is not None:
        x += params.positions[span.positions].astype(jnp.float32)
    # A traced id cannot raise, and JAX would clamp it to another token's. NaN at least shows.
    known = (tokens >= 0) & (tokens < config.vocab)
    return jnp.where(span.live[..., None], jnp.where(known[..., None], x, jnp.nan), 0)


def _look_up(table: Linear, tokens: Int[Array, "batch time"], config: Config, mesh: Mesh | None) -> Hidden:
    """Each device looks in its own part of the table. For a single token, the compiler would gather all of it."""
    if mesh is None or not (parts := sharding(mesh, config, ["vocab"], [config.vocab]).spec):
        return embed(table, tokens)

    def own(table: Linear, tokens: Array) -> Hidden:
        part, row = jnp.divmod(tokens, config.vocab // mesh.shape["model"])
        return jax.lax.psum(jnp.where(part[..., None] == jax.lax.axis_index("model"), embed(table, row), 0), "model")

    rows = sharding(mesh, config, ["batch"], tokens.shape).spec
    return jax.shard_map(own, mesh=mesh, in_specs=(parts, rows), out_specs=rows)(table, tokens)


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
        return x + _mixture(normalize(x, layer.ffn_norm), layer, live, config, backend.mesh), cache
    hidden = linear(x, layer.ffn_in, norm=layer.ffn_norm, live=live)
    return add(x, hidden, layer.ffn_out, layer.ffn_out_norm), cache


def _mixture(x: Hidden, layer: Layer, live: Bool[Array, "batch time"], config: Config, mesh: Mesh | None) -> Hidden:
    experts = config.experts
    assert experts and layer.router

    def inward(x: Hidden, live: Array, router: Linear, weights: Linear) -> tuple[Array, Array, Array, Array]:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(linear(x, router, live=live)), experts.per_token)
        if experts.normalize:
            shares /= shares.sum(-1, keepdims=True)
        x, live = (jnp.repeat(array[:, :, None], experts.per_token, axis=2) for array in (x, live))
        return linear(x, weights, live=live, experts=chosen), live, chosen, shares

    def outward(hidden: Array, live: Array, chosen: Array, shares: Array, weights: Linear) -> Hidden:
        y = (linear(hidden, weights, live=live, experts=chosen) * shares[..., None]).sum(2)
        return y if weights.matrices[0].shape[-1] == experts.hidden else jax.lax.psum(y, "model")

    if mesh:  # Left to itself, the compiler would sort rows across devices, and add up each block on its own.
        (data,) = sharding(mesh, config, ["batch"], x.shape).spec or [None]
        rows, whole = PartitionSpec(data), PartitionSpec()
        up = tensor_sharding(mesh, config, [None, "expert_hidden", None], layer.ffn_in).spec
        down = tensor_sharding(mesh, config, [None, None, "expert_hidden"], layer.ffn_out.matrices[0]).spec
        hidden_up, hidden_down = (PartitionSpec(data, None, None, *spec[-1:]) for spec in (up, down))
        local = functools.partial(jax.shard_map, mesh=mesh)
        inward = local(inward, in_specs=(rows, rows, whole, up), out_specs=(hidden_up, rows, rows, rows))
        outward = local(outward, in_specs=(hidden_down, rows, rows, rows, down), out_specs=rows)
    return outward(*inward(x, live, layer.router, layer.ffn_in), layer.ffn_out)
