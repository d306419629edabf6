"""Calls a kernel from inside a jitted program, through XLA's foreign function interface."""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxllm.host import cores
from jaxllm.ops.cpu import host, native
from jaxllm.ops.cpu.structs import BOARD, COUNT, COUNTED, SEAT, Struct

THREADS = cores()

Shaped = tuple[Any, tuple[int, ...]]  # An array, or None where it is optional, and the shape that it must have.


def call(
    name: str,
    main: int,
    struct: Struct,
    scalars: Mapping[str, Any],
    inputs: Mapping[str, Shaped],
    outputs: Mapping[str, tuple[int, ...] | jax.ShapeDtypeStruct],
    updated: tuple[str, ...] = (),
) -> dict[str, Array]:
    """Run `main` on a struct of these fields. It gives the outputs, scratch space among them, and the updated inputs.

    A kernel trusts its struct, so every type and shape is checked here. `name` must tell this `main` from all others.
    """
    arrays = {field: array for field, (array, _) in inputs.items() if array is not None}
    for field, array in arrays.items():
        dtype, shape = struct.fields[field][:-1], inputs[field][1]
        if array.shape != shape or dtype not in ("void", array.dtype.name):
            raise ValueError(f"{field} must be {dtype} {list(shape)}; got {array.dtype} {list(array.shape)}")
    results = {
        field: jax.ShapeDtypeStruct(arrays[field].shape, arrays[field].dtype) for field in updated if field in arrays
    }
    aliases = {list(arrays).index(field): index for index, field in enumerate(results)}
    for field, shape in outputs.items():  # A field of type void needs its type given too.
        results[field] = jax.ShapeDtypeStruct(shape, struct.fields[field][:-1]) if isinstance(shape, tuple) else shape
    image = np.zeros(1, struct.dtype)
    for field, value in {"threads": THREADS, **scalars}.items():
        image[field] = value
    words = image.view(np.int64)
    plan = np.array([len(words), *words, *(struct.offset(field) // 8 for field in (*arrays, *results))], np.int64)
    target = jax.ffi.ffi_call(
        _registered(name, main), list(results.values()), vmap_method="sequential", input_output_aliases=aliases
    )
    return dict(zip(results, target(*arrays.values(), plan=plan), strict=True))


def self_check() -> None:
    """Raise unless XLA's structs are the ones declared, which the handler checks, and its threads take work."""
    if host.TRIPLE.startswith("x86") and not host.has("f16c"):
        raise RuntimeError("this processor has no F16C instructions")
    main = native.link("threads.count", parallel=parallel(), task=native.link("threads.number"))
    counted = jax.jit(lambda: call("count", main, COUNT, {}, {}, {"out": (COUNTED,)})["out"]).lower().compile()()
    if not np.array_equal(counted, np.arange(COUNTED)):
        raise RuntimeError("a kernel's result was wrong")


@functools.cache
def parallel() -> int:
    """The address of the function that spreads a kernel's tasks over XLA's threads."""
    calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.CDLL(None)))
    # Never freed: a helper may still look at it while Python exits.
    memory = calloc(1, BOARD.size + THREADS * SEAT.size + 128)
    board = memory + -memory % 128
    return native.link("threads.share", board=board, helper=native.link("threads.helper", board=board))


@functools.cache
def _registered(name: str, main: int) -> str:
    target = f"jaxllm_{name}"
    handler = ctypes.cast(native.link("handler.handler", main=main), ctypes.CFUNCTYPE(None))
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target
