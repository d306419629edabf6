"""Where each tensor lies in a transformers checkpoint. Reading and writing both follow this."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxllm.config import Config, Experts, LayerConfig
from jaxllm.formats.families import FAMILIES
from jaxllm.formats.families.family import Family
from jaxllm.formats.families.modules import Module, Shape
from jaxllm.model.params import specs
from jaxllm.model.weights import Spec


@dataclass(frozen=True)
class Place:
    """A stored tensor, or one for each expert, that holds `parts`."""

    module: Module  # Its name is the tensor's, without the family's prefix.
    parts: tuple[Spec, ...]
    layer: LayerConfig | None
    bias_rows: tuple[int, ...] = ()  # The experts, whose biases are one vector here and a row each there.

    @property
    def per_expert(self) -> bool:
        return "{expert}" in self.module.name

    @property
    def names(self) -> Iterator[str]:
        return (self.module.name.format(expert=i) for i in range(self.parts[0].shape[0] if self.per_expert else 1))

    @property
    def shape(self) -> Shape:
        """The shape as stored."""
        shape = self.module.stored_shape(self._shapes, self.layer)
        return shape[:-1] if self._is_vector else shape

    def part(self, stored: Any, name: str) -> Any:
        """The tensor of this name, or one expert's share of it, out of a stored one."""
        index = [part.name for part in self.parts].index(name)
        part = self.module.part(stored[..., None] if self._is_vector else stored, self._shapes, index, self.layer)
        return part.ravel() if len(self.parts[index].shape) == 1 else part

    def stored(self, parts: list[np.ndarray]) -> Iterator[np.ndarray]:
        """The tensor for each of `names`."""
        for own in zip(*parts, strict=True) if self.per_expert else [parts]:
            matrices = [part.reshape(shape) for part, shape in zip(own, self._shapes, strict=True)]
            yield self.module.join(matrices, self.layer).reshape(self.shape)

    @property
    def _is_vector(self) -> bool:
        return len(self.parts[0].shape) == 1 and type(self.module) is Module

    @property
    def _shapes(self) -> list[Shape]:
        """Of the parts as a `Module` sees them."""
        if len(self.parts[0].shape) > 1:
            return [part.shape[self.per_expert :] for part in self.parts]
        return [(*self.bias_rows, part.shape[0] // max(self.bias_rows, default=1), 1) for part in self.parts]


def places(config: Config, stacked_experts: bool = False) -> list[Place]:
    """Where a family's experts can be stored either way, they are stored apart unless `stacked_experts`."""
    family, found = FAMILIES[config.family], defaultdict[str, list[Place]](list)
    for name, spec in specs(config).items():
        *prefix, kind = name.split(".")
        layer = config.layer_configs[int(prefix[1])] if prefix else None
        bias_rows = ()
        if kind == "head" and config.tied_head:
            kind = "embedding"
        elif layer and isinstance(layer.ffn, Experts) and kind.removesuffix("_bias") in ("gate", "up", "down"):
            bias_rows = (layer.ffn.count,)
            is_stacked = "expert.up" not in family.names or (stacked_experts and "stacked.up" in family.names)
            kind = f"stacked.{kind}" if is_stacked else f"expert.{kind}"
        module = _module(family, kind, in_layer=layer is not None, is_vector=len(spec.shape) == 1)
        module = replace(module, name=module.name.replace("{layer}", "".join(prefix[1:])))
        found[module.name].append(Place(module, (spec,), layer, bias_rows))
    return [replace(same[0], parts=tuple(place.parts[0] for place in same)) for same in found.values()]


def _module(family: Family, kind: str, in_layer: bool, is_vector: bool) -> Module:
    """With the tensor's whole name."""
    is_bias = kind not in family.names and kind.endswith("_bias")
    if (module := family.names.get(kind.removesuffix("_bias") if is_bias else kind)) is None:
        raise ValueError(
            f"the family of {family.architecture} has no name for the tensor {kind!r}; add one to its names"
        )
    if isinstance(module, str):
        module = Module(module, bare=kind.startswith("stacked."), transposed=family.transposed and in_layer)
    if is_bias:
        return Module(module.name + ("_bias" if module.bare else ".bias"), turns=module.turns)
    name = module.name if module.bare else f"{module.name}.weight"
    return replace(module, name=name, transposed=module.transposed and not is_vector)
