"""Programs that run at the CPU's limits. Each comes with the bytes that it reads or the operations that it does."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.linear import FLOAT_ROWS
from jaxllm.ops.cpu.pages import HugePages
from jaxllm.ops.cpu.structs import PEAK
from jaxllm.weights.tiled import LANES

Work = tuple[Callable[[], Any], int]


def reading(size: int) -> list[Work]:
    """One program for each number of streams that a thread follows, since machines differ in which is best."""
    tasks = 8 * bridge.THREADS
    data = HugePages().zeros((size // 4,), np.uint32)
    data[:] = 1  # Untouched pages would all be one page.
    placed, steps = jax.device_put(data, may_alias=True), {n: len(data) // (tasks * n * LANES) for n in (1, 2, 4)}
    return [(_program(("peaks.read", n), placed, tasks, steps[n]), 4 * steps[n] * tasks * n * LANES) for n in steps]


def multiplying(form: str) -> Work:
    tasks, products = 8 * bridge.THREADS, {"bfloat16": 2, "int8": 32}.get(form, 1)
    steps = 2**17 // (8 if form == "int8" else 1)
    program = _program(("peaks.multiply", form, FLOAT_ROWS), np.zeros(16 * LANES, np.uint32), tasks, steps)
    return program, 2 * tasks * steps * FLOAT_ROWS * LANES * products


def _program(unit: tuple[Any, ...], data: Any, tasks: int, steps: int) -> Callable[[], Any]:
    main = native.link("peaks.main", parallel=bridge.parallel(), task=native.link(*unit))
    name = "_".join(map(str, unit))
    scalars, outputs = {"tasks": tasks, "steps": steps}, {"out": (tasks * FLOAT_ROWS * LANES,)}
    run = jax.jit(lambda data: bridge.call(name, main, PEAK, scalars, {"data": (data, data.shape)}, outputs))
    return lambda: run(data)
