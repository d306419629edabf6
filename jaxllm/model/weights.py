"""One layer's weights, and how a part of the model declares its tensors."""

from dataclasses import dataclass
from typing import Any

from flax import struct
from jaxtyping import Array, Float

from jaxllm.config import Activation, Config
from jaxllm.weights.experts import ExpertWeights
from jaxllm.weights.nodes import Convolution, Linear, Norm

Axis = tuple[str, int]  # Its logical name, from which its sharding follows, and its size.


class Layer(struct.PyTreeNode):
    attention_norm: Norm | None
    qkv: Linear
    heads: Any  # The mixer's weights between its projections, in a node of its own choosing.
    attention_out: Linear
    attention_out_norm: Norm | None = None

    ffn_norm: Norm | None = None
    ffn_in: Linear | None = None
    ffn_out: Linear | None = None
    ffn_out_norm: Norm | None = None
    router: Linear | None = None
    experts: ExpertWeights | None = None

    # Each of these nodes is defined beside the code that uses it.
    ngrams: Any = None
    mixer_gates: Any = None
    ffn_gates: Any = None
    layer_input: Any = None
    scale: Float[Array, " 1"] | None = None


@dataclass(frozen=True)
class Spec:
    """One tensor. Those with one axis are float32 in every model; the rest have `config.dtype` or are quantised."""

    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def is_table(self) -> bool:
        """Whether it is only looked up, and may stay on disk."""
        return self.axes[0] == "table"


@dataclass(frozen=True)
class Declare:
    """Makes nodes of the parameter tree with a `Spec` in each tensor's place, under names that start with `prefix`."""

    config: Config
    prefix: str = ""

    @property
    def width(self) -> Axis:
        return "width", self.config.width

    def tensor(self, name: str, *axes: Axis) -> Any:
        return Spec(self.prefix + name, tuple(axis for axis, _ in axes), tuple(size for _, size in axes))

    def norm(self, name: str, axis: Axis | None = None) -> Norm:
        config, axis = self.config, axis or self.width
        bias = self.tensor(f"{name}_bias", axis) if "norm" in config.biases else None
        return Norm(self.tensor(name, axis), bias, config.norm, config.norm_epsilon, config.norm_offset)

    def norm_before(self, name: str) -> Norm | None:
        """The norm before a mixer or a feed-forward, if the model has those."""
        return self.norm(name) if self.config.pre_norms else None

    def convolution(self, taps: int, channels: int, biased: bool = False, name: str = "convolution") -> Convolution:
        bias = self.tensor(f"{name}_bias", ("channels", channels)) if biased else None
        return Convolution(self.tensor(name, ("taps", taps * channels)), bias)

    def linear(self, *matrices: Any, biased: bool = False, activation: Activation | None = None) -> Linear:
        biases: Any = tuple(Spec(f"{one.name}_bias", one.axes[-2:-1], one.shape[-2:-1]) for one in matrices)
        return Linear(matrices, biases if biased else None, activation, self.config.dtype)
