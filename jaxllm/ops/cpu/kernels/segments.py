"""Attention of one block of queries over one segment of the cache, with a softmax of its own.

Each query's result is its weighted values, and in a last vector its best logit and the sum of its weights.
"""

from jaxllm.config import PAGE
from jaxllm.ops.cpu.kernels.functions import exp, tanh
from jaxllm.ops.cpu.kernels.heads import call_at, padded, place_of, queries_of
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
def visible(call: Record, sequence: int, query: int) -> tuple[int, int]:
    """The range of positions that a query sees."""
    past = call.past_lengths[sequence]
    position = past + query // (call.heads // call.kv_heads)
    prefix = min(call.prefix_lengths[sequence], past + call.query_lengths[sequence])
    return max(position + 1 - call.window, 0), max(position + 1, prefix)


def segment() -> Unit:
    def unit(at: int, index: int) -> int:
        block, p = block_at(at), product_at(stack(PRODUCT_FLOATS))
        call, base, ranges = call_at(block.call), index * SEGMENT, longs(stack(4 * MOST_ROWS))
        # These two are indexed by position.
        logits, affine = stack(MOST_ROWS * STRIDE) + -base, words(stack(SEGMENT)) + -base
        sums = stack(MOST_ROWS * LANES)
        for query in range(block.size):
            ranges[2 * query], ranges[2 * query + 1] = visible(call, block.sequence, block.first + query)
        low, high = max(ranges[0], base), min(ranges[2 * block.size - 1], base + SEGMENT)
        _score(call, block, p, ranges, low, high, logits, affine, stack(MOST_ROWS))
        width = padded(call.value_dim)
        for query in range(4 if block.size <= 4 else 8):
            row, out = logits + query * STRIDE, block.partial + query * (width + LANES)
            if query < block.size:
                _softmax(row, affine, address(call.value_affine) != 0, low, high, out, width)
            else:  # Leftovers on the stack could be denormal numbers, which are slow.
                for first in range(low & -LANES, high, LANES):
                    store(row + first, full(0, 1))
        p.out, p.out_stride = sums, LANES
        _weigh(call, block, p, low, high, logits)
        return 0

    return unit


@inline
def _multiply(block: Record, p: Record) -> None:
    invoke(symbol("product_4") if block.size <= 4 else symbol("product_8"), p, 0)


@inline
def _score(
    call: Record,
    block: Record,
    p: Record,
    ranges: Pointer,
    low: int,
    high: int,
    logits: Pointer,
    affine: Pointer,
    query_sums: Pointer,
) -> None:
    """Multiply the queries with each tile of keys, and fetch its values meanwhile."""
    width, quantized = padded(call.dim), address(call.key_affine) != 0
    queries = queries_of(call, block.sequence, block.head) + block.first * width
    p.x, p.x_stride, p.depth, p.out_stride = words(queries), width, call.dim, STRIDE
    p.weights_stride = p.ahead_step = LANES * call.itemsize
    for query in range(block.size if quantized else 0):
        sums = full(0, 1)
        for d in range(0, width, LANES):
            sums += load(queries + (query * width + d))
        query_sums[query] = total(sums)
    for first in range(low & -LANES, high, LANES):
        place = place_of(call, block.sequence, block.head, first)
        p.weights, p.out = call.keys + place * call.dim * call.itemsize, logits + first
        p.ahead = call.values + place * padded(call.value_dim) * call.itemsize
        _multiply(block, p)
        all_see_all = ranges[2 * block.size - 2] <= first <= ranges[1] - LANES
        if all_see_all and not (quantized or call.cap or address(call.selected)):
            continue
        positions = lane_numbers() + first
        if quantized:
            store(affine + first, load(call.value_affine + place))
        for query in range(block.size):
            out = logits + (query * STRIDE + first)
            logit = load(out)
            if quantized:
                both = load(call.key_affine + place)
                logit = logit * as_float(both << 16) + as_float(both & 0xFFFF0000) * query_sums[query]
            if call.cap:
                logit = tanh(logit / call.cap) * call.cap
            if address(call.selected):
                token = call.query_starts[block.sequence] + (block.first + query) // (call.heads // call.kv_heads)
                word = call.selected[(token * call.table_width * PAGE + first) // LANES]
                logit = where((word >> lane_numbers() & 1) > 0, logit, UNSEEN)
            store(out, where((positions >= ranges[2 * query]) & (positions < ranges[2 * query + 1]), logit, UNSEEN))


@inline
def _softmax(logits: Pointer, affine: Pointer, quantized: bool, low: int, high: int, out: Pointer, width: int) -> None:
    """Turn logits into weights. An int8 value's scale goes into its weight, and its zero point starts the result."""
    bests, weights, zeros = full(UNSEEN, 1), full(0, 1), full(0, 1)
    for first in range(low & -LANES, high, LANES):
        bests = maximum(load(logits + first), bests)
    best = largest(bests)
    for first in range(low & -LANES, high, LANES):
        weight = exp(load(logits + first) - best)
        weights += weight
        if quantized:
            both = where(lane_numbers() < high - first, load(affine + first), 0)
            zeros += weight * as_float(both & 0xFFFF0000)
            weight *= as_float(both << 16)
        store(logits + first, weight)
    for d in range(0, width, LANES):
        store(out + d, full(total(zeros), 1))
    out[width], out[width + 1] = best, total(weights)


@inline
def _weigh(call: Record, block: Record, p: Record, low: int, high: int, weights: Pointer) -> None:
    """Add up the weighted values a page at a time, and fetch the next segment's keys meanwhile."""
    width = padded(call.value_dim)
    p.x_stride, p.weights_stride = STRIDE, width * call.itemsize
    while low < high:
        end = min((low & -PAGE) + PAGE, high)
        place = place_of(call, block.sequence, block.head, low)
        p.x, p.depth = words(weights + low), end - low
        p.ahead = call.keys + place_of(call, block.sequence, block.head, low + SEGMENT) * call.dim * call.itemsize
        for d in range(0, width, LANES):
            p.weights = call.values + (place * width + d) * call.itemsize
            _multiply(block, p)
            p.ahead += p.depth * p.ahead_step
            for query in range(block.size):
                out = block.partial + (query * (width + LANES) + d)
                store(out, load(out) + load(p.out + query * LANES))
        low = end
