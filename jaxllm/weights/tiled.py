"""The layout that the CPU kernels read: tiles of 32 outputs, each one stream of memory."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from jaxllm.weights.quantized import Matrix, Quantized

LANES = 32


class Tiled(struct.PyTreeNode):
    """A matrix whose every array `[*experts, outputs, n]` is stored as `[*experts, tiles, words, LANES]`.

    A word is what one lane of a dot-product instruction takes: two bfloat16, four bytes of codes, or one number.
    Words are unsigned integers, because XLA would widen a whole array of 16-bit floats in order to index it.
    """

    words: Matrix
    types: tuple[str, ...] = struct.field(pytree_node=False)  # What each array of `words` really holds.
    shape: tuple[int, ...] = struct.field(pytree_node=False)

    @classmethod
    def create(cls, matrices: Sequence[Any], gated: bool, allocate: Callable[..., np.ndarray]) -> "Tiled":
        """Tile matrices of one form, end to end, or with alternating tiles if the first gates the second."""
        *experts, _, inputs = matrices[0].shape
        outputs = [matrix.shape[-2] for matrix in matrices]
        tiles = 2 * tile_count(outputs[0]) if gated else tile_count(sum(outputs))

        def tile(*parts: Any) -> np.ndarray:
            words = [_to_words(np.asarray(part)) for part in parts]
            tiled = allocate((*experts, tiles, words[0].shape[-1], LANES), words[0].dtype)
            if not gated and any(size % LANES for size in outputs[:-1]):
                words = [np.concatenate(words, axis=-2)]
            first = 0
            for index, part in enumerate(words):
                _fill(tiled[..., index::2, :, :] if gated else tiled[..., first:, :, :], part)
                first += part.shape[-2] // LANES
            return tiled

        types = tuple(part.dtype.name for part in jax.tree.leaves(matrices[0]))
        return cls(jax.tree.map(tile, *matrices), types, (*experts, sum(outputs), inputs))

    def __getitem__(self, rows: Int[Array, "*batch"]) -> Matrix:
        """Stored rows in their plain form, as `[*experts, *batch, inputs]`."""

        def plain(words: Array, dtype: str) -> Array:
            picked = jnp.moveaxis(
                words[..., rows // LANES, :, rows % LANES], range(rows.ndim), range(-1 - rows.ndim, -1)
            )
            return picked.view(dtype)

        parts, form = jax.tree.flatten(self.words)
        matrix = form.unflatten(map(plain, parts, self.types))
        return matrix if isinstance(matrix, Quantized) else matrix[..., : self.shape[-1]]


def tile_count(outputs: int) -> int:
    return -(-outputs // LANES)


def _to_words(part: np.ndarray) -> np.ndarray:
    if part.dtype == jnp.bfloat16 and part.shape[-1] % 2:
        part = np.concatenate([part, np.zeros_like(part[..., :1])], axis=-1)
    if part.dtype in (jnp.bfloat16, np.uint8):
        return np.ascontiguousarray(part).view(np.uint32)
    return part.view(f"uint{8 * part.itemsize}")


def _fill(tiles: np.ndarray, rows: np.ndarray) -> None:
    whole, rest = divmod(rows.shape[-2], LANES)
    by_output = tiles.swapaxes(-1, -2)
    by_output[..., :whole, :, :] = rows[..., : whole * LANES, :].reshape(*rows.shape[:-2], whole, LANES, rows.shape[-1])
    if rest:
        by_output[..., whole, :rest, :] = rows[..., whole * LANES :, :]
