"""The first stage of `linear`: norms each live row and converts it to the form that the product reads."""

import numpy as np

from jaxllm.ops.cpu.kernels.functions import bfloat16_bits, normalize
from jaxllm.ops.cpu.kernels.linear import call_at, order_of
from jaxllm.ops.cpu.kernels.memory import (
    Pointer,
    Unit,
    address,
    ceil_div,
    floats,
    halves,
    inline,
    ints,
    prefetch,
    signed_bytes,
    stack,
)
from jaxllm.ops.cpu.kernels.products import OFFSETS, SCALE, SUM
from jaxllm.ops.cpu.kernels.transfers import load_first, store
from jaxllm.ops.cpu.kernels.vectors import Vector, lane_numbers, largest, rounded, to_int, total, where
from jaxllm.ops.cpu.structs import CHUNK_WORDS, FORMS
from jaxllm.weights.tiled import LANES

BFLOAT16, INT8 = FORMS.index("bfloat16"), FORMS.index("int8")


def prepare() -> Unit:
    def unit(at: int, task: int) -> int:
        call = call_at(at)
        size, normed = call.inputs, stack(call.inputs)
        for index in range(task * call.task_rows, min((task + 1) * call.task_rows, call.live_rows)):
            x, out = call.x + order_of(call)[index] // call.copies * size, call.prepared + index * call.stride
            following = x + size
            if address(call.norm_scale):
                normalize(normed, x, size, call.norm_scale, call.norm, call.epsilon, call.norm_offset)
                x = normed
            for chunk in range(ceil_div(size, LANES)):
                first = chunk * LANES
                prefetch(address(following + first), 64, 2)
                values = load_first(x + first, size - first)
                if address(call.norm_bias):
                    values += load_first(call.norm_bias + first, size - first)
                if call.form == INT8:
                    _quantize(out + chunk * CHUNK_WORDS, values, call.zero, call.group == 2)
                elif call.form == BFLOAT16:
                    store(halves(out) + first, bfloat16_bits(values))
                else:
                    store(floats(out) + first, values)
        return 0

    return unit


@inline
def _quantize(out: Pointer, values: Vector, zero: int, halved: bool) -> None:
    peak = largest(abs(values))
    codes = rounded(values * (np.float32(127) / max(peak, np.float32(1e-30))))
    whole = total(codes)
    first = total(where(lane_numbers() < LANES // 2, codes, 0)) if halved else whole
    scale = peak * np.float32(1 / 127) + whole * np.float32(0)  # A NaN in any lane reaches the result through this.
    store(signed_bytes(out), to_int(codes))
    floats(out)[SCALE], floats(out)[SUM] = scale, scale * whole
    ints(out)[OFFSETS], ints(out)[OFFSETS + 1] = -zero * np.int32(first), -zero * np.int32(whole - first)
