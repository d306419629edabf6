"""Values from a checkpoint's JSON files, each checked for its type and its limits as it is taken."""

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

MAX_TEXT_BYTES = 100_000_000
MAX_SIZE = 2**30
MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096
MAX_EXPERTS = 4096


def _readable(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Download or copy the model again.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES:,} bytes for a text file. Fetch it again.")
    return path


def read_text(path: Path) -> str:
    try:
        return _readable(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is cut short or is not UTF-8. Repair it, or fetch it again.") from None


def read_bytes(path: Path) -> bytes:
    return _readable(path).read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    stored = read_bytes(path)
    try:
        values = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object. Repair it, or fetch it again.")
    return values


def is_inside(name: Any) -> bool:
    """Whether a file name stays inside its folder. Links are let be: the hub's cache is made of them."""
    if not isinstance(name, str) or not name.isprintable() or {"\\", ":"} & set(name) or len(name) > 255:
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


class Fields(dict[str, Any]):
    """A JSON object. A `fallback` stands in for a key that is absent or null."""

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise ValueError(f"The model's {key} is {reprlib.repr(self.get(key))}, but jaxllm needs {wanted}.")

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def size(self, key: str, fallback: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        value = self[key] if self.has(key) else fallback
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            self.refuse(key, f"a whole number from {low} to {high:,}")
        return value

    def number(self, key: str, fallback: float | None = None, low: float = 1e-30) -> float:
        value = self[key] if self.has(key) else fallback
        if not _is_number(value, low):
            self.refuse(key, f"a number from {low:g} to 1e+30")
        return float(value)  # pyright: ignore[reportArgumentType]

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != count or not all(_is_number(v, 1e-30) for v in values):
            self.refuse(key, f"a list of {count} positive numbers")
        return values

    def ids(self, key: str) -> tuple[int, ...]:
        """None, one or several whole numbers."""
        values = self[key] if self.has(key) else []
        values = values if isinstance(values, list) else [values]
        if not all(type(value) is int for value in values):
            self.refuse(key, "a whole number or a list of them")
        return tuple(values)

    def flag(self, key: str, fallback: bool = False) -> bool:
        value = self[key] if self.has(key) else fallback
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, options: Mapping[str, T]) -> T:
        if not isinstance(self.get(key), str) or self[key] not in options:
            self.refuse(key, f"one of {', '.join(options)}")
        return options[self[key]]

    def section(self, key: str) -> "Fields":
        if self.has(key) and not isinstance(self[key], dict):
            self.refuse(key, "a JSON object")
        return Fields(self.get(key) or {})

    def forbid(self, *keys: str) -> None:
        """Refuse settings that change the result in a way that the decoder cannot follow."""
        for key in keys:
            if self.get(key):
                self.refuse(key, "a model without that setting")


def _is_number(value: Any, low: float) -> bool:
    return type(value) in (int, float) and low <= value <= 1e30
