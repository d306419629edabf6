"""What kernels have in place of arrays: pointers, structs, the stack, atomics and symbols."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from jaxllm.ops.cpu.host import has
from jaxllm.ops.cpu.native import SYMBOL_PREFIX
from jaxllm.ops.cpu.structs import Struct

# Numba infers the real types. These names are for the reader.
Pointer = Any
Record = Any
Float32 = Any
Unit = Callable[[int, int], int]

WORD, INT = ir.IntType(64), ir.IntType(32)
# NumPy's error model drops the checks that could raise, and no reference counting means no allocation.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline: Any = njit(**OPTIONS, **INLINED)
primitive: Any = intrinsic(prefer_literal=True)


def compile_function(unit: Unit) -> Any:
    return cfunc(types.int64(types.int64, types.int64), **OPTIONS)(unit)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _as_word(builder: Any, value: Any) -> Any:
    return builder.ptrtoint(value, WORD) if isinstance(value.type, ir.PointerType) else builder.sext(value, WORD)


def _field_type(kind: str) -> Any:
    if kind == "void*":
        return types.int64
    return (
        types.CPointer(_field_type(kind[:-1])) if kind.endswith("*") else getattr(types, kind.replace("bool", "uint8"))
    )


class _StructType(types.Record):
    """Numba's own records cannot hold pointers, but only because NumPy cannot."""

    dtype = property(lambda self: np.dtype(f"V{self.size}"))  # type: ignore

    def can_convert_to(self, typingctx: Any, other: Any) -> None:
        """One struct never stands in for another."""


register_model(_StructType)(models.RecordModel)


def _viewer(viewed: Any) -> Any:
    @primitive
    def view(_: Any, source: Any) -> Any:
        return viewed(source), lambda c, builder, _, args: builder.inttoptr(
            _as_word(builder, args[0]), c.get_value_type(viewed)
        )

    return view


def struct_at(struct: Struct) -> Any:
    """A function that views an address as this struct."""
    fields = [
        (name, {"type": _field_type(kind), "offset": struct.offset(name)})
        for name, kind in struct.fields.items()
        if "gap" not in name
    ]
    return _viewer(_StructType(fields, struct.dtype.itemsize, aligned=True))


def pointer_to(kind: str) -> Any:
    return _viewer(_field_type(f"{kind}*"))


floats, words, ints, longs = map(pointer_to, ("float32", "uint32", "int32", "int64"))
halves, signed_bytes = pointer_to("uint16"), pointer_to("int8")


@primitive
def address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda c, builder, _, args: _as_word(builder, args[0])


@type_callable(operator.add)
def _type_offset(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


@primitive
def stack(_: Any, count: Any) -> Any:
    """Room for `count` floats until the unit returns. Not for use in a loop or an inlined function."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = builder.alloca(ir.FloatType(), args[0])
        room.align = 64
        return room

    return types.CPointer(types.float32)(types.int64), emit


@primitive
def symbol(_: Any, name: Any) -> Any:
    """The address that `native.link` was given for this name."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        full_name = SYMBOL_PREFIX + name.literal_value
        known = builder.module.globals.get(full_name)
        binding.add_symbol(full_name, 1)  # Numba links a copy of its own, which never runs.
        return builder.ptrtoint(known or ir.GlobalVariable(builder.module, ir.IntType(8), full_name), WORD)

    return types.int64(name), emit


@primitive
def text(_: Any, literal: Any) -> Any:
    return types.int64(literal), lambda c, b, *_: b.ptrtoint(
        c.insert_const_string(b.module, literal.literal_value), WORD
    )


@primitive
def invoke(_: Any, function: Any, first: Any, second: Any) -> Any:
    """Call a unit, or any C function of at most two words, by its address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
        return builder.call(target, [_as_word(builder, argument) for argument in args[1:]])

    return types.int64(types.int64, first, second), emit


@primitive
def struct_of(_: Any, fields: Any) -> Any:
    """The address of a tuple of words, put on the stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, args[0]), WORD)

    return types.int64(types.UniTuple(types.int64, len(fields))), emit


def _atomic(operation: str) -> Any:
    @primitive
    def update(_: Any, at: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, builder.inttoptr(args[0], WORD.as_pointer()), args[1], "acq_rel")

        return types.int64(types.int64, types.int64), emit

    return update


fetch_add, exchange = _atomic("add"), _atomic("xchg")


@primitive
def peek(_: Any, at: Any) -> Any:
    """Read a word that other threads write."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@primitive
def publish(_: Any, at: Any, value: Any) -> Any:
    """Write a word that other threads read, after all earlier writes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[1], builder.inttoptr(args[0], WORD.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), emit


@primitive
def pause(_: Any) -> Any:
    """What a spinning loop owes its core."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if has("sse2"):
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@primitive
def prefetch(_: Any, at: Any, step: Any, lines: Any) -> Any:
    """Start reading some lines, `step` bytes apart, into the cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for line in range(lines.literal_value):
            place = builder.inttoptr(builder.add(args[0], builder.mul(args[1], WORD(line))), ir.IntType(8).as_pointer())
            call = call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), place, INT(0), INT(3), INT(1))
            call.attributes.add("convergent")  # Keeps LLVM from unrolling the loop, which would spill its sums.

    return types.void(types.int64, types.int64, lines), emit


@inline
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
