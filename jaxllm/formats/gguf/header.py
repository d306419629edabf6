"""A GGUF file's metadata and table of tensors. The `gguf` package's reader takes seconds over a large vocabulary."""

import math
import mmap
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from jaxtyping import UInt8

NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
MAX_ITEMS = 2**22  # Of all the arrays together. The largest vocabularies take a third of this.
MAX_ENTRIES = 2**16
MAX_HEADER_BYTES = 2**28
REQUIRED: Any = object()


@dataclass(frozen=True)
class Tensor:
    path: Path
    kind: GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // values * size

    def part(self, start: int, count: int) -> "Tensor":
        """A range of the first axis."""
        skipped = replace(self, shape=(start, *self.shape[1:]))
        return replace(self, shape=(count, *self.shape[1:]), offset=self.offset + skipped.nbytes)

    def map(self) -> UInt8[np.ndarray, " bytes"]:
        """A mapping of its own, whose pages leave the process as soon as the array is dropped."""
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, self.nbytes))


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self._find(key, default)
        if value is default or (type(value) is kind and (kind is not float or math.isfinite(value))):
            return value
        if kind is float and type(value) is int:
            return float(value)
        raise ValueError(f"{key} should be one {kind.__name__}, not {value!r:.40}; get a fresh copy")

    def items(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        values = self._find(key, default)
        allowed = (float, int) if kind is float else (kind,)
        if values is default or (isinstance(values, list) and all(type(item) in allowed for item in values[:1])):
            return values
        raise ValueError(f"{key} should be a list of {kind.__name__}, not {values!r:.40}; get a fresh copy")

    def _find(self, key: str, default: Any) -> Any:
        if key not in self.metadata and default is REQUIRED:
            raise ValueError(f"the metadata lacks {key}; convert the model again")
        return self.metadata.get(key, default)


def read_header(path: Path) -> Header:
    """Any part of a split model gives the whole."""
    header = _read_part(path)
    if (count := header.get("split.count", int, 1)) <= 1:
        return header
    name = re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}\.gguf", path.name)
    if not name:
        raise ValueError(f"it is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    parts = []
    for number in range(1, count + 1):
        part = path.with_name(f"{name[1]}-{number:05}-of-{count:05}.gguf")
        if not part.is_file():
            raise FileNotFoundError(f"{part} is missing; put all {count} parts of the model in one folder")
        try:
            parts.append(_read_part(part))
        except ValueError as error:
            raise ValueError(f"in its part {part.name}, {error}") from None
    return Header(parts[0].metadata, {name: tensor for part in parts for name, tensor in part.tensors.items()})


def _read_part(path: Path) -> Header:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file; if it is a Git LFS pointer or a web page, fetch the file itself")
        size = path.stat().st_size
        with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            cursor = _Cursor(data, 4)
            try:
                header = cursor.header(path)
            except (struct.error, OverflowError):
                problem = f"cut short, damaged or over {MAX_HEADER_BYTES >> 20} MiB"
                raise ValueError(f"its header is {problem}; get a fresh copy") from None
    alignment = header.get("general.alignment", int, 32)
    if alignment <= 0 or alignment & (alignment - 1):
        raise ValueError(f"general.alignment is {alignment}, not a power of two; get a fresh copy")
    start = cursor.at + -cursor.at % alignment
    tensors, end = {}, start
    for name, tensor in sorted(header.tensors.items(), key=lambda item: item[1].offset):
        if start + tensor.offset < end or tensor.offset % alignment:
            raise ValueError(f"the tensor {name!r:.80} is misplaced; get a fresh copy")
        tensors[name] = replace(tensor, offset=start + tensor.offset)
        end = start + tensor.offset + tensor.nbytes
    if tensors and end > size:
        raise ValueError(f"it is cut short, with {size:,} of {end:,} bytes; get a fresh copy")
    return Header(header.metadata, tensors)


class _Cursor:
    """Reading past the end raises `struct.error`."""

    def __init__(self, data: mmap.mmap, at: int) -> None:
        self.data, self.at, self.items_left = data, at, MAX_ITEMS

    def header(self, path: Path) -> Header:
        if (version := self.number("I")) not in (2, 3):
            raise ValueError(f"its GGUF version is {version}, not a little-endian 2 or 3; convert the model again")
        tensor_count, key_count = self.count(MAX_ENTRIES), self.count(MAX_ENTRIES)
        metadata = {self.string(): self.value() for _ in range(key_count)}
        tensors = {self.string(): self.tensor(path) for _ in range(tensor_count)}
        if (len(metadata), len(tensors)) != (key_count, tensor_count):
            raise ValueError("its header gives one name twice; get a fresh copy")
        return Header(metadata, tensors)

    def tensor(self, path: Path) -> Tensor:
        shape = self.numbers("Q", self.count(4, "I"))[::-1]
        if (code := self.number("I")) not in GGML_QUANT_SIZES:
            raise ValueError(f"it has a tensor of the unknown type {code}; use a Q4_K_M or Q8_0 file")
        kind = GGMLQuantizationType(code)
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"it has a tensor of the impossible shape {shape}; get a fresh copy")
        return Tensor(path, kind, shape, self.number("Q"))

    def value(self) -> Any:
        if (kind := self.number("I")) != ARRAY:
            return self.values(kind, 1)[0]
        kind, count = self.number("I"), self.count(self.items_left)
        self.items_left -= count
        return self.values(kind, count)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind not in NUMBERS:  # Arrays of arrays too, which llama.cpp neither writes nor reads.
            raise ValueError(f"its metadata has a value of the unsupported type {kind}; get a fresh copy")
        return list(self.numbers(NUMBERS[kind], count))

    def string(self) -> str:
        start = self.at + 8
        self.at = start + struct.unpack_from("<Q", self.data, self.at)[0]
        if self.at > len(self.data):
            raise struct.error
        return self.data[start : self.at].decode(errors="replace")

    def count(self, limit: int, code: str = "Q") -> int:
        if (count := self.number(code)) > limit:
            raise ValueError(f"its header has a count of {count:,} where {limit:,} is the most; get a fresh copy")
        return count

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self.data, self.at)
        self.at += count * struct.calcsize(f"<{code}")
        return values
