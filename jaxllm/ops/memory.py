"""On a CPU: arrays whose memory the system supplies only where they are written, and takes back on request."""

import ctypes
import functools
import mmap

import jax
from jaxtyping import Array

from jaxllm.backend import Backend
from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.structs import RESERVE

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def is_lazy(backend: Backend) -> bool:
    """Whether the cache can come from `reserve`. Only the CPU kernels never read what was not written."""
    return backend.attend.name == "numba"


def reserve(shape: tuple[int, ...], dtype: str) -> Array:
    """An array of undefined values. XLA would fill one of its own, and cannot donate one that NumPy made."""
    array = _untouched(shape, dtype)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # Otherwise the first token may take 2 MB in each array.
        _advise(array, 0, len(array), mmap.MADV_NOHUGEPAGE)
    return array


def give_back(array: Array, first: int, end: int) -> None:
    """Free the memory of these rows, in each device's part of the array. They become zeros, or stay as they are."""
    if next(iter(array.devices())).platform == "cpu":
        _advise(array, first, end, mmap.MADV_DONTNEED)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _untouched(shape: tuple[int, ...], dtype: str) -> Array:
    outputs = {"out": jax.ShapeDtypeStruct(shape, dtype)}
    return bridge.call("reserve", native.link("handler.nothing"), RESERVE, {}, {}, outputs)["out"]


def _advise(array: Array, first: int, end: int, advice: int) -> None:
    array.block_until_ready()
    for shard in array.addressable_shards:
        own = range(len(array))[shard.index[0]]
        address, row_bytes = shard.data.unsafe_buffer_pointer(), shard.data.nbytes // len(own)
        start, stop = (address + (row - own.start) * row_bytes for row in (max(first, own.start), min(end, own.stop)))
        start += -start % mmap.PAGESIZE
        stop -= stop % mmap.PAGESIZE
        if start < stop:
            _madvise(start, stop - start, advice)
