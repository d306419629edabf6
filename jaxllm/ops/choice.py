"""Picks each op's back end. "auto" falls back to XLA with a warning, and a named one raises."""

import functools
import warnings

import jax
from jax.sharding import Mesh

from jaxllm.backend import Backend, Choice
from jaxllm.ops import sample
from jaxllm.ops.cpu import bridge

NAMES = ("auto", "xla", "numba", "pallas")


def choose_backend(name: str, vocab: int, mesh: Mesh | None = None) -> Backend:
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}, but must be one of {', '.join(NAMES)}")
    platform = mesh.devices.flat[0].platform if mesh else jax.default_backend()
    tuned = "numba" if platform == "cpu" else "pallas"
    if name == "xla":
        obstacle = "asked for"
    elif name not in ("auto", tuned):
        obstacle = f"{name} kernels do not run on a {platform}"
    elif tuned == "numba" and mesh:
        obstacle = "numba kernels do not run on a mesh"
    elif (obstacle := _failure(tuned, vocab)) and name == "auto":
        warnings.warn(f"using XLA, which is slower: {obstacle}", stacklevel=3)
    if obstacle and name not in ("auto", "xla"):
        raise ValueError(f'backend="{name}" cannot run here: {obstacle}; use backend="auto"')
    kernel = Choice("xla", obstacle) if obstacle else Choice(tuned, f"the kernel for a {platform} passed its check")
    rest = kernel if obstacle or tuned == "numba" else Choice("xla", f"XLA's own kernels are used on a {platform}")
    return Backend(linear=rest, attend=rest, sample=kernel, mesh=mesh)


@functools.cache
def _failure(name: str, vocab: int) -> str | None:
    try:
        bridge.self_check() if name == "numba" else sample.self_check("pallas", vocab)
    except Exception as error:  # A compiler can fail in any way, and XLA still works.
        return f"the {name} kernels failed their check ({' '.join(str(error).split())[:300]})"
    return None
