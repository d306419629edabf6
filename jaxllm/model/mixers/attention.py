"""Grouped-query attention."""

from typing import Any

from jaxtyping import Array, Bool

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Paged, SharedWith, State
from jaxllm.config import Attention
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import attend, attend_whole
from jaxllm.ops.linear import linear, projections
from jaxllm.weights.nodes import Heads


def parameters(config: Attention, declare: Declare) -> dict[str, Any]:
    """This mixer's fields of `Layer`."""
    biases, width, head_dim = declare.config.biases, declare.width, ("head_dim", config.head_dim)
    has_keys = config.kv_layer is None
    qkv = [declare.tensor("q", ("heads", config.heads * config.head_dim), width)]
    if has_keys:
        qkv.append(declare.tensor("k", ("kv_heads", config.kv_heads * config.head_dim), width))
        qkv.append(declare.tensor("v", ("kv_heads", config.kv_heads * config.value_dim), width))
    out = declare.tensor("out", width, ("heads", config.heads * config.value_dim))
    return {
        "qkv": declare.linear(*qkv, biased="qkv" in biases),
        "heads": Heads(
            q_norm=declare.norm("q_norm", head_dim) if config.qk_norm else None,
            k_norm=declare.norm("k_norm", head_dim) if config.qk_norm and has_keys else None,
            query_scale=declare.tensor("query_scale", head_dim) if config.per_dim_query_scale else None,
            sinks=declare.tensor("sinks", ("heads", config.heads)) if config.sinks else None,
        ),
        "attention_out": declare.linear(out, biased="attention_out" in biases),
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
    wanted: Bool[Array, " tokens"],
    backend: Backend,
) -> tuple[Hidden, Any]:
    """`x + out(attention(qkv(norm(x))))` at the `wanted` tokens, and the layer's state after all live ones."""
    assert isinstance(layer.heads, Heads)
    qkv = projections(x, layer.qkv, norm=layer.attention_norm, live=batch.live)
    if batch.page_tables:
        mixed, kept = attend(qkv, layer.heads, config, batch, kept, layer.qkv.dtype, backend)
    else:
        mixed, kept = attend_whole(qkv, layer.heads, config, batch, kept, layer.qkv.dtype)
    return linear(mixed, layer.attention_out, out_norm=layer.attention_out_norm, residual=x, live=wanted), kept
