"""The first stage of `attend`: norms and rotates the new queries and keys, and writes keys and values to the cache."""

from jaxllm.config import PAGE
from jaxllm.ops.cpu.kernels.functions import add_vector, bfloat16_bits, normalize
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
WRITE_TOKENS = 32  # Of one sequence and key head, in one task.


@inline
def padded(dim: int) -> int:
    return ceil_div(dim, LANES) * LANES


@inline
def place_of(call: Record, sequence: int, head: int, position: int) -> int:
    """The index of a position in `[pages, heads, PAGE]`. A wrong table cannot lead outside the cache."""
    column = min(position // PAGE, call.table_width - 1)
    page = min(max(call.page_table[sequence * call.table_width + column], 0), call.pages - 1)
    return (page * call.kv_heads + head) * PAGE + position % PAGE


@inline
def queries_of(call: Record, sequence: int, head: int) -> Pointer:
    """The queries that read one key head: each token's group of them in turn."""
    first_token = head * call.tokens + call.query_starts[sequence]
    return call.queries + first_token * (call.heads // call.kv_heads) * padded(call.dim)


@inline
def find_task(call: Record, first_tasks: Pointer, task: int) -> tuple[int, int, int, int]:
    """A task's sequence and key head, its number among the tasks of that pair, and how many the pair has."""
    sequence, after = 0, call.sequences
    while after - sequence > 1:
        middle = (sequence + after) // 2
        if first_tasks[middle] <= task:
            sequence = middle
        else:
            after = middle
    count = (first_tasks[sequence + 1] - first_tasks[sequence]) // call.kv_heads
    own = task - first_tasks[sequence]
    return sequence, own // count, own % count, count


def write() -> Unit:
    def unit(at: int, task: int) -> int:
        call = call_at(at)
        dim, value_dim, group = call.dim, call.value_dim, call.heads // call.kv_heads
        qkv_width = call.heads * dim + (call.kv_heads * (dim + value_dim) if call.writes else 0)
        key, encoded, zeros = stack(padded(dim)), address(stack(padded(dim))), stack(padded(value_dim))
        for d in range(0, value_dim, LANES):
            store(zeros + d, full(0, 1))
        sequence, head, block, _ = find_task(call, call.first_tasks, task)
        for index in range(block * WRITE_TOKENS, min((block + 1) * WRITE_TOKENS, call.query_lengths[sequence])):
            token = call.query_starts[sequence] + index
            qkv, angles = call.qkv + token * qkv_width, call.angles + token * 2 * call.pairs
            for member in range(group):
                query = queries_of(call, sequence, head) + (index * group + member) * padded(dim)
                _rotate(call, query, qkv + (head * group + member) * dim, call.q_norm, call.q_norm_bias, angles)
                for d in range(0, dim, LANES):
                    gain = load_first(call.gains + d, dim - d) if address(call.gains) else full(1, 1)
                    store(query + d, load_first(query + d, dim - d) * gain * call.scale)
            if not call.writes:
                continue
            _rotate(call, key, qkv + (call.heads + head) * dim, call.k_norm, call.k_norm_bias, angles)
            value = qkv + ((call.heads + call.kv_heads) * dim + head * value_dim)
            poison = _nan_unless_finite(value, value_dim)
            if poison != 0:  # As in `keys_and_values`.
                key[0], value = poison, zeros
            place = place_of(call, sequence, head, call.past_lengths[sequence] + index)
            stored_value = call.values + place * padded(value_dim) * call.itemsize
            _encode(call, stored_value, call.value_affine + place, value, value_dim)
            _encode(call, encoded, call.key_affine + place, key, dim)
            lane = place % LANES
            _scatter(call.keys + ((place - lane) * dim + lane) * call.itemsize, encoded, dim, call.itemsize)
        return 0

    return unit


@inline
def _nan_unless_finite(x: Pointer, size: int) -> float:
    sums = full(0, 1)
    for d in range(0, size, LANES):
        sums += load_first(x + d, size - d) * 2 * 0  # With room to round up.
    return total(sums)


@inline
def _rotate(call: Record, out: Pointer, x: Pointer, scale: Pointer, bias: Pointer, angles: Pointer) -> None:
    dim, pairs = call.dim, call.pairs
    if address(scale):
        normalize(out, x, dim, scale, call.norm, call.epsilon, call.norm_offset)
        x = out
    if address(bias):
        add_vector(out, bias, dim)
    for d in range(0, pairs, LANES):
        cos, sin = load_first(angles + d, pairs - d), load_first(angles + (pairs + d), pairs - d)
        first, second = load_first(x + d, pairs - d), load_first(x + (pairs + d), pairs - d)
        store_first(out + d, pairs - d, first * cos - second * sin)
        store_first(out + (pairs + d), pairs - d, second * cos + first * sin)
    for d in range(2 * pairs, dim, LANES):
        store_first(out + d, dim - d, load_first(x + d, dim - d))


@inline
def _encode(call: Record, out: int, affine: Pointer, x: Pointer, dim: int) -> None:
    zero, scale = full(0, 1), full(1, 1)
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
