"""A vector type for Numba: rows of 32 lanes that live in registers. LLVM splits it to the host's width.

Operators work lane by lane, on float32, uint32 or masks. A number or a single row broadcasts over the rows.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from jaxllm.ops.cpu.kernels.memory import INT, call_llvm, primitive
from jaxllm.weights.tiled import LANES

Vector = Any
FLOATS, WORDS, MASK = (ir.VectorType(element, LANES) for element in (ir.FloatType(), INT, ir.IntType(1)))
ROW = {types.float32: FLOATS, types.uint32: WORDS, types.boolean: MASK}
FMA = ["contract"]


class VectorType(types.Type):
    def __init__(self, dtype: Any, rows: int = 1) -> None:
        self.dtype, self.rows = dtype, rows
        super().__init__(f"{dtype}x{rows}x{LANES}")


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.ArrayType(ROW[vector.dtype], vector.rows))


def join(builder: Any, rows: list[Any]) -> Any:
    vector = ir.ArrayType(rows[0].type, len(rows))(None)
    for index, row in enumerate(rows):
        vector = builder.insert_value(vector, row, index)
    return vector


def rows_of(builder: Any, vector: Any) -> list[Any]:
    return [builder.extract_value(vector, index) for index in range(vector.type.count)]


def splat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, INT(0))
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def lanewise(function: Any, emit: Callable[..., Any], result: Any = None) -> Any:
    """Teach Numba `function` on vectors, from the instructions for one row. The last vector sets the numbers' type."""

    def dtype_of(arguments: Any) -> Any:
        dtypes = [a.dtype for a in arguments if isinstance(a, VectorType)]
        return types.float32 if function is where and dtypes[-1] == types.boolean else dtypes[-1]

    def typer(a: Any, b: Any = None, c: Any = None) -> Any:
        if vectors := [x for x in (a, b, c) if isinstance(x, VectorType)]:
            return VectorType(result or dtype_of(vectors), max(vector.rows for vector in vectors))

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count, dtype = signature.return_type.rows, dtype_of(signature.args)

        def rows(value: Any, kind: Any) -> list[Any]:
            if isinstance(kind, VectorType):
                return rows_of(builder, value) * (count // kind.rows)
            return [splat(builder, context.cast(builder, value, kind, dtype))] * count

        return join(builder, [emit(builder, *row) for row in zip(*map(rows, args, signature.args), strict=True)])

    type_callable(function)(lambda _: typer)
    lower_builtin(function, VectorType, types.VarArg(types.Any))(lower)
    lower_builtin(function, types.Number, VectorType)(lower)
    return function


def _named(emit: Callable[..., Any], result: Any = None) -> Any:
    return lanewise(lambda *_: None, emit, result)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda b, x, y: getattr(b, f"f{name}")(x, y, flags=FMA) if x.type == FLOATS else getattr(b, name)(x, y)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda b, x, y: (b.fcmp_ordered if x.type == FLOATS else b.icmp_signed)(sign, x, y)


for _name in ("add", "sub", "mul"):
    lanewise(getattr(operator, _name), _arithmetic(_name))
    lanewise(getattr(operator, f"i{_name}"), _arithmetic(_name))
for _name, _method in {
    "truediv": "fdiv",
    "and_": "and_",
    "or_": "or_",
    "xor": "xor",
    "lshift": "shl",
    "rshift": "lshr",
}.items():
    lanewise(getattr(operator, _name), getattr(ir.IRBuilder, _method))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    lanewise(getattr(operator, _name), _comparison(_sign), types.boolean)
lanewise(operator.neg, ir.IRBuilder.fneg)
lanewise(abs, lambda b, x: call_llvm(b, "llvm.fabs.v32f32", FLOATS, x))

where = _named(ir.IRBuilder.select)
# Both give their second argument if either is NaN.
maximum = _named(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = _named(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
rounded = _named(lambda b, x: call_llvm(b, "llvm.rint.v32f32", FLOATS, x))
to_float = _named(lambda b, x: b.sitofp(x, FLOATS), types.float32)
to_int = _named(lambda b, x: b.fptosi(x, WORDS), types.uint32)
as_float = _named(lambda b, x: b.bitcast(x, FLOATS), types.float32)
as_bits = _named(lambda b, x: b.bitcast(x, WORDS), types.uint32)


@primitive
def full(_: Any, value: Any, rows: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return join(builder, [splat(builder, args[0])] * rows.literal_value)

    return VectorType(types.float32, rows.literal_value)(types.float32, rows), emit


@primitive
def lane_numbers(_: Any) -> Any:
    return VectorType(types.uint32)(), lambda c, builder, *_: join(builder, [WORDS(list(range(LANES)))])


def _reduction(combine: Callable[..., Any]) -> Any:
    @primitive
    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            (row,) = rows_of(builder, args[0])
            while (half := row.type.count // 2) > 0:
                lanes = (ir.VectorType(INT, half)(list(range(first, first + half))) for first in (0, half))
                row = combine(builder, *(builder.shuffle_vector(row, row, picked) for picked in lanes))
            return builder.extract_element(row, INT(0))

        return types.float32(vector), emit

    return reduce


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@primitive
def mask_bits(_: Any, mask: Any) -> Any:
    """Bit i is lane i."""
    return types.int64(mask), lambda c, b, _, args: b.zext(b.bitcast(rows_of(b, args[0])[0], INT), ir.IntType(64))


def _bit_count(name: str, *flags: Any) -> Any:
    @primitive
    def count(_: Any, bits: Any) -> Any:
        return types.int64(types.int64), lambda c, b, _, args: call_llvm(b, name, args[0].type, args[0], *flags)

    return count


count_ones, lowest_one = _bit_count("llvm.ctpop.i64"), _bit_count("llvm.cttz.i64", ir.IntType(1)(0))
