"""What the engine needs to know of the machine that it runs on."""

from dataclasses import dataclass, field
from typing import Any

import jax

from jaxllm.backend import Backend
from jaxllm.ops import gpu


@dataclass(frozen=True)
class Tuning:
    max_batch: int  # The default.
    step_tokens: int  # The most that one step computes.
    # How much longer an operation of attention takes than one of a matrix product. It is float32 on a CPU.
    attention_slowdown: float
    burst_bytes: int  # A burst reads so much of the weights, which takes some tens of milliseconds.
    runs_ahead: bool  # An accelerator would idle while the host reads a burst. A CPU has no core to spare for that.
    first_pool_pages: int  # Where the pool has to grow, and each of its sizes compiles.
    row_factor: int = 2  # Between one number of sequences that is compiled and the next.
    token_sizes: tuple[int, ...] = (32, 128, 256, 512, 1024, 2048)  # The same for tokens. Later ones double.
    compiler_options: dict[str, Any] = field(default_factory=dict)


def tuning(backend: Backend) -> Tuning:
    platform = backend.mesh.devices.flat[0].platform if backend.mesh else jax.default_backend()
    if platform == "cpu":
        # The kernels skip padding, so a few sizes serve all batches.
        sizes = {"row_factor": 4, "token_sizes": (64, 512)} if backend.linear.name == "numba" else {}
        return Tuning(
            16, 512, attention_slowdown=4, burst_bytes=3 << 30, runs_ahead=False, first_pool_pages=64, **sizes
        )
    return Tuning(
        max_batch=64,
        step_tokens=2048,
        attention_slowdown=1,
        burst_bytes=96 << 30,
        runs_ahead=backend.mesh is None,
        first_pool_pages=1024,
        compiler_options=gpu.COMPILER_OPTIONS if platform == "gpu" else {},
    )
