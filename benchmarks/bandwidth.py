"""How fast this machine's cores can read memory, which bounds the speed of decoding."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.engines import THREADS
from jaxllm.ops.cpu.pages import HugePages


@numba.njit(nogil=True)
def read(streams):
    """LLVM turns this into the widest vector loads. Several streams keep more of them in flight than one."""
    a, b, c, d = streams[0], streams[1], streams[2], streams[3]
    total = np.uint64(0)
    for i in range(len(a)):
        total ^= a[i] ^ b[i] ^ c[i] ^ d[i]
    return total


class Bandwidth:
    def __init__(self):
        threads = max(THREADS)
        words = max(2**30 // threads, 2**26) // 32 + 136  # Far more than the caches hold, and streams out of step.
        self.shares = HugePages().zeros((threads, 4, words), np.uint64)
        self.shares[...] = 1
        self.pool = ThreadPoolExecutor(threads)

    def measure(self):
        """Bytes per second, in the best of a few passes."""
        seconds = []
        for _ in range(6):
            start = time.perf_counter()
            list(self.pool.map(read, self.shares))
            seconds.append(time.perf_counter() - start)
        return self.shares.nbytes / min(seconds)
