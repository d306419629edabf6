"""One layer's keys or values: how they are encoded and laid out."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, UInt32

from jaxllm.backend import CacheType
from jaxllm.cache.span import Span
from jaxllm.layers import Affine
from jaxllm.weights.tiled import LANES

# XLA's CPU back end widens a whole buffer of 16-bit floats in order to write into it, so they are stored as bits.
STORED = {"float32": "float32", "bfloat16": "uint16", "float16": "uint16", "int8": "int8"}


class Store(struct.PyTreeNode):
    """`data` is `[slots, heads, capacity, dim]`, or transposed in tiles as `[slots, heads, tiles, dim, LANES]`.

    An int8 vector stands for `scale * data + zero`, and `affine` holds the two as bfloat16, the scale below.
    """

    data: Array
    affine: UInt32[Array, "slots heads capacity"] | None
    dtype: CacheType = struct.field(pytree_node=False)
    dim: int = struct.field(pytree_node=False)  # `data` may be padded past it.

    @property
    def transposed(self) -> bool:
        return self.data.ndim == 5

    @property
    def capacity(self) -> int:
        return self.data.shape[2] * (LANES if self.transposed else 1)

    def write(self, new: Float[Array, "batch time heads dim"], span: Span) -> "Store":
        # A scatter is one dynamic_update_slice per token that, unlike it, drops padding and never clamps.
        at = jnp.where(span.live, span.positions, self.capacity)

        def head(store: Store, new: Array, at: Array, *slot: Array) -> Store:
            data, affine = _encode(new, self.dtype)
            where = jnp.s_[at // LANES, :, at % LANES] if self.transposed else jnp.s_[at, : self.dim]
            return store.replace(
                data=store.data.at[*slot, *where].set(data, mode="drop"),
                affine=None if store.affine is None else store.affine.at[*slot, at].set(affine, mode="drop"),
            )

        # Mapped axes tell the compiler that each device writes only its own heads and rows.
        if span.slots is None and span.table is None:
            return jax.vmap(jax.vmap(head, (0, 1, 1)))(self, new, jnp.broadcast_to(at[..., None], new.shape[:3]))
        slot = span.rows[:, None] if span.table is None else jnp.take_along_axis(span.table, at, 1, mode="clip")
        return jax.vmap(head, (1, 2, None, None), 1)(self, new, at, slot)

    def read(self, span: Span) -> Float[Array, "batch heads capacity dim"]:
        data, affine = self.read_encoded(span)
        return data if affine is None else affine[0][..., None] * data.astype(jnp.float32) + affine[1][..., None]

    def read_encoded(self, span: Span) -> tuple[Array, Affine | None]:
        """Floats, or int8 codes with their scales and zero points."""

        def rows(array: Array) -> Array:
            if span.table is None:
                return array if span.slots is None else array.at[span.slots].get(mode="clip")
            return array[span.table, :, jnp.arange(self.capacity)[None]].swapaxes(1, 2)

        data = self.data
        if self.transposed:
            data = data.swapaxes(3, 4).reshape(*data.shape[:2], self.capacity, self.dim)
        data = rows(data[..., : self.dim])
        if self.affine is None:
            return data.view(self.dtype), None
        both = rows(self.affine)
        return data, ((both << 16).view(jnp.float32), (both >> 16 << 16).view(jnp.float32))


def _encode(new: Float[Array, "*rows dim"], dtype: CacheType) -> tuple[Array, UInt32[Array, "*rows"] | None]:
    new = new.astype(jnp.float32)
    if dtype == "float16":
        new = jnp.clip(new, -65504, 65504)
    if dtype != "int8":
        return new.astype(dtype).view(STORED[dtype]), None
    zero = _to_bfloat16((new.max(-1, keepdims=True) + new.min(-1, keepdims=True)) / 2)
    scale = _to_bfloat16(jnp.abs(new - zero).max(-1, keepdims=True) / 127)
    codes = jnp.round((new - zero) / jnp.where(scale > 0, scale, 1)).clip(-127, 127).astype(jnp.int8)
    return codes, (zero.view(jnp.uint32) | scale.view(jnp.uint32) >> 16)[..., 0]


def _to_bfloat16(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
