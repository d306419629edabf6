"""Attention over the blocks of keys that a small indexer picks for each query, as in Qwen4."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Pooled, Recurrent, State
from jaxllm.config import PAGE, Config, IndexedAttention
from jaxllm.layers import Hidden, rope
from jaxllm.model.mixers import attention
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import Mixed
from jaxllm.ops.groups import norm_groups
from jaxllm.ops.linear import projections
from jaxllm.ops.recurrent import convolve_with_state
from jaxllm.ops.select import select
from jaxllm.weights.nodes import Convolution, Heads, Linear, Norm


class Indexer(struct.PyTreeNode):
    qk: Linear
    q_norm: Norm
    k_norm: Norm
    attention: Heads


def parameters(config: IndexedAttention, declare: Declare) -> dict[str, Any]:
    if PAGE % config.block or config.block < 2 or config.budget % config.block or config.attention.window:
        raise ValueError(f"an indexer needs no window, and blocks of 2 or more that divide its budget and {PAGE}")
    fields, head_dim = attention.parameters(config.attention, declare), ("head_dim", config.head_dim)
    q = declare.tensor("index_q", ("channels", config.heads * config.head_dim), declare.width)
    qk = declare.linear(q, declare.tensor("index_k", head_dim, declare.width))
    norms = (declare.norm(name, head_dim) for name in ("index_q_norm", "index_k_norm"))
    return fields | {"heads": Indexer(qk, *norms, attention=fields["heads"])}


def state(config: IndexedAttention, earlier: list[State]) -> tuple[State, ...]:
    """Attention's own, the indexer's keys of the last few tokens, and its key for each block."""
    recent = Recurrent((config.block - 1, config.head_dim), None)
    return attention.state(config.attention, earlier), recent, Pooled(config.block, config.head_dim)


def apply(
    config: IndexedAttention, layer: Layer, x: Hidden, batch: Batch, kept: Any, model: Config, backend: Backend
) -> tuple[Mixed, Any]:
    """A block's key is the mean of its tokens' keys, normed, at the position of its first token."""
    indexer, dim, (pages, recent, block_keys) = layer.heads, config.head_dim, kept

    def normed_and_rotated(x: Array, norm: Norm, positions: Array) -> Float[Array, "tokens heads dim"]:
        x = norm_groups(x, norm, dim, batch, backend).reshape(len(x), 1, -1, dim)
        settings = config.attention.rope
        return (rope(x, positions[:, None], settings, batch.total_lengths) if settings else x)[:, 0]

    q, k = projections(x, indexer.qk, norm=layer.attention_norm, live=batch.live)
    mean = Convolution(jnp.full(config.block * dim, 1 / config.block, jnp.float32))
    k, recent = convolve_with_state(k, mean, None, batch, recent, backend)
    q = normed_and_rotated(q, indexer.q_norm, batch.positions)
    k = normed_and_rotated(k, indexer.k_norm, batch.positions + 1 - config.block)[:, 0]
    selected, block_keys = select(q, k, config, batch, block_keys, backend)
    layer = layer.replace(heads=indexer.attention)
    mixed, pages = attention.apply(config.attention, layer, x, batch, pages, model, backend, selected)
    return mixed, (pages, recent, block_keys)
