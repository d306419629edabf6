"""The parameter tree. Each mixer and feed-forward declares its own tensors' names, shapes and logical axes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.cache.state import State
from jaxllm.config import Config, LayerConfig
from jaxllm.model import feed_forward, layer_inputs, ngrams, streams
from jaxllm.model.mixers import mixer_of
from jaxllm.model.weights import Declare, Layer, Spec
from jaxllm.weights.nodes import Linear, Norm
from jaxllm.weights.quantized import Matrix
from jaxllm.weights.table import Table


class LayerState(NamedTuple):
    """What a layer keeps between calls: first as it is declared, and then as arrays."""

    mixer: Any
    ngrams: Any = ()


class Params(struct.PyTreeNode):
    embedding: Linear | None  # None where the head is the embedding too.
    positions: Float[Array, "context width"] | None
    layers: tuple[Layer, ...]
    final_norm: Norm | None  # With several residual streams, `final_gates` has the norm.
    head: Linear
    config: Config = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False, default=Backend())
    final_gates: Any = None
    layer_inputs: Any = None

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @property
    def states_by_layer(self) -> list[LayerState]:
        states: list[LayerState] = []
        for layer in self.config.layer_configs:
            mixer = mixer_of(layer.mixer).state(layer.mixer, [state.mixer for state in states])
            states.append(LayerState(mixer, ngrams.state(layer.ngrams, self.config) if layer.ngrams else ()))
        return states

    @property
    def layer_states(self) -> list[State]:
        """All that the layers keep between calls, in the order of a cache's arrays."""
        return jax.tree.leaves(self.states_by_layer)

    @property
    def tables(self) -> list[Table]:
        """Those that stay on disk."""
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Table))
        return [node for node in nodes if isinstance(node, Table)]


def layout(config: Config) -> Params:
    """The tree of `config`'s parameters, with a `Spec` in each tensor's place."""

    def layer(index: int, own: LayerConfig) -> Layer:
        declare = Declare(config, f"layers.{index}.")
        return Layer(
            attention_norm=declare.norm_before("attention_norm"),
            attention_out_norm=declare.norm("attention_out_norm") if config.sandwich_norms else None,
            **mixer_of(own.mixer).parameters(own.mixer, declare),
            **(feed_forward.parameters(own.ffn, declare) if own.ffn else {}),
            ngrams=own.ngrams and ngrams.parameters(own.ngrams, declare),
            mixer_gates=config.streams and streams.parameters(config.streams, declare, "mixer_streams"),
            ffn_gates=own.ffn and config.streams and streams.parameters(config.streams, declare, "ffn_streams"),
            layer_input=config.layer_inputs and layer_inputs.gate(config.layer_inputs, declare),
            scale=declare.tensor("layer_scale", ("one", 1)) if config.layer_scales else None,
        )

    if config.streams and config.layer_inputs:
        raise ValueError("embeddings for each layer need a single residual stream")
    declare = Declare(config)
    vocab, context = ("vocab", config.vocab), ("context", config.context)
    return Params(
        embedding=None if config.tied_head else declare.linear(declare.tensor("embedding", vocab, declare.width)),
        positions=declare.tensor("positions", context, declare.width) if config.positions == "learned" else None,
        layers=tuple(layer(index, own) for index, own in enumerate(config.layer_configs)),
        final_norm=None if config.streams else declare.norm("final_norm"),
        head=declare.linear(declare.tensor("head", vocab, declare.width), biased="head" in config.biases),
        config=config,
        final_gates=config.streams and streams.parameters(config.streams, declare, "final_streams", writes=False),
        layer_inputs=config.layer_inputs and layer_inputs.sources(config.layer_inputs, declare),
    )


def as_configured(params: Params) -> Params:
    """Norms and matrices carry a few of the config's settings for the ops. This takes them from the config again.

    So an edited config has its effect, or raises if it asks for other tensors.
    """

    def is_node(node: Any) -> bool:
        return node is None or isinstance(node, Norm | Linear)

    def configured(declared: Any, node: Any) -> Any:
        if _shapes(declared) != _shapes(node):
            names = ", ".join(spec.name for spec in jax.tree.leaves(declared))
            problem = f"{names} must have the shapes {_shapes(declared)}" if names else "it has no place for some"
            raise ValueError(f"the config does not fit these weights: {problem}")
        if isinstance(node, Norm):
            return declared.replace(scale=node.scale, bias=node.bias)
        if not isinstance(node, Linear):
            return node
        if node.joined and node.dtype != declared.dtype:
            raise ValueError(
                f"the config asks for {declared.dtype}, and these weights were packed for {node.dtype}; "
                "edit the config of model.params, which is plain"
            )
        return node.replace(activation=declared.activation, dtype=declared.dtype)

    if len(params.layers) != params.config.layers:
        raise ValueError(f"the config has {params.config.layers} layers, and these weights have {len(params.layers)}")
    return jax.tree.map(configured, layout(params.config).replace(backend=params.backend), params, is_leaf=is_node)


def _shapes(node: Any) -> list[tuple[int, ...]]:
    """The shapes of a node's tensors as they are when plain."""
    if isinstance(node, Table):
        return [node.shape]
    if not isinstance(node, Linear):
        return [tuple(tensor.shape) for tensor in jax.tree.leaves(node)]
    joined = zip(node.matrices, node.outputs, strict=True)
    matrices = [(*matrix.shape[:-2], size, matrix.shape[-1]) for matrix, sizes in joined for size in sizes]
    return matrices + ([shape[-2:-1] for shape in matrices] if node.biases else [])


def specs(config: Config) -> dict[str, Spec]:
    return {spec.name: spec for spec in jax.tree.leaves(layout(config))}


def build(config: Config, tensor: Callable[[Spec], Any]) -> Params:
    return jax.tree.map(tensor, layout(config))


def named(params: Params) -> dict[str, Matrix]:
    """The tensors of plain parameters, by name."""
    tree = layout(params.config).replace(backend=params.backend)
    return dict(zip(specs(params.config), jax.tree.structure(tree).flatten_up_to(as_configured(params)), strict=True))


def random_tensor(spec: Spec, config: Config, key: Array) -> Float[Array, "..."]:
    if spec.name.endswith("norm"):
        return jnp.full(spec.shape, 1 - config.norm_offset, jnp.float32)
    if spec.name.endswith(("layer_scale", "expert_scales")):
        return jnp.ones(spec.shape, jnp.float32)
    if len(spec.shape) == 1:
        return jnp.zeros(spec.shape, jnp.float32)
    return jax.random.normal(key, spec.shape, config.dtype) / math.sqrt(spec.shape[-1])


def random_params(config: Config, seed: int = 0) -> Params:
    """Untrained parameters, for training and for benchmarks."""
    keys = iter(jax.random.split(jax.random.key(seed), len(specs(config))))
    return build(config, lambda spec: random_tensor(spec, config, next(keys)))
