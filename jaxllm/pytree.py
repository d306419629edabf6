"""Frozen dataclasses that JAX sees as trees. `flax.struct` has the same, but imports all of Flax with it."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def field(*, pytree_node: bool, **options: Any) -> Any:
    """With `pytree_node=False` a field is static: it belongs to the tree's structure, and is never traced."""
    return dataclasses.field(metadata={"static": not pytree_node}, **options)


@dataclass_transform(field_specifiers=(field,), frozen_default=True)
class PyTreeNode:
    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # pyright: ignore[reportArgumentType]
