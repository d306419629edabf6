"""What comes before attention, in one launch: query and key norms, RoPE and the cache's write. A block takes a head."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int32, UInt16

from kernels_pallas.gpu.attention import stored_rows
from kernels_pallas.gpu.launch import await_inputs, launch, load, store, warp_layout

Stored = UInt16[Array, "slots kv_heads capacity dim"]


def write_heads(
    qkv: Float32[Array, "batch time all_heads dim"],
    turns: Float32[Array, "batch time 2 dim/2"],
    keys: Stored,
    values: Stored,
    spans: Int32[Array, "4 batch"],
    gains: tuple[Float32[Array, " dim"], Float32[Array, " dim"]] | None,
    *,
    dtype: Any,
    gain_offset: float = 0,
    epsilon: float = 0,
) -> tuple[Float[Array, "batch kv_heads rows dim"], Stored, Stored]:
    """The queries as `attention` takes them, and the new cache. With `gains`, queries and keys pass an RMS norm."""
    (batch, time, all_heads, dim), kv_heads = qkv.shape, keys.shape[1]
    heads = all_heads - 2 * kv_heads
    group, halves = heads // kv_heads, (pl.ds(0, dim // 2), pl.ds(dim // 2, dim // 2))
    layout, largest = warp_layout(dim // 2), float(jnp.finfo(dtype).max)
    stores = jax.new_ref(keys), jax.new_ref(values)

    def write_heads(qkv_ref: Any, turns_ref: Any, spans_ref: Any, gain_refs: Any, q_ref: Any) -> None:
        sequence, token, head = map(lax.axis_index, ("sequence", "token", "head"))
        await_inputs()
        slot, start, count = (spans_ref[field, sequence] for field in range(3))
        x = [load(qkv_ref.at[sequence, token, head, half], layout) for half in halves]
        cos, sin = (load(turns_ref.at[sequence, token, part], layout) for part in range(2))

        def turned(which: int) -> list[Array]:
            first, second = x
            if gains:
                scale = lax.rsqrt((first * first + second * second).sum() / dim + epsilon)
                gain = [load(gain_refs[which].at[half], layout) + gain_offset for half in halves]
                first, second = first * scale * gain[0], second * scale * gain[1]
            return [first * cos - second * sin, second * cos + first * sin]

        def put(ref: Any, parts: list[Array]) -> None:
            for half, part in zip(halves, parts, strict=True):
                narrow = jnp.clip(part, -largest, largest).astype(dtype)
                store(ref.at[half], lax.bitcast_convert_type(narrow, ref.dtype))

        is_query, is_value, live = head < heads, head >= heads + kv_heads, token < count
        row = sequence, lax.div(head, group), token * group + lax.rem(head, group)
        place = slot, lax.rem(head - heads, kv_heads), start + token
        pl.when(is_query)(lambda: put(q_ref.at[row], turned(0)))
        pl.when(live & ~is_query & ~is_value)(lambda: put(stores[0].at[place], turned(1)))
        pl.when(live & is_value)(lambda: put(stores[1].at[place], x))

    out = jax.ShapeDtypeStruct((batch, kv_heads, stored_rows(time * group), dim), dtype)
    q = launch(write_heads, {"sequence": batch, "token": time, "head": all_heads}, out)(qkv, turns, spans, gains)
    return q, jax.freeze(stores[0]), jax.freeze(stores[1])
