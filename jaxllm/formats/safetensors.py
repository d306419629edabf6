"""Safetensors files, one tensor at a time."""

import json
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxllm.formats.checkpoint import FLOATS, watch
from jaxllm.formats.fields import Fields, is_inside, read_json

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
TYPES = FLOATS | {"I64": np.dtype("int64"), "U8": np.dtype("uint8")}


@dataclass(frozen=True)
class Stored:
    path: Path
    offset: int
    shape: tuple[int, ...]
    type: str
    unchanged: Callable[[], None]

    def map(self) -> np.ndarray:
        """A mapping of this tensor alone, so that its pages leave memory when the array is dropped."""
        self.unchanged()
        return np.asarray(np.memmap(self.path, TYPES[self.type], "r", self.offset, self.shape))


def weights_entry(hf_config: dict[str, Any], files: Container[str]) -> str:
    """The one file of weights, or the index of several. As in transformers, a single file wins over an index."""
    fields = Fields(hf_config)
    if not fields.has("transformers_weights"):
        return INDEX if INDEX in files and SINGLE not in files else SINGLE
    name = fields["transformers_weights"]
    if not is_inside(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
        fields.refuse("transformers_weights", "a safetensors file or index inside its folder")
    return name


def weight_files(folder: Path, entry: str) -> list[str]:
    """The names of the safetensors files that `weights_entry` stands for."""
    if entry.endswith(".safetensors"):
        return [entry]
    names = Fields(read_json(folder / entry)).section("weight_map").values()
    for name in names:
        if not is_inside(name):
            raise ValueError(f"{folder / entry} names the shard {name!r:.80}, which is not a file inside its folder.")
    return sorted(set(names))


def read_header(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise FileNotFoundError(f"{str(path)!r} is missing. jaxllm reads safetensors weights and never a pickle.")
    unchanged = watch(path)
    try:
        with safe_open(path, "numpy"):  # Checks every size and offset, but does not tell them.
            pass
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged ({str(error)!r:.200}). Download it again.") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    # The library's parser also takes a list for an entry, and an object for its type. The format has neither.
    if not all(isinstance(entry, dict) and isinstance(entry["dtype"], str) for entry in header.values()):
        raise ValueError(f"{path} has a malformed header. Download it again.")
    return {
        name: Stored(path, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"], unchanged)
        for name, entry in header.items()
    }


def write_file(
    path: Path, layout: dict[str, tuple[tuple[int, ...], np.dtype]], tensors: Iterable[Iterable[np.ndarray]]
) -> None:
    """Write `tensors` as they come, in blocks of rows and in `layout`'s order. The library would hold them all."""
    types, end = {dtype: name for name, dtype in TYPES.items()}, 0
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    for name, (shape, dtype) in layout.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": types[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for blocks, (_, dtype) in zip(tensors, layout.values(), strict=True):
            file.writelines(np.ascontiguousarray(block, dtype).view(np.uint8).data for block in blocks)
