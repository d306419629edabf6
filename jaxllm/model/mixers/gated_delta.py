"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): a memory that decays, where a key's value replaces its last."""

from typing import Any

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Recurrent, RecurrentState, State
from jaxllm.config import Config, GatedDelta
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import Mixed
from jaxllm.ops.linear import projections
from jaxllm.ops.recurrent import Gates, convolve, recur
from jaxllm.weights.nodes import Recurrence, Rule


def parameters(config: GatedDelta, declare: Declare) -> dict[str, Any]:
    width, heads = declare.width, ("recurrent_heads", config.value_heads)
    values = "hidden", config.value_heads * config.value_dim
    return {
        "qkv": declare.linear(
            declare.tensor("mixer_in", ("hidden", config.channels), width),
            declare.tensor("mixer_gate", values, width),
            declare.tensor("strength", heads, width),
            declare.tensor("time_step", heads, width),
        ),
        "heads": Recurrence(
            convolution=declare.convolution(config.taps, config.channels),
            log_rate=declare.tensor("log_rate", heads),
            time_step_bias=declare.tensor("time_step_offset", heads),
            norm=declare.norm("mixer_norm", ("head_dim", config.value_dim)).replace(offset=0.0),
        ),
        "attention_out": declare.linear(declare.tensor("mixer_out", width, values)),
    }


def state(config: GatedDelta, earlier: list[State]) -> State:
    return Recurrent((config.taps - 1, config.channels), (config.value_heads, config.key_dim, config.value_dim))


def apply(
    config: GatedDelta,
    layer: Layer,
    x: Hidden,
    batch: Batch,
    kept: RecurrentState | None,
    model: Config,
    backend: Backend,
) -> tuple[Mixed, RecurrentState]:
    weights, (window, memory) = layer.heads, kept or (None, None)
    assert isinstance(weights, Recurrence)
    qkv, gate, strength, time_step = projections(x, layer.qkv, norm=layer.attention_norm, live=batch.live)
    qkv, window = convolve(qkv, weights.convolution, "silu", batch, window, backend)
    rule = Rule(config.key_heads, config.key_dim, is_delta=True, gate=config.gate, tiled_heads=config.tiled_heads)
    mixed, memory = recur(qkv, Gates(time_step, strength, gate), weights, rule, batch, memory, backend)
    return mixed, RecurrentState(window, memory)
