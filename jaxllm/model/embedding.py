"""The decoder's input: tokens and positions as vectors."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxllm.cache.batch import Batch
from jaxllm.config import Config
from jaxllm.layers import Hidden, sinusoids
from jaxllm.model.params import Params
from jaxllm.ops.linear import embed
from jaxllm.sharding import sharding
from jaxllm.weights.nodes import Linear


def embed_tokens(params: Params, batch: Batch) -> Hidden:
    config, tokens = params.config, batch.tokens
    x = _look_up(params.embedding or params.head, tokens, config, params.backend.mesh) * config.embedding_scale
    if config.positions == "sinusoidal":
        x += sinusoids(batch.positions, config.width)
    if params.positions is not None:
        x += params.positions[batch.positions].astype(jnp.float32)
    # A traced id cannot raise, and JAX would clamp it to another token's. NaN at least shows.
    known = (tokens >= 0) & (tokens < config.vocab)
    if params.positions is not None:
        known &= batch.positions < config.context
    return jnp.where(batch.live[..., None], jnp.where(known[..., None], x, jnp.nan), 0)


def _look_up(table: Linear, tokens: Int[Array, " tokens"], config: Config, mesh: Mesh | None) -> Hidden:
    """Each device looks in its own part of the table. For a single token, the compiler would gather all of it."""
    if mesh is None or not (parts := sharding(mesh, config, ["vocab"], [config.vocab]).spec):
        return embed(table, tokens)

    def own(table: Linear, tokens: Array) -> Hidden:
        part, row = jnp.divmod(tokens, config.vocab // mesh.shape["model"])
        return jax.lax.psum(jnp.where(part[..., None] == jax.lax.axis_index("model"), embed(table, row), 0), "model")

    rows = sharding(mesh, config, ["batch"], tokens.shape).spec
    return jax.shard_map(own, mesh=mesh, in_specs=(parts, rows), out_specs=rows)(table, tokens)
