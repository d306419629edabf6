"""`convolve` and `recur`: the ops of the layers whose state has a fixed size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import RecurrentState
from jaxllm.config import SPARE_PAGE, Activation
from jaxllm.layers import activate, add_bias, normalize
from jaxllm.ops.attend import without_gradient
from jaxllm.ops.cpu import recurrent as cpu
from jaxllm.sharding import on_each_shard
from jaxllm.weights.nodes import Convolution, Recurrence, Rule

CHUNK = 64  # Tokens whose recurrence is solved together, as products of matrices.
L2_EPSILON = 1e-6

Window = Float[Array, "slots 1 taps-1 channels"]  # Each sequence's last inputs.
Memory = Float[Array, "slots 1 heads key_dim value_dim"]


class Gates(NamedTuple):
    """What each token tells the recurrence, apart from its query, key and value."""

    time_step: Float[Array, "tokens heads"]  # Before its bias and softplus.
    strength: Float[Array, "tokens heads"] | None  # Of its write, before a sigmoid. Without it, that is the time step.
    output: Float[Array, "tokens heads*value_dim"]  # Its SiLU or its sigmoid multiplies the result.


def convolve(
    x: Float[Array, "tokens channels"],
    weights: Convolution,
    activation: Activation | None,
    batch: Batch,
    window: Window | None,
    backend: Backend,
) -> tuple[Float[Array, "tokens channels"], Window | None]:
    """A causal convolution of each channel over its sequence's last few tokens. Without a cache, `window` is None."""
    x = x if window is None else without_gradient(x)
    if window is not None and backend.attend.name == "numba":
        return cpu.convolve(x, weights, activation, batch, window)

    def reference(x: Array, batch: Batch, window: Window | None) -> tuple[Array, Window | None]:
        taps = weights.taps.reshape(-1, x.shape[1])
        kept = len(taps) - 1
        past = _read(window, batch, (kept, x.shape[1]))

        def inputs(sequences: Array, offsets: Array) -> Array:
            """The inputs at these offsets from the start of each sequence's run, which may lie before it."""
            own = jnp.take(x, batch.query_starts[sequences] + offsets, axis=0, mode="clip")
            return jnp.where(offsets[..., None] >= 0, own, past.at[sequences, kept + offsets].get(mode="clip"))

        offsets = batch.positions - batch.past_lengths[batch.sequence_of_token]
        y = sum(inputs(batch.sequence_of_token, offsets - kept + tap) * taps[tap][None] for tap in range(len(taps)))
        y = add_bias(jnp.asarray(y), weights.bias)
        sequences = jnp.arange(len(past), dtype=jnp.int32)[:, None]
        last = inputs(sequences, batch.query_lengths[:, None] + jnp.arange(-kept, 0, dtype=jnp.int32)[None])
        return activate(activation, y) if activation else y, _write(window, batch, last)

    return on_each_shard(reference, backend.mesh, batch.shards)(x, batch, window)


def convolve_with_state(
    x: Float[Array, "tokens channels"],
    weights: Convolution,
    activation: Activation | None,
    batch: Batch,
    kept: RecurrentState | None,
    backend: Backend,
) -> tuple[Float[Array, "tokens channels"], RecurrentState]:
    """`convolve`, for a state that is a window alone."""
    y, window = convolve(x, weights, activation, batch, kept.window if kept else None, backend)
    return y, RecurrentState(window, None)


