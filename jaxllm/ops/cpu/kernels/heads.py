"""The first stage of `attend`: norms and turns the new queries and keys, and writes keys and values to the cache."""

from jaxllm.ops.cpu.kernels.functions import bfloat16_bits, normalize
from jaxllm.ops.cpu.kernels.memory import (
    Pointer,
    Record,
    Unit,
    address,
    ceil_div,
    floats,
    halves,
    inline,
    signed_bytes,
    stack,
    struct_at,
    words,
)
from jaxllm.ops.cpu.kernels.transfers import float16_bits, load_first, store, store_first
from jaxllm.ops.cpu.kernels.vectors import (
    as_float,
    full,
    lane_numbers,
    largest,
    maximum,
    minimum,
    rounded,
    to_int,
    total,
    where,
)
from jaxllm.ops.cpu.structs import ATTEND, FORMS
from jaxllm.weights.tiled import LANES

call_at = struct_at(ATTEND)
BFLOAT16, FLOAT16, INT8 = map(FORMS.index, ("bfloat16", "float16", "int8"))


@inline
def padded_dim(call: Record) -> int:
    return ceil_div(call.dim, LANES) * LANES


@inline
def slot_of(call: Record, row: int, position: int) -> int:
    if address(call.table):
        return min(max(call.table[row * call.capacity + position], 0), call.slot_count - 1)
    return call.slots[row] if address(call.slots) else row


@inline
def queries_of(call: Record, row: int, head: int) -> Pointer:
    """The queries that read one key head: each token's group of them in turn."""
    return call.queries + (row * call.kv_heads + head) * call.time * (call.heads // call.kv_heads) * padded_dim(call)


def write() -> Unit:
    def unit(at: int, task: int) -> int:
        call = call_at(at)
        dim, padded, group = call.dim, padded_dim(call), call.heads // call.kv_heads
        key, encoded = stack(padded), address(stack(padded))
        block, head = task % call.token_blocks, task // call.token_blocks % call.kv_heads
        row = call.order[task // (call.token_blocks * call.kv_heads)]
        for token in range(block * LANES, min((block + 1) * LANES, call.counts[row])):
            qkv = call.qkv + (row * call.time + token) * (call.heads + 2 * call.kv_heads) * dim
            turns, position = call.turns + (row * call.time + token) * 2 * call.pairs, call.starts[row] + token
            for member in range(group):
                query = queries_of(call, row, head) + (token * group + member) * padded
                _turn(call, query, qkv + (head * group + member) * dim, call.q_norm, turns)
                for d in range(0, dim, LANES):
                    gain = load_first(call.gains + d, dim - d) if address(call.gains) else full(1, 1)
                    store(query + d, load_first(query + d, dim - d) * gain * call.scale)
            _turn(call, key, qkv + (call.heads + head) * dim, call.k_norm, turns)
            place = (slot_of(call, row, position) * call.kv_heads + head) * call.capacity + position
            value = qkv + (call.heads + call.kv_heads + head) * dim
            _encode(call, call.values + place * padded * call.itemsize, call.value_affine + place, value)
            _encode(call, encoded, call.key_affine + place, key)
            lane = position % LANES
            _scatter(call.keys + ((place - lane) * dim + lane) * call.itemsize, encoded, dim, call.itemsize)
        return 0

    return unit


@inline
def _turn(call: Record, out: Pointer, x: Pointer, scale: Pointer, turns: Pointer) -> None:
    dim, pairs = call.dim, call.pairs
    if address(scale):
        normalize(out, x, dim, scale, call.norm, call.epsilon, call.norm_offset)
        x = out
    for d in range(0, pairs, LANES):
        cos, sin = load_first(turns + d, pairs - d), load_first(turns + (pairs + d), pairs - d)
        first, second = load_first(x + d, pairs - d), load_first(x + (pairs + d), pairs - d)
        store_first(out + d, pairs - d, first * cos - second * sin)
        store_first(out + (pairs + d), pairs - d, second * cos + first * sin)
    for d in range(2 * pairs, dim, LANES):
        store_first(out + d, dim - d, load_first(x + d, dim - d))


@inline
def _encode(call: Record, out: int, affine: Pointer, x: Pointer) -> None:
    dim, zero, scale = call.dim, full(0, 1), full(1, 1)
    if call.stored == INT8:
        high, low, poison = full(x[0], 1), full(x[0], 1), full(0, 1)
        for d in range(0, dim, LANES):
            values = where(lane_numbers() < dim - d, load_first(x + d, dim - d), x[0])
            high, low, poison = maximum(high, values), minimum(low, values), poison + values * 0
        high, low = full(largest(high) + total(poison), 1), full(-largest(-low), 1)
        zero_bits = bfloat16_bits((high + low) * 0.5) << 16
        zero = as_float(zero_bits)
        scale_bits = bfloat16_bits(maximum(abs(high - zero), abs(low - zero)) / 127)
        scale = where(scale_bits > 0, as_float(scale_bits << 16), 1)
        store_first(words(affine), 1, zero_bits | scale_bits)
    for d in range(0, dim, LANES):
        values = load_first(x + d, dim - d)
        if call.stored == INT8:
            codes = minimum(maximum(rounded((values - zero) / scale), -127), 127)
            store(signed_bytes(out) + d, to_int(codes))
        elif call.stored == FLOAT16:
            store(halves(out) + d, float16_bits(minimum(65504, maximum(-65504, values))))
        elif call.stored == BFLOAT16:
            store(halves(out) + d, bfloat16_bits(values))
        else:
            store(floats(out) + d, values)


@inline
def _scatter(out: int, encoded: int, dim: int, itemsize: int) -> None:
    """A key is one lane of its tile."""
    for d in range(dim):
        if itemsize == 1:
            signed_bytes(out)[d * LANES] = signed_bytes(encoded)[d]
        elif itemsize == 2:
            halves(out)[d * LANES] = halves(encoded)[d]
        else:
            words(out)[d * LANES] = words(encoded)[d]
