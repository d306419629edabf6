"""Checks drafted tokens in one pass. Noise is a function of the step, so the tokens are those of plain decoding."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.cache.kv import KVCache
from jaxllm.decoding.loop import Rollout, draw
from jaxllm.decoding.steps import Lengths, Tokens, extend
from jaxllm.model.decoder import logits_of
from jaxllm.model.params import Params
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed


def verify(
    params: Params,
    cache: KVCache,
    state: SamplerState,
    tokens: Tokens,
    counts: Lengths,
    sampling: Sampling,
    rollout: Rollout,
    allowed: Allowed | None = None,
) -> tuple[KVCache, SamplerState, Rollout]:
    """Each row is its last token and then its draft. Draws go on for as long as they agree with the draft."""
    x, span, cache = extend(params, tokens, counts, cache)
    logits = logits_of(params, x, span.live)

    def step(carry: tuple[Array, SamplerState, Rollout]) -> Any:
        index, state, rollout = carry
        token, state, rollout = draw(params, logits[:, index], sampling, state, rollout, index, allowed)
        agrees = (index + 1 < span.counts) & (token == tokens[:, index + 1])
        return index + 1, state.replace(done=state.done | ~agrees), rollout

    _, state, rollout = jax.lax.while_loop(lambda carry: ~carry[1].done.all(), step, (jnp.int32(0), state, rollout))
    return cache.trim(span.starts + rollout.lengths), state, rollout
