"""The innermost loops: a few rows of activations times one tile of weights, with the sums in registers.

A row's sum is added up in the same order whatever rows are beside it, so batching never changes a result.
"""

import numpy as np

from jaxllm.ops.cpu.kernels.dots import code_loader, code_multiplier, dot_pairs
from jaxllm.ops.cpu.kernels.memory import Unit, floats, inline, prefetch, signed_bytes, stack, struct_at, words
from jaxllm.ops.cpu.kernels.transfers import column, load, load_floats, store_rows
from jaxllm.ops.cpu.kernels.vectors import Vector, as_float, full, to_float, where
from jaxllm.ops.cpu.structs import CHUNK_WORDS, PRODUCT
from jaxllm.weights.quantized import CHUNK
from jaxllm.weights.tiled import LANES

product_at = struct_at(PRODUCT)
SCALE, OFFSETS, SUM = 8, 9, 11  # Places in a chunk of int8 activations.


@inline
def _power_of_two(exponent: Vector) -> Vector:
    return where(exponent < -126, 0, as_float((exponent + 127) << 23))


def plain(stored: str, rows: int) -> Unit:
    """float32 activations, and weights of the stored type."""
    lines = 2 if stored == "float32" else 1

    def unit(at: int, _: int) -> int:
        p, sums = product_at(at), full(0, rows)
        x, weights, ahead = floats(p.x), p.weights, p.ahead
        for k in range(p.depth):
            prefetch(ahead, p.ahead_step >> 1, lines)
            sums += column(x + k, p.x_stride, rows) * load_floats(weights, stored)
            weights, ahead = weights + p.weights_stride, ahead + p.ahead_step
        store_rows(p.out, p.out_stride, sums)
        return 0

    return unit


def pairs(rows: int) -> Unit:
    """bfloat16 activations and weights, two to a word."""

    def unit(at: int, _: int) -> int:
        p, sums = product_at(at), full(0, rows)
        weights, ahead = words(p.weights), p.ahead
        for k in range(p.depth):
            prefetch(ahead, p.ahead_step >> 1, 2)
            sums = dot_pairs(sums, load(weights + k * LANES), column(p.x + k, p.x_stride, rows))
            ahead += p.ahead_step
        store_rows(p.out, p.out_stride, sums)
        return 0

    return unit


def quantized(
    bits: int, stored: str, block: int, groups: int, mins: int, exact: bool, codebook: str, rows: int
) -> Unit:
    """Weights in any form of `Quantized`, and int8 activations, or float32 ones if `exact`.

    A scale of the stored type covers `block` chunks, and a chunk has 0 to 2 `groups` with a factor of their own.
    `mins` is 1 where there are mins, and 2 where they have factors too. The `codebook` is in hex, or empty.
    """
    scale_bytes, lines, first_quads = LANES * np.dtype(stored).itemsize, 2 * bits, 4 if groups == 2 else 8
    are_exponents = stored == "int8"
    load_codes, dot_codes = code_loader(bytes.fromhex(codebook)), code_multiplier(bytes.fromhex(codebook))

    def unit(at: int, _: int) -> int:
        p, sums, unpacked = product_at(at), full(0, rows), words(stack(8 * LANES))
        ahead, stride, step = p.ahead, p.x_stride, p.ahead_step // lines
        for outer in range(p.depth // block):
            prefetch(p.scales + (outer + 16) * scale_bytes, 0, 1)
            at_scale = p.scales + outer * scale_bytes
            scale = _power_of_two(load(signed_bytes(at_scale))) if are_exponents else load_floats(at_scale, stored)
            floor = load_floats(p.mins + outer * 2 * LANES, "float16") if mins else full(0, 1)
            for chunk in range(outer * block, (outer + 1) * block):
                prefetch(ahead, step, lines)
                ahead += p.ahead_step
                codes, factors = words(p.weights) + chunk * bits * LANES, p.group_scales + chunk * groups * LANES
                first = scale * load_floats(factors, "int8") if groups else scale
                second = scale * load_floats(factors + LANES, "int8") if groups == 2 else first
                lowest = floor * load_floats(p.group_mins + chunk * LANES, "int8") if mins == 2 else floor
                if exact:
                    store_rows(unpacked, LANES, load_codes(codes, bits))
                    for k in range(CHUNK):
                        code = to_float((load(unpacked + (k >> 2) * LANES) >> 8 * (k & 3)) & 255) - p.zero
                        weight = code * (first if k < CHUNK // 2 else second) - lowest
                        sums += column(floats(p.x) + (chunk * CHUNK + k), stride, rows) * weight
                    continue
                x = p.x + chunk * CHUNK_WORDS
                size = column(floats(x) + SCALE, stride, rows)
                dots = dot_codes(column(x + OFFSETS, stride, rows), codes, x, stride, bits, 0, first_quads)
                sums += to_float(dots) * (size * first)
                if groups == 2:
                    dots = dot_codes(column(x + (OFFSETS + 1), stride, rows), codes, x, stride, bits, 4, 8)
                    sums += to_float(dots) * (size * second)
                if mins:
                    sums -= column(floats(x) + SUM, stride, rows) * lowest
        store_rows(p.out, p.out_stride, sums)
        return 0

    return unit
