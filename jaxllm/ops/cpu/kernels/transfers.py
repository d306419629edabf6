"""Moves vectors between registers and memory, converting on the way."""

from typing import Any

from llvmlite import ir
from numba import types

from jaxllm.ops.cpu.kernels.memory import INT, WORD, call_llvm, primitive
from jaxllm.ops.cpu.kernels.vectors import FLOATS, WORDS, VectorType, join, rows_of, splat
from jaxllm.weights.tiled import LANES

_HALVES = ir.VectorType(ir.HalfType(), LANES)


def _row_at(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer())


def _suffix(row: Any) -> str:
    return f"v{LANES}{row.element.intrinsic_name}"


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), splat(builder, builder.trunc(count, INT)))


def _loaded(pointer: Any) -> VectorType:
    return VectorType(types.float32 if pointer.dtype == types.float32 else types.uint32)


def _widened(builder: Any, row: Any, pointer: Any) -> Any:
    if row.type not in (FLOATS, WORDS):
        row = (builder.sext if pointer.dtype.signed else builder.zext)(row, WORDS)
    return join(builder, [row])


def _narrowed(builder: Any, row: Any, pointer: Any) -> Any:
    stored = ir.VectorType(pointer.type.pointee, LANES)
    return row if row.type == stored else builder.trunc(row, stored)


def read_row(builder: Any, pointer: Any) -> Any:
    return builder.load(_row_at(builder, pointer), align=1)


@primitive
def load(_: Any, pointer: Any) -> Any:
    """32 floats, or 32 integers of any size as words."""
    return _loaded(pointer)(pointer), lambda c, b, _, args: _widened(b, read_row(b, args[0]), pointer)


@primitive
def load_first(_: Any, pointer: Any, count: Any) -> Any:
    """Lanes from `count` up are zero, and their memory is not touched."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = _row_at(builder, args[0])
        row = at.type.pointee
        name = f"llvm.masked.load.{_suffix(row)}.p0"
        return _widened(
            builder, call_llvm(builder, name, row, at, INT(1), _first_lanes(builder, args[1]), row(None)), pointer
        )

    return _loaded(pointer)(pointer, types.int64), emit


@primitive
def store(_: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, vector), lambda c, b, _, args: _store_rows(b, args[0], WORD(0), args[1])


@primitive
def store_rows(_: Any, pointer: Any, stride: Any, vector: Any) -> Any:
    return types.void(pointer, types.int64, vector), lambda c, b, _, args: _store_rows(b, *args)


def _store_rows(builder: Any, pointer: Any, stride: Any, vector: Any) -> None:
    for index, row in enumerate(rows_of(builder, vector)):
        at = builder.gep(pointer, [builder.mul(stride, WORD(index))])
        builder.store(_narrowed(builder, row, pointer), _row_at(builder, at), align=1)


@primitive
def store_first(_: Any, pointer: Any, count: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, at = _narrowed(builder, rows_of(builder, args[2])[0], args[0]), _row_at(builder, args[0])
        name = f"llvm.masked.store.{_suffix(row.type)}.p0"
        call_llvm(builder, name, ir.VoidType(), row, at, INT(1), _first_lanes(builder, args[1]))

    return types.void(pointer, types.int64, vector), emit


@primitive
def store_chosen(_: Any, pointer: Any, mask: Any, vector: Any) -> Any:
    """Store the lanes that `mask` picks, one after another."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (chosen,), (row,) = rows_of(builder, args[1]), rows_of(builder, args[2])
        call_llvm(builder, f"llvm.masked.compressstore.{_suffix(row.type)}", ir.VoidType(), row, args[0], chosen)

    return types.void(pointer, mask, vector), emit


def read_column(builder: Any, pointer: Any, stride: Any, rows: int, offset: int = 0) -> list[Any]:
    places = (builder.add(builder.mul(stride, WORD(row)), WORD(offset)) for row in range(rows))
    return [splat(builder, builder.load(builder.gep(pointer, [place]))) for place in places]


@primitive
def column(_: Any, pointer: Any, stride: Any, rows: Any) -> Any:
    """Row r has `pointer[r * stride]` in every lane."""
    signature = VectorType(pointer.dtype, rows.literal_value)(pointer, types.int64, rows)
    return signature, lambda c, b, _, args: join(b, read_column(b, args[0], args[1], rows.literal_value))


@primitive
def load_floats(_: Any, at: Any, stored: Any) -> Any:
    """32 numbers of the named type from an address, as float32."""
    kind = stored.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = {"float32": ir.FloatType(), "int8": ir.IntType(8)}.get(kind, ir.IntType(16))
        row = read_row(builder, builder.inttoptr(args[0], element.as_pointer()))
        if kind == "bfloat16":
            row = builder.bitcast(builder.shl(builder.zext(row, WORDS), WORDS([16] * LANES)), FLOATS)
        elif kind == "float16":
            row = builder.fpext(builder.bitcast(row, _HALVES), FLOATS)
        elif kind == "int8":
            row = builder.sitofp(row, FLOATS)
        return join(builder, [row])

    return VectorType(types.float32)(types.int64, stored), emit


@primitive
def float16_bits(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = builder.fptrunc(rows_of(builder, args[0])[0], _HALVES)
        return join(builder, [builder.zext(builder.bitcast(narrow, ir.VectorType(ir.IntType(16), LANES)), WORDS)])

    return VectorType(types.uint32)(vector), emit
