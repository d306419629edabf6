"""The parameter tree. Each tensor's name, shape and logical axes are declared here, once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.config import Activation, Config
from jaxllm.weights.nodes import Heads, Linear, Norm
from jaxllm.weights.quantized import Matrix


class Layer(struct.PyTreeNode):
    attention_norm: Norm
    qkv: Linear
    heads: Heads
    attention_out: Linear
    ffn_norm: Norm
    ffn_in: Linear
    ffn_out: Linear
    router: Linear | None = None
    attention_out_norm: Norm | None = None
    ffn_out_norm: Norm | None = None


class Params(struct.PyTreeNode):
    embedding: Linear | None  # None where the head is the embedding too.
    positions: Float[Array, "context width"] | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear
    config: Config = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False, default=Backend())

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))


@dataclass(frozen=True)
class Spec:
    """One tensor. Those with one axis are float32 in every model; the rest have `config.dtype` or are quantised."""

    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]


def layout(config: Config) -> Params:
    """The tree of `config`'s parameters, with a `Spec` in each tensor's place."""
    sizes = {
        "vocab": config.vocab,
        "width": config.width,
        "hidden": config.hidden,
        "heads": config.heads * config.head_dim,
        "kv_heads": config.kv_heads * config.head_dim,
        "head_dim": config.head_dim,
        "context": config.context,
    }
    if config.experts:
        sizes |= {"experts": config.experts.count, "expert_hidden": config.experts.hidden}

    def spec(name: str, *axes: str) -> Any:
        return Spec(name, axes, tuple(sizes[axis] for axis in axes))

    def norm(name: str, axis: str = "width") -> Norm:
        bias = spec(f"{name}_bias", axis) if "norm" in config.biases else None
        return Norm(spec(name, axis), bias, config.norm, config.norm_epsilon, config.norm_offset)

    def linear(*matrices: Any, biased: bool = False, activation: Activation | None = None) -> Linear:
        biases = tuple(spec(f"{matrix.name}_bias", matrix.axes[-2]) for matrix in matrices) if biased else None
        return Linear(matrices, biases, activation, config.dtype)

    def layer(index: int) -> Layer:
        at = f"layers.{index}."
        sparse = config.experts is not None and index not in config.experts.dense_layers
        stack, hidden = (["experts"], "expert_hidden") if sparse else ([], "hidden")
        q, k, v = (spec(at + n, axis, "width") for n, axis in [("q", "heads"), ("k", "kv_heads"), ("v", "kv_heads")])
        ffn_in = [spec(at + name, *stack, hidden, "width") for name in (["gate", "up"] if config.gated else ["up"])]
        return Layer(
            attention_norm=norm(at + "attention_norm"),
            qkv=linear(q, k, v, biased="qkv" in config.biases),
            heads=Heads(
                q_norm=norm(at + "q_norm", "head_dim") if config.qk_norm else None,
                k_norm=norm(at + "k_norm", "head_dim") if config.qk_norm else None,
                query_scale=spec(at + "query_scale", "head_dim") if config.per_dim_query_scale else None,
                dim=config.head_dim,
                scale=config.query_scale or config.head_dim**-0.5,
                rope=config.layer_rope(index),
                window=config.window(index),
                cap=config.score_cap,
                dtype=config.dtype,
            ),
            attention_out=linear(spec(at + "out", "width", "heads"), biased="attention_out" in config.biases),
            ffn_norm=norm(at + "ffn_norm"),
            ffn_in=linear(*ffn_in, biased="ffn" in config.biases, activation=config.activation),
            ffn_out=linear(spec(at + "down", *stack, "width", hidden), biased="ffn" in config.biases),
            router=linear(spec(at + "router", "experts", "width")) if sparse else None,
            attention_out_norm=norm(at + "attention_out_norm") if config.sandwich_norms else None,
            ffn_out_norm=norm(at + "ffn_out_norm") if config.sandwich_norms else None,
        )

    return Params(
        embedding=None if config.tied_head else linear(spec("embedding", "vocab", "width")),
        positions=spec("positions", "context", "width") if config.positions == "learned" else None,
        layers=tuple(layer(index) for index in range(config.layers)),
        final_norm=norm("final_norm"),
        head=linear(spec("head", "vocab", "width"), biased="head" in config.biases),
        config=config,
    )


def specs(config: Config) -> dict[str, Spec]:
    return {spec.name: spec for spec in jax.tree.leaves(layout(config))}


def build(config: Config, tensor: Callable[[Spec], Any]) -> Params:
    return jax.tree.map(tensor, layout(config))


def named(params: Params) -> dict[str, Matrix]:
    """The tensors of plain parameters, by name."""
    tree = layout(params.config).replace(backend=params.backend)
    return dict(zip(specs(params.config), jax.tree.structure(tree).flatten_up_to(params), strict=True))


def random_tensor(spec: Spec, config: Config, key: Array) -> Float[Array, "..."]:
    if spec.name.endswith("norm"):
        return jnp.full(spec.shape, 1 - config.norm_offset, jnp.float32)
    if len(spec.shape) == 1:
        return jnp.zeros(spec.shape, jnp.float32)
    return jax.random.normal(key, spec.shape, config.dtype) / math.sqrt(spec.shape[-1])


def random_params(config: Config, seed: int = 0) -> Params:
    """Untrained parameters, for training and for benchmarks."""
    keys = iter(jax.random.split(jax.random.key(seed), len(specs(config))))
    return build(config, lambda spec: random_tensor(spec, config, next(keys)))
