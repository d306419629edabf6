"""Elementary functions, roundings and norms over vectors, to about float32's precision."""

import math

import numpy as np

from jaxllm.ops.cpu.kernels.memory import Pointer, address, inline
from jaxllm.ops.cpu.kernels.transfers import load_first, store_first
from jaxllm.ops.cpu.kernels.vectors import (
    Vector,
    as_bits,
    as_float,
    full,
    lane_numbers,
    maximum,
    minimum,
    to_float,
    total,
    where,
)
from jaxllm.ops.cpu.structs import ACTIVATIONS, NORMS
from jaxllm.weights.tiled import LANES

SILU, GELU = ACTIVATIONS.index("silu"), ACTIVATIONS.index("gelu")
CLAMPED, LAYER = NORMS.index("rms_clamped"), NORMS.index("layer")
LN2_HIGH = 355 / 512  # So short that its product with an exponent is exact.
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
HALF_ROOT_BITS = int(np.float32(math.sqrt(0.5)).view(np.uint32))


@inline
def exp(x: Vector) -> Vector:
    """Exactly zero below -88, and NaN for NaN."""
    x = minimum(88.0, maximum(-88.0, x))
    shifted = x * (1 / math.log(2)) + ROUNDER
    power = shifted - ROUNDER
    r = x - power * LN2_HIGH - power * LN2_LOW
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * as_float((as_bits(shifted) + 127) << 23)


@inline
def log(x: Vector) -> Vector:
    """Of positive, normal numbers."""
    biased = (as_bits(x) + (0x3F800000 - HALF_ROOT_BITS)) >> 23
    mantissa = as_float(as_bits(x) - ((biased - 127) << 23))
    s = (mantissa - 1) / (mantissa + 1)
    z = s * s
    return to_float(biased - 127) * math.log(2) + s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9)))))


@inline
def tanh(x: Vector) -> Vector:
    z = x * x
    small = x * (1 + z * (-1 / 3 + z * (2 / 15 + z * (-17 / 315 + z * (62 / 2835)))))
    return where(z < 0.0625, small, 1 - 2 / (exp(x + x) + 1))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@inline
def activate(x: Vector, activation: int) -> Vector:
    if activation == GELU:  # With the error function of Abramowitz and Stegun, formula 7.1.26.
        t = 1 / (1 + abs(x) * (0.3275911 / math.sqrt(2)))
        series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
        tail = 0.5 * series * exp(x * x * -0.5)
        return x * where(x < 0, tail, 1 - tail)
    gate = x if activation == SILU else x * (1 + x * x * 0.044715) * math.sqrt(8 / math.pi)
    return x / (1 + exp(-gate))


@inline
def bfloat16_bits(x: Vector) -> Vector:
    bits = as_bits(x)
    return where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)


@inline
def normalize(out: Pointer, x: Pointer, size: int, scale: Pointer, kind: int, epsilon: float, offset: float) -> None:
    sums, mean = full(0, 1), np.float32(0)
    if kind == LAYER:
        for at in range(0, size, LANES):
            sums += load_first(x + at, size - at)
        sums, mean = full(0, 1), total(sums) / np.float32(size)
    for at in range(0, size, LANES):
        centred = where(lane_numbers() < size - at, load_first(x + at, size - at) - mean, 0)
        sums += centred * centred
    square = total(sums) / np.float32(size)
    factor = np.float32(1) / np.sqrt(max(square, epsilon * epsilon) if kind == CLAMPED else square + epsilon)
    for at in range(0, size, LANES):
        centred = load_first(x + at, size - at) - mean
        store_first(out + at, size - at, centred * factor * (load_first(scale + at, size - at) + offset))


@inline
def add_branch(out: Pointer, size: int, scale: float, residual: Pointer, first: int) -> None:
    """Scales `out`, and adds the residual from `first` on, if there is one."""
    for at in range(0, size, LANES):
        y = load_first(out + at, size - at) * scale
        if address(residual):
            y += load_first(residual + (first + at), size - at)
        store_first(out + at, size - at, y)


@inline
def add_vector(out: Pointer, x: Pointer, size: int) -> None:
    for at in range(0, size, LANES):
        store_first(out + at, size - at, load_first(out + at, size - at) + load_first(x + at, size - at))
