"""How much memory there is, and what a page of the cache takes of it."""

from collections import Counter

import jax
from jax.sharding import Mesh

from jaxllm.cache.batch import FULL, RECURRENT
from jaxllm.cache.state import Paged, PageFormat, SharedWith
from jaxllm.engine.memory.allocator import Group
from jaxllm.host import free_memory, host_memory
from jaxllm.model.params import Params
from jaxllm.sharding import data_shards, sharding

USABLE = 0.8  # Of the free memory. The rest is for a step's temporaries.
IDLE_FRACTION = 0.1  # Of a host's memory, for prefixes that no running sequence holds.


def total_memory(mesh: Mesh | None) -> int:
    """The bytes that a model's devices have in all."""
    if limit := _device_stats().get("bytes_limit"):
        return limit * (mesh.size if mesh else 1)
    return host_memory() * (jax.process_count() if mesh else 1)


def usable_memory(params: Params) -> int:
    """What the cache may take by default, over all devices."""
    mesh = params.backend.mesh
    if mesh and mesh.is_multi_process:  # Every host must come to the same figure, or their plans would differ.
        weights = sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(params)) * mesh.size
        free = total_memory(mesh) - weights
    elif stats := _device_stats():
        free = total_memory(mesh) - stats.get("bytes_in_use", 0) * (mesh.size if mesh else 1)
    else:
        free = free_memory()
    return max(int(USABLE * free), 0)


def idle_memory() -> int:
    return int(IDLE_FRACTION * host_memory())


def page_groups(params: Params) -> tuple[Group, ...]:
    """One group for each window, and last one for recurrent layers.

    A page is on one data shard, and whole on each of its devices unless heads divide.
    """
    mesh, page_format = params.backend.mesh, PageFormat.of(params)
    devices = mesh.size // data_shards(mesh) if mesh else 1
    heads_divide = mesh is not None and bool(sharding(mesh, params.config, ["kv_heads"]).spec)
    page_bytes: Counter[int] = Counter()
    for state, layers in Counter(params.layer_states).items():
        if not isinstance(state, SharedWith):
            copies = 1 if heads_divide and isinstance(state, Paged) else devices
            page_bytes[state.table] += layers * copies * page_format.page_bytes(state)
    tables = sorted(page_bytes, key=lambda table: table == RECURRENT)
    return tuple(Group(table if table > 0 else None, page_bytes[table], table == RECURRENT) for table in tables)


def table_of(group: Group) -> int:
    """Its key in a batch's page tables."""
    return RECURRENT if group.is_recurrent else group.window or FULL


def _device_stats() -> dict[str, int]:
    return jax.local_devices()[0].memory_stats() or {}
