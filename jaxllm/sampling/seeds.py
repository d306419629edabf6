"""Seeds have 64 bits and travel as two words, because JAX silently cuts a wider integer to 32."""

import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, UInt32

from jaxllm.sampling.limits import SEED, check_count, is_traced, listed, per_row
from kernels_pallas.noise import threefry

_NO_STEP = np.uint32(2**32 - 1)  # No draw has this step, so derived seeds share no bits with the noise.


def row_seeds(seed: Any, batch: int) -> list[int]:
    """Each row's seed. None is a fresh one; a single seed goes to row 0, and the other rows derive theirs from it."""
    return [low | high << 32 for low, high in seed_words(seed, batch).tolist()]


def seed_words(seed: Any, batch: int) -> UInt32[Array | np.ndarray, "batch 2"]:
    """`row_seeds` as an array, low word first. It takes tracers too."""
    xp = jnp if is_traced(seed) else np
    if is_key(seed):
        check_count("seed", seed.shape, batch)
        words = xp.asarray(jax.random.key_data(seed)).reshape(seed.size, -1)[:, :-3:-1]  # key(n) is the seed n.
    elif isinstance(seed, Tracer):
        check_count("seed", seed.shape, batch)
        words = jnp.stack(_split(jnp.atleast_1d(SEED.check("seed", seed)), 0), axis=1)
    else:
        seeds = listed(seed) if len(listed(seed)) == 1 else per_row("seed", seed, batch)
        words = xp.asarray([_split(one, row) for row, one in enumerate(seeds)], np.uint32).reshape(-1, 2)
    if len(words) == batch:
        return words
    derived = threefry(words[:, 0], words[:, 1], _NO_STEP, xp.arange(1, batch, dtype=np.uint32))
    return xp.concatenate([words, xp.stack(derived, axis=1)])  # pyright: ignore[reportArgumentType]


def is_key(seed: Any) -> bool:
    return isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)


def _split(seed: Any, row: int) -> tuple[Any, Any]:
    seed = secrets.randbits(64) if seed is None else SEED.check("seed", seed, row)
    if not isinstance(seed, Tracer):
        return np.uint32(seed % 2**32), np.uint32(seed >> 32)
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return seed.astype(jnp.uint32), high.astype(jnp.uint32)
