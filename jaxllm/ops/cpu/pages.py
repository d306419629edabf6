"""Memory for weights. Streaming from huge pages misses the TLB far less often."""

import contextlib
import math
import mmap
import threading
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import psutil

SLAB = 256 << 20
STRIDE = 16 << 20  # What `prepared` touches before it looks whether to stop.
ALIGNMENT = 64  # JAX uses an array that is aligned to this without a copy.

_offers: list[Callable[[], np.ndarray]] = []


class HugePages:
    """Hands out arrays from large mappings, each freed with its last array. Untouched pages cost nothing."""

    def __init__(self) -> None:
        self._free = _offers.pop()() if _offers else np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        with self._lock:
            if size > len(self._free):
                self._free = np.frombuffer(_slab(max(size, SLAB)), np.uint8)
            taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return taken.view(dtype).reshape(shape)


@contextlib.contextmanager
def prepared(size: int) -> Generator[None, None, None]:
    """A thread touches up to `size` bytes, until the next `HugePages` takes them over.

    On a virtual machine, the first touch of a page can cost several times as much as filling it with weights.
    """
    size = size if 0 < size < psutil.virtual_memory().available else 0
    slab, wanted = _slab(max(size, SLAB)), threading.Event()
    memory = np.frombuffer(slab, np.uint8)

    def touch() -> None:
        for start in range(0, size, STRIDE):
            if not wanted.is_set():
                memory[start : min(start + STRIDE, size)] = 0

    def take() -> np.ndarray:
        wanted.set()
        thread.join()
        _advise(slab, "MADV_FREE")  # If `size` was too much, the system may take back what is not written again.
        return memory

    (thread := threading.Thread(target=touch)).start()
    _offers.append(take)
    try:
        yield
    finally:
        wanted.set()
        _offers.clear()


def _slab(size: int) -> mmap.mmap:
    slab = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    _advise(slab, "MADV_HUGEPAGE")
    return slab


def _advise(slab: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Only some kernels take it.
        slab.madvise(getattr(mmap, advice))
