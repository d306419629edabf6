"""Tables that stay in their files for as long as a model runs."""

import math
import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int


class MappedFile:
    """It stays open, so it may be renamed, replaced or removed. Only the pages that are read enter memory."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._read_stamp()
        self._mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._mapping.madvise(mmap.MADV_RANDOM)  # Reading ahead would fetch megabytes for each row.

    def rows(self, offset: int, shape: tuple[int, ...], dtype: Any) -> "MappedRows":
        return MappedRows(self, offset, np.frombuffer(self._mapping, dtype, math.prod(shape), offset).reshape(shape))

    def check(self) -> None:
        if self._read_stamp() != self._stamp:  # Reading past a new end would kill the process.
            raise ValueError(f"{self._path} was changed in place while the model was using it. Load the model again.")

    def identity(self) -> bytes:
        return repr((os.fstat(self._descriptor).st_ino, self._stamp)).encode()

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class MappedRows:
    file: MappedFile
    offset: int
    array: np.ndarray

    def __getitem__(self, rows: Int[np.ndarray, " count"]) -> np.ndarray:
        self.file.check()
        return self.array[rows]

    def identity(self) -> bytes:
        return self.file.identity() + repr((self.offset, self.array.shape)).encode()


class JoinedRows:
    """Several shards, one after the other."""

    def __init__(self, shards: Sequence[MappedRows]) -> None:
        self._shards = shards
        self._starts = np.cumsum([0, *(len(shard.array) for shard in shards)])

    def __getitem__(self, rows: Int[np.ndarray, " count"]) -> np.ndarray:
        shard_of_row = np.searchsorted(self._starts, rows, side="right") - 1
        found = np.empty((len(rows), *self._shards[0].array.shape[1:]), self._shards[0].array.dtype)
        for shard in np.unique(shard_of_row):
            own = shard_of_row == shard
            found[own] = self._shards[shard][rows[own] - self._starts[shard]]
        return found

    def identity(self) -> bytes:
        return b"".join(shard.identity() for shard in self._shards)
