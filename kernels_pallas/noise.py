"""The sampler's noise, in plain operators, so that the reference and the kernels compute the very same bits."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

Words = Any  # uint32 arrays of NumPy or JAX that broadcast against each other.

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key0: Words, key1: Words, x0: Words, x1: Words) -> tuple[Words, Words]:
    """Threefry-2x32 with 20 rounds, of the counter (x0, x1)."""
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> (32 - bits))) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


def gumbel(seed_low: Words, seed_high: Words, step: Words, ids: Words) -> Float32[Array, "..."]:
    """Standard Gumbel noise for these token ids at this step. It lies between -2.82 and 16.64."""
    bits, _ = threefry(seed_low, seed_high, step, ids)
    uniform = (lax.bitcast_convert_type(bits >> 9, jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))
