"""`convolve` and `recur`. Both take a sequence's tokens in order, so where a run is cut changes no bit.

Decoding is bound by reading and writing the state. In a prompt, a head's memory stays in the first-level cache, 32
values wide at a time, and the work is four multiplications for each of its numbers and each token.
"""

import numpy as np

from jaxllm.ops.cpu.kernels.functions import SILU, activate, exp, log, normalize
from jaxllm.ops.cpu.kernels.memory import Pointer, Record, Unit, address, ceil_div, inline, stack, struct_at, symbol
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import load, load_first, store, store_first
from jaxllm.ops.cpu.kernels.vectors import Vector, full, maximum, minimum, total, where
from jaxllm.ops.cpu.structs import CONVOLVE, FACTORS, RECUR
from jaxllm.weights.tiled import LANES

convolve_at, recur_at = struct_at(CONVOLVE), struct_at(RECUR)
TASK_CHANNELS = 512
DECAY, STRENGTH, QUERY_SCALE, KEY_SCALE = range(FACTORS)
L2_EPSILON = np.float32(1e-6)


@inline
def _run_length(call: Record, sequence: int) -> int:
    """Zero if the sequence's tokens or its slot lie outside the arrays."""
    count = call.query_lengths[sequence]
    is_inside = 0 <= call.query_starts[sequence] <= call.tokens - count and 0 <= call.state_slots[sequence] < call.slots
    return max(count, 0) if is_inside else 0


@inline
def _last_with_tokens(call: Record) -> int:
    """Rows after it are padding. Tasks for them would leave a thread with nothing to do."""
    sequence = call.sequences - 1
    while sequence > 0 and not _run_length(call, sequence):
        sequence -= 1
    return sequence


def convolve() -> Unit:
    def unit(at: int, _: int) -> int:
        call = convolve_at(at)
        parallel(call, symbol("task"), (_last_with_tokens(call) + 1) * ceil_div(call.channels, TASK_CHANNELS))
        return 0

    return unit


def convolve_channels() -> Unit:
    def unit(at: int, task: int) -> int:
        call = convolve_at(at)
        channels, kept, parts = call.channels, call.taps - 1, ceil_div(call.channels, TASK_CHANNELS)
        sequence, first = task // parts, task % parts * TASK_CHANNELS
        count, end = _run_length(call, sequence), min(first + TASK_CHANNELS, channels)
        if not count:
            return 0
        x = call.x + call.query_starts[sequence] * channels
        out = call.out + call.query_starts[sequence] * channels
        past = call.state + call.state_slots[sequence] * kept * channels
        for row in range(0 if call.past_lengths[sequence] else kept):
            for c in range(first, end, LANES):
                store_first(past + (row * channels + c), end - c, full(0, 1))
        for token in range(count):
            for c in range(first, end, LANES):
                y = load_first(call.bias + c, end - c) if address(call.bias) else full(0, 1)
                for tap in range(call.taps):
                    source = _input(x, past, token - kept + tap, kept, channels)
                    y += load_first(source + c, end - c) * load_first(call.weights + (tap * channels + c), end - c)
                store_first(
                    out + (token * channels + c), end - c, activate(y, call.activation) if call.activation else y
                )
        for row in range(kept):  # A row is replaced by a later one, so this order is safe.
            source = _input(x, past, count - kept + row, kept, channels)
            for c in range(first, end, LANES):
                store_first(past + (row * channels + c), end - c, load_first(source + c, end - c))
        return 0

    return unit


@inline
def _input(x: Pointer, past: Pointer, token: int, kept: int, channels: int) -> Pointer:
    return x + token * channels if token >= 0 else past + (kept + token) * channels


def recur() -> Unit:
    def unit(at: int, _: int) -> int:
        call = recur_at(at)
        parallel(call, symbol("task"), (_last_with_tokens(call) + 1) * call.heads)
        return 0

    return unit


