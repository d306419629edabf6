"""`attend`: writes the new tokens, then folds each block of queries' segments together.

Segments lie at fixed positions and are folded in order, whichever thread computed them. So a query's result is the
same to the bit alone or in a batch, in a prompt or in a step.
"""

from jaxllm.config import PAGE
from jaxllm.ops.cpu.kernels.functions import exp
from jaxllm.ops.cpu.kernels.heads import WRITE_TOKENS, call_at, find_task, padded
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
        call, longest = call_at(at), 0
        first_writes, first_blocks = call.first_tasks, _first_blocks(call)
        first_writes[0] = first_blocks[0] = 0
        for sequence in range(call.sequences):
            count = call.query_lengths[sequence] if _is_within_bounds(call, sequence) else 0
            blocks = ceil_div(count * (call.heads // call.kv_heads), call.block_rows)
            first_writes[sequence + 1] = first_writes[sequence] + call.kv_heads * ceil_div(count, WRITE_TOKENS)
            first_blocks[sequence + 1] = first_blocks[sequence] + call.kv_heads * blocks
            if count:
                longest = max(longest, call.past_lengths[sequence] + count)
        parallel(call, symbol("write"), first_writes[call.sequences])
        blocks, segments = first_blocks[call.sequences], ceil_div(longest, SEGMENT)
        if segments > 1 and blocks < 4 * call.threads and blocks * segments <= call.partial_count:
            call.segments = segments
            parallel(call, symbol("split"), blocks * segments)
        parallel(call, symbol("mix"), blocks)
        return 0

    return unit


@inline
def _first_blocks(call: Record) -> Pointer:
    return call.first_tasks + (call.sequences + 1)


@inline
def _is_within_bounds(call: Record, sequence: int) -> bool:
    count = call.query_lengths[sequence]
    in_batch = 0 <= call.query_starts[sequence] <= call.tokens - count
    return count > 0 and in_batch and 0 <= call.past_lengths[sequence] <= call.table_width * PAGE - count


@inline
def _describe(block: Record, call: Record, task: int) -> tuple[int, int]:
    """Fill in a task's block, and give the range of segments that it sees. Late blocks see the most, and go first."""
    block.sequence, block.head, index, count = find_task(call, _first_blocks(call), task)
    block.call, block.first = address(call), (count - 1 - index) * call.block_rows
    queries = call.query_lengths[block.sequence] * (call.heads // call.kv_heads)
    block.size = min(queries - block.first, call.block_rows)
    low, _ = visible(call, block.sequence, block.first)
    _, high = visible(call, block.sequence, block.first + block.size - 1)
    return low // SEGMENT, ceil_div(high, SEGMENT)


@inline
def _partial(call: Record, task: int, segment: int) -> Pointer:
    return call.partials + (task * call.segments + segment) * call.block_rows * (padded(call.value_dim) + LANES)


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
        width, group = padded(call.value_dim), call.heads // call.kv_heads
        stride = width + LANES
        folded, block.partial = stack(call.block_rows * stride), stack(call.block_rows * stride)
        first, last = _describe(block, call, task)
        for query in range(block.size):
            for d in range(0, stride, LANES):
                store(folded + (query * stride + d), full(0, 1))
            folded[query * stride + width] = UNSEEN
            if address(call.sinks):  # A sink is a segment with one logit and no value.
                folded[query * stride + width] = call.sinks[block.head * group + (block.first + query) % group]
                folded[query * stride + width + 1] = 1
        for segment in range(first, last):
            if call.segments:
                block.partial = _partial(call, task, segment)
            else:
                invoke(symbol("segment"), block, segment)
            for query in range(block.size):
                _fold(folded + query * stride, block.partial + query * stride, width)
        for query in range(block.size):
            token = call.query_starts[block.sequence] + (block.first + query) // group
            head = block.head * group + (block.first + query) % group
            out = call.out + (token * call.heads + head) * call.value_dim
            sums = folded + query * stride
            for d in range(0, call.value_dim, LANES):
                store_first(out + d, call.value_dim - d, load(sums + d) / sums[width + 1])
        return 0

    return unit


@inline
def _fold(old: Pointer, new: Pointer, width: int) -> None:
    best = max(old[width], new[width])
    keep, take = exp(full(old[width] - best, 1)), exp(full(new[width] - best, 1))
    for d in range(0, width, LANES):
        store(old + d, load(old + d) * keep + load(new + d) * take)
    old[width] = best
    store_first(old + (width + 1), 1, keep * old[width + 1] + take * new[width + 1])
