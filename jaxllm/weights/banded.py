"""The layout of a quantised matrix that the GPU kernel reads, which `kernels_pallas.gpu.quantized` describes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

import jaxllm.pytree as struct
from jaxllm.weights.quantized import Quantized, cut_planes, join_planes

BAND, TILE, COLUMNS = 64, 256, 8  # The outputs and the inputs of a tile, and the columns of words that hold its codes.


class Banded(struct.PyTreeNode):
    """Codes are `[bands, tiles, BAND, words]` words, and each factor is `[bands, tiles, groups, BAND]`."""

    tiles: Quantized
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    @staticmethod
    @jax.jit
    def create(matrix: Quantized) -> "Banded":
        outputs, inputs = matrix.shape[0], matrix.shape[1] + matrix.padding

        def tiled(part: Array) -> Array:
            per_tile = part.shape[1] * TILE // inputs
            part = jnp.pad(part, ((0, -outputs % BAND), (0, -part.shape[1] % per_tile)))
            return part.reshape(len(part) // BAND, BAND, -1, per_tile).transpose(0, 2, 3, 1)

        tiles = jax.tree.map(tiled, matrix.replace(codes=join_planes(matrix.codes, matrix.bits)))
        codes = tiles.codes.reshape(*tiles.codes.shape[:2], 1, -1, COLUMNS, BAND).astype(jnp.uint32)
        words = _shifted(codes, _places(matrix.bits).reshape(1, 1, matrix.bits, -1, 1, 1)).sum(3, dtype=jnp.uint32)
        return Banded(tiles.replace(codes=jax.lax.collapse(words, 2, 4).swapaxes(2, 3)), matrix.shape)

    def __getitem__(self, rows: Int[Array, "*batch"]) -> Quantized:
        """Stored rows in their plain form."""
        bits, inputs = self.tiles.bits, self.shape[1] + self.tiles.padding
        band, row = jnp.divmod(rows.ravel(), BAND)
        picked = jax.tree.map(lambda part: part[band, :, :, row], self.tiles.replace(codes=None))
        words = self.tiles.codes[band, :, row].reshape(len(row), -1, bits, 1, COLUMNS)
        pieces = _shifted(words, -_places(bits)[None, None, :, :, None]) & (2**bits - 1)
        picked = picked.replace(codes=pieces.sum(2, dtype=jnp.uint32).astype(jnp.uint8))

        def plain(part: Array) -> Array:
            tiles, part = part.shape[1], part.reshape(*rows.shape, -1)
            return part[..., : part.shape[-1] * inputs // (tiles * TILE)]

        matrix = jax.tree.map(plain, picked)
        return matrix.replace(codes=cut_planes(matrix.codes, bits))


def _places(bits: int) -> Int[np.ndarray, "words codes"]:
    """Where each of a column's codes starts, counted from the start of each of its words."""
    return np.arange(TILE // COLUMNS)[None] * bits - 32 * np.arange(bits)[:, None]


def _shifted(x: UInt32[Array, "..."], left: Int[np.ndarray, "..."]) -> UInt32[Array, "..."]:
    """XLA gives zero for a shift by 32 or more."""
    return x << left.clip(0).astype(np.uint32) >> (-left).clip(0).astype(np.uint32)
