"""Where each tensor lies in a transformers checkpoint. Reading and writing both follow this."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from jaxllm.config import Config
from jaxllm.formats.families import FAMILIES
from jaxllm.model.params import specs
from jaxllm.model.weights import Spec


@dataclass(frozen=True)
class Place:
    """A stored tensor, or one for each expert, that holds `parts` one after the other along their outputs."""

    pattern: str  # The stored name, without the family's prefix.
    parts: tuple[Spec, ...]
    transposed: bool

    @property
    def per_expert(self) -> bool:
        return "{expert}" in self.pattern

    @property
    def names(self) -> Iterator[str]:
        return (self.pattern.format(expert=i) for i in range(self.parts[0].shape[0] if self.per_expert else 1))

    @property
    def axis(self) -> int:
        """The outputs' axis in a part."""
        return max(len(self.parts[0].shape) - 2, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape as stored."""
        shape = list(self.parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape[self.per_expert :][:: -1 if self.transposed else 1])


def places(config: Config, stacked_experts: bool = False) -> list[Place]:
    family, groups = FAMILIES[config.family], defaultdict[str, list[Spec]](list)
    for name, spec in specs(config).items():
        *layer, kind = name.split(".")
        suffix = ".bias" if kind.endswith("_bias") else ".weight"
        kind = kind.removesuffix("_bias")
        if kind == "head" and config.tied_head:
            kind = "embedding"
        elif len(spec.shape) == 3:
            kind, suffix = (f"stacked.{kind}", "") if stacked_experts else (f"expert.{kind}", suffix)
        groups[family.names[kind].replace("{layer}", "".join(layer[1:])) + suffix].append(spec)
    return [
        Place(pattern, tuple(parts), family.transposed and parts[0].name.startswith("layers."))
        for pattern, parts in groups.items()
    ]
