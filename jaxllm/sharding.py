"""Shardings, derived from logical axes. An axis that does not divide is replicated."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.config import Config

Axes = Sequence[str | None]
MESH_AXIS = {"batch": "data"} | dict.fromkeys(["vocab", "hidden", "expert_hidden", "heads", "kv_heads"], "model")


def sharding(mesh: Mesh, config: Config, axes: Axes, *shapes: Sequence[int]) -> NamedSharding:
    """One sharding for arrays of these shapes, which have the same logical axes. Unnamed last axes are replicated."""

    def mesh_axis(index: int, axis: str | None) -> str | None:
        name = MESH_AXIS.get(axis or "")
        devices = mesh.shape.get(name, 1)
        divides = all(shape[index] % devices == 0 for shape in shapes)
        # A device holds whole heads, and its query heads read either whole key heads of its own or a single one.
        if axis == "kv_heads":
            divides &= config.kv_heads % devices == 0
        if axis == "heads":
            divides &= config.heads % devices == 0 and 0 in (config.kv_heads % devices, devices % config.kv_heads)
        return name if divides and devices > 1 else None

    return NamedSharding(mesh, PartitionSpec(*(mesh_axis(index, axis) for index, axis in enumerate(axes))))


def constrain(tree: Any, mesh: Mesh | None, config: Config, axes: Axes = ()) -> Any:
    """Pin every array of `tree`, whose leading axes are `axes`, to its sharding."""
    if mesh is None:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, sharding(mesh, config, axes, x.shape)), tree)
