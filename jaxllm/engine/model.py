"""A loaded model: its weights in the back end's form, its tokenizer and its engine."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
from jax.core import eval_context

from jaxllm.backend import Backend
from jaxllm.config import Config
from jaxllm.decoding.steps import checked
from jaxllm.engine.engine import CacheOptions, Engine
from jaxllm.engine.placing import place
from jaxllm.model.explicit import with_automatic_axes
from jaxllm.model.packing import unpack
from jaxllm.model.params import Params, as_configured, named
from jaxllm.text.tokenizer import Tokenizer


@dataclass(eq=False, repr=False)
class Model:
    packed: Params  # What `pack(model.params)` gives, and what the engine runs.
    tokenizer: Tokenizer | None
    max_batch: int
    max_context: int
    name: str = "model"
    defaults: dict[str, Any] = field(default_factory=dict)  # Settings, from generation_config.json.
    hf_config: dict[str, Any] | None = None
    cache_options: CacheOptions = field(default_factory=CacheOptions)

    def __post_init__(self) -> None:
        self.engine = Engine(with_automatic_axes(self.packed), self.max_batch, self.max_context, self.cache_options)

    @cached_property
    def draft_engine(self) -> Engine:
        """Drafts are made in the middle of another engine's step, which may be this model's own."""
        return Engine(self.engine.params, self.max_batch, self.max_context, self.cache_options)

    @property
    def config(self) -> Config:
        return self.packed.config

    @property
    def reasons(self) -> bool:
        """Whether the model may reason before it answers a message."""
        return self.tokenizer is not None and self.tokenizer.reasons

    @property
    def backend(self) -> Backend:
        """Print it to see which back end each op got, and why."""
        return self.packed.backend

    @cached_property
    def params(self) -> Params:
        """The weights as plain arrays. Where the back end packs them, the first use makes a second copy."""
        with eval_context(), jax.set_mesh(None):  # It is kept, so the caller's trace and mesh stay out.
            return unpack(self.packed)

    def replace(self, *, params: Params) -> "Model":
        """A model with these weights and their config, in this one's float type. It has no cached prefixes.

        With the same config, it compiles nothing new.
        """
        is_dtype_edited = checked(params).config.dtype != params.head.dtype
        config = params.config if is_dtype_edited else dataclasses.replace(params.config, dtype=self.config.dtype)
        packed = place(config, self.backend, named(unpack(as_configured(params))).__getitem__)
        return dataclasses.replace(self, packed=packed, max_context=min(self.max_context, config.context))

    def __repr__(self) -> str:
        config, mesh = self.config, self.backend.mesh
        where = f"mesh {dict(mesh.shape)}" if mesh else f"{jax.default_backend()}, {self.backend.linear.name}"
        return (
            f"Model({self.name!r}: {config.family}, {config.layers} layers of width {config.width}, {config.dtype}, "
            f"{self.packed.nbytes / 1e6:,.1f} MB, context {self.max_context:,}, on {where})"
        )


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"the model is a {type(model).__name__}, but must be what jaxllm.load gives")
    return model
