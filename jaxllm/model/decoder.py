"""The one decoder. It never asks where it runs."""

import functools
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Layers, SharedWith
from jaxllm.config import Config, LayerConfig
from jaxllm.layers import Hidden, soft_cap
from jaxllm.model import feed_forward
from jaxllm.model.embedding import embed_tokens
from jaxllm.model.mixers import mixer_of
from jaxllm.model.params import Params
from jaxllm.model.weights import Layer
from jaxllm.ops.linear import linear
from jaxllm.sharding import constrain, page_axes


class Decoded(NamedTuple):
    hidden_states: list[Hidden]  # The embedding and then each layer's output. What padding gives is undefined.
    cache: Layers

    @property
    def output(self) -> Hidden:
        return self.hidden_states[-1]


def run_layers(
    params: Params, batch: Batch, cache: Layers = (), wanted: Bool[Array, " tokens"] | None = None
) -> Decoded:
    """Pass a batch through the layers, with a cache if it has page tables.

    If only the `wanted` tokens need logits, the last layer's output is undefined at the others.
    """
    config, backend = params.config, params.backend
    kept: list[Any] = list(cache) or [None] * config.layers
    hidden_states = [embed_tokens(params, batch)]
    for index, state in enumerate(params.layer_states):
        owner = state.layer if isinstance(state, SharedWith) else index
        outputs = wanted if wanted is not None and index == config.layers - 1 else batch.live
        arguments = hidden_states[-1], params.layers[index], batch, kept[owner], outputs
        x, kept[owner] = _layer(*arguments, config.layer_configs[index], config, backend)
        hidden_states.append(x)
    return Decoded(hidden_states, cache and constrain(tuple(kept), backend.mesh, config, page_axes(batch.shards)))


def logits_of(params: Params, x: Float[Array, "*rows width"], live: Bool[Array, "*rows"]) -> Array:
    logits = soft_cap(linear(x, params.head, norm=params.final_norm, live=live), params.config.logit_cap)
    # Where whole rows of logits are wanted, the compiler would otherwise gather the head itself.
    return constrain(logits, params.backend.mesh, params.config, ("batch", *[None] * (x.ndim - 2), "vocab"))


@functools.partial(jax.jit, static_argnames=("own", "config", "backend"))  # Layers that are alike are traced once.
def _layer(
    x: Hidden,
    layer: Layer,
    batch: Batch,
    kept: Any,
    wanted: Bool[Array, " tokens"],
    own: LayerConfig,
    config: Config,
    backend: Backend,
) -> tuple[Hidden, Any]:
    by_token = functools.partial(constrain, mesh=backend.mesh, config=config, axes=("batch",))
    x, kept = mixer_of(own.mixer).apply(own.mixer, layer, by_token(x), batch, kept, wanted, backend)
    if own.ffn:
        x = feed_forward.apply(own.ffn, layer, by_token(x), wanted, config, backend.mesh)
    return x, kept
