"""Attention of one block of queries over one segment of the cache, with a softmax of its own.

Each query's result is its weighted values, and in a last vector its best score and the sum of its weights.
"""

from jaxllm.ops.cpu.kernels.functions import exp, tanh
from jaxllm.ops.cpu.kernels.heads import call_at, padded_dim, queries_of, slot_of
from jaxllm.ops.cpu.kernels.linear import PRODUCT_FLOATS
from jaxllm.ops.cpu.kernels.memory import (
    Pointer,
    Record,
    Unit,
    address,
    inline,
    invoke,
    longs,
    stack,
    struct_at,
    symbol,
    words,
)
from jaxllm.ops.cpu.kernels.products import product_at
from jaxllm.ops.cpu.kernels.transfers import load, store
from jaxllm.ops.cpu.kernels.vectors import (
    as_float,
    full,
    lane_numbers,
    largest,
    lowest_one,
    mask_bits,
    maximum,
    total,
    where,
)
from jaxllm.ops.cpu.structs import BLOCK, SEGMENT
from jaxllm.weights.tiled import LANES

block_at = struct_at(BLOCK)
UNSEEN = -1e30  # Finite, so that a query that sees nothing here gets a weight of zero and no NaN.
MOST_ROWS = 8
STRIDE = SEGMENT + 16


@inline
def visible(call: Record, row: int, query: int) -> tuple[int, int]:
    """The range of positions that a query sees."""
    position = call.starts[row] + query // (call.heads // call.kv_heads)
    prefix = min(call.prefixes[row], call.starts[row] + call.counts[row])
    return max(position + 1 - call.window, 0), max(position + 1, prefix)


def segment() -> Unit:
    def unit(at: int, index: int) -> int:
        block, p = block_at(at), product_at(stack(PRODUCT_FLOATS))
        call, base, ranges = call_at(block.call), index * SEGMENT, longs(stack(4 * MOST_ROWS))
        scores, sums, affine = stack(MOST_ROWS * STRIDE), stack(MOST_ROWS * LANES), words(stack(SEGMENT))
        for query in range(block.size):
            ranges[2 * query], ranges[2 * query + 1] = visible(call, block.row, block.first + query)
        low, high = max(ranges[0], base), min(ranges[2 * block.size - 1], base + SEGMENT)
        p.out = sums
        _score(call, block, p, ranges, low, high, scores + -base, affine + -base, stack(MOST_ROWS))
        padded = padded_dim(call)
        for query in range(call.block_rows):
            row, out = scores + (query * STRIDE - base), block.partial + query * (padded + LANES)
            if query < block.size:
                _softmax(row, affine + -base, address(call.value_affine) != 0, low, high, out, padded)
            else:  # Leftovers on the stack could be denormal numbers, which are slow.
                for first in range(low & -LANES, high, LANES):
                    store(row + first, full(0, 1))
        p.out, p.out_stride = sums, LANES
        _weigh(call, block, p, low, high, scores + -base)
        return 0

    return unit


@inline
def _score(
    call: Record,
    block: Record,
    p: Record,
    ranges: Pointer,
    low: int,
    high: int,
    scores: Pointer,
    affine: Pointer,
    masses: Pointer,
) -> None:
    padded, quantized = padded_dim(call), address(call.key_affine) != 0
    queries = queries_of(call, block.row, block.head) + block.first * padded
    p.x, p.x_stride, p.depth = words(queries), padded, call.dim
    p.weights_stride = p.ahead_step = LANES * call.itemsize
    for query in range(block.size if quantized else 0):
        mass = full(0, 1)
        for d in range(0, padded, LANES):
            mass += load(queries + (query * padded + d))
        masses[query] = total(mass)
    sums, plain = p.out, not (quantized or call.cap or address(call.table))
    for first in range(low & -LANES, high, LANES):
        if plain and ranges[2 * block.size - 2] <= first <= ranges[1] - LANES:  # Every query sees the whole tile.
            _multiply_keys(call, block, p, first, first, scores + first, STRIDE)
            continue
        positions = lane_numbers() + first
        left = mask_bits((positions >= low) & (positions < high))
        for query in range(block.size):
            store(scores + (query * STRIDE + first), full(UNSEEN, 1))
        store(affine + first, lane_numbers() & 0)
        while left:  # Once, unless the beam table spreads this tile over several slots.
            position = first + lowest_one(left)
            stored = positions >= 0
            if address(call.table):
                table = call.table + block.row * call.capacity
                stored = load(table + first) == table[position]
            left &= ~mask_bits(stored)
            place = _multiply_keys(call, block, p, position, first, sums, LANES)
            if quantized:
                store(affine + first, where(stored, load(call.value_affine + place), load(affine + first)))
            for query in range(block.size):
                score, out = load(sums + query * LANES), scores + (query * STRIDE + first)
                if quantized:
                    both = load(call.key_affine + place)
                    score = score * as_float(both << 16) + as_float(both & 0xFFFF0000) * masses[query]
                if call.cap:
                    score = tanh(score / call.cap) * call.cap
                seen = stored & (positions >= ranges[2 * query]) & (positions < ranges[2 * query + 1])
                store(out, where(seen, score, load(out)))


@inline
def _multiply_keys(call: Record, block: Record, p: Record, position: int, first: int, out: Pointer, stride: int) -> int:
    """Score the tile from `first` on, in the slot that stores `position`, and fetch its values meanwhile."""
    place = (slot_of(call, block.row, position) * call.kv_heads + block.head) * call.capacity + first
    p.weights = call.keys + place * call.dim * call.itemsize
    p.ahead, p.out, p.out_stride = call.values + place * padded_dim(call) * call.itemsize, out, stride
    invoke(symbol("product"), p, 0)
    return place


@inline
def _softmax(scores: Pointer, affine: Pointer, quantized: bool, low: int, high: int, out: Pointer, padded: int) -> None:
    """Turn scores into weights. An int8 value's scale goes into its weight, and its zero point starts the result."""
    bests, weights, zeros = full(UNSEEN, 1), full(0, 1), full(0, 1)
    for first in range(low & -LANES, high, LANES):
        bests = maximum(load(scores + first), bests)
    best = largest(bests)
    for first in range(low & -LANES, high, LANES):
        weight = exp(load(scores + first) - best)
        weights += weight
        if quantized:
            both = where(lane_numbers() < high - first, load(affine + first), 0)
            zeros += weight * as_float(both & 0xFFFF0000)
            weight *= as_float(both << 16)
        store(scores + first, weight)
    for d in range(0, padded, LANES):
        store(out + d, full(total(zeros), 1))
    out[padded], out[padded + 1] = best, total(weights)


@inline
def _weigh(call: Record, block: Record, p: Record, low: int, high: int, weights: Pointer) -> None:
    padded = padded_dim(call)
    p.x_stride, p.weights_stride = STRIDE, padded * call.itemsize
    while low < high:
        slot, end = slot_of(call, block.row, low), low + 1 if address(call.table) else high
        while end < high and slot_of(call, block.row, end) == slot:
            end += 1
        place = (slot * call.kv_heads + block.head) * call.capacity + low
        p.x, p.depth, p.ahead = (
            words(weights + low),
            end - low,
            call.keys + (place + SEGMENT) * call.dim * call.itemsize,
        )
        for d in range(0, padded, LANES):
            p.weights = call.values + (place * padded + d) * call.itemsize
            invoke(symbol("product"), p, 0)
            p.ahead += p.depth * p.ahead_step
            for query in range(block.size):
                out = block.partial + (query * (padded + LANES) + d)
                store(out, load(out) + load(p.out + query * LANES))
        low = end
