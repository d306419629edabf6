"""The layout of a quantised matrix that the GPU kernel reads, which `kernels_pallas.gpu.quantized` describes."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int, UInt32

from jaxllm.weights.quantized import Quantized, cut_planes, join_planes
from kernels_pallas.gpu.tiles import COLUMNS, INPUTS, OUTPUTS


class Banded(struct.PyTreeNode):
    """Codes are `[bands, tiles, OUTPUTS, words]`, and each factor is `[bands, tiles, groups, OUTPUTS]`."""

    tiles: Quantized
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    @staticmethod
    @jax.jit
    def create(matrix: Quantized) -> "Banded":
        matrix = matrix.linear_form()  # The kernel has no codebook.
        outputs, inputs = matrix.shape[0], matrix.shape[1] + matrix.padding

        def tiled(part: Array) -> Array:
            per_tile = part.shape[1] * INPUTS // inputs
            part = jnp.pad(part, ((0, -outputs % OUTPUTS), (0, -part.shape[1] % per_tile)))
            return part.reshape(len(part) // OUTPUTS, OUTPUTS, -1, per_tile).transpose(0, 2, 3, 1)

        tiles = jax.tree.map(tiled, matrix.replace(codes=join_planes(matrix.codes, matrix.bits)))
        codes = tiles.codes.reshape(*tiles.codes.shape[:2], -1, COLUMNS, OUTPUTS)
        words = _joined(
            [(word, codes[:, :, code].astype(jnp.uint32), at) for code, word, at in _pieces(matrix.bits)], 2
        )
        return Banded(tiles.replace(codes=jax.lax.collapse(words, 2, 4).swapaxes(2, 3)), matrix.shape)

    def __getitem__(self, rows: Int[Array, "*batch"]) -> Quantized:
        """Stored rows in their plain form."""
        bits, inputs = self.tiles.bits, self.shape[1] + self.tiles.padding
        band, row = jnp.divmod(rows.ravel(), OUTPUTS)
        picked = jax.tree.map(lambda part: part[band, :, :, row], self.tiles.replace(codes=None))
        words = self.tiles.codes[band, :, row].reshape(len(row), -1, bits, COLUMNS)
        codes = _joined([(code, words[:, :, word], -at) for code, word, at in _pieces(bits)], 2) & (2**bits - 1)
        picked = picked.replace(codes=codes.astype(jnp.uint8))

        def plain(part: Array) -> Array:
            tiles, part = part.shape[1], part.reshape(*rows.shape, -1)
            return part[..., : part.shape[-1] * inputs // (tiles * INPUTS)]

        matrix = jax.tree.map(plain, picked)
        return matrix.replace(codes=cut_planes(matrix.codes, bits))


def _pieces(bits: int) -> list[tuple[int, int, int]]:
    """Each code of a column, a word that holds some of it, and the bit of that word where it starts."""
    places = ((code, word, code * bits - 32 * word) for code in range(INPUTS // COLUMNS) for word in range(bits))
    return [(code, word, start) for code, word, start in places if -bits < start < 32]


def _joined(pieces: list[tuple[int, UInt32[Array, "*shape"], int]], axis: int) -> UInt32[Array, "..."]:
    """Shifts each piece to the left, and stacks the sums of those with the same index."""
    sums: dict[int, Any] = collections.defaultdict(int)
    for index, piece, left in pieces:
        sums[index] |= piece << left if left >= 0 else piece >> -left
    return jnp.stack([sums[index] for index in range(len(sums))], axis)
