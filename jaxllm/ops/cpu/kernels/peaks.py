"""Loops that do nothing but read or multiply, to find the machine's limits."""

from jaxllm.ops.cpu.kernels.dots import dot_codes, dot_pairs
from jaxllm.ops.cpu.kernels.memory import Unit, address, floats, prefetch, struct_at, symbol
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.kernels.transfers import column, load, store, store_rows
from jaxllm.ops.cpu.kernels.vectors import as_bits, full
from jaxllm.ops.cpu.structs import PEAK
from jaxllm.weights.tiled import LANES

call_at = struct_at(PEAK)


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        parallel(call_at(at), symbol("task"), call_at(at).tasks)
        return 0

    return unit


def read(streams: int) -> Unit:
    """Each task reads `steps` vectors from each of its streams."""

    def unit(at: int, task: int) -> int:
        call, seen = call_at(at), as_bits(full(0, 1))
        for step in range(call.steps):
            for stream in range(streams):
                data = call.data + ((task * streams + stream) * call.steps + step) * LANES
                prefetch(address(data) + 4096, 64, 2)
                seen = seen ^ load(data)
        store(call.out + task * LANES, seen)
        return 0

    return unit


def multiply(form: str, rows: int) -> Unit:
    """Each step takes `rows * LANES` lanes through one word's products, or through eight words' for int8."""
    pairs, quads = form == "bfloat16", form == "int8"

    def unit(at: int, task: int) -> int:
        call, sums, dots = call_at(at), full(0, rows), as_bits(full(0, rows))
        for step in range(call.steps):
            data = call.data + (step & 7) * LANES
            if quads:
                dots = dot_codes(dots, data, data, 8, 8, 0, 8)
            elif pairs:
                sums = dot_pairs(sums, load(data), column(data, 1, rows))
            else:
                sums += load(floats(data)) * column(floats(data), 1, rows)
        store_rows(call.out + task * rows * LANES, LANES, as_bits(sums) ^ dots)
        return 0

    return unit
