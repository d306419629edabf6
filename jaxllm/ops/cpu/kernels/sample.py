"""`sample`: a few passes over a row of logits. The cuts are found by bisection, among the few that can pass them."""

import math

import numpy as np

from jaxllm.ops.cpu.kernels.functions import exp, log
from jaxllm.ops.cpu.kernels.memory import Float32, Pointer, Record, Unit, address, inline, struct_at, symbol, words
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import load, load_first, store, store_chosen
from jaxllm.ops.cpu.kernels.vectors import (
    Vector,
    count_ones,
    full,
    lane_numbers,
    largest,
    lowest_one,
    mask_bits,
    maximum,
    minimum,
    to_float,
    total,
    where,
)
from jaxllm.ops.cpu.structs import SAMPLE
from jaxllm.weights.tiled import LANES
from kernels_pallas.noise import threefry as plain_threefry
from kernels_pallas.scores import COLDEST, LARGEST, MAX_COUNT

call_at = struct_at(SAMPLE)
threefry = inline(plain_threefry)
BARRED = -math.inf
STRIP = 64 * LANES  # Each lane's best score in a strip stands for 64 tokens in the first, rough cut.
MOST_NOISE = 16.7


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        parallel(call_at(at), symbol("row"), call_at(at).batch)
        return 0

    return unit


def row() -> Unit:
    def unit(at: int, row: int) -> int:
        call = call_at(at)
        call.token[row], call.logprob[row] = 0, 0
        if call.done[row]:
            return 0
        scores, logits = call.scratch + 3 * row * call.stride, call.logits + row * call.vocab
        spare, ids = scores + call.stride, words(scores + 2 * call.stride)
        peak = _adjust(call, row, scores)
        mass, bests, strips = full(0, 1), full(BARRED, 1), 0
        for strip in range(0, call.vocab, STRIP):
            strip_bests = full(BARRED, 1)
            for first in range(strip, min(strip + STRIP, call.vocab), LANES):
                left = call.vocab - first
                mass += where(lane_numbers() < left, exp(load_first(logits + first, left) - peak), 0)
                strip_bests = maximum(load(scores + first), strip_bests)
            store(spare + strips, strip_bests)
            bests, strips = maximum(strip_bests, bests), strips + LANES
        best, token = largest(bests), 0
        if best > BARRED and call.temperature[row] >= COLDEST:
            k = call.top_k[row]
            floor = _cut(spare, spare, False, strips, k, best) if 0 < k <= strips else np.float32(-LARGEST)
            token = _draw(call, row, scores, ids, spare, _gather(scores, ids, call.vocab, floor), best)
        else:
            while not mask_bits(load(scores + token) == best):
                token += LANES
            token += lowest_one(mask_bits(load(scores + token) == best))
        call.token[row], call.logprob[row] = token, logits[token] - peak - np.log(total(mass))
        return 0

    return unit


@inline
def _adjust(call: Record, row: int, scores: Pointer) -> float:
    """Store the logits after the bias, the bars and the penalties, and give the largest raw one."""
    repetition = call.repetition_penalty[row]
    presence, frequency = call.presence_penalty[row], call.frequency_penalty[row]
    penalized, biased, allowed = repetition != 1 or presence != 0 or frequency != 0, call.biased[row], call.allowed
    logits, bias = call.logits + row * call.vocab, call.bias + row * call.vocab
    histories = call.history + row * call.vocab
    peaks, vocab, limit, mask_words = full(BARRED, 1), call.vocab, call.limit, call.stride // LANES - 1
    for first in range(0, vocab, LANES):
        left = vocab - first
        x = where(lane_numbers() < left, load_first(logits + first, left), BARRED)
        peaks = maximum(x, peaks)
        if biased:
            x += load_first(bias + first, left)
        if penalized:
            history = load(histories + first) if left >= LANES else load_first(histories + first, left)
            if mask_bits(history > 0):
                count = history & MAX_COUNT
                x = where(history > 0, where(x > 0, x / repetition, x * repetition), x)
                x = where(count > 0, x - (presence + frequency * to_float(count)), x)
        if address(allowed):
            x = where(((allowed[row * mask_words + first // LANES] >> lane_numbers()) & 1) == 1, x, BARRED)
        store(scores + first, where((lane_numbers() < limit - first) & (x > BARRED), minimum(x, LARGEST), BARRED))
    for index in range(call.ends if call.steps[row] < call.min_new_tokens[row] else 0):
        end = call.eos_ids[row * call.ends + index]
        if 0 <= end < vocab:
            scores[end] = BARRED
    return largest(peaks)


@inline
def _gather(scores: Pointer, ids: Pointer, size: int, floor: float) -> int:
    """Move the scores that reach `floor` to the front, note their ids, and count them."""
    count = 0
    for first in range(0, size, LANES):
        x = load(scores + first)
        if mask_bits(x >= floor):
            store_chosen(scores + count, x >= floor, x)
            store_chosen(ids + count, x >= floor, lane_numbers() + first)
            count += count_ones(mask_bits(x >= floor))
    store(scores + count, full(BARRED, 1))
    return count


@inline
def _cut(scores: Pointer, weights: Pointer, weighted: bool, size: int, target: float, best: float) -> Float32:
    """The highest score such that the scores from it up weigh `target`. Both bounds move to real scores each time."""
    low, high = np.float32(-LARGEST), best
    while low < high:
        middle = low * np.float32(0.5) + high * np.float32(0.5)
        middle = middle if middle > low else high
        mass, above, below = full(0, 1), full(high, 1), full(low, 1)
        for first in range(0, size, LANES):
            x = load(scores + first)
            mass += where(x >= middle, load(weights + first) if weighted else full(1, 1), 0)
            above, below = where(x >= middle, minimum(x, above), above), where(x < middle, maximum(x, below), below)
        if total(mass) >= target:
            low = -largest(-above)
        else:
            high = largest(below)
    return low


@inline
def _scaled(x: Vector, best: float, temperature: float) -> Vector:
    return where(x == best, 0, (x - best) / temperature)


@inline
def _draw(call: Record, row: int, scores: Pointer, ids: Pointer, weights: Pointer, size: int, best: float) -> int:
    temperature, floor = call.temperature[row], np.float32(-LARGEST)
    if 0 < call.top_k[row] < size:
        floor = _cut(scores, scores, False, size, call.top_k[row], best)
    if call.top_p[row] < 1:
        mass = full(0, 1)
        for first in range(0, size, LANES):
            x = load(scores + first)
            weight = where(x >= floor, exp(_scaled(x, best, temperature)), 0)
            store(weights + first, weight)
            mass += weight
        floor = max(floor, _cut(scores, weights, True, size, call.top_p[row] * total(mass), best))
    zero, least = lane_numbers() & 0, np.log(call.min_p[row])
    low, high, step = zero + call.seed[2 * row], zero + call.seed[2 * row + 1], zero + call.steps[row]
    token, record = 0, np.float32(BARRED)
    for first in range(0, size, LANES):
        x = _scaled(load(scores + first), best, temperature)
        kept = (load(scores + first) >= floor) & (x >= least) & (x + MOST_NOISE > record)
        if mask_bits(kept):
            uniform = (to_float(threefry(low, high, step, load(ids + first))[0] >> 9) + 0.5) * 2.0**-23
            x = where(kept, x - log(-log(uniform)), BARRED)
            if mask_bits(x > record):
                record = largest(x)
                token = ids[first + lowest_one(mask_bits(x == record))]
    return token
