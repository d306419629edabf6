"""One step of beam search. It moves the cache's table, and never a key or a value."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxllm.cache.kv import KVCache
from jaxllm.decoding.steps import Lengths, extend
from jaxllm.model.decoder import logits_of
from jaxllm.model.params import Params
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import adjust


class Candidates(struct.PyTreeNode):
    """Each beam's best next tokens."""

    tokens: Int[Array, "beams count"]
    scores: Float[Array, "beams count"]  # After the bias, the bars and the penalties.
    logprobs: Float[Array, "beams count"]


def expand(
    params: Params,
    cache: KVCache,
    state: SamplerState,
    sampling: Sampling,
    parents: Lengths,
    token: Lengths,
    drawn: Bool[Array, " beams"],
    live: Bool[Array, " beams"],
    count: int,
) -> tuple[KVCache, SamplerState, Candidates]:
    """Let each live beam carry on from its parent with `token`, which was `drawn` or else ends the prompt."""
    state = jax.tree.map(lambda rows: rows[parents], state).replace(done=~drawn)
    state = state.advance(token, sampling).replace(done=~live)
    x, _, cache = extend(params, token[:, None], live.astype(jnp.int32), cache.reorder(parents))
    logprobs = jax.nn.log_softmax(logits_of(params, x[:, 0], live))
    scores, tokens = jax.lax.top_k(adjust(logprobs, sampling, state, None, params.config.drawable), count)
    return cache, state, Candidates(tokens, scores, jnp.take_along_axis(logprobs, tokens, axis=1))
