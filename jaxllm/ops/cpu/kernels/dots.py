"""Dot products within each lane: the host's own instructions where it has them, and plain arithmetic elsewhere."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from jaxllm.ops.cpu.host import has
from jaxllm.ops.cpu.kernels.memory import INT, WORD, call_llvm, primitive
from jaxllm.ops.cpu.kernels.transfers import read_column, read_row
from jaxllm.ops.cpu.kernels.vectors import FLOATS, FMA, WORDS, VectorType, join, rows_of
from jaxllm.weights.quantized import PLANES
from jaxllm.weights.tiled import LANES


def _constant(value: int) -> Any:
    return WORDS([value] * LANES)


def _by_register(builder: Any, lanes: int, emit: Callable[..., Any], *rows: Any) -> Any:
    """Apply an instruction that exists at one width only."""

    def pick(a: Any, b: Any, first: int, count: int) -> Any:
        return builder.shuffle_vector(a, b, ir.VectorType(INT, count)(list(range(first, first + count))))

    parts = [emit(*(pick(row, row, first, lanes) for row in rows)) for first in range(0, LANES, lanes)]
    while len(parts) > 1:
        parts = [pick(a, b, 0, 2 * a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _cut(builder: Any, row: Any, bits: int) -> Any:
    return builder.bitcast(row, ir.VectorType(ir.IntType(bits), row.type.count * 32 // bits))


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _pairs(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    if has("avx512bf16"):

        def instruction(sums: Any, *factors: Any) -> Any:
            pairs = (builder.bitcast(factor, ir.VectorType(_BFloat(), 32)) for factor in factors)
            return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)

        return _by_register(builder, 16, instruction, sums, weights, x)
    for half in lambda row: builder.shl(row, _constant(16)), lambda row: builder.and_(row, _constant(-65536)):
        product = builder.fmul(*(builder.bitcast(half(row), FLOATS) for row in (weights, x)), flags=FMA)
        sums = builder.fadd(sums, product, flags=FMA)
    return sums


@primitive
def dot_pairs(_: Any, sums: Any, weights: Any, x: Any) -> Any:
    """Add to each lane the products of its two bfloat16 weights with its two bfloat16 activations."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, (weights,), x = (rows_of(builder, vector) for vector in args)
        return join(builder, [_pairs(builder, row, weights, factors) for row, factors in zip(sums, x, strict=True)])

    return sums(sums, weights, x), emit


def _quads(builder: Any, sums: Any, codes: Any, x: Any, bits: int) -> Any:
    """Add to each lane the products of its four unsigned codes with its four signed activations."""

    def vnni(sums: Any, codes: Any, x: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
        return call_llvm(builder, name, sums.type, sums, _cut(builder, codes, 8), _cut(builder, x, 8))

    def avx2(sums: Any, codes: Any, x: Any) -> Any:
        shorts = ir.VectorType(ir.IntType(16), 16)
        if bits < 8:
            doubles = call_llvm(
                builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, _cut(builder, codes, 8), _cut(builder, x, 8)
            )
            factors = [(doubles, shorts([1] * 16))]
        else:  # That instruction would saturate, so even and odd bytes are widened first.
            codes, x, byte = _cut(builder, codes, 16), _cut(builder, x, 16), shorts([8] * 16)
            even = builder.and_(codes, shorts([255] * 16)), builder.ashr(builder.shl(x, byte), byte)
            factors = [even, (builder.lshr(codes, byte), builder.ashr(x, byte))]
        for pair in factors:
            sums = builder.add(sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, *pair))
        return sums

    if has("avx512vnni") or has("avxvnni"):
        return _by_register(builder, 16 if has("avx512vnni") else 8, vnni, sums, codes, x)
    if has("avx2"):
        return _by_register(builder, 8, avx2, sums, codes, x)
    for shift in 0, 8, 16, 24:
        code = builder.and_(builder.lshr(codes, _constant(shift)), _constant(255))
        sums = builder.add(sums, builder.mul(code, builder.ashr(builder.shl(x, _constant(24 - shift)), _constant(24))))
    return sums


def _looked_up(builder: Any, codes: Any, codebook: bytes) -> Any:
    """Replace each byte, which is below 16, by that entry of the codebook."""
    if has("avx2"):
        lanes, name = (16, "avx512.pshuf.b.512") if has("avx512bw") else (8, "avx2.pshuf.b")

        def shuffle(part: Any) -> Any:
            indices = _cut(builder, part, 8)
            table = indices.type(list(codebook) * (lanes // 4))
            return builder.bitcast(call_llvm(builder, f"llvm.x86.{name}", indices.type, table, indices), part.type)

        return _by_register(builder, lanes, shuffle, codes)
    indices = _cut(builder, codes, 8)

    def everywhere(byte: int) -> Any:
        return indices.type([byte] * indices.type.count)

    entries = everywhere(0)
    for index, entry in enumerate(codebook):
        entries = builder.select(builder.icmp_unsigned("==", indices, everywhere(index)), everywhere(entry), entries)
    return builder.bitcast(entries, WORDS)


def _codes(builder: Any, chunk: Any, quad: int, bits: int, codebook: bytes) -> Any:
    """The codes of a chunk's inputs from `4 * quad` on, one to a byte, out of the planes that `Quantized` describes."""
    codes, low = _constant(0), 0
    for width in PLANES[bits]:
        plane = read_row(builder, builder.gep(chunk, [WORD((low + quad % width) * LANES)]))
        shift = width * (quad // width) - low
        moved = builder.lshr(plane, _constant(shift)) if shift >= 0 else builder.shl(plane, _constant(-shift))
        codes = builder.or_(codes, builder.and_(moved, _constant(((2**width - 1) << low) * 0x01010101)))
        low += width
    return _looked_up(builder, codes, codebook) if codebook else codes


def code_loader(codebook: bytes) -> Any:
    @primitive
    def load_codes(_: Any, chunk: Any, bits: Any) -> Any:
        """A chunk's 32 codes for each lane, as eight rows of four bytes."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return join(builder, [_codes(builder, args[0], quad, bits.literal_value, codebook) for quad in range(8)])

        return VectorType(types.uint32, 8)(chunk, bits), emit

    return load_codes


def code_multiplier(codebook: bytes) -> Any:
    @primitive
    def dot_codes(_: Any, sums: Any, chunk: Any, x: Any, stride: Any, bits: Any, first: Any, last: Any) -> Any:
        """Add to each row the products of a chunk's codes with that row's int8 activations, for a range of quads."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            rows = rows_of(builder, args[0])
            widest = max(codebook).bit_length() if codebook else bits.literal_value
            for quad in range(first.literal_value, last.literal_value):
                codes = _codes(builder, args[1], quad, bits.literal_value, codebook)
                factors = read_column(builder, args[2], args[3], len(rows), quad)
                rows = [_quads(builder, row, codes, factor, widest) for row, factor in zip(rows, factors, strict=True)]
            return join(builder, rows)

        return sums(sums, chunk, x, types.int64, bits, first, last), emit

    return dot_codes


dot_codes = code_multiplier(codebook=b"")
