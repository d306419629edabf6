"""The sampler's definition in plain JAX. It is also the XLA back end."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from jaxllm.sampling.settings import Sampling
from jaxllm.sampling.state import SamplerState
from kernels_pallas.noise import gumbel
from kernels_pallas.scores import COLDEST, has_penalty, ordered, penalize, tempered

Logits = Float[Array, "batch vocab"]
Scores = Float32[Array, "batch vocab"]
Allowed = UInt32[Array, "batch words"]  # Id i may be drawn if bit i % 32 of word i // 32 is set.
Drawn = tuple[Int32[Array, "batch"], Float32[Array, "batch"]]


def draw(logits: Logits, sampling: Sampling, state: SamplerState, allowed: Allowed | None, limit: int) -> Drawn:
    """Each row's next token and its log-probability before any setting, which is NaN if any logit is.

    Ids from `limit` up are never drawn. A row that is done gives zeros.
    """
    logits = logits.astype(jnp.float32)
    x = adjust(logits, sampling, state, allowed, limit)
    sampled = (sampling.temperature >= COLDEST) & ~state.done

    def perturbed() -> Scores:
        low, high, step = sampling.seed[:, :1], sampling.seed[:, 1:], state.steps[:, None].astype(jnp.uint32)
        noise = gumbel(low, high, step, jnp.arange(x.shape[1], dtype=jnp.uint32)[None])
        scores = jnp.where(survivors(x, sampling, sampled), _scaled(x, sampling) + noise, -jnp.inf)
        return jnp.where(sampled[:, None], scores, x)

    token = lax.argmax(lax.cond(jnp.any(sampled), perturbed, lambda: x), 1, jnp.int32)
    logprob = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], axis=1)[:, 0]
    return jnp.where(state.done, 0, token), jnp.where(state.done, 0, logprob)


def adjust(logits: Scores, sampling: Sampling, state: SamplerState, allowed: Allowed | None, limit: int) -> Scores:
    """The logits after the bias, the bars and the penalties. A barred token has minus infinity."""
    batch, vocab = logits.shape
    ids = jnp.arange(vocab, dtype=jnp.int32)
    x = jnp.where(state.biased[:, None], logits + state.bias, logits)
    x = jnp.where(ids[None] < limit, x, -jnp.inf)
    if sampling.eos_ids is not None:
        early = jnp.where((state.steps < sampling.min_new_tokens)[:, None], sampling.eos_ids, -1)
        x = x.at[jnp.arange(batch)[:, None], early].set(-jnp.inf, mode="drop", wrap_negative_indices=False)
    if allowed is not None:
        x = jnp.where(unpack(allowed, vocab), x, -jnp.inf)
    penalties = [
        p[:, None] for p in (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    ]
    needed = jnp.any(has_penalty(*penalties) & ~state.done[:, None])
    return ordered(lax.cond(needed, lambda: penalize(x, state.history.astype(jnp.int32), *penalties), lambda: x))


def survivors(x: Scores, sampling: Sampling, rows: Bool[Array, "batch"]) -> Bool[Array, "batch vocab"]:
    """What top-k, then top-p, then min-p leave of these rows. Ties at a cut stay, and the best token always does."""
    vocab = x.shape[1]
    k = jnp.where(sampling.top_k > 0, jnp.minimum(sampling.top_k, vocab), vocab)[:, None]
    p = sampling.top_p[:, None]

    def lowest_kept() -> Float32[Array, "batch 1"]:
        falling = -jnp.sort(-x, axis=1, stable=False)
        in_top_k = falling >= jnp.take_along_axis(falling, k - 1, axis=1)
        mass = jnp.cumsum(jnp.where(in_top_k, jnp.exp(_scaled(falling, sampling)), 0), axis=1)
        before = jnp.pad(mass[:, :-1], ((0, 0), (1, 0)))
        kept = in_top_k & ((before < p * mass[:, -1:]) | (p >= 1))
        return jnp.min(jnp.where(kept, falling, falling[:, :1]), axis=1, keepdims=True)

    needed = jnp.any(rows[:, None] & ((k < vocab) | (p < 1)))
    cut = lax.cond(needed, lowest_kept, lambda: jnp.full_like(x[:, :1], -jnp.inf))
    return (x >= cut) & (x > -jnp.inf) & (_scaled(x, sampling) >= jnp.log(sampling.min_p)[:, None])


def unpack(allowed: Allowed, vocab: int) -> Bool[Array, "batch vocab"]:
    bits = allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]
    return bits.reshape(len(allowed), -1)[:, :vocab] & 1 == 1


def _scaled(x: Scores, sampling: Sampling) -> Scores:
    return tempered(x, jnp.max(x, axis=1, keepdims=True), sampling.temperature[:, None])
