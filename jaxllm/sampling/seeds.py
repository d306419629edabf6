"""Seeds have 64 bits and travel as two words, because JAX silently cuts a wider integer to 32."""

import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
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
    if (words := _key_words(seed)) is not None:
        check_count("seed", words.shape[:-1], batch)
        words = words.reshape(-1, 2)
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


def listed_seeds(seed: Any) -> list[Any]:
    """The seeds that were given, each an integer or None. A key of either style is one seed. Not for tracers."""
    if (words := _key_words(seed)) is not None:
        return row_seeds(seed, words.size // 2)
    return [one if _key_words(one) is None else row_seeds(one, 1)[0] for one in listed(seed)]


def check_seeded(seed: Any, samples: list[bool]) -> None:
    """Under `jit` or `scan` a fresh seed would be a constant of the program, so each row that samples needs its own."""
    if not isinstance(seed, list | tuple | None):
        return
    for row, one in enumerate(per_row("seed", seed, len(samples))):
        if one is None and samples[row] and _is_staging():
            raise ValueError(
                f"row {row} has no seed, so under jit or scan it would give the same samples at every call; "
                "pass a seed or a key into the function, and give it to Sampling.create"
            )


def _is_staging() -> bool:
    """Whether JAX is recording a program. This primitive is the identity, and touches no device when it is not."""
    return isinstance(checkpoint_name(0, "probe"), Tracer)


def _key_words(seed: Any) -> UInt32[Array | np.ndarray, "*keys 2"] | None:
    """The seeds that JAX keys stand for, low word first, or None for anything else. `key(n)` is the seed n."""
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(seed)
    elif _is_old_style_key(seed):
        data = seed
    else:
        return None
    xp = jnp if is_traced(data) else np
    return xp.asarray(data)[..., :-3:-1]


def _is_old_style_key(seed: Any) -> bool:
    """`PRNGKey` gives plain uint32 words: two of them, unless JAX is set to another generator."""
    if not isinstance(seed, jax.Array | np.ndarray) or seed.dtype != np.uint32:
        return False
    return seed.shape[-1:] == jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape


def _split(seed: Any, row: int) -> tuple[Any, Any]:
    if (words := _key_words(seed)) is not None:
        check_count("seed", words.shape[:-1], 1)
        low, high = words.reshape(2)
        return low, high
    seed = secrets.randbits(64) if seed is None else SEED.check("seed", seed, row)
    if not isinstance(seed, Tracer):
        return np.uint32(seed % 2**32), np.uint32(seed >> 32)
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
    return seed.astype(jnp.uint32), high.astype(jnp.uint32)
