"""One layer's keys or values: how they are encoded and laid out in pages."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from jaxllm.backend import CacheType
from jaxllm.config import PAGE
from jaxllm.layers import Affine
from jaxllm.weights.tiled import LANES

# XLA's CPU back end widens a whole buffer of 16-bit floats in order to write into it, so they are stored as bits.
STORED = {"float32": "float32", "bfloat16": "uint16", "float16": "uint16", "int8": "int8"}


class Store(struct.PyTreeNode):
    """`data` is `[pages, heads, PAGE, dim]`, or transposed in tiles as `[pages, heads, tiles, dim, LANES]`.

    An int8 vector stands for `scale * data + zero`, and `affine` holds the two as bfloat16, the scale below.
    """

    data: Array
    affine: UInt32[Array, "pages heads PAGE"] | None
    dtype: CacheType = struct.field(pytree_node=False)
    dim: int = struct.field(pytree_node=False)  # `data` may be padded past it.

    @property
    def transposed(self) -> bool:
        return self.data.ndim == 5

    def write(self, new: Float[Array, "tokens heads dim"], slots: Int[Array, " tokens"]) -> "Store":
        """Put each token at its slot, which is `page * PAGE + offset`."""
        data, affine = _encode(new, self.dtype)
        if len(slots) == 1:
            return self._update_slices(data, affine, slots)
        # Compiled for an H100, the loop takes 4,098 launches for 2,048 tokens, and the scatter takes one.
        return jax.lax.platform_dependent(data, affine, slots, cpu=self._update_slices, default=self._scatter)

    def _update_slices(self, data: Array, affine: Array | None, slots: Int[Array, " tokens"]) -> "Store":
        def put(array: Array, update: Array, *start: Any) -> Array:
            return jax.lax.dynamic_update_slice(array, update, [jnp.int32(index) for index in start])

        def write_token(token: Any, store: Store) -> Store:
            page, offset = jnp.divmod(slots[token], PAGE)
            if self.transposed:
                tile, lane = jnp.divmod(offset, LANES)
                written = put(store.data, data[token][None, :, None, :, None], page, 0, tile, 0, lane)
            else:
                written = put(store.data, data[token][None, :, None], page, 0, offset, 0)
            if affine is None or store.affine is None:
                return store.replace(data=written)
            return store.replace(data=written, affine=put(store.affine, affine[token][None, :, None], page, 0, offset))

        return write_token(0, self) if len(slots) == 1 else jax.lax.fori_loop(0, len(slots), write_token, self)

    def _scatter(self, data: Array, affine: Array | None, slots: Int[Array, " tokens"]) -> "Store":
        page, offset = jnp.divmod(slots, PAGE)
        tile, lane = jnp.divmod(offset, LANES)
        where = jnp.s_[page, tile, :, lane] if self.transposed else jnp.s_[page, offset, : self.dim]

        def write_head(store: Store, data: Array, affine: Array | None) -> Store:
            return store.replace(
                data=store.data.at[where].set(data),
                affine=None if store.affine is None else store.affine.at[page, offset].set(affine),
            )

        # A mapped axis tells the compiler that each device writes only its own heads.
        return jax.vmap(write_head, 1, 1)(self, data, affine)

    def read(self, pages: Int[Array, "rows pages"]) -> tuple[Float[Array, "rows heads positions dim"], Affine | None]:
        """Each row's pages in turn: floats, or int8 codes with their scales and zero points."""

        def joined(array: Array) -> Array:
            return jax.lax.collapse(array.swapaxes(1, 2), 2, 4)

        data = jnp.take(self.data, pages, axis=0, mode="clip")
        if self.transposed:
            data = jax.lax.collapse(data.swapaxes(4, 5), 3, 5)
        data = joined(data[..., : self.dim])
        if self.affine is None:
            return data.view(self.dtype), None
        both = joined(jnp.take(self.affine, pages, axis=0, mode="clip"))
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
