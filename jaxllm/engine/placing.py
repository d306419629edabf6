"""Brings tensors to their devices in the back end's form, a few at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxllm.backend import Backend
from jaxllm.config import Config
from jaxllm.model.packing import is_linear, pack_linear
from jaxllm.model.params import Params, Spec, layout
from jaxllm.ops.cpu.pages import HugePages
from jaxllm.sharding import sharding
from jaxllm.weights.quantize import Mode, bits_for, quantize
from jaxllm.weights.quantized import Quantized

READERS = 2  # Each holds one group of tensors in memory.


def place(config: Config, backend: Backend, read: Callable[[str], Any], mode: Mode | None = None) -> Params:
    """`read` gives a tensor by name, as an array, a `Quantized` or anything that can be sliced into arrays."""
    pages = HugePages()

    def tensor(spec: Spec, on_host: bool) -> Any:
        stored = read(spec.name)
        if tuple(stored.shape) != spec.shape:
            raise ValueError(f"{spec.name} has the shape {tuple(stored.shape)}, but this model needs {spec.shape}")
        if mode and not isinstance(stored, Quantized) and (bits := bits_for(spec.name, mode)):
            stored = quantize(np.asarray(stored), bits)
        dtype = None if isinstance(stored, Quantized) else config.dtype if len(spec.shape) > 1 else "float32"
        if on_host:
            return jax.tree.map(lambda part: np.asarray(part, dtype), stored)
        # A shard of a padded matrix would not start at its share of the inputs.
        axes = spec.axes[:-1] if isinstance(stored, Quantized) and stored.padding else spec.axes
        shapes = [part.shape for part in jax.tree.leaves(stored)]
        shards = backend.mesh and sharding(backend.mesh, config, axes, *shapes)
        return jax.tree.map(lambda part: _put(part, dtype, shards), stored)

    def node(specs: Any) -> Any:
        if not is_linear(specs):
            return tensor(specs, on_host=False)
        on_host = backend.linear.name == "numba"  # Tiling makes the one copy.
        return pack_linear(jax.tree.map(lambda spec: tensor(spec, on_host), specs), backend, pages)

    nodes, tree = jax.tree.flatten(layout(config).replace(backend=backend), is_leaf=is_linear)
    with ThreadPoolExecutor(READERS) as readers:
        # The head comes first: it is the largest, and little else is in memory then.
        return tree.unflatten(list(readers.map(node, nodes[::-1]))[::-1])


def _put(part: Any, dtype: str | None, shards: Any) -> jax.Array:
    """Always a copy: a mapped file may be cut or replaced while the model runs."""
    if isinstance(part, jax.Array):
        return jax.device_put(part.astype(dtype or part.dtype), shards)
    if shards is None:
        return jax.device_put(np.array(part, dtype, order="C")).block_until_ready()
    return jax.make_array_from_callback(part.shape, shards, lambda index: np.array(part[index], dtype, order="C"))
