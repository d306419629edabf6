"""Multi-head latent attention (DeepSeek-AI, 2024). The keys and values of the heads are never formed.

A head's key is `k_up @ latent`, so its query is multiplied by `k_up` instead. Its value is `v_up @ latent`, so `v_up`
is applied to the weighted latents. All heads then attend over one cached head.
"""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import State
from jaxllm.config import Config, LatentAttention
from jaxllm.layers import Hidden
from jaxllm.model.mixers import attention
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import Mixed, attend_any
from jaxllm.ops.groups import linear_by_group, norm_groups
from jaxllm.ops.linear import linear, projections
from jaxllm.weights.nodes import Heads, Linear, Norm


class Latent(struct.PyTreeNode):
    q_norm: Norm | None
    q_up: Linear | None
    norm: Norm
    k_up: Linear
    v_up: Linear


def parameters(config: LatentAttention, declare: Declare) -> dict[str, Any]:
    if {"qkv", "attention_out"} & set(declare.config.biases):
        raise ValueError("latent attention cannot have biases")
    width, latent, heads = declare.width, ("latent", config.latent_dim), ("heads", config.heads)
    queries = "heads", config.heads * (config.key_dim + config.rope_dim)
    rank = ("latent", config.query_rank) if config.query_rank else None

    def norm(name: str, axis: tuple[str, int]) -> Norm:
        return declare.norm(name, axis).replace(epsilon=config.norm_epsilon)

    return {
        "qkv": declare.linear(
            declare.tensor("q_down", rank, width) if rank else declare.tensor("q", queries, width),
            declare.tensor("latent", latent, width),
            declare.tensor("k_rope", ("head_dim", config.rope_dim), width),
        ),
        "heads": Latent(
            q_norm=rank and norm("q_down_norm", rank),
            q_up=rank and declare.linear(declare.tensor("q_up", queries, rank)),
            norm=norm("latent_norm", latent),
            k_up=declare.linear(declare.tensor("k_up", heads, latent, ("head_dim", config.key_dim))),
            v_up=declare.linear(declare.tensor("v_up", heads, ("head_dim", config.value_dim), latent)),
        ),
        "attention_out": declare.linear(declare.tensor("out", width, ("heads", config.heads * config.value_dim))),
    }


def state(config: LatentAttention, earlier: list[State]) -> State:
    return attention.state(config.attention, earlier)


def apply(
    config: LatentAttention, layer: Layer, x: Hidden, batch: Batch, kept: Any, model: Config, backend: Backend
) -> tuple[Mixed, Any]:
    weights, tokens = layer.heads, len(x)

    def in_halves(x: Float[Array, "*rows rope_dim"]) -> Float[Array, "*rows rope_dim"]:
        return jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1) if config.interleaved_rope else x

    q, latent, k_rope = projections(x, layer.qkv, norm=layer.attention_norm, live=batch.live)
    if weights.q_up:
        q = linear(q, weights.q_up, norm=weights.q_norm, live=batch.live)
    q, q_rope = jnp.split(q.reshape(tokens, config.heads, -1), [config.key_dim], axis=2)
    q = jnp.concatenate([in_halves(q_rope), linear_by_group(q, weights.k_up, batch.live)], axis=2)
    latent = norm_groups(latent, weights.norm, config.latent_dim, batch, backend)
    qkv = [q.reshape(tokens, -1), jnp.concatenate([in_halves(k_rope), latent], axis=1), latent]
    mixed, kept = attend_any(qkv, Heads(), config.attention, batch, kept, layer.qkv.dtype, backend)
    return linear_by_group(mixed.reshape(tokens, config.heads, -1), weights.v_up, batch.live).reshape(tokens, -1), kept
