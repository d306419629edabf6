"""The beam table, which says for each row and position which slot stores it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def own_slots(slots: int, capacity: int) -> Int[Array, "slots capacity"]:
    return jnp.broadcast_to(jnp.arange(slots, dtype=jnp.int32)[:, None], (slots, capacity))


def claim(
    table: Int[Array, "slots capacity"], lengths: Int[Array, " slots"], ends: Int[Array, " slots"], time: int
) -> Int[Array, "slots capacity"]:
    """Give a slot to each row's new positions, from `lengths` up to `ends`.

    That is the row's own, unless a longer row still reads it there, as can happen after a trim. A position has as
    many slots as rows, so another one is then free.
    """
    slots, capacity = table.shape
    rows = jnp.arange(slots, dtype=jnp.int32)

    def free_slot(row: Array, position: Array) -> Array:
        read = jnp.zeros(slots, bool).at[table[:, position]].max(position < lengths)
        writing = (lengths <= position) & (position < ends)
        displaced_before = jnp.sum(writing & read & (rows < row))
        spare = jnp.argmax(jnp.cumsum(~read & ~writing) > displaced_before).astype(jnp.int32)
        return jnp.where(read[row], spare, row)

    positions = lengths[:, None] + jnp.arange(time, dtype=jnp.int32)[None]
    claimed = jax.vmap(jax.vmap(free_slot, (None, 0)))(rows, positions)
    return table.at[rows[:, None], jnp.where(positions < ends[:, None], positions, capacity)].set(claimed, mode="drop")
