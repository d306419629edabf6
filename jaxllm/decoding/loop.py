"""The one-token loop, which `generate_tokens` and the engine share."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from jaxllm.cache.kv import KVCache
from jaxllm.decoding.steps import Lengths, Tokens, checked, extend, prefill
from jaxllm.model import explicit
from jaxllm.model.decoder import logits_of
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


def generate_tokens(params: Params, tokens: Tokens, lengths: Any, sampling: Sampling, max_new_tokens: int) -> Rollout:
    """Prefill, then one scan of single tokens. End tokens default to the config's."""
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens}, but must be at least 1")
    config, tokens = checked(params).config, jnp.asarray(tokens)
    capacity = tokens.shape[-1] + max_new_tokens - 1
    if config.positions == "learned" and capacity > config.context:
        raise ValueError(f"{capacity} tokens are more than the {config.context} positions that this model has")
    logits, cache = prefill(params, tokens, lengths, KVCache.create(params, len(tokens), capacity))
    if config.rope and config.rope.long_frequencies:
        config.rope.check_unchanged(0 if isinstance(cache.lengths, Tracer) else int(cache.lengths.min()), capacity)
    return _roll_out(params, logits, cache, tokens, sampling.with_default_eos(config.eos_ids), steps=max_new_tokens)


@explicit.jit
def _roll_out(
    params: Params, logits: Array, cache: KVCache, prompt: Tokens, sampling: Sampling, *, steps: int
) -> Rollout:
    state = SamplerState.create(sampling, prompt, cache.lengths, params.config.vocab).replace(done=cache.lengths == 0)
    token, state, rollout = draw(params, logits, sampling, state, Rollout.empty(len(prompt), steps), 0)
    return run(params, cache, state, token, sampling, rollout, 1, steps)[3]


def run(
    params: Params,
    cache: KVCache,
    state: SamplerState,
    token: Lengths,
    sampling: Sampling,
    rollout: Rollout,
    first: int,
    last: int | Array,
    allowed: Allowed | None = None,
) -> tuple[KVCache, Lengths, SamplerState, Rollout]:
    """Fill the rollout's steps from `first` up to `last`, feeding each token back. Rows that are done stay as they are.

    With a fixed `last` the loop is a `lax.scan`. A traced one lets the engine vary its bursts without compiling,
    and ends the loop once all rows are done, unless devices would have to agree on that in every step.
    """

    def step(index: Any, carry: Any) -> Any:
        cache, token, state, rollout = carry
        x, _, cache = extend(params, token[:, None], (~state.done).astype(jnp.int32), cache)
        return cache, *draw(params, logits_of(params, x[:, 0], ~state.done), sampling, state, rollout, index, allowed)

    def goes_on(counted: Any) -> Array:
        index, (_, _, state, _) = counted
        return (index < last) & ~state.done.all()

    carry = cache, token, state, rollout
    if isinstance(last, int) or params.backend.mesh:
        return jax.lax.fori_loop(first, last, step, carry)
    return jax.lax.while_loop(goes_on, lambda counted: (counted[0] + 1, step(*counted)), (first, carry))[1]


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
