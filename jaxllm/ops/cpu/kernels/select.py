"""`select`: scores a query's finished blocks, and finds the least score that is chosen by bisecting on its bits.

Past the budget, a query reads one key for each block, which limits the speed. Words past its position are not written.
"""

import numpy as np

from jaxllm.config import PAGE
from jaxllm.ops.cpu.kernels.memory import Float32, Pointer, Record, Unit, inline, ints, stack, struct_at, symbol
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import load_first, store_first
from jaxllm.ops.cpu.kernels.vectors import count_ones, full, mask_bits, total
from jaxllm.ops.cpu.structs import SELECT
from jaxllm.weights.tiled import LANES

call_at = struct_at(SELECT)


@inline
def _is_live(call: Record, token: int) -> bool:
    is_inside = 0 <= call.sequence_of_token[token] < call.sequences
    return call.live[token] != 0 and is_inside and 0 <= call.positions[token] < call.table_width * PAGE


@inline
def _key(call: Record, token: int, position: int) -> Pointer:
    """The key of the block that holds this position of the token's sequence."""
    page = call.page_table[call.sequence_of_token[token] * call.table_width + position // PAGE]
    return call.keys + (min(max(page, 0), call.pages - 1) * PAGE + position % PAGE) // call.block * call.dim


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        call, end = call_at(at), 0
        for token in range(call.tokens):
            if not _is_live(call, token):
                continue
            end = token + 1
            if (call.positions[token] + 1) % call.block == 0:
                key, new = _key(call, token, call.positions[token]), call.k + token * call.dim
                for d in range(0, call.dim, LANES):
                    store_first(key + d, call.dim - d, load_first(new + d, call.dim - d))
        parallel(call, symbol("task"), end)
        return 0

    return unit


def choose() -> Unit:
    def unit(at: int, token: int) -> int:
        call = call_at(at)
        scores = stack(call.table_width * PAGE // call.block)
        if not _is_live(call, token):
            return 0
        out, finished = call.out + token * call.table_width * (PAGE // 32), (call.positions[token] + 1) // call.block
        for word in range(call.positions[token] // 32 + 1):
            out[word] = 0xFFFFFFFF
        if finished <= call.chosen:
            return 0
        for block in range(finished):
            scores[block] = _score(call, call.q + token * call.heads * call.dim, _key(call, token, block * call.block))

        # Scores are never negative, so they are in the order of their bits.
        bits, least = ints(scores), 0
        for bit in range(30, -1, -1):
            if _count_above(bits, finished, (least | 1 << bit) - 1) >= call.chosen:
                least |= 1 << bit
        equals_left = call.chosen - _count_above(bits, finished, least)
        for block in range(finished):
            if bits[block] == least and equals_left > 0:
                equals_left -= 1
            elif bits[block] <= least:
                for position in range(block * call.block, (block + 1) * call.block):
                    out[position // 32] &= ~(1 << position % 32)
        return 0

    return unit


@inline
def _score(call: Record, q: Pointer, key: Pointer) -> Float32:
    score, dim = np.float32(0), call.dim
    for head in range(call.heads):
        sums = full(0, 1)
        for d in range(0, dim, LANES):
            sums += load_first(q + (head * dim + d), dim - d) * load_first(key + d, dim - d)
        product = total(sums)
        if product > 0:
            score += product
    return score


@inline
def _count_above(bits: Pointer, size: int, threshold: int) -> int:
    count = 0
    for first in range(0, size, LANES):
        count += count_ones(mask_bits(load_first(bits + first, size - first) > threshold))
    return count
