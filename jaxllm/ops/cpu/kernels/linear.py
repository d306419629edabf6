"""`linear`: sorts the live rows into blocks, then multiplies each block with each tile of its matrix."""

from jaxllm.ops.cpu.kernels.functions import activate, add_branch, add_vector, normalize
from jaxllm.ops.cpu.kernels.memory import (
    Pointer,
    Record,
    Unit,
    address,
    ceil_div,
    inline,
    ints,
    invoke,
    prefetch,
    stack,
    struct_at,
    symbol,
)
from jaxllm.ops.cpu.kernels.products import product_at
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import load, load_first, store_first
from jaxllm.ops.cpu.structs import LINEAR, PRODUCT
from jaxllm.weights.tiled import LANES

call_at = struct_at(LINEAR)
PRODUCT_FLOATS = PRODUCT.dtype.itemsize // 4
PANEL_BYTES = 320 << 10  # Activations that stay in the second-level cache while weights stream past them.
TASKS_PER_THREAD = 16
AHEAD_BYTES = 4096


@inline
def order_of(call: Record) -> Pointer:
    """The live rows, sorted by expert."""
    return ints(call.prepared + (call.rows + call.block_rows) * call.stride)


@inline
def _panels_of(call: Record) -> Pointer:
    """For each run of rows that share their weights: its first place in the order, its size, and its expert."""
    return order_of(call) + call.rows


@inline
def _expert_of(call: Record, row: int) -> int:
    """-1 for a row that is skipped."""
    expert = call.experts[row] if address(call.experts) else 0
    is_live = not address(call.live) or call.live[row] != 0
    return expert if is_live and 0 <= expert < call.expert_count else -1


@inline
def _sort_rows(call: Record, ends: Pointer) -> None:
    """A counting sort. `ends` gets the place in the order where each expert's rows end."""
    for expert in range(call.expert_count):
        ends[expert] = 0
    for row in range(call.rows):
        own = _expert_of(call, row)
        if own >= 0:
            ends[own] += 1
    start = 0
    for expert in range(call.expert_count):
        ends[expert], start = start, start + ends[expert]
    for row in range(call.rows):
        own = _expert_of(call, row)
        if own >= 0:
            order_of(call)[ends[own]] = row
            ends[own] += 1


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        call = call_at(at)
        panels, ends, count, panel_count = _panels_of(call), ints(stack(call.expert_count)), 0, 0
        _sort_rows(call, ends)
        most = max(PANEL_BYTES // (4 * call.stride * call.block_rows), 1) * call.block_rows
        for expert in range(call.expert_count):
            first, count = count, ends[expert]
            if count > first:
                size = (
                    ceil_div(ceil_div(count - first, ceil_div(count - first, most)), call.block_rows) * call.block_rows
                )
                for index in range(ceil_div(count - first, size)):
                    start = first + index * size
                    panel = panels + 3 * panel_count
                    panel[0], panel[1], panel[2] = start, min(size, count - start), expert
                    panel_count += 1
        if count:
            tasks = TASKS_PER_THREAD * call.threads
            call.live_rows, call.task_rows = count, max(ceil_div(count, tasks), 2)
            parallel(call, symbol("prepare"), ceil_div(count, call.task_rows))
            call.shares = min(tasks, ceil_div(call.outputs, LANES))
            parallel(call, symbol("multiply"), panel_count * call.shares)
            if address(call.out_norm_scale):
                parallel(call, symbol("norm_results"), ceil_div(count, call.task_rows))
        return 0

    return unit


def multiply() -> Unit:
    def unit(at: int, task: int) -> int:
        call, p = call_at(at), product_at(stack(PRODUCT_FLOATS))
        panel, share = _panels_of(call) + 3 * (task // call.shares), task % call.shares
        first, rows, sides, columns = panel[0], panel[1], 1 + call.gated, ceil_div(call.outputs, LANES)
        blocks, side_size = ceil_div(rows, call.block_rows), (rows + call.block_rows) * LANES
        sums = stack(2 * side_size)
        p.out_stride, p.x_stride, p.depth, p.zero = LANES, call.stride, call.depth, call.zero
        p.weights_stride = call.weights_bytes // call.depth
        # Each block fetches its share of the next tile, so that reading and arithmetic overlap.
        p.ahead_step, lead = p.weights_stride // blocks, AHEAD_BYTES if blocks == 1 else call.weights_bytes
        for column in range(share * columns // call.shares, (share + 1) * columns // call.shares):
            for side in range(sides):
                _aim(p, call, panel[2] * call.tiles + column * sides + side)
                p.ahead = p.weights + lead
                for block in range(blocks):
                    row = block * call.block_rows
                    p.x, p.out = call.prepared + (first + row) * call.stride, sums + (side * side_size + row * LANES)
                    if side == 0:
                        _fetch_results(call, order_of(call) + (first + row), min(rows - row, call.block_rows), column)
                    invoke(_product_for(rows - row), p, 0)
                    p.ahead += p.ahead_step * p.depth
            for row in range(rows):
                _finish(call, sums + row * LANES, side_size, order_of(call)[first + row], column * LANES)
        return 0

    return unit


def norm_results() -> Unit:
    """A norm after the product needs whole rows, so it and the residual are a stage of their own."""

    def unit(at: int, task: int) -> int:
        call = call_at(at)
        for index in range(task * call.task_rows, min((task + 1) * call.task_rows, call.live_rows)):
            first = order_of(call)[index] * call.outputs
            y = call.out + first
            normalize(y, y, call.outputs, call.out_norm_scale, call.out_norm, call.out_epsilon, call.out_norm_offset)
            if address(call.out_norm_bias):
                add_vector(y, call.out_norm_bias, call.outputs)
            add_branch(y, call.outputs, call.scale, call.residual, first)
        return 0

    return unit


@inline
def _aim(p: Record, call: Record, tile: int) -> None:
    p.weights, p.scales = call.weights + tile * call.weights_bytes, call.scales + tile * call.scales_bytes
    p.group_scales, p.mins = call.group_scales + tile * call.group_scales_bytes, call.mins + tile * call.mins_bytes
    p.group_mins = call.group_mins + tile * call.group_mins_bytes


@inline
def _fetch_results(call: Record, rows: Pointer, count: int, column: int) -> None:
    """Rows lie too far apart for the processor to foresee them."""
    for index in range(count):
        at = rows[index] * call.outputs + column * LANES
        prefetch(address(call.out + at), 64, 2)
        if address(call.residual):
            prefetch(address(call.residual + at), 64, 2)


@inline
def _product_for(rows: int) -> int:
    if rows <= 2:
        return symbol("product_1") if rows == 1 else symbol("product_2")
    return symbol("product_4") if rows <= 4 else symbol("product_8")


@inline
def _finish(call: Record, sums: Pointer, side_size: int, row: int, first: int) -> None:
    y, count, at = load(sums), call.outputs - first, row * call.outputs + first
    if address(call.bias):
        y += load_first(call.bias + first, count)
    if call.activation:
        y = activate(y, call.activation)
    if call.gated:
        up = load(sums + side_size)
        y *= up + load_first(call.bias + (call.outputs + first), count) if address(call.bias) else up
    if not address(call.out_norm_scale):
        y *= call.scale
        if address(call.residual):
            y += load_first(call.residual + at, count)
    store_first(call.out + at, count, y)