def recur_head(is_delta: bool) -> Unit:
    def unit(at: int, task: int) -> int:
        call = recur_at(at)
        sequence, head, key_dim, value_dim = task // call.heads, task % call.heads, call.key_dim, call.value_dim
        count, first = _run_length(call, sequence), call.query_starts[sequence]
        if not count:
            return 0
        key_width = call.key_heads * key_dim
        width = 2 * key_width + call.heads * value_dim
        key_head = head % call.key_heads if call.tiled_heads else head * call.key_heads // call.heads
        queries = call.qkv + key_head * key_dim
        values = call.qkv + (2 * key_width + head * value_dim)
        state = call.state + (call.state_slots[sequence] * call.heads + head) * key_dim * value_dim

        factors = call.factors + head * call.tokens * FACTORS
        for token in range(first, first + count):
            own, q = factors + token * FACTORS, queries + token * width
            _gates(call, own, token, head)
            if is_delta:  # The norms of the query and the key are applied to their products.
                own[QUERY_SCALE] = _inverse_length(q, key_dim) / np.sqrt(np.float32(key_dim))
                own[KEY_SCALE] = _inverse_length(q + key_width, key_dim)

        # Each strip of 32 values is one run here, where the state's own rows would compete for a few sets of the cache.
        strips = stack(ceil_div(value_dim, LANES) * key_dim * LANES)
        for row in range(key_dim):
            for d in range(0, value_dim, LANES):
                stored = load_first(state + (row * value_dim + d), value_dim - d if call.past_lengths[sequence] else 0)
                store(strips + (d * key_dim + row * LANES), stored)

        for d in range(0, value_dim, LANES):
            strip, recalled = strips + d * key_dim, full(0, 1)
            for row in range(key_dim if is_delta else 0):
                recalled += load(strip + row * LANES) * queries[first * width + key_width + row]
            for token in range(first, first + count):
                q = queries + token * width
                k = q + key_width
                next_k = k + width if token + 1 < first + count else k
                own = factors + token * FACTORS
                decay, write = own[DECAY], load_first(values + (token * width + d), value_dim - d)
                if is_delta:
                    write = (write - recalled * decay * own[KEY_SCALE]) * own[KEY_SCALE]
                write *= own[STRENGTH]
                y, recalled = full(0, 1), full(0, 1)
                for row in range(key_dim):  # One pass updates the strip, reads it, and recalls for the next token.
                    memory = load(strip + row * LANES) * decay + write * k[row]
                    store(strip + row * LANES, memory)
                    y += memory * q[row]
                    if is_delta:
                        recalled += memory * next_k[row]
                if is_delta:
                    y *= own[QUERY_SCALE]
                store_first(call.out + ((token * call.heads + head) * value_dim + d), value_dim - d, y)

        for row in range(key_dim):
            for d in range(0, value_dim, LANES):
                store_first(state + (row * value_dim + d), value_dim - d, load(strips + (d * key_dim + row * LANES)))
        for token in range(first, first + count):
            _finish(call, (token * call.heads + head) * value_dim, values + token * width, head)
        return 0

    return unit


@inline
def _gates(call: Record, factors: Pointer, token: int, head: int) -> None:
    place = token * call.heads + head
    time_step = _softplus(full(call.time_step[place] + call.time_step_bias[head], 1))
    time_step = minimum(call.max_time_step, maximum(call.min_time_step, time_step))
    store_first(factors + DECAY, 1, exp(-exp(full(call.log_rate[head], 1)) * time_step))
    strength = 1 / (1 + exp(full(-call.strength[place], 1))) if address(call.strength) else time_step
    store_first(factors + STRENGTH, 1, strength)


@inline
def _softplus(x: Vector) -> Vector:
    tail = exp(-abs(x))
    # Adding 1 would round a small tail away, so that takes the logarithm's series.
    return maximum(0.0, x) + where(tail < 0.01, tail * (1 - tail * (1 / 2 - tail / 3)), log(1 + tail))


@inline
def _inverse_length(x: Pointer, size: int) -> float:
    squares = full(0, 1)
    for d in range(0, size, LANES):
        squares += load_first(x + d, size - d) * load_first(x + d, size - d)
    return np.float32(1) / np.sqrt(total(squares) + L2_EPSILON)


@inline
def _finish(call: Record, place: int, value: Pointer, head: int) -> None:
    """The skip connection, the norm and the output gate, for one token and head."""
    y, size = call.out + place, call.value_dim
    for d in range(0, size if address(call.skip) else 0, LANES):
        store_first(y + d, size - d, load_first(y + d, size - d) + load_first(value + d, size - d) * call.skip[head])
    if address(call.norm_scale):
        normalize(y, y, size, call.norm_scale, call.norm, call.epsilon, call.norm_offset)
    for d in range(0, size, LANES):
        gate = load_first(call.gate + (place + d), size - d)
        gate = 1 / (1 + exp(-gate)) if call.sigmoid_gate else activate(gate, SILU)
        store_first(y + d, size - d, load_first(y + d, size - d) * gate)
