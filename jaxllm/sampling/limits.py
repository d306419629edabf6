"""Reads a setting that is absent, one value or one per row, and holds each value to its limits."""

import numbers
import reprlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from kernels_pallas.scores import LARGEST


@dataclass(frozen=True)
class Limits:
    dtype: type
    low: float
    high: float
    text: str
    default: float = 0

    def check(self, name: str, value: Any, row: int | None = None) -> Any:
        """Gives `value` back. Of a tracer only the type is known, so only that is checked."""
        if isinstance(value, np.generic | np.ndarray | jax.Array) and not isinstance(value, Tracer):
            value = value.tolist()
        if not self._admits(value):
            where = "" if row is None else f" in row {row}"
            raise ValueError(f"{name} is {reprlib.repr(value)}{where}, but must be {self.text}")
        return value

    def _admits(self, value: Any) -> bool:
        if isinstance(value, Tracer):
            return self.dtype is np.float32 or np.dtype(value.dtype).kind in "iu" or value.dtype == self.dtype
        if isinstance(value, bool):
            return self.dtype is np.bool_
        kind = numbers.Real if self.dtype is np.float32 else numbers.Integral
        return isinstance(value, kind) and self.low <= value <= self.high  # pyright: ignore[reportOperatorIssue]


_ABOVE_ZERO = 5e-324
_COUNT = Limits(np.int32, 0, 2**31 - 1, "an integer in [0, 2**31)")
_PENALTY = Limits(np.float32, -LARGEST, LARGEST, "a number in (-inf, inf)")

SETTINGS = {
    "temperature": Limits(np.float32, 0, LARGEST, "a number in [0, inf)"),
    "top_k": _COUNT,
    "top_p": Limits(np.float32, _ABOVE_ZERO, 1, "a number in (0, 1]", default=1),
    "min_p": Limits(np.float32, 0, 1, "a number in [0, 1]"),
    "repetition_penalty": Limits(np.float32, _ABOVE_ZERO, LARGEST, "a number in (0, inf)", default=1),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "min_new_tokens": _COUNT,
    "penalize_prompt": Limits(np.bool_, 0, 1, "True or False"),
}
SEED = Limits(np.uint64, 0, 2**64 - 1, "an integer in [0, 2**64)")
BIAS = Limits(np.float32, -np.inf, LARGEST, "a number in [-inf, inf)")


def id_limits(vocab: int | None) -> Limits:
    return _COUNT if vocab is None else Limits(np.int32, 0, vocab - 1, f"an integer in [0, {vocab})")


def is_traced(value: Any) -> bool:
    """Whether `value` is a tracer or a list with one in it."""
    return any(map(is_traced, value)) if isinstance(value, list | tuple) else isinstance(value, Tracer)


def listed(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, Tracer):
        value = value.tolist()
    several = value.ndim > 0 if isinstance(value, Tracer) else isinstance(value, list | tuple | range)
    return list(value) if several else [value]  # pyright: ignore[reportArgumentType]


def check_count(name: str, shape: tuple[int, ...], batch: int) -> None:
    if shape not in ((), (1,), (batch,)):
        count = " x ".join(map(str, shape))
        raise ValueError(f"{name} has {count} values for a batch of {batch}; give one value, or one per row")


def per_row(name: str, value: Any, batch: int) -> list[Any]:
    values = listed(value)
    check_count(name, (len(values),), batch)
    return values * batch if len(values) == 1 else values
