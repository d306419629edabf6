"""What comes before attention, in one launch: query and key norms, RoPE and the cache's write.

A block takes one token's query head, or its key head with that key's value. The launch itself is most of the cost.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, UInt16

from kernels_pallas.gpu.attention import stored_rows
from kernels_pallas.gpu.launch import await_inputs, launch, load, store, warp_layout
from kernels_pallas.gpu.tiles import KEYS

Stored = UInt16[Array, "pages kv_heads KEYS _"]
PADDING = -1  # The place of a token for which nothing is written.


class Targets(NamedTuple):
    """Where each token's heads go. They travel as one array, which XLA computes in one launch."""

    place: Any  # Of its queries, as `tile * tile_tokens + index`, or else `PADDING`.
    slot: Any  # Of its keys and values, as `page * KEYS + offset`.


class Written(NamedTuple):
    q: Float[Array, "tiles kv_heads rows dim"]  # As `attention` takes them.
    stores: tuple[Stored, ...]


def fits(pairs: int) -> bool:
    """Each piece of a head has to start where a thread can load several numbers at once."""
    return pairs % 8 == 0


def write_heads(
    qkv: Float32[Array, "tokens width"],
    angles: Float32[Array, "tokens 2 pairs"] | None,
    stores: tuple[Stored, ...],
    targets: Targets,
    gains: tuple[Float32[Array, " dim"], ...],
    *,
    tiles: int,
    tile_tokens: int,
    kv_heads: int,
    group: int,
    dim: int,
    dtype: Any,
    gain_offset: float = 0,
    epsilon: float = 0,
) -> Written:
    """`stores` are the keys and values; without them, `qkv` has only queries. `gains` are those of their RMS norms.

    A value that is not finite is stored as zeros, and its key as NaN.
    """
    heads, pairs = kv_heads * group, 0 if angles is None else angles.shape[-1]
    # The two halves that RoPE rotates, and the rest of a head.
    pieces = [(start, size) for start, size in ((0, pairs), (pairs, pairs), (2 * pairs, dim - 2 * pairs)) if size]
    largest = float(jnp.finfo(dtype).max)
    store_refs = [jax.new_ref(one) for one in stores]

    def read(ref: Any, start: Array | int, size: int) -> Array:
        return load(ref.at[pl.ds(start, size)], warp_layout(size))

    def write(ref: Any, start: int, x: Array) -> None:
        store(ref.at[pl.ds(start, len(x))], lax.bitcast_convert_type(x.astype(dtype), ref.dtype))

    def write_heads(qkv_ref: Any, angles_ref: Any, targets_ref: Any, gain_refs: Any, q_ref: Any) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")
        await_inputs()
        target = Targets(*(targets_ref[field, token] for field in range(len(targets))))
        raw = [read(qkv_ref.at[token], head * dim + start, size) for start, size in pieces]
        cos_sin = [read(angles_ref.at[token, part], 0, pairs) for part in range(2) if pairs]

        def normed_and_rotated(norm: int) -> list[Array]:
            x = raw
            if gains:
                scale = lax.rsqrt(sum((one * one).sum() for one in x) / dim + epsilon)
                gain = [read(gain_refs[norm], *piece) + gain_offset for piece in pieces]
                x = [one * scale * own_gain for one, own_gain in zip(x, gain, strict=True)]
            if pairs:
                (first, second, *rest), (cos, sin) = x, cos_sin
                x = [first * cos - second * sin, second * cos + first * sin, *rest]
            return [jnp.clip(one, -largest, largest) for one in x]

        def write_query() -> None:
            row = lax.rem(target.place, tile_tokens) * group + lax.rem(head, group)
            ref = q_ref.at[lax.div(target.place, tile_tokens), lax.div(head, group), row]
            for (start, _), x in zip(pieces, normed_and_rotated(0), strict=True):
                write(ref, start, x)

        def write_key_and_value() -> None:
            kv_head, value_dim = head - heads, stores[1].shape[-1]
            page, offset = lax.div(target.slot, KEYS), lax.rem(target.slot, KEYS)
            key_ref, value_ref = (ref.at[page, kv_head, offset] for ref in store_refs)
            value = read(qkv_ref.at[token], (heads + kv_heads) * dim + kv_head * value_dim, value_dim)
            is_finite = jnp.where(jnp.abs(value) < jnp.inf, 0.0, 1.0).sum() == 0
            write(value_ref, 0, jnp.where(is_finite, jnp.clip(value, -largest, largest), 0))
            for (start, _), x in zip(pieces, normed_and_rotated(1), strict=True):
                write(key_ref, start, jnp.where(is_finite, x, jnp.nan))

        live = target.place != PADDING
        pl.when(live & (head < heads))(write_query)
        if stores:
            pl.when(live & (head >= heads))(write_key_and_value)

    out = jax.ShapeDtypeStruct((tiles, kv_heads, stored_rows(tile_tokens * group), dim), dtype)
    grid = {"token": len(qkv), "head": heads + kv_heads if stores else heads}
    q = launch(write_heads, grid, out)(qkv, angles, jnp.stack(targets), gains)
    return Written(q, tuple(jax.freeze(ref) for ref in store_refs))
