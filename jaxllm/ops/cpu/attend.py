"""`attend` on the CPU: calls the kernel, which updates the cache in place and reads only the live length."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.cache.kv import LayerCache
from jaxllm.cache.span import Span
from jaxllm.cache.store import STORED
from jaxllm.layers import rope_turns
from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.linear import FLOAT_ROWS, norm_scalars
from jaxllm.ops.cpu.structs import ATTEND, FORMS, SEGMENT
from jaxllm.weights.nodes import Heads
from jaxllm.weights.tiled import LANES, tile_count


def attend(
    qkv: list[Float[Array, "batch time _"]], heads: Heads, span: Span, cache: LayerCache
) -> tuple[Float[Array, "batch time heads*dim"], LayerCache]:
    (keys, values), (batch, time, width), dim = cache, qkv[0].shape, heads.dim
    slots, kv_heads, tiles = keys.data.shape[:3]
    capacity, padded, group = tiles * LANES, tile_count(dim) * LANES, width // dim // kv_heads
    pairs = len(heads.rope.frequencies) if heads.rope else 0
    if 2 * pairs > dim or not keys.data.dtype == values.data.dtype == STORED[keys.dtype]:
        raise ValueError(f"a {keys.data.dtype} cache with heads of {dim} does not fit this layer")
    block_rows = min(FLOAT_ROWS, 4 if time * group <= 4 else 8)
    # With fewer blocks of queries than threads can share evenly, each segment of their past is a task of its own.
    blocks = min(batch * kv_heads * -(-time * group // block_rows), 4 * bridge.THREADS)
    partial_count = blocks * -(-capacity // SEGMENT)
    scalars = {
        "batch": batch,
        "time": time,
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "dim": dim,
        "pairs": pairs,
        "slot_count": slots,
        "capacity": capacity,
        "window": heads.window or capacity,
        "stored": FORMS.index(keys.dtype),
        "itemsize": keys.data.dtype.itemsize,
        "block_rows": block_rows,
        "partial_count": partial_count,
        "scale": heads.scale,
        "cap": heads.cap or 0,
        **norm_scalars(heads.q_norm),
    }
    operands = {
        # XLA cancels this against the split of a joined projection.
        "qkv": (jnp.concatenate(qkv, axis=-1), (batch, time, kv_heads * (group + 2) * dim)),
        "turns": (heads.rope and rope_turns(span.positions, heads.rope, span.totals), (batch, time, 2, pairs)),
        "q_norm": (heads.q_norm and heads.q_norm.scale, (dim,)),
        "k_norm": (heads.k_norm and heads.k_norm.scale, (dim,)),
        "gains": (None if heads.query_scale is None else heads.query_gains(), (dim,)),
        **{name: (getattr(span, name), (batch,)) for name in ("starts", "counts", "prefixes", "slots")},
        "table": (span.table, (batch, capacity)),
        "keys": (keys.data, (slots, kv_heads, tiles, dim, LANES)),
        "values": (values.data, (slots, kv_heads, capacity, padded)),
        "key_affine": (keys.affine, (slots, kv_heads, capacity)),
        "value_affine": (values.affine, (slots, kv_heads, capacity)),
    }
    scratch = {
        "queries": (batch * time * kv_heads * group + block_rows, padded),
        "partials": (partial_count, block_rows, padded + LANES),
        "order": (batch,),
    }
    name, updated = f"attend_{keys.dtype}_{block_rows}", ("keys", "values", "key_affine", "value_affine")
    results = {"out": (batch, time, width), **scratch}
    new = bridge.call(name, _main(keys.dtype, block_rows), ATTEND, scalars, operands, results, updated)
    return new["out"], (
        keys.replace(data=new["keys"], affine=new.get("key_affine")),
        values.replace(data=new["values"], affine=new.get("value_affine")),
    )


def _main(stored: str, block_rows: int) -> int:
    segment = native.link("segments.segment", product=native.link("products.plain", stored, block_rows))
    write, mix = native.link("heads.write"), native.link("attend.mix", segment=segment)
    split = native.link("attend.split", segment=segment)
    return native.link("attend.main", parallel=bridge.parallel(), write=write, split=split, mix=mix)
