"""Where a model runs. `load` resolves this once, and it travels with the parameters as a static field."""

from dataclasses import dataclass, field
from typing import Literal

from jax.sharding import Mesh

Implementation = Literal["xla", "numba", "pallas"]
CacheType = Literal["float32", "bfloat16", "float16", "int8"]


@dataclass(frozen=True)
class Choice:
    name: Implementation = "xla"
    reason: str = field(default="the default", compare=False)


@dataclass(frozen=True)
class Backend:
    linear: Choice = Choice()
    attend: Choice = Choice()
    sample: Choice = Choice()
    mesh: Mesh | None = None
    kv_cache: CacheType | None = None  # The model's float type by default.

    def __str__(self) -> str:
        choices = {"linear": self.linear, "attend": self.attend, "sample": self.sample}
        return "\n".join(f"{op}: {choice.name} ({choice.reason})" for op, choice in choices.items())
