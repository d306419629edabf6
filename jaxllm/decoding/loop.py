"""The one-token loop, which `generate_tokens` and the engine share."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from jaxllm.cache.batch import Batch, PageTable
from jaxllm.cache.kv import KVCache
from jaxllm.cache.state import Layers
from jaxllm.decoding.steps import Lengths, Tokens, check_length, checked, prefill
from jaxllm.model import explicit
from jaxllm.model.decoder import logits_of, run_layers
from jaxllm.model.params import Params
from jaxllm.ops.sample import sample
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed
from jaxllm.sharding import by_row


class Rollout(struct.PyTreeNode):
    """New tokens, with the end token if there was one. Past a row's length, tokens and log-probabilities are zero."""

    tokens: Int[Array, "batch steps"]
    lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch steps"]
    top_ids: Int[Array, "batch steps top"]
    top_logprobs: Float[Array, "batch steps top"]

    @classmethod
    def empty(cls, batch: int, steps: int, top: int = 0) -> "Rollout":
        ids, floats = (functools.partial(jnp.zeros, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
        shape = (batch, steps)
        return cls(ids(shape), ids(batch), floats(shape), ids((*shape, top)), floats((*shape, top)))


class Progress(NamedTuple):
    """What the loop carries from one token to the next."""

    cache: Layers
    lengths: Lengths  # Of what the cache holds.
    token: Lengths  # The next input.
    state: SamplerState
    rollout: Rollout


def generate_tokens(params: Params, tokens: Tokens, lengths: Any, sampling: Sampling, max_new_tokens: int) -> Rollout:
    """Prefill, then one scan of single tokens. End tokens default to the config's."""
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens}, but must be at least 1")
    config, tokens = checked(params).config, jnp.asarray(tokens)
    capacity = tokens.shape[-1] + max_new_tokens - 1
    check_length(config, capacity)
    logits, cache = prefill(params, tokens, lengths, KVCache.create(params, len(tokens), capacity))
    if (after := config.long_rope_after) is not None:
        shortest = 0 if isinstance(cache.lengths, Tracer) else int(cache.lengths.min())
        if shortest <= after < capacity:
            raise ValueError(
                f"this model's RoPE changes past {after} tokens, which the reply could pass; "
                "lower max_new_tokens, or use generate"
            )
    return _roll_out(params, logits, cache, tokens, sampling.with_default_eos(config.eos_ids), steps=max_new_tokens)


@explicit.jit
def _roll_out(
    params: Params, logits: Array, cache: KVCache, prompt: Tokens, sampling: Sampling, *, steps: int
) -> Rollout:
    state = SamplerState.create(sampling, prompt, cache.lengths, params.config.vocab).replace(done=cache.lengths == 0)
    token, state, rollout = draw(params, logits, sampling, state, Rollout.empty(len(prompt), steps), 0)
    step = functools.partial(decode_step, params, cache.page_tables(params), cache.shards, sampling)
    start = Progress(cache.layers, cache.lengths, token, state, rollout)
    end, _ = jax.lax.scan(lambda progress, index: (step(index, progress), None), start, jnp.arange(1, steps))
    return end.rollout


def decode_step(
    params: Params,
    page_tables: dict[int, PageTable],
    shards: int,
    sampling: Sampling,
    index: Any,
    progress: Progress,
    allowed: Allowed | None = None,
) -> Progress:
    """Feed each row its last token, and sample the rollout's step `index`. Rows that are done stay as they are."""
    live = ~progress.state.done
    counts = live.astype(jnp.int32)
    tokens = progress.token[:, None]
    batch = Batch.padded(tokens, counts, shards, past_lengths=progress.lengths, page_tables=page_tables)
    decoded = run_layers(params, batch, progress.cache)
    logits = logits_of(params, decoded.output, live)
    token, state, rollout = draw(params, logits, sampling, progress.state, progress.rollout, index, allowed)
    return Progress(decoded.cache, progress.lengths + counts, token, state, rollout)


def draw(
    params: Params,
    logits: Float[Array, "batch vocab"],
    sampling: Sampling,
    state: SamplerState,
    rollout: Rollout,
    index: int | Array,
    allowed: Allowed | None = None,
) -> tuple[Lengths, SamplerState, Rollout]:
    """Sample a token for each row, and record it as step `index`."""
    config, local, top = params.config, dataclasses.replace(params.backend, mesh=None), rollout.top_ids.shape[-1]

    def rows(logits: Array, sampling: Sampling, state: SamplerState, allowed: Allowed | None) -> Any:
        token, logprob, state = sample(logits, sampling, state, allowed=allowed, limit=config.drawable, backend=local)
        step = {"tokens": token, "logprobs": logprob}
        if top:
            step["top_logprobs"], step["top_ids"] = jax.lax.top_k(jax.nn.log_softmax(logits), top)
        return token, state, step

    # One gather of the logits is cheaper than an exchange for each of the sampler's sums.
    token, advanced, step = by_row(rows, params.backend.mesh, config, len(logits))(logits, sampling, state, allowed)
    step = {name: jax.lax.dynamic_update_index_in_dim(getattr(rollout, name), x, index, 1) for name, x in step.items()}
    return token, advanced, rollout.replace(lengths=rollout.lengths + (~state.done).astype(jnp.int32), **step)
