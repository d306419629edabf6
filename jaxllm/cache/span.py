"""Where one call's tokens sit in their sequences."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int


class Span(struct.PyTreeNode):
    starts: Int[Array, " batch"]
    counts: Int[Array, " batch"]  # The tokens after these are padding.
    prefixes: Int[Array, " batch"]  # Every token sees the positions below this, ahead of it or not.
    totals: Int[Array, " batch"]  # The length of the whole sequence, of which this may be a chunk.
    time: int = struct.field(pytree_node=False)
    slots: Int[Array, " batch"] | None = None  # Each row's slot in the cache, if not its own number.
    table: Int[Array, "batch capacity"] | None = None  # The slot that stores each position, after a reorder.

    @classmethod
    def create(cls, starts: Int[Array, " batch"], counts: Int[Array, " batch"], time: int) -> "Span":
        return cls(starts, counts, jnp.zeros_like(counts), starts + counts, time)

    @property
    def positions(self) -> Int[Array, "batch time"]:
        return self.starts[:, None] + jnp.arange(self.time, dtype=jnp.int32)[None]

    @property
    def live(self) -> Bool[Array, "batch time"]:
        return jnp.arange(self.time, dtype=jnp.int32)[None] < self.counts[:, None]

    @property
    def rows(self) -> Int[Array, " batch"]:
        return jnp.arange(len(self.starts), dtype=jnp.int32) if self.slots is None else self.slots

    def mask(self, past: int, window: int | None) -> Bool[Array, "batch time past"]:
        query, key = self.positions[:, :, None], jnp.arange(past, dtype=jnp.int32)[None, None]
        seen = key < jnp.maximum(query + 1, jnp.minimum(self.prefixes, self.starts + self.counts)[:, None, None])
        return seen if window is None else seen & (key > query - window)