def recur(
    qkv: Float[Array, "tokens _"],
    gates: Gates,
    weights: Recurrence,
    rule: Rule,
    batch: Batch,
    memory: Memory | None,
    backend: Backend,
) -> tuple[Float[Array, "tokens heads*value_dim"], Memory | None]:
    """Each head's memory `M` decays, takes in a token's key and value, and is read with its query.

        M = exp(-rate * time_step) * M
        M += outer(k, strength * v), or by the delta rule outer(k, strength * (v - k @ M))
        y = gate(output) * norm(q @ M + skip * v)

    `qkv` has all queries, then all keys, then all values. Without a cache, `memory` is None.
    """
    qkv = qkv if memory is None else without_gradient(qkv)
    if memory is not None and backend.attend.name == "numba":
        return cpu.recur(qkv, *gates, weights, rule, batch, memory)

    def reference(qkv: Array, gates: Gates, batch: Batch, memory: Memory | None) -> tuple[Array, Memory | None]:
        tokens, heads = gates.time_step.shape
        time_step = jax.nn.softplus(gates.time_step + weights.time_step_bias[None])
        time_step = jnp.clip(time_step, rule.min_time_step, rule.max_time_step)
        log_decay = -jnp.exp(weights.log_rate)[None] * time_step
        strength = time_step if gates.strength is None else jax.nn.sigmoid(gates.strength)
        q, k, v = jnp.split(qkv, [rule.key_heads * rule.key_dim, 2 * rule.key_heads * rule.key_dim], axis=1)
        key_head = np.arange(heads) % rule.key_heads if rule.tiled_heads else np.arange(heads) * rule.key_heads // heads
        q, k = (x.reshape(tokens, rule.key_heads, -1)[:, key_head] for x in (q, k))
        v = v.reshape(tokens, heads, -1)
        if rule.is_delta:
            q, k = _unit(q) * rule.key_dim**-0.5, _unit(k)
        size = min(batch.max_query, CHUNK)

        def add_chunk(index: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            y, state = carry
            offsets = jnp.int32(index) * size + jnp.arange(size, dtype=jnp.int32)[None]
            places = jnp.where(offsets < batch.query_lengths[:, None], batch.query_starts[:, None] + offsets, tokens)
            # Padding neither decays the memory nor writes to it.
            inputs = (x.at[places].get(mode="fill", fill_value=0) for x in (q, k, v, log_decay, strength))
            outputs, state = _chunk(state, *(x.swapaxes(1, 2) for x in inputs), is_delta=rule.is_delta)
            return y.at[places].set(outputs.swapaxes(1, 2), mode="drop"), state

        start = jnp.zeros_like(v), _read(memory, batch, (heads, rule.key_dim, v.shape[2]))
        longest = batch.max_query if memory is None else batch.query_lengths.max()  # A gradient needs a fixed count.
        y, state = (
            add_chunk(0, start)
            if size == batch.max_query
            else jax.lax.fori_loop(0, -(-longest // size), add_chunk, start)
        )
        if weights.skip is not None:
            y += weights.skip[None, :, None] * v
        gate = jax.nn.sigmoid(gates.output) if rule.gate == "sigmoid" else jax.nn.silu(gates.output)
        return gate * normalize(y, weights.norm).reshape(tokens, -1), _write(memory, batch, state)

    return on_each_shard(reference, backend.mesh, batch.shards)(qkv, gates, batch, memory)


def _chunk(
    state: Float[Array, "rows heads key_dim value_dim"],
    q: Float[Array, "rows heads time key_dim"],
    k: Float[Array, "rows heads time key_dim"],
    v: Float[Array, "rows heads time value_dim"],
    log_decay: Float[Array, "rows heads time"],
    strength: Float[Array, "rows heads time"],
    *,
    is_delta: bool,
) -> tuple[Float[Array, "rows heads time value_dim"], Array]:
    """The recurrence over a chunk, unrolled: each token reads the decayed state and the writes of those before it."""

    def times(x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision="highest")

    time = q.shape[2]
    total = jnp.cumsum(log_decay, axis=-1)[..., None]  # From the chunk's start to each token.
    is_earlier = jnp.tri(time, dtype=bool)[None, None]
    between = jnp.exp(jnp.where(is_earlier, total - total.mT, -jnp.inf))
    writes = strength[..., None] * v
    if is_delta:  # A write depends on those before it, which is a triangular system.
        writes -= strength[..., None] * jnp.exp(total) * times(k, state)
        if time > 1:
            overlap = strength[..., None] * between * times(k, k.mT)
            writes = solve_triangular(overlap, writes, lower=True, unit_diagonal=True)
    outputs = jnp.exp(total) * times(q, state) + times(between * times(q, k.mT), writes)
    to_end = jnp.exp(total[:, :, -1:] - total)
    return outputs, jnp.exp(total[:, :, -1:]) * state + times((to_end * k).mT, writes)


def _unit(x: Float[Array, "*rows dim"]) -> Float[Array, "*rows dim"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + L2_EPSILON)


def _read(slots: Array | None, batch: Batch, shape: tuple[int, ...]) -> Float[Array, "sequences ..."]:
    """A sequence starts from zeros, whatever its slot held before."""
    if slots is None:
        return jnp.zeros((len(batch.query_lengths), *shape), jnp.float32)
    return jnp.where(jnp.expand_dims(batch.past_lengths > 0, range(1, 1 + len(shape))), slots[batch.state_slots, 0], 0)


def _write(slots: Array | None, batch: Batch, states: Float[Array, "sequences ..."]) -> Array | None:
    if slots is None:
        return None
    return slots.at[jnp.where(batch.query_lengths > 0, batch.state_slots, SPARE_PAGE), 0].set(states)
