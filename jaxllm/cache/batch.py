"""What one call of the decoder sees. Prefill, decoding and drafts are the same call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxllm.config import PAGE, SPARE_PAGE

PerToken = Int[Array, " tokens"]
PerSequence = Int[Array, " sequences"]
PageTable = Int[Array, "sequences pages"]  # The page that holds each 64 positions of each sequence.
FULL = 0  # Stands for the window of layers that have none.
RECURRENT = -1  # The same for recurrent layers. Their table has each sequence's slot of state in its first column.


class Batch(struct.PyTreeNode):
    """New tokens of several sequences, flat and ragged: each sequence has a run of them, and the rest is padding.

    On a mesh, each of `shards` shards of the data axis holds an equal part of every array, and has pages of its own.
    Numbers of tokens, sequences and pages then count from the start of their shard.
    """

    tokens: PerToken
    positions: PerToken
    sequence_of_token: PerToken
    total_lengths: PerToken  # Of the token's whole sequence, of which this call may see a chunk.
    live: Bool[Array, " tokens"]  # False at padding.

    query_starts: PerSequence  # Where its run of tokens starts.
    query_lengths: PerSequence
    past_lengths: PerSequence  # The tokens that the cache held before.
    prefix_lengths: PerSequence  # Every token sees the positions below this, ahead of it or not.
    page_tables: dict[int, PageTable]  # By the window of the layers that use it. Empty without a cache.

    max_query: int = struct.field(pytree_node=False)  # No run is longer.
    shards: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def ragged(cls, tokens: PerToken, query_lengths: PerSequence, shards: int = 1, **sequences: Any) -> "Batch":
        """Runs that follow each other without a gap. `sequences` are as for `padded`."""
        ends = jnp.cumsum(query_lengths.reshape(shards, -1), axis=1, dtype=jnp.int32)
        index = jnp.arange(len(tokens) // shards, dtype=jnp.int32)
        sequence_of_token = jnp.sum(index[None, :, None] >= ends[:, None, :-1], axis=2, dtype=jnp.int32)
        query_starts = ends.ravel() - query_lengths
        return cls._create(tokens, sequence_of_token, query_starts, query_lengths, len(index), shards, **sequences)

    @classmethod
    def padded(
        cls, tokens: Int[Array, "sequences time"], query_lengths: PerSequence, shards: int = 1, **sequences: Any
    ) -> "Batch":
        """Rows that are padded on the right.

        `sequences` may have `past_lengths`, `prefix_lengths`, `total_lengths` and `page_tables`.
        """
        count, time = tokens.shape
        rows = jnp.broadcast_to(jnp.arange(count // shards, dtype=jnp.int32)[None], (shards, count // shards))
        sequence_of_token = jnp.repeat(rows, time, axis=1)
        query_starts = rows.ravel() * time
        return cls._create(tokens.ravel(), sequence_of_token, query_starts, query_lengths, time, shards, **sequences)

    @classmethod
    def _create(
        cls,
        tokens: PerToken,
        sequence_of_token: Int[Array, "shards tokens"],
        query_starts: PerSequence,
        query_lengths: PerSequence,
        max_query: int,
        shards: int,
        past_lengths: PerSequence | None = None,
        prefix_lengths: PerSequence | None = None,
        total_lengths: PerSequence | None = None,
        page_tables: dict[int, PageTable] | None = None,
    ) -> "Batch":
        for_each_token = functools.partial(_take, shards, index=sequence_of_token.ravel())
        zeros = jnp.zeros_like(query_lengths)
        past_lengths = zeros if past_lengths is None else past_lengths
        index = jnp.tile(jnp.arange(len(tokens) // shards, dtype=jnp.int32), shards)
        offsets = index - for_each_token(query_starts)
        return cls(
            tokens=tokens,
            positions=for_each_token(past_lengths) + offsets,
            sequence_of_token=sequence_of_token.ravel(),
            total_lengths=for_each_token(past_lengths + query_lengths if total_lengths is None else total_lengths),
            live=offsets < for_each_token(query_lengths),
            query_starts=query_starts,
            query_lengths=query_lengths,
            past_lengths=past_lengths,
            prefix_lengths=zeros if prefix_lengths is None else prefix_lengths,
            page_tables=page_tables or {},
            max_query=max_query,
            shards=shards,
        )

    @property
    def lengths(self) -> PerSequence:
        """The tokens in the cache once these are written."""
        return self.past_lengths + self.query_lengths

    def page_table(self, window: int | None) -> PageTable:
        return self.page_tables[window or FULL]

    @property
    def state_slots(self) -> PerSequence:
        return self.page_tables[RECURRENT][:, 0]

    def take(self, x: Array, index: Int[Array, "sequences ..."]) -> Array:
        """Pick tokens of `x` for each sequence, by their numbers within its shard."""
        return _take(self.shards, x, index)

    def for_each_token(self, values: PerSequence) -> PerToken:
        return _take(self.shards, values, self.sequence_of_token)

    def from_first(self, wanted: Bool[Array, " tokens"]) -> "Batch":
        """The batch in which each run starts at its first wanted token. Those before it count as its past."""

        def sums(flags: Array) -> tuple[PerToken, PerToken]:
            """How many flags are set in the shard, before each token and up to it."""
            totals = jnp.cumsum(flags.reshape(self.shards, -1), axis=1, dtype=jnp.int32).ravel()
            return totals - flags.astype(jnp.int32), totals

        before, up_to = sums(wanted)
        live = self.live & (up_to > self.for_each_token(self.take(before, self.query_starts)))
        before, up_to = sums(live)
        counts = self.take(up_to, self.query_starts + self.query_lengths - 1) - self.take(before, self.query_starts)
        skipped = jnp.where(self.query_lengths > 0, self.query_lengths - counts, 0)
        return self.replace(
            live=live,
            query_starts=self.query_starts + skipped,
            query_lengths=self.query_lengths - skipped,
            past_lengths=self.past_lengths + skipped,
        )

    # The rest is for a batch of one shard.

    def slots(self, window: int | None) -> PerToken:
        """Where each token's key and value go, as `page * PAGE + offset`."""
        column, offset = jnp.divmod(self.positions, PAGE)
        page = self.page_table(window).at[self.sequence_of_token, column].get(mode="clip")
        return jnp.where(self.live, page, SPARE_PAGE) * PAGE + offset

    def visible(self, window: int | None) -> tuple[PerToken, PerToken]:
        """The first position that each token sees, and the one after its last. Padding sees none."""
        prefix = jnp.minimum(self.prefix_lengths, self.lengths)[self.sequence_of_token]
        first = jnp.maximum(self.positions + 1 - window, 0) if window else jnp.zeros_like(self.positions)
        return first, jnp.where(self.live, jnp.maximum(self.positions + 1, prefix), 0)

    def query_tiles(self, size: int) -> "QueryTiles":
        """Cut the runs into tiles of up to `size` tokens, so that all queries of a tile read the same pages."""
        sequences = len(self.query_lengths)
        count = min(sequences * -(-self.max_query // size), len(self.tokens) // size + sequences)
        if size >= self.max_query:
            first_tiles = sequence_of_tile = jnp.arange(sequences, dtype=jnp.int32)
        else:
            needed = -(-self.query_lengths // size)
            ends = jnp.cumsum(needed, dtype=jnp.int32)
            first_tiles = ends - needed
            sequence_of_tile = jnp.searchsorted(ends[:-1], jnp.arange(count), "right", method="compare_all")
        sequence_of_tile = sequence_of_tile.astype(jnp.int32)
        offsets = (jnp.arange(count, dtype=jnp.int32) - first_tiles[sequence_of_tile]) * size
        token_offsets = self.positions - self.past_lengths[self.sequence_of_token]
        return QueryTiles(
            sequences=sequence_of_tile,
            starts=self.query_starts[sequence_of_tile] + offsets,
            counts=jnp.clip(self.query_lengths[sequence_of_tile] - offsets, 0, size),
            place_of_token=jnp.where(self.live, first_tiles[self.sequence_of_token] * size + token_offsets, 0),
        )


class QueryTiles(struct.PyTreeNode):
    sequences: Int[Array, " tiles"]
    starts: Int[Array, " tiles"]  # Its first token.
    counts: Int[Array, " tiles"]  # Zero for a tile that is not needed.
    place_of_token: PerToken  # As `tile * size + index`.


def _take(shards: int, x: Array, index: Int[Array, "..."]) -> Array:
    by_shard = x.reshape(shards, -1, *x.shape[1:])
    picked = jax.vmap(lambda x, index: jnp.take(x, index, axis=0, mode="clip"))(by_shard, index.reshape(shards, -1))
    return picked.reshape(*index.shape, *x.shape[1:])
