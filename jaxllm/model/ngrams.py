"""Embeddings of hashed n-grams, which a layer of Qwen4 adds to each residual stream as far as they match it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Recurrent, State
from jaxllm.config import Config, NGrams
from jaxllm.model.streams import AllStreams
from jaxllm.model.weights import Declare
from jaxllm.ops.groups import norm_groups
from jaxllm.ops.linear import projections
from jaxllm.ops.look_up import look_up
from jaxllm.ops.recurrent import convolve_with_state
from jaxllm.weights.nodes import Convolution, Linear, Norm

Words = UInt32[Array, "tokens 2"]  # A number of 64 bits, high word first. JAX has no wider integers by default.


class Weights(struct.PyTreeNode):
    table: Any
    keys_and_value: Linear
    query_norm: Norm
    key_norm: Norm
    convolution_norm: Norm
    convolution: Convolution


def parameters(config: NGrams, declare: Declare) -> Weights:
    longest, heads = len(config.multipliers), len(config.head_rows)
    if (
        longest < 2
        or not heads
        or heads % (longest - 1)
        or 0 in config.head_rows
        or sum(config.head_rows) > config.rows
    ):
        raise ValueError("n-grams need the same number of heads for each length from 2 up, and rows for each head")
    if declare.config.vocab >= 2**24:
        raise ValueError("n-grams keep their tokens as float32, which holds ids below 2**24")
    streams, embedding = ("channels", _channels(declare.config)), ("channels", heads * config.head_dim)
    keys, value = (
        declare.tensor("ngram_key", streams, embedding),
        declare.tensor("ngram_value", declare.width, embedding),
    )
    return Weights(
        table=declare.tensor("ngram_table", ("table", config.rows), ("head_dim", config.head_dim)),
        keys_and_value=declare.linear(keys, value),
        query_norm=declare.norm("ngram_query_norm", streams),
        key_norm=declare.norm("ngram_key_norm", streams),
        convolution_norm=declare.norm("ngram_convolution_norm", streams),
        convolution=declare.convolution(config.taps, streams[1], name="ngram_convolution"),
    )


def state(config: NGrams, model: Config) -> tuple[State, State]:
    """The last tokens, and the last inputs of the convolution."""
    longest = len(config.multipliers)
    return Recurrent((longest - 1, longest), None), Recurrent(((config.taps - 1) * longest, _channels(model)), None)


def apply(
    config: NGrams, weights: Weights, x: AllStreams, batch: Batch, kept: Any, backend: Backend
) -> tuple[AllStreams, Any]:
    (recent, window), tokens, longest = kept, len(x), len(config.multipliers)
    ngrams, recent = _last_tokens(config, batch, recent, backend)
    embedding = look_up(weights.table, _rows(config, ngrams)).reshape(tokens, -1)
    keys, value = projections(embedding, weights.keys_and_value, live=batch.live)
    width = value.shape[1]

    def normed(x: Array, norm: Norm) -> Array:
        return norm_groups(x, norm, width, batch, backend)

    products = normed(x, weights.query_norm) * normed(keys, weights.key_norm)
    match = _ordered_sum(products.reshape(tokens, -1, width)) * width**-0.5
    gate = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))
    added = (gate * value[:, None]).reshape(x.shape)

    # Taps that lie apart are taps with zeros between them.
    taps = jax.lax.pad(
        weights.convolution.taps.reshape(config.taps, -1), np.float32(0), [(0, 0, longest - 1), (0, 0, 0)]
    )
    inputs = normed(added, weights.convolution_norm)
    convolved, window = convolve_with_state(inputs, Convolution(taps.ravel()), "silu", batch, window, backend)
    return x + added + convolved, (recent, window)


def _channels(model: Config) -> int:
    return model.width * (model.streams.count if model.streams else 1)


def _last_tokens(config: NGrams, batch: Batch, kept: Any, backend: Backend) -> tuple[Int[Array, "tokens longest"], Any]:
    """Each token and then those before it, by a convolution whose channel i has a single tap, i tokens back."""
    longest = len(config.multipliers)
    ids = jnp.repeat((batch.tokens - config.boundary_id).astype(jnp.float32)[:, None], longest, axis=1)
    shift = Convolution(jnp.eye(longest, dtype=jnp.float32)[::-1].ravel())
    ids, kept = convolve_with_state(
        ids, shift, None, batch, kept, backend
    )  # Zero is the boundary, as before the start.
    is_cut_off = jnp.cumsum(ids[:, 1:] == 0, axis=1, dtype=jnp.int32) > 0
    ids = ids.at[:, 1:].set(jnp.where(is_cut_off, 0, ids[:, 1:]))
    return ids.astype(jnp.int32) + config.boundary_id, kept


def _rows(config: NGrams, ngrams: Int[Array, "tokens longest"]) -> Int[Array, "tokens heads"]:
    head_rows = np.array(config.head_rows, np.uint32).reshape(len(config.multipliers) - 1, -1)
    hashed, remainders = _times(ngrams[:, 0], config.multipliers[0]), []
    for back, sizes in enumerate(head_rows, start=1):
        hashed ^= _times(ngrams[:, back], config.multipliers[back])
        remainders.append(_remainders(hashed, sizes))
    first_rows = np.cumsum([0, *config.head_rows[:-1]], dtype=np.int32)
    return jnp.concatenate(remainders, axis=1).astype(jnp.int32) + first_rows[None]


def _times(ids: Int[Array, " tokens"], multiplier: int) -> Words:
    """Long multiplication by one byte at a time. An id has at most 24 bits, so nothing overflows."""
    ids, carry = ids.astype(jnp.uint32), jnp.zeros(len(ids), jnp.uint32)
    words = [carry, carry]
    for index, byte in enumerate(multiplier.to_bytes(8, "little")):
        carry += ids * byte
        words[1 - index // 4] |= (carry & 255) << 8 * (index % 4)
        carry >>= 8
    return jnp.stack(words, axis=1)


def _remainders(number: Words, divisors: UInt32[np.ndarray, " heads"]) -> UInt32[Array, "tokens heads"]:
    """Long division, by as many bits at a time as fit beside a remainder."""
    step, rest = 32 - int(divisors.max()).bit_length(), number[:, :1] % divisors[None]
    for left in range(32, 0, -step):
        bits = min(step, left)
        rest = (rest << bits | number[:, 1:] >> (left - bits) & (2**bits - 1)) % divisors[None]
    return rest


def _ordered_sum(x: Float[Array, "tokens streams terms"]) -> Float[Array, "tokens streams 1"]:
    """XLA's own sum picks its order by the array's shape, which would let a token's bits depend on its batch."""
    while x.shape[2] > 1:
        half = x.shape[2] // 2
        x = jnp.concatenate([x[..., :half] + x[..., half : 2 * half], x[..., 2 * half :]], axis=2)
    return x
