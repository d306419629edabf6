"""Measures what the machine can do at best, so that speeds can be given as shares of it."""

import functools
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxllm.backend import Backend
from jaxllm.layers import matmul
from jaxllm.ops.cpu import peaks
from jaxllm.ops.cpu.structs import FORMS

READ_BYTES = 1 << 30  # Far more than any cache holds.


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    operations_per_second: dict[str, float]  # By the type of the products. A multiply and an add are two.


def measure(backend: Backend) -> Ceilings:
    return gauge(backend)()


def gauge(backend: Backend) -> Callable[[], Ceilings]:
    """A function that measures anew at each call, for machines whose speed drifts."""
    devices = backend.mesh.size if backend.mesh and jax.default_backend() != "cpu" else 1
    if backend.linear.name == "numba":
        reading, multiplying = peaks.reading(READ_BYTES), {form: peaks.multiplying(form) for form in FORMS}
    else:
        data = jnp.ones(READ_BYTES // 4, jnp.float32)
        reading = [(functools.partial(jax.jit(jnp.sum), data), READ_BYTES)]
        multiplying = {form: _product("float16" if form == "int8" else form) for form in FORMS}  # XLA dequantises.
    return lambda: Ceilings(
        devices * max(_rate(*work) for work in reading),
        {form: devices * _rate(*work) for form, work in multiplying.items()},
    )


def _product(dtype: str) -> peaks.Work:
    size = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size), dtype)
    return functools.partial(jax.jit(matmul), matrix, matrix), 2 * size**3


def _rate(program: Callable[[], object], amount: int) -> float:
    return amount / min(timeit.repeat(lambda: jax.block_until_ready(program()), number=1, repeat=6))
