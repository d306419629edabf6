"""Picks each op's back end. "auto" falls back to XLA with a warning, and a named one raises."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxllm.backend import Backend, Choice, Implementation
from jaxllm.config import Config
from jaxllm.ops import gpu_check, sample
from jaxllm.ops.cpu import bridge
from jaxllm.weights.nodes import Linear

NAMES = ("auto", "xla", "numba", "pallas")
HOPPER = "9.0"  # The compute capability of an H100 and an H200.


def choose_backend(name: str, config: Config, mesh: Mesh | None = None, linears: tuple[Linear, ...] = ()) -> Backend:
    """`linears` are the model's declared matrices, on whose sizes the GPU kernels are checked."""
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}, but must be one of {', '.join(NAMES)}")
    device = mesh.devices.flat[0] if mesh else jax.local_devices()[0]
    tuned: Implementation = "numba" if device.platform == "cpu" else "pallas"

    def refused(obstacle: str) -> Choice:
        if name not in ("auto", "xla"):
            raise ValueError(f'backend="{name}" cannot run here: {obstacle}; use backend="auto"')
        return Choice("xla", obstacle)

    def checked(check: Callable[..., None], *arguments: Any) -> Choice:
        if not (error := _failure(check, *arguments)):
            return Choice(tuned, f"the kernel for a {device.platform} passed its check")
        choice = refused(f"the {tuned} kernels failed their check ({error})")
        warnings.warn(f"using XLA, which is slower: {choice.reason}", stacklevel=4)
        return choice

    if name == "xla":
        sampler = rest = refused("asked for")
    elif name not in ("auto", tuned):
        sampler = rest = refused(f"{name} kernels do not run on a {device.platform}")
    elif tuned == "numba":
        sampler = rest = refused("numba kernels do not run on a mesh") if mesh else checked(bridge.self_check)
    else:
        sampler = rest = checked(sample.self_check, "pallas", config.vocab)
        if mesh or getattr(device, "compute_capability", None) != HOPPER or config.dtype == "float32":
            rest = Choice("xla", "the kernels are for 16-bit floats on one Hopper GPU")
        elif sampler.name == "pallas":
            rest = checked(gpu_check.self_check, config, linears)
    return Backend(linear=rest, attend=rest, sample=sampler, mesh=mesh)


@functools.cache
def _failure(check: Callable[..., None], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except Exception as error:  # A compiler can fail in any way, and XLA still works.
        return " ".join(str(error).split())[:300] or type(error).__name__
    return None
