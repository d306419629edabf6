"""Memory for weights. Streaming from huge pages misses the TLB far less often."""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np

SLAB = 256 << 20
ALIGNMENT = 64  # JAX uses an array that is aligned to this without a copy.


class HugePages:
    """Hands out arrays from large mappings, each freed with its last array. Untouched pages cost nothing."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            if size > len(self._free):
                self._free = np.frombuffer(_slab(max(size, SLAB)), np.uint8)
            taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return taken.view(dtype).reshape(shape)


def _slab(size: int) -> mmap.mmap:
    slab = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only some systems have huge pages.
        slab.madvise(mmap.MADV_HUGEPAGE)
    return slab
