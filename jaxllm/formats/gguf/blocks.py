"""GGUF's block types as `Quantized`. Bits are moved and no value changes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import jax
import numpy as np
from jaxtyping import Float, Int, UInt8

from jaxllm.formats.checkpoint import FLOATS
from jaxllm.formats.gguf.header import Tensor
from jaxllm.formats.tables import MappedFile
from jaxllm.weights.mxfp4 import from_mxfp4
from jaxllm.weights.quantized import Quantized
from jaxllm.weights.table import Table

Bytes = UInt8[np.ndarray, "blocks ..."]
Rows = Int[np.ndarray, " rows"]
Parts = dict[str, Any]  # The fields of a `Quantized` that has one block in each row.

BATCH = 2**20  # Weights converted at a time, so that temporaries stay small.


def read_quantized(tensor: Tensor, outputs: Rows | None = None) -> Quantized:
    """`outputs` picks rows of a matrix, or of each matrix in a stack."""
    return _by_batches(tensor, outputs, partial(_to_quantized, tensor))


def read_floats(tensor: Tensor, outputs: Rows | None = None) -> Float[np.ndarray, "..."]:
    if tensor.kind.name in FLOATS and outputs is None:
        return tensor.map().view(FLOATS[tensor.kind.name]).reshape(tensor.shape)
    return _by_batches(tensor, outputs, partial(_to_floats, tensor))


def read_table(tensor: Tensor) -> Table:
    """It stays in the file, and only the rows that are looked up are converted."""
    rows, inputs = tensor.shape
    stored = MappedFile(tensor.path).rows(tensor.offset, (rows, tensor.nbytes // rows), np.uint8)
    convert = _to_quantized if tensor.kind.name in CONVERTERS else _to_floats
    return Table((rows, inputs), lambda ids: convert(tensor, stored[ids]), stored.identity)


def decodable(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _to_quantized(tensor: Tensor, rows: UInt8[np.ndarray, "rows bytes"]) -> Quantized:
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.kind][1])
    return jax.tree.map(lambda part: part.reshape(len(rows), -1), Quantized(**CONVERTERS[tensor.kind.name](blocks)))


def _to_floats(tensor: Tensor, rows: UInt8[np.ndarray, "rows bytes"]) -> Float[np.ndarray, "rows inputs"]:
    return rows.view(FLOATS[tensor.kind.name]) if tensor.kind.name in FLOATS else gguf.dequantize(rows, tensor.kind)


def _by_batches(tensor: Tensor, outputs: Rows | None, convert: Callable[[Bytes], Any]) -> Any:
    *outer, inputs = tensor.shape
    matrix = replace(tensor, shape=(math.prod(outer), inputs))
    picked = np.arange(matrix.shape[0]).reshape(outer)[..., slice(None) if outputs is None else outputs]

    def converted(rows: Rows) -> Any:
        span = matrix.part(int(rows.min()), int(np.ptp(rows)) + 1)
        stored = span.map().reshape(span.shape[0], -1)
        return convert(stored if outputs is None else stored[rows - rows.min()])

    rows, step = picked.ravel(), max(1, BATCH // inputs)
    first, tree = jax.tree.flatten(converted(rows[:1]))
    wholes = [np.empty((len(rows), part.size), part.dtype) for part in first]
    for start in range(0, len(rows), step):
        for whole, part in zip(wholes, jax.tree.leaves(converted(rows[start : start + step])), strict=True):
            whole[start : start + step] = part
    return tree.unflatten(whole.reshape(*picked.shape, -1) for whole in wholes)


def _half(blocks: Bytes, at: int) -> Float[np.ndarray, "blocks 1"]:
    return blocks[:, at : at + 2].view(np.float16)


def _q8_0(blocks: Bytes) -> Parts:
    return dict(codes=blocks[:, 2:] ^ 128, scales=_half(blocks, 0), bits=8, zero=128)


def _small_block(blocks: Bytes, bits: int, offset: bool) -> Parts:
    """A scale, perhaps an offset, perhaps 32 fifth bits, then nibbles that are already in our order."""
    codes = blocks[:, -16:]
    if bits == 5:
        fifths = np.unpackbits(blocks[:, -20:-16].ravel(), bitorder="little")
        codes = np.concatenate([codes, _plane(fifths.reshape(-1, 32), 1)], axis=-1)
    origin = dict(mins=-_half(blocks, 2), zero=0) if offset else dict(zero=2 ** (bits - 1))
    return dict(codes=codes, scales=_half(blocks, 0), bits=bits, **origin)


def _k_block(blocks: Bytes, bits: int) -> Parts:
    """A scale and a min, 6-bit factors of both for eight groups, perhaps fifth bits, then nibbles."""
    low, rest = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4)
    factors = np.concatenate([low & 63, rest | (low >> 6 << 4)], axis=-1).view(np.int8)
    codes = _plane(_fields(blocks[:, -128:].reshape(-1, 32), 4).reshape(-1, 32), 4)
    if bits == 5:
        codes = np.concatenate([codes, _plane(_fields(blocks[:, 16:48], 1).reshape(-1, 32), 1)], axis=-1)
    groups = dict(group_scales=factors[:, 0], group_mins=factors[:, 1])
    return dict(codes=codes, scales=_half(blocks, 0), mins=_half(blocks, 2), bits=bits, zero=0, **groups)


def _q6_k(blocks: Bytes) -> Parts:
    """Nibbles, pairs of high bits, int8 factors for sixteen groups, then the scale."""
    low, high = _fields(blocks[:, :128].reshape(-1, 64), 4), _fields(blocks[:, 128:192].reshape(-1, 32), 2)
    codes = np.concatenate([_plane(low.reshape(-1, 32), 4), _plane(high.reshape(-1, 32), 2)], axis=-1)
    return dict(codes=codes, scales=_half(blocks, 208), group_scales=blocks[:, 192:208].view(np.int8), bits=6, zero=32)


def _mxfp4(blocks: Bytes) -> Parts:
    """An exponent, then nibbles."""
    return vars(from_mxfp4(blocks[:, None, 1:], blocks[:, :1], adjacent=False))


def _fields(packed: Bytes, width: int) -> Bytes:
    """`[rows, bytes]` to `[rows, fields, bytes]`: the lowest field of every byte, then the next."""
    words = np.ascontiguousarray(packed).view(np.uint32)  # NumPy shifts words as fast as bytes.
    fields = [(words >> shift) & (0x01010101 * (2**width - 1)) for shift in range(0, 8, width)]
    return np.stack(fields, axis=1).view(np.uint8)


def _plane(fields: Bytes, width: int) -> Bytes:
    """One field in each of a chunk's 32 bytes, to that chunk's plane."""
    words = fields.view(np.uint32).T.copy().reshape(8 // width, width, -1)  # Long rows, for NumPy's inner loops.
    plane = np.bitwise_or.reduce(words << np.arange(0, 8, width, dtype=np.uint32)[:, None, None])
    return np.stack(list(plane), axis=-1).view(np.uint8)


CONVERTERS: dict[str, Callable[[Bytes], Parts]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_small_block, bits=4, offset=False),
    "Q4_1": partial(_small_block, bits=4, offset=True),
    "Q5_0": partial(_small_block, bits=5, offset=False),
    "Q5_1": partial(_small_block, bits=5, offset=True),
    "Q4_K": partial(_k_block, bits=4),
    "Q5_K": partial(_k_block, bits=5),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}
