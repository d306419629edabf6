"""Brings tensors to their devices in the back end's form, a few at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxllm.backend import Backend
from jaxllm.config import Config
from jaxllm.model.packing import is_linear, pack_linear
from jaxllm.model.params import Params, layout
from jaxllm.model.weights import Spec
from jaxllm.ops.cpu.pages import HugePages
from jaxllm.sharding import tensor_sharding
from jaxllm.weights.quantize import Mode, bits_for, quantize
from jaxllm.weights.quantized import Quantized
from jaxllm.weights.table import Table

READERS = 2  # Each holds one group of tensors in memory.


def place(config: Config, backend: Backend, read: Callable[[str], Any], mode: Mode | None = None) -> Params:
    """`read` gives a tensor by name, as an array, a `Quantized` or anything that can be sliced into arrays."""
    pages = HugePages()

    def tensor(spec: Spec, on_host: bool) -> Any:
        stored = read(spec.name)
        if tuple(stored.shape) != spec.shape:
            raise ValueError(f"{spec.name} has the shape {tuple(stored.shape)}, but this model needs {spec.shape}")
        if spec.is_table and not isinstance(stored, jax.Array):  # One that is trained is an array already.
            return stored if isinstance(stored, Table) else Table.in_memory(stored)
        if mode and not isinstance(stored, Quantized) and (bits := bits_for(spec, mode)):
            if backend.mesh:
                return _quantized_shards(stored, bits, backend.mesh, config, spec)
            stored = quantize(np.asarray(stored), bits)
        dtype = None if isinstance(stored, Quantized) else config.dtype if len(spec.shape) > 1 else "float32"
        if on_host:
            return jax.tree.map(lambda part: np.asarray(part, dtype), stored)
        shards = backend.mesh and tensor_sharding(backend.mesh, config, spec.axes, stored)
        return jax.tree.map(lambda part: _put(part, dtype, shards), stored)

    def node(specs: Any) -> Any:
        if not is_linear(specs):
            return tensor(specs, on_host=False)
        on_host = backend.linear.name == "numba"  # Tiling makes the one copy.
        return pack_linear(jax.tree.map(lambda spec: tensor(spec, on_host), specs), backend, pages)

    nodes, tree = jax.tree.flatten(layout(config).replace(backend=backend), is_leaf=is_linear)
    # Hosts that move arrays between them must do so in the same order.
    with ThreadPoolExecutor(1 if backend.mesh and backend.mesh.is_multi_process else READERS) as readers:
        # The head comes first: it is the largest, and little else is in memory then.
        return tree.unflatten(list(readers.map(node, nodes[::-1]))[::-1])


def _put(part: Any, dtype: str | None, shards: Any) -> jax.Array:
    """Always a copy: a mapped file may be cut or replaced while the model runs."""
    if isinstance(part, jax.Array) and (shards or not part.committed):  # Committed weights would compile anew.
        return jax.device_put(part.astype(dtype or part.dtype), shards)
    if shards is None:
        return jax.device_put(np.array(part, dtype, order="C")).block_until_ready()
    slices = _slices(part.shape, shards, lambda index: np.array(part[index], dtype, order="C"))
    return jax.make_array_from_single_device_arrays(part.shape, shards, slices)


def quantized_shapes(shape: tuple[int, ...], bits: int) -> Quantized:
    row = quantize(np.zeros((1, shape[-1]), np.float32), bits)
    return jax.tree.map(lambda part: jax.ShapeDtypeStruct((*shape[:-1], part.shape[-1]), part.dtype), row)


def _quantized_shards(stored: Any, bits: int, mesh: Mesh, config: Config, spec: Spec) -> Quantized:
    """A shard holds whole blocks, so quantising it alone gives the same codes."""
    whole = quantized_shapes(spec.shape, bits)
    shards = tensor_sharding(mesh, config, spec.axes, whole)
    slices = _slices(spec.shape, shards, lambda index: quantize(np.asarray(stored[index]), bits))
    return jax.tree.map(lambda x, *own: jax.make_array_from_single_device_arrays(x.shape, shards, own), whole, *slices)


def _slices(shape: tuple[int, ...], shards: NamedSharding, read: Callable[[Any], Any]) -> list[Any]:
    """What this host's devices hold. A slice that several of them share is read once."""
    indices = shards.addressable_devices_indices_map(shape)
    slices = {name: read(index) for name, index in {str(index): index for index in indices.values()}.items()}
    return jax.block_until_ready([jax.device_put(slices[str(index)], device) for device, index in indices.items()])
