"""Checks drafted tokens. Noise is a function of the step, so the tokens are those of plain decoding."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.decoding.loop import Rollout, draw
from jaxllm.decoding.steps import Lengths, Tokens
from jaxllm.model.params import Params
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed


def verify(
    params: Params,
    logits: Float[Array, "batch places vocab"],
    drafts: Tokens,
    counts: Lengths,
    sampling: Sampling,
    state: SamplerState,
    rollout: Rollout,
    allowed: Allowed | None = None,
) -> tuple[SamplerState, Rollout]:
    """Sample from each row's first `counts` places in turn, for as long as the tokens agree with its draft."""

    def step(carry: tuple[Any, SamplerState, Rollout]) -> Any:
        index, state, rollout = carry
        token, state, rollout = draw(params, logits[:, index], sampling, state, rollout, index, allowed)
        agrees = (index + 1 < counts) & (token == drafts[:, index])
        return index + 1, state.replace(done=state.done | ~agrees), rollout

    if logits.shape[1] == 1:
        _, state, rollout = step((0, state, rollout))
    else:
        _, state, rollout = jax.lax.while_loop(lambda carry: ~carry[1].done.all(), step, (jnp.int32(0), state, rollout))
    return state, rollout
