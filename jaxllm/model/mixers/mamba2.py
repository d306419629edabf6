"""Mamba-2 (Dao and Gu, 2024): a memory that decays. Its C, B and x are the recurrence's query, key and value."""

import math
from typing import Any

import jax.numpy as jnp

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Recurrent, RecurrentState, State
from jaxllm.config import Config, Mamba2
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import Mixed
from jaxllm.ops.groups import norm_groups
from jaxllm.ops.linear import projections
from jaxllm.ops.recurrent import Gates, convolve, recur
from jaxllm.weights.nodes import Recurrence, Rule


def parameters(config: Mamba2, declare: Declare) -> dict[str, Any]:
    width, heads = declare.width, ("recurrent_heads", config.heads)
    values = "hidden", config.heads * config.head_dim
    return {
        "qkv": declare.linear(
            declare.tensor("mixer_gate", values, width),
            declare.tensor("mixer_in", ("hidden", config.channels), width),  # x, B and C.
            declare.tensor("time_step", heads, width),
            biased=config.projection_bias,
        ),
        "heads": Recurrence(
            convolution=declare.convolution(config.taps, config.channels, config.convolution_bias),
            log_rate=declare.tensor("log_rate", heads),
            time_step_bias=declare.tensor("time_step_offset", heads),
            skip=declare.tensor("skip", heads),
            joint_norm=declare.norm("mixer_norm", ("channels", values[1])),
        ),
        "attention_out": declare.linear(declare.tensor("mixer_out", width, values), biased=config.projection_bias),
    }


def state(config: Mamba2, earlier: list[State]) -> State:
    return Recurrent((config.taps - 1, config.channels), (config.heads, config.state_dim, config.head_dim))


def apply(
    config: Mamba2, layer: Layer, x: Hidden, batch: Batch, kept: RecurrentState | None, model: Config, backend: Backend
) -> tuple[Mixed, RecurrentState]:
    weights, (window, memory) = layer.heads, kept or (None, None)
    assert isinstance(weights, Recurrence) and weights.joint_norm
    gate, inputs, time_step = projections(x, layer.qkv, norm=layer.attention_norm, live=batch.live)
    inputs, window = convolve(inputs, weights.convolution, "silu", batch, window, backend)
    values = config.heads * config.head_dim
    v, k, q = jnp.split(inputs, [values, values + config.groups * config.state_dim], axis=1)
    qkv = jnp.concatenate([q, k, v], axis=1)
    limits = {"min_time_step": config.min_time_step, "max_time_step": config.max_time_step or math.inf}
    rule = Rule(config.groups, config.state_dim, is_delta=False)._replace(**limits)
    mixed, memory = recur(qkv, Gates(time_step, None, gate), weights, rule, batch, memory, backend)
    mixed = norm_groups(mixed, weights.joint_norm, values // config.groups, batch, backend)
    return mixed, RecurrentState(window, memory)
