"""MXFP4, the form of gpt-oss's experts: 32 floats of four bits that share a power of two."""

from typing import Any

import numpy as np
from jaxtyping import UInt8

from jaxllm.weights.quantized import CHUNK, Quantized

DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # The value of each code, times two.
ZERO = -min(DOUBLED)


def from_mxfp4(
    blocks: UInt8[np.ndarray, "*rows blocks 16"], scales: UInt8[np.ndarray, "*rows blocks"], *, adjacent: bool = True
) -> Quantized:
    """The same values in the same number of bytes, on the host.

    In safetensors, byte i of a block holds the `adjacent` inputs 2i and 2i + 1. In GGUF it holds i and i + 16.
    """
    if (blocks.dtype, scales.dtype) != (np.uint8, np.uint8) or blocks.shape != (*scales.shape, CHUNK // 2):
        found = f"{blocks.dtype} {list(blocks.shape)} and {scales.dtype} {list(scales.shape)}"
        raise ValueError(f"MXFP4 needs blocks of 16 bytes with one byte of scale each, not {found}")
    if adjacent:
        first, second = np.split(blocks, 2, axis=-1)
        blocks = np.stack([(first & 15) | (second << 4), (first >> 4) | (second & 240)], axis=-1)
    codes: Any = blocks.reshape(*scales.shape[:-1], -1)
    exponents: Any = (scales ^ 128).view(np.int8)  # Less their bias of 127, and less 1 for the doubling.
    return Quantized(codes, exponents, bits=4, zero=ZERO, codebook=tuple(value + ZERO for value in DOUBLED))
