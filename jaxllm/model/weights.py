"""One layer's weights, and how a part of the model declares its tensors."""

from dataclasses import dataclass
from typing import Any

from flax import struct

from jaxllm.config import Activation, Config
from jaxllm.weights.experts import ExpertWeights
from jaxllm.weights.nodes import Convolution, Heads, Linear, Norm, Recurrence

Axis = tuple[str, int]  # Its logical name, from which its sharding follows, and its size.


class Layer(struct.PyTreeNode):
    attention_norm: Norm
    qkv: Linear
    heads: Heads | Recurrence | Convolution  # The mixer's weights between its projections.
    attention_out: Linear
    attention_out_norm: Norm | None = None

    ffn_norm: Norm | None = None
    ffn_in: Linear | None = None
    ffn_out: Linear | None = None
    ffn_out_norm: Norm | None = None
    router: Linear | None = None
    experts: ExpertWeights | None = None


@dataclass(frozen=True)
class Spec:
    """One tensor. Those with one axis are float32 in every model; the rest have `config.dtype` or are quantised."""

    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]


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

    def convolution(self, taps: int, channels: int, biased: bool = False) -> Convolution:
        bias = self.tensor("convolution_bias", ("channels", channels)) if biased else None
        return Convolution(self.tensor("convolution", ("taps", taps * channels)), bias)

    def linear(self, *matrices: Any, biased: bool = False, activation: Activation | None = None) -> Linear:
        biases: Any = tuple(Spec(f"{one.name}_bias", one.axes[-2:-1], one.shape[-2:-1]) for one in matrices)
        return Linear(matrices, biases if biased else None, activation, self.config.dtype)
