"""Shardings, derived from logical axes. An axis that does not divide is replicated."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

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
        for mixer in config.attentions if axis in ("heads", "kv_heads") else ():
            if axis == "kv_heads":
                divides &= mixer.kv_heads % devices == 0
            else:
                divides &= mixer.heads % devices == 0 and 0 in (mixer.kv_heads % devices, devices % mixer.kv_heads)
        return name if divides and devices > 1 else None

    names = [mesh_axis(index, axis) for index, axis in enumerate(axes)]
    while names and names[-1] is None:  # As jit spells its results; another spelling would compile again.
        names.pop()
    return NamedSharding(mesh, PartitionSpec(*names))


def tensor_sharding(mesh: Mesh, config: Config, axes: Axes, tensor: Any) -> NamedSharding:
    """The sharding of an array, or of every part of a quantised matrix."""
    # A shard of a padded matrix would not start at its share of the inputs.
    axes = axes[:-1] if getattr(tensor, "padding", 0) else axes
    return sharding(mesh, config, axes, *(part.shape for part in jax.tree.leaves(tensor)))


def constrain(tree: Any, mesh: Mesh | None, config: Config, axes: Axes = ()) -> Any:
    """Pin every array of `tree`, whose leading axes are `axes`, to its sharding."""
    if mesh is None:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, sharding(mesh, config, axes, x.shape)), tree)


def by_row(function: Callable[..., Any], mesh: Mesh | None, config: Config, batch: int) -> Callable[..., Any]:
    """Let each device run `function` on whole rows of its arguments, with no exchange inside it."""
    if mesh is None:
        return function
    rows = sharding(mesh, config, ["batch"], [batch]).spec
    return jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)


def data_shards(mesh: Mesh | None) -> int:
    return mesh.shape.get("data", 1) if mesh else 1


def page_axes(shards: int) -> Axes:
    """The leading logical axes of a cache's pages, of which each of `shards` shards of the data axis has its own."""
    return ("batch" if shards > 1 else None, "kv_heads")


def on_each_shard(function: Callable[..., Any], mesh: Mesh | None, shards: int) -> Callable[..., Any]:
    """Run `function` on each data shard's part of its arguments. The compiler still splits it over the model axis."""
    if shards == 1:
        return function
    own = PartitionSpec("data")
    return jax.shard_map(function, mesh=mesh, in_specs=own, out_specs=own, axis_names={"data"}, check_vma=False)


def automatic(mesh: Any) -> Any:
    """The same mesh, with axes whose shardings the compiler works out."""
    return mesh and mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
