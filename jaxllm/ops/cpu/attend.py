"""`attend` on the CPU: calls the kernel, which updates the pages in place and reads only the live lengths."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from jaxllm.cache.batch import Batch
from jaxllm.cache.state import KVPages
from jaxllm.cache.store import STORED
from jaxllm.config import PAGE, Attention
from jaxllm.layers import rope_angles
from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.linear import FLOAT_ROWS, norm_scalars
from jaxllm.ops.cpu.structs import ATTEND, FORMS, SEGMENT
from jaxllm.ops.heads import Projections
from jaxllm.weights.nodes import Heads
from jaxllm.weights.tiled import LANES, tile_count

PER_SEQUENCE = ("query_starts", "query_lengths", "past_lengths", "prefix_lengths")
STORES = ("keys", "values", "key_affine", "value_affine")


def attend(
    qkv: Projections,
    heads: Heads,
    config: Attention,
    batch: Batch,
    pages: KVPages,
    selected: UInt32[Array, "tokens words"] | None,
) -> tuple[Float[Array, "tokens heads*value_dim"], KVPages]:
    keys, values = pages
    table = batch.page_table(config.window)
    tokens, (sequences, table_width) = len(batch.tokens), table.shape
    dim, value_dim = config.head_dim, config.value_dim
    padded_dim, padded_value_dim = tile_count(dim) * LANES, tile_count(value_dim) * LANES
    pairs = len(config.rope.frequencies) if config.rope else 0
    if 2 * pairs > dim or not keys.data.dtype == values.data.dtype == STORED[keys.dtype]:
        raise ValueError(f"a {keys.data.dtype} cache with heads of {dim} does not fit this layer")
    writes = config.kv_layer is None
    qkv_width = config.heads * dim + (config.kv_heads * (dim + value_dim) if writes else 0)
    # With fewer blocks of queries than threads can share evenly, each segment of their past is a task of its own.
    partial_count = min(tokens * config.heads, 4 * bridge.THREADS) * -(-table_width * PAGE // SEGMENT)
    scalars = {
        "sequences": sequences,
        "tokens": tokens,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "dim": dim,
        "value_dim": value_dim,
        "pairs": pairs,
        "pages": len(keys.data),
        "table_width": table_width,
        "window": config.window or table_width * PAGE,
        "stored": FORMS.index(keys.dtype),
        "itemsize": keys.data.dtype.itemsize,
        "writes": writes,
        "block_rows": FLOAT_ROWS,
        "partial_count": partial_count,
        "scale": config.scale,
        "cap": config.cap or 0,
        **norm_scalars(heads.q_norm),
    }
    all_heads = len(keys.data), config.kv_heads
    operands = {
        # XLA cancels this against the split of a joined projection.
        "qkv": (jnp.concatenate(qkv, axis=-1), (tokens, qkv_width)),
        "angles": (config.rope and rope_angles(batch.positions, config.rope, batch.total_lengths), (tokens, 2, pairs)),
        "q_norm": (heads.q_norm and heads.q_norm.scale, (dim,)),
        "q_norm_bias": (heads.q_norm and heads.q_norm.bias, (dim,)),
        "k_norm": (heads.k_norm and heads.k_norm.scale, (dim,)),
        "k_norm_bias": (heads.k_norm and heads.k_norm.bias, (dim,)),
        "gains": (None if heads.query_scale is None else heads.query_gains(), (dim,)),
        "sinks": (heads.sinks, (config.heads,)),
        **{name: (getattr(batch, name), (sequences,)) for name in PER_SEQUENCE},
        "page_table": (table, (sequences, table_width)),
        "selected": (selected, (tokens, table_width * PAGE // 32)),
        "keys": (keys.data, (*all_heads, PAGE // LANES, dim, LANES)),
        "values": (values.data, (*all_heads, PAGE, padded_value_dim)),
        "key_affine": (keys.affine, (*all_heads, PAGE)),
        "value_affine": (values.affine, (*all_heads, PAGE)),
    }
    results = {
        "out": (tokens, config.heads * value_dim),
        "queries": (tokens * config.heads + FLOAT_ROWS, padded_dim),
        "partials": (partial_count, FLOAT_ROWS, padded_value_dim + LANES),
        "first_tasks": (2, sequences + 1),
    }
    updated = STORES if writes else ()
    new = bridge.call(f"attend_{keys.dtype}", _main(keys.dtype), ATTEND, scalars, operands, results, updated)
    if not writes:
        return new["out"], pages
    return new["out"], KVPages(
        keys.replace(data=new["keys"], affine=new.get("key_affine")),
        values.replace(data=new["values"], affine=new.get("value_affine")),
    )


def _main(stored: str) -> int:
    products = {f"product_{rows}": native.link("products.plain", stored, min(rows, FLOAT_ROWS)) for rows in (4, 8)}
    segment = native.link("segments.segment", **products)
    stages = {name: native.link(f"attend.{name}", segment=segment) for name in ("split", "mix")}
    return native.link("attend.main", parallel=bridge.parallel(), write=native.link("heads.write"), **stages)
