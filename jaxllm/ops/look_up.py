"""`look_up`: rows of a table, wherever it lies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.weights.quantized import Matrix, dense
from jaxllm.weights.table import Table


def look_up(table: Table | Matrix, ids: Int[Array, "*shape"]) -> Float[Array, "*shape dim"]:
    """Ids out of range give some row. For a `Table`, the compiled program asks the host for just these rows."""
    flat = jnp.clip(ids.ravel(), 0, table.shape[0] - 1)
    if not isinstance(table, Table):
        return dense(table[flat], jnp.float32).reshape(*ids.shape, -1)

    def fetch(ids: Any) -> Any:
        distinct, places = np.unique(np.asarray(ids), return_inverse=True)  # In order, and padding is read once.
        return jax.tree.map(lambda part: part[places], table.rows(distinct))

    rows = jax.pure_callback(fetch, table.form(len(flat)), flat, vmap_method="expand_dims")
    return dense(rows, jnp.float32).reshape(*ids.shape, -1)
