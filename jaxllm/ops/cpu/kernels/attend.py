"""`attend`: writes the new tokens, then folds each block of queries' segments together.

Segments lie at fixed positions and are folded in order, whichever thread computed them. So a query's result is the
same to the bit alone or in a batch, in a prompt or in a step.
"""

from jaxllm.ops.cpu.kernels.functions import exp
from jaxllm.ops.cpu.kernels.heads import call_at, padded_dim
from jaxllm.ops.cpu.kernels.memory import Pointer, Record, Unit, address, ceil_div, inline, invoke, stack, symbol
from jaxllm.ops.cpu.kernels.segments import UNSEEN, block_at, visible
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import load, store, store_first
from jaxllm.ops.cpu.kernels.vectors import full
from jaxllm.ops.cpu.structs import BLOCK, SEGMENT
from jaxllm.weights.tiled import LANES

BLOCK_FLOATS = BLOCK.dtype.itemsize // 4


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        call, rows, longest, furthest = call_at(at), 0, 0, 0
        for row in range(call.batch):
            start, count, slot = call.starts[row], call.counts[row], call.slots[row] if address(call.slots) else row
            if 0 < count <= call.time and 0 <= start <= call.capacity - count and 0 <= slot < call.slot_count:
                call.order[rows] = row
                rows, longest, furthest = rows + 1, max(longest, count), max(furthest, start + count)
        call.token_blocks = ceil_div(longest, LANES)
        call.query_blocks = ceil_div(longest * (call.heads // call.kv_heads), call.block_rows)
        parallel(call, symbol("write"), rows * call.kv_heads * call.token_blocks)
        blocks, segments = rows * call.kv_heads * call.query_blocks, ceil_div(furthest, SEGMENT)
        if segments > 1 and blocks < 4 * call.threads and blocks * segments <= call.partial_count:
            call.segments = segments
            parallel(call, symbol("split"), blocks * segments)
        parallel(call, symbol("mix"), blocks)
        return 0

    return unit


@inline
def _describe(block: Record, call: Record, task: int) -> tuple[int, int]:
    """Fill in a task's block, and give the range of segments that it sees. Late blocks see the most, and go first."""
    block.call, block.head = address(call), task // call.query_blocks % call.kv_heads
    block.row = call.order[task // (call.query_blocks * call.kv_heads)]
    block.first = (call.query_blocks - 1 - task % call.query_blocks) * call.block_rows
    block.size = min(call.counts[block.row] * (call.heads // call.kv_heads) - block.first, call.block_rows)
    if block.size <= 0:
        return 0, 0
    low, high = visible(call, block.row, block.first)[0], visible(call, block.row, block.first + block.size - 1)[1]
    return low // SEGMENT, ceil_div(high, SEGMENT)


@inline
def _partial(call: Record, task: int, segment: int) -> Pointer:
    return call.partials + (task * call.segments + segment) * call.block_rows * (padded_dim(call) + LANES)


def split() -> Unit:
    def unit(at: int, task: int) -> int:
        call, block = call_at(at), block_at(stack(BLOCK_FLOATS))
        task, segment = task // call.segments, task % call.segments
        first, last = _describe(block, call, task)
        if first <= segment < last:
            block.partial = _partial(call, task, segment)
            invoke(symbol("segment"), block, segment)
        return 0

    return unit


def mix() -> Unit:
    def unit(at: int, task: int) -> int:
        call, block = call_at(at), block_at(stack(BLOCK_FLOATS))
        padded, group = padded_dim(call), call.heads // call.kv_heads
        stride = padded + LANES
        folded, block.partial = stack(call.block_rows * stride), stack(call.block_rows * stride)
        first, last = _describe(block, call, task)
        for query in range(block.size):
            for d in range(0, stride, LANES):
                store(folded + (query * stride + d), full(0, 1))
            folded[query * stride + padded] = UNSEEN
        for segment in range(first, last):
            if call.segments:
                block.partial = _partial(call, task, segment)
            else:
                invoke(symbol("segment"), block, segment)
            for query in range(block.size):
                _fold(folded + query * stride, block.partial + query * stride, padded)
        for query in range(block.size):
            token, head = (block.first + query) // group, block.head * group + (block.first + query) % group
            out = call.out + ((block.row * call.time + token) * call.heads + head) * call.dim
            sums = folded + query * stride
            for d in range(0, call.dim, LANES):
                store_first(out + d, call.dim - d, load(sums + d) / sums[padded + 1])
        return 0

    return unit


@inline
def _fold(old: Pointer, new: Pointer, padded: int) -> None:
    best = max(old[padded], new[padded])
    keep, take = exp(full(old[padded] - best, 1)), exp(full(new[padded] - best, 1))
    for d in range(0, padded, LANES):
        store(old + d, load(old + d) * keep + load(new + d) * take)
    old[padded] = best
    store_first(old + (padded + 1), 1, keep * old[padded + 1] + take * new[padded + 1])
