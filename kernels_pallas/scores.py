"""The sampler's arithmetic on single logits, shared by the reference and the kernels. Settings broadcast."""

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

IN_PROMPT = 0x8000  # The top bit of a history entry. The rest is a count.
MAX_COUNT = 0x7FFF
LARGEST = float(jnp.finfo(jnp.float32).max)
COLDEST = float(jnp.finfo(jnp.float32).tiny)  # A temperature below this is greedy: hardware flushes it to zero.

Scores = Float32[Array, "..."]


def has_penalty(repetition: Array, presence: Array, frequency: Array) -> Array:
    return (repetition != 1) | (presence != 0) | (frequency != 0)


def penalize(x: Scores, history: Int32[Array, "..."], repetition: Array, presence: Array, frequency: Array) -> Scores:
    count = history & MAX_COUNT
    x = jnp.where(history != 0, jnp.where(x > 0, x / repetition, x * repetition), x)
    return jnp.where(count != 0, x - (presence + frequency * count.astype(jnp.float32)), x)


def ordered(x: Scores) -> Scores:
    """Bars NaN and caps infinity, so that scores can be compared and subtracted."""
    return jnp.where(x > -jnp.inf, jnp.minimum(x, LARGEST), -jnp.inf)


def tempered(x: Scores, best: Scores, temperature: Array) -> Scores:
    """Subtracting the best score first keeps a tiny temperature from overflowing."""
    return jnp.where(x == best, 0, (x - best) / jnp.maximum(temperature, COLDEST))
