"""One form for every quantised matrix."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int8, Shaped, UInt8

CHUNK = 32  # Inputs whose codes are stored together.
PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # The widths that a code is cut into, low bits first.


class Quantized(struct.PyTreeNode):
    """A matrix whose values are `scale * group_scale * (code - zero) - min * group_min`.

    Scales and mins cover blocks of 32 or 256 inputs, and their int8 factors cover groups of 16 or 32. An absent
    factor is 1 and an absent min is 0. Inputs are padded to whole chunks. A chunk stores its planes in turn: a plane
    of width w takes 4w bytes, and holds input i in byte `i % 4w` at bit `w * (i // 4w)`.

    With a `codebook` of 16 bytes, each code of four bits first picks one of them. An int8 scale n stands for `2 ** n`.
    """

    codes: UInt8[Array, "*experts outputs bytes"]
    scales: Shaped[Array, "*experts outputs blocks"]  # float16, float32 or int8
    group_scales: Int8[Array, "*experts outputs groups"] | None = None
    mins: Float[Array, "*experts outputs blocks"] | None = None
    group_mins: Int8[Array, "*experts outputs groups"] | None = None
    bits: int = struct.field(pytree_node=False, default=8)
    zero: int = struct.field(pytree_node=False, default=128)
    padding: int = struct.field(pytree_node=False, default=0)
    codebook: tuple[int, ...] | None = struct.field(pytree_node=False, default=None)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits - self.padding)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in jax.tree.leaves(self))

    def __getitem__(self, rows: Any) -> "Quantized":
        """Select experts or outputs."""
        return jax.tree.map(lambda part: part[rows], self)

    def linear_form(self) -> "Quantized":
        """The same values without a codebook, and with scales that are floats."""
        matrix = self
        if self.codebook:
            codes = jnp.take(jnp.array(self.codebook, jnp.uint8), join_planes(self.codes, self.bits), mode="clip")
            matrix = matrix.replace(codes=codes, bits=8, codebook=None)
        if self.scales.dtype == jnp.int8:  # Below float32's normal range, a power of two counts as zero.
            exponents = jnp.maximum(jnp.asarray(self.scales, jnp.int32) + 127, 0)
            matrix = matrix.replace(scales=(exponents << 23).view(jnp.float32))
        return matrix

    def dequantize(self) -> Float[Array, "*experts outputs inputs"]:
        if self.codebook or self.scales.dtype == jnp.int8:
            return self.linear_form().dequantize()
        codes = join_planes(self.codes, self.bits)

        def per_input(factor: Array | None) -> Array | float:
            if factor is None:
                return 1.0
            return jnp.repeat(factor.astype(jnp.float32), codes.shape[-1] // factor.shape[-1], axis=-1)

        values = per_input(self.scales) * per_input(self.group_scales) * (codes.astype(jnp.float32) - self.zero)
        if self.mins is not None:
            values -= per_input(self.mins) * per_input(self.group_mins)
        return values[..., : self.shape[-1]]


Matrix = Array | Quantized


def dense(matrix: Matrix, dtype: Any) -> Float[Array, "*experts outputs inputs"]:
    return (matrix.dequantize() if isinstance(matrix, Quantized) else jnp.asarray(matrix)).astype(dtype)


def cut_planes(codes: UInt8[Any, "*rows inputs"], bits: int) -> UInt8[Any, "*rows bytes"]:
    """Store one code per byte as `Quantized.codes`, in NumPy or in JAX."""
    chunks, planes, low = codes.reshape(-1, CHUNK), [], 0
    for width in PLANES[bits]:
        fields = ((chunks >> low) & (2**width - 1)).reshape(len(chunks), 8 // width, 4 * width)
        planes.append(sum(fields[:, i] << (i * width) for i in range(8 // width)))
        low += width
    return codes.__array_namespace__().concatenate(planes, axis=-1).reshape(*codes.shape[:-1], -1)


def join_planes(stored: UInt8[Array, "*rows bytes"], bits: int) -> UInt8[Array, "*rows inputs"]:
    chunks, codes, low = jnp.reshape(stored, (*stored.shape[:-1], -1, 1, 4 * bits)), jnp.uint8(0), 0
    for width in PLANES[bits]:
        shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(*[1] * stored.ndim, -1, 1)
        fields = (chunks[..., 4 * low : 4 * (low + width)] >> shifts) & (2**width - 1)
        codes |= fields.reshape(*stored.shape[:-1], -1) << low
        low += width
    return codes
