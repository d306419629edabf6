"""What beam search needs of a step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed, Logits, adjust


class Candidates(NamedTuple):
    """Each beam's best next tokens."""

    tokens: Int[Array, "beams count"]
    scores: Float[Array, "beams count"]  # Log-probabilities after the bias, the masks and the penalties.
    logprobs: Float[Array, "beams count"]


def best_candidates(
    logits: Logits, sampling: Sampling, state: SamplerState, allowed: Allowed | None, limit: int, count: int
) -> Candidates:
    logprobs = jax.nn.log_softmax(logits)
    scores, tokens = jax.lax.top_k(adjust(logprobs, sampling, state, allowed, limit), count)
    return Candidates(tokens, scores, jnp.take_along_axis(logprobs, tokens, axis=1))
