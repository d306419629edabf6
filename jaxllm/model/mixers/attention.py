"""Grouped-query attention."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Paged, SharedWith, State
from jaxllm.config import Attention, Config
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import Mixed, Selected, attend_any
from jaxllm.ops.groups import norm_groups
from jaxllm.ops.heads import Projections
from jaxllm.ops.linear import projections
from jaxllm.weights.nodes import Heads, Norm


def parameters(config: Attention, declare: Declare) -> dict[str, Any]:
    """This mixer's fields of `Layer`."""
    biases, width, head_dim = declare.config.biases, declare.width, ("head_dim", config.head_dim)
    queries, keys = ("heads", config.heads * config.head_dim), ("kv_heads", config.kv_heads * config.head_dim)
    values = "heads", config.heads * config.value_dim
    has_keys = config.kv_layer is None
    if config.query_growth and config.qk_norm:
        raise ValueError("queries that grow with the position cannot have a norm for each head, which would undo that")
    if config.k_as_v and config.head_dim != config.value_dim:
        raise ValueError(f"keys of {config.head_dim} numbers cannot be values of {config.value_dim}")
    qkv = [declare.tensor("q", queries, width)]
    if has_keys:
        qkv.append(declare.tensor("k", keys, width))
    if has_keys and not config.k_as_v:
        qkv.append(declare.tensor("v", ("kv_heads", config.kv_heads * config.value_dim), width))
    if config.gate:
        qkv.append(
            declare.tensor("attention_gate", values if config.gate == "values" else ("heads", config.heads), width)
        )
    return {
        "qkv": declare.linear(*qkv, biased="qkv" in biases),
        "heads": Heads(
            q_norm=declare.norm("q_norm", head_dim) if config.qk_norm else None,
            k_norm=declare.norm("k_norm", head_dim) if config.qk_norm and has_keys else None,
            query_scale=declare.tensor("query_scale", head_dim) if config.per_dim_query_scale else None,
            sinks=declare.tensor("sinks", ("heads", config.heads)) if config.sinks else None,
            joint_q_norm=declare.norm("joint_q_norm", ("channels", queries[1])) if config.joint_qk_norm else None,
            joint_k_norm=declare.norm("joint_k_norm", ("channels", keys[1]))
            if config.joint_qk_norm and has_keys
            else None,
        ),
        "attention_out": declare.linear(declare.tensor("out", width, values), biased="attention_out" in biases),
    }


def state(config: Attention, earlier: list[State]) -> State:
    """What the layer keeps, given what the layers before it keep."""
    pages = Paged(config.kv_heads, config.head_dim, config.value_dim, config.window)
    if config.kv_layer is None:
        return pages
    if not 0 <= config.kv_layer < len(earlier) or earlier[config.kv_layer] != pages:
        raise ValueError(
            f"layer {len(earlier)} reads the cache of layer {config.kv_layer}, which must come before it, "
            "write a cache, and have the same key heads, sizes and window"
        )
    return SharedWith(config.kv_layer)


def apply(
    config: Attention,
    layer: Layer,
    x: Hidden,
    batch: Batch,
    kept: Any,
    model: Config,
    backend: Backend,
    selected: Selected | None = None,
) -> tuple[Mixed, Any]:
    """`gate * attention(qkv(norm(x)))`."""
    qkv = projections(x, layer.qkv, norm=layer.attention_norm, live=batch.live)
    gate = qkv.pop() if config.gate else None
    qkv = _adjusted(qkv, config, layer.heads, batch, model, backend)
    mixed, kept = attend_any(qkv, layer.heads, config, batch, kept, layer.qkv.dtype, backend, selected)
    if gate is not None:
        mixed *= jnp.repeat(jax.nn.sigmoid(gate), mixed.shape[1] // gate.shape[1], axis=1)
    return mixed, kept


def _adjusted(
    qkv: Projections, config: Attention, heads: Heads, batch: Batch, model: Config, backend: Backend
) -> Projections:
    """What few models do to the projections, and `attend` therefore does not fuse."""
    q, *kv = qkv
    if heads.joint_q_norm:
        q = norm_groups(q, heads.joint_q_norm, q.shape[1], batch, backend)
    if config.query_growth:
        periods = (batch.positions // config.query_growth_period).astype(jnp.float32)
        q *= 1 + config.query_growth * jnp.log1p(periods)[:, None]
    if not kv:
        return [q]
    k, v = kv[0], kv[-1]
    if heads.joint_k_norm:
        k = norm_groups(k, heads.joint_k_norm, k.shape[1], batch, backend)
    if config.v_norm:
        unweighted = Norm(jnp.ones(config.value_dim, jnp.float32), epsilon=model.norm_epsilon)
        v = norm_groups(v, unweighted, config.value_dim, batch, backend)
    return [q, k, v]
