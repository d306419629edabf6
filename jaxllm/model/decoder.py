"""The one decoder. It never asks where it runs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Layers, SharedWith
from jaxllm.config import Config, LayerConfig
from jaxllm.layers import Hidden, soft_cap
from jaxllm.model import feed_forward, layer_inputs, ngrams, streams
from jaxllm.model.embedding import embed_tokens
from jaxllm.model.mixers import mixer_of
from jaxllm.model.params import LayerState, Params
from jaxllm.model.weights import Layer
from jaxllm.ops.linear import linear
from jaxllm.sharding import constrain, page_axes


class Decoded(NamedTuple):
    hidden_states: list[Hidden]  # The embedding and then each layer's output. What padding gives is undefined.
    output: Hidden  # What the head reads, before its norm.
    cache: Layers


def run_layers(
    params: Params, batch: Batch, cache: Layers = (), wanted: Bool[Array, " tokens"] | None = None
) -> Decoded:
    """Pass a batch through the layers, with a cache if it has page tables.

    If only the `wanted` tokens need logits, the others stop once the cache has all that it needs of them.
    """
    config, backend = params.config, params.backend
    states = params.states_by_layer
    tree = jax.tree.structure(states)
    kept: list[LayerState] = tree.unflatten(cache or [None] * tree.num_leaves)
    writers = [index for index, state in enumerate(states) if state.ngrams or not isinstance(state.mixer, SharedWith)]

    x = embed_tokens(params, batch)
    inputs = config.layer_inputs and layer_inputs.embed(config.layer_inputs, params.layer_inputs, x, batch, backend)
    hidden_states = [jnp.tile(x, (1, config.streams.count)) if config.streams else x]
    for index, (layer, own, state) in enumerate(zip(params.layers, config.layer_configs, states, strict=True)):
        after = batch.from_first(wanted) if wanted is not None and index == writers[-1] else batch
        is_shared = isinstance(state.mixer, SharedWith)
        before = kept[index]._replace(mixer=kept[state.mixer.layer].mixer) if is_shared else kept[index]
        own_inputs = None if inputs is None else inputs[:, index]
        x, new = _layer(hidden_states[-1], layer, batch, after, before, own_inputs, own, config, backend)
        kept[index] = new._replace(mixer=None) if is_shared else new
        hidden_states.append(x)
        batch = after

    if config.streams:
        x = streams.read(config.streams, params.final_gates, x, batch, backend).x
    cache = cache and constrain(tuple(tree.flatten_up_to(kept)), backend.mesh, config, page_axes(batch.shards))
    return Decoded(hidden_states, x, cache)


def logits_of(params: Params, x: Float[Array, "*rows width"], live: Bool[Array, "*rows"]) -> Array:
    config = params.config
    logits = soft_cap(linear(x, params.head, norm=params.final_norm, live=live) * config.logit_scale, config.logit_cap)
    # Where whole rows of logits are wanted, the compiler would otherwise gather the head itself.
    return constrain(logits, params.backend.mesh, config, ("batch", *[None] * (x.ndim - 2), "vocab"))


@functools.partial(jax.jit, static_argnames=("own", "config", "backend"))  # Layers that are alike are traced once.
def _layer(
    x: Hidden,
    layer: Layer,
    batch: Batch,
    after: Batch,  # The tokens that go on once the mixer has seen them.
    kept: LayerState,
    inputs: Float[Array, "tokens dim"] | None,
    own: LayerConfig,
    config: Config,
    backend: Backend,
) -> tuple[Hidden, LayerState]:
    """`x += out(mixer(norm(x)))`, and then `x += ffn(norm(x))`."""
    by_token = functools.partial(constrain, mesh=backend.mesh, config=config, axes=("batch",))
    mixer_state, ngram_state = kept
    x, scale, is_plain = by_token(x), config.residual_scale, config.streams is None

    def read(gates: Any, x: Hidden, batch: Batch) -> streams.Reading:
        return streams.read(config.streams, gates, x, batch, backend) if config.streams else streams.Reading(x, None)

    if own.ngrams:
        x, ngram_state = ngrams.apply(own.ngrams, layer.ngrams, x, batch, ngram_state, backend)

    # With one stream, the last product of each branch adds the residual itself.
    reading = read(layer.mixer_gates, x, batch)
    mixed, mixer_state = mixer_of(own.mixer).apply(own.mixer, layer, reading.x, batch, mixer_state, config, backend)
    residual = x if is_plain else None
    y = linear(
        mixed, layer.attention_out, out_norm=layer.attention_out_norm, residual=residual, scale=scale, live=after.live
    )
    x = by_token(y if is_plain else streams.write(x, reading, y))

    if own.ffn:
        reading = read(layer.ffn_gates, x, after)
        y = feed_forward.apply(
            own.ffn, layer, reading.x, after.live, config, backend.mesh, residual=is_plain, scale=scale
        )
        x = y if is_plain else streams.write(x, reading, y)

    if inputs is not None:
        x = layer_inputs.add(layer.layer_input, x, inputs, after.live)
    return x if layer.scale is None else x * layer.scale[None], LayerState(mixer_state, ngram_state)
