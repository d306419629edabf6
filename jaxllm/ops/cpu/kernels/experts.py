"""The steps of `experts` between its products: routing, an activation that `linear` cannot fuse, and the weighted sum.

Each takes one row at a time, so a token's bits never depend on its batch. They are small beside the products.
"""

import numpy as np

from jaxllm.ops.cpu.kernels.functions import activate, add_branch, add_vector, exp, normalize, sigmoid
from jaxllm.ops.cpu.kernels.memory import (
    Pointer,
    Record,
    Unit,
    address,
    ceil_div,
    inline,
    invoke,
    stack,
    struct_at,
    symbol,
)
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import load_first, store_first
from jaxllm.ops.cpu.kernels.vectors import (
    Vector,
    full,
    lane_numbers,
    largest,
    lowest_one,
    mask_bits,
    maximum,
    minimum,
    total,
    where,
)
from jaxllm.ops.cpu.structs import BY_ROW, COMBINE, GATED, ROUTE
from jaxllm.weights.tiled import LANES

rows_at, route_at, gated_at, combine_at = map(struct_at, (BY_ROW, ROUTE, GATED, COMBINE))
TASK_ROWS = 8
LOWEST = np.float32(-np.inf)


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        call = rows_at(at)
        parallel(call, symbol("task"), ceil_div(call.rows, TASK_ROWS))
        return 0

    return unit


def task() -> Unit:
    def unit(at: int, index: int) -> int:
        for row in range(index * TASK_ROWS, min((index + 1) * TASK_ROWS, rows_at(at).rows)):
            invoke(symbol("row"), at, row)
        return 0

    return unit


def route() -> Unit:
    def unit(at: int, token: int) -> int:
        call = route_at(at)
        scores, ranked, group_scores = stack(call.count), stack(call.count), stack(call.groups)
        first = token * call.per_token
        experts, weights = call.experts + first, call.weights + first
        for choice in range(call.per_token):
            experts[choice], weights[choice], call.live_choices[first + choice] = 0, 0, call.live[token]
        if not call.live[token]:
            return 0

        _score(call, call.logits + token * call.count, scores)
        for start in range(0, call.count, LANES):
            store_first(ranked + start, call.count - start, load_first(scores + start, call.count - start))
        if address(call.selection_bias):
            add_vector(ranked, call.selection_bias, call.count)
        if call.groups > 1:
            _close_groups(call, ranked, group_scores)

        chosen_sum = np.float32(0)
        for choice in range(call.per_token):
            expert = _best(ranked, call.count)
            experts[choice], weights[choice], ranked[expert] = expert, scores[expert], LOWEST
            chosen_sum += scores[expert]
        for choice in range(call.per_token):
            if call.normalize:
                weights[choice] /= chosen_sum + call.normalize_epsilon
            if address(call.expert_scales):
                weights[choice] *= call.expert_scales[experts[choice]]
            weights[choice] *= call.routing_scale
        return 0

    return unit


def gated() -> Unit:
    def unit(at: int, row: int) -> int:
        call = gated_at(at)
        if address(call.live) and not call.live[row]:
            return 0
        for start in range(0, call.hidden, LANES):
            place, left = row * call.hidden + start, call.hidden - start
            gate, up = load_first(call.gate + place, left), load_first(call.up + place, left)
            if address(call.gate_bias):
                own = call.experts[row] * call.hidden + start
                gate += load_first(call.gate_bias + own, left)
                up += load_first(call.up_bias + own, left)
            if call.activation:
                y = activate(gate, call.activation) * up
            else:
                gate = minimum(call.limit, gate)
                y = gate * sigmoid(gate * call.alpha) * (minimum(call.limit, maximum(-call.limit, up)) + 1)
            store_first(call.out + place, left, y)
        return 0

    return unit


def combine() -> Unit:
    def unit(at: int, token: int) -> int:
        call = combine_at(at)
        width, first = call.width, token * call.per_token
        y = call.out + token * width
        if not call.live[first]:
            return 0
        for start in range(0, width, LANES):
            sums = full(0, 1)
            for choice in range(first, first + call.per_token):
                result = load_first(call.results + (choice * width + start), width - start)
                if address(call.bias):
                    result += load_first(call.bias + (call.experts[choice] * width + start), width - start)
                sums += result * call.weights[choice]
            store_first(y + start, width - start, sums)

        if address(call.norm_scale):
            normalize(y, y, width, call.norm_scale, call.norm, call.epsilon, call.norm_offset)
        if address(call.norm_bias):
            add_vector(y, call.norm_bias, width)
        if address(call.shared):
            weight = sigmoid(full(call.shared_logits[token], 1)) if address(call.shared_logits) else full(1, 1)
            for start in range(0, width, LANES):
                shared = load_first(call.shared + (token * width + start), width - start)
                store_first(y + start, width - start, load_first(y + start, width - start) + shared * weight)
        if address(call.out_norm_scale):
            normalize(y, y, width, call.out_norm_scale, call.out_norm, call.out_epsilon, call.out_norm_offset)
        if address(call.out_norm_bias):
            add_vector(y, call.out_norm_bias, width)
        add_branch(y, width, call.scale, call.residual, token * width)
        return 0

    return unit


@inline
def _score(call: Record, logits: Pointer, scores: Pointer) -> None:
    peak, sums = logits[_best(logits, call.count)], full(0, 1)
    for start in range(0, call.count, LANES):
        own = _load_or_lowest(logits + start, call.count - start)
        own = sigmoid(own * call.logit_scale) if call.sigmoid else exp((own - peak) * call.logit_scale)
        store_first(scores + start, call.count - start, own)
        sums += own
    if not call.sigmoid:
        for start in range(0, call.count, LANES):
            left = call.count - start
            store_first(scores + start, left, load_first(scores + start, left) / total(sums))


@inline
def _close_groups(call: Record, ranked: Pointer, group_scores: Pointer) -> None:
    """Ranks lowest the experts of all but the best groups."""
    size = call.count // call.groups
    for group in range(call.groups):
        own = ranked + group * size
        best = _best(own, size)
        first, own[best] = own[best], LOWEST
        group_scores[group] = first + own[_best(own, size)]
        own[best] = first
    for _ in range(call.groups_per_token):
        group_scores[_best(group_scores, call.groups)] = LOWEST
    for group in range(call.groups):
        if group_scores[group] > LOWEST:
            for expert in range(group * size, (group + 1) * size):
                ranked[expert] = LOWEST


@inline
def _best(values: Pointer, size: int) -> int:
    """The first place of the largest value. Whatever the values are, it is below `size`."""
    peaks = full(LOWEST, 1)
    for start in range(0, size, LANES):
        peaks = maximum(_load_or_lowest(values + start, size - start), peaks)
    peak = largest(peaks)
    for start in range(0, size, LANES):
        found = mask_bits(_load_or_lowest(values + start, size - start) == peak)
        if found:
            return min(start + lowest_one(found), size - 1)
    return 0


@inline
def _load_or_lowest(values: Pointer, count: int) -> Vector:
    return where(lane_numbers() < count, load_first(values, count), LOWEST)
