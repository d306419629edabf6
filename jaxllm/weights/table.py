"""A matrix that is only looked up, and stays where it is stored."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

BLOCK_VALUES = 1 << 22  # For reading all of a table.


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Table:
    """To JAX it has no arrays. So it takes no device memory, and it has no gradient."""

    shape: tuple[int, ...]  # Its rows, and the size of each.
    rows: Callable[[Int[np.ndarray, " count"]], Any]  # Gives a NumPy matrix, or a `Quantized` of NumPy arrays.
    identity: Callable[[], bytes]  # Differs for other values, and does not have to read them.

    @classmethod
    def in_memory(cls, matrix: Any) -> "Table":
        matrix = jax.tree.map(np.ascontiguousarray, matrix)

        def identity() -> bytes:
            return b"".join(hashlib.sha256(part.view(np.uint8).data).digest() for part in jax.tree.leaves(matrix))

        return cls(matrix.shape, matrix.__getitem__, identity)

    def form(self, count: int) -> Any:
        """The shapes and types of so many rows."""
        row = self.rows(np.zeros(1, np.int32))
        return jax.tree.map(lambda part: jax.ShapeDtypeStruct((count, *part.shape[1:]), part.dtype), row)

    def blocks(self) -> list[range]:
        """Runs of rows that are small enough to hold, and cover the table."""
        size = max(BLOCK_VALUES // self.shape[1], 1)
        return [range(first, min(first + size, self.shape[0])) for first in range(0, self.shape[0], size)]
