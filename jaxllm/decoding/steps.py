"""Passes through the model: over whole sequences, or over new tokens with a cache."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from jaxllm.cache.kv import KVCache
from jaxllm.cache.span import Span
from jaxllm.layers import Hidden
from jaxllm.model import explicit
from jaxllm.model.decoder import logits_of, run_layers
from jaxllm.model.params import Params

Tokens = Int[Array, "batch time"]
Lengths = Int[Array, " batch"]
SCORED_AT_ONCE = 128  # Tokens whose logits exist together.


def pad(sequences: Sequence[Sequence[int]]) -> tuple[Tokens, Lengths]:
    """Right-pad lists of ids with zeros, and give their lengths."""
    tokens = np.zeros((len(sequences), max(map(len, sequences), default=0)), np.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    return jnp.asarray(tokens), jnp.asarray([len(sequence) for sequence in sequences], jnp.int32)


def forward(
    params: Params, tokens: Tokens, lengths: Any = None, *, prefix_lengths: Any = 0, output_hidden_states: bool = False
) -> Any:
    """Logits `[batch, time, vocab]`, zero at padding. A row's first `prefix_lengths` tokens all see each other.

    With `output_hidden_states` it gives `(logits, states)`: the embedding, then each layer's output before any norm.
    """
    return _forward(params, *_whole(params, tokens, lengths, prefix_lengths), hidden_states=output_hidden_states)


def token_logprobs(
    params: Params, tokens: Tokens, lengths: Any = None, *, prefix_lengths: Any = 0
) -> Float[Array, "batch time-1"]:
    """The log-probability of each token after the first, zero at padding. The full logits never exist."""
    return _token_logprobs(params, *_whole(params, tokens, lengths, prefix_lengths))


def prefill(
    params: Params, tokens: Tokens, lengths: Any, cache: KVCache
) -> tuple[Float[Array, "batch vocab"], KVCache]:
    """Append tokens to the cache, and give the logits after each row's last one.

    A row with no tokens, or with more than fit, stays as it was and has zero logits.
    """
    tokens, span = _whole(params, tokens, lengths, 0)
    if len(tokens) != cache.batch:
        raise ValueError(f"the tokens have {len(tokens)} rows and the cache has {cache.batch}; make them agree")
    return _prefill(params, tokens, span.counts, cache)


def decode(params: Params, token: Lengths, cache: KVCache) -> tuple[Float[Array, "batch vocab"], KVCache]:
    """Append one token to each row, and give the next logits."""
    return prefill(params, _array(token)[..., None], None, cache)


def extend(
    params: Params,
    tokens: Tokens,
    counts: Lengths,
    cache: KVCache,
    slots: Lengths | None = None,
    **span_fields: Lengths,
) -> tuple[Hidden, Span, KVCache]:
    span, cache = cache.reserve(counts, tokens.shape[1], slots)
    span = span.replace(**span_fields)
    states, written = run_layers(params, tokens, span, cache)
    assert written is not None
    return states[-1], span, written


def score_targets(params: Params, x: Hidden, targets: Tokens, live: Bool[Array, "batch time"]) -> tuple[Array, ...]:
    """Each target's log-probability and whether it is the likeliest token, then that token and its log-probability."""

    @jax.checkpoint  # The backward pass recomputes a block's logits too.
    def block(inputs: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        x, targets, live = inputs
        logits = logits_of(params, x, live)
        chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
        best, total = logits.max(axis=-1), jax.nn.logsumexp(logits, axis=-1)
        return jnp.where(live, chosen - total, 0), live & (chosen == best), logits.argmax(axis=-1), best - total

    # A block has a few positions of every row, so that all devices of a data axis share in it.
    batch, time = live.shape
    size = max(min(time, SCORED_AT_ONCE // batch), 1)

    def blocks(array: Array) -> Array:
        array = jnp.pad(array, [(0, 0), (0, -time % size)] + [(0, 0)] * (array.ndim - 2))
        return array.reshape(batch, array.shape[1] // size, size, *array.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(block, (blocks(x), blocks(targets), blocks(live)))
    return jax.tree.map(lambda result: jax.lax.collapse(result.swapaxes(0, 1), 1)[:, :time], results)


@functools.partial(explicit.jit, axes=["batch"])
def _forward(params: Params, tokens: Tokens, span: Span, *, hidden_states: bool) -> Any:
    states, _ = run_layers(params, tokens, span)
    outputs = logits_of(params, states[-1], span.live), tuple(states)
    outputs = jax.tree.map(lambda x: jnp.where(span.live[..., None], x, 0), outputs)
    return outputs if hidden_states else outputs[0]


@explicit.jit
def _token_logprobs(params: Params, tokens: Tokens, span: Span) -> Float[Array, "batch time-1"]:
    states, _ = run_layers(params, tokens, span)
    live = span.live[:, 1:]
    return score_targets(params, states[-1][:, :-1], jnp.where(live, tokens[:, 1:], 0), live)[0]


@explicit.jit
def _prefill(params: Params, tokens: Tokens, counts: Lengths, cache: KVCache) -> tuple[Array, KVCache]:
    prefixes = jnp.where(params.config.prefix_lm & (cache.lengths == 0), counts, 0)
    x, span, cache = extend(params, tokens, counts, cache, prefixes=prefixes)
    last, live = x[jnp.arange(len(x)), span.counts - 1], span.counts > 0
    return jnp.where(live[:, None], logits_of(params, last, live), 0), cache


def _whole(params: Params, tokens: Any, lengths: Any, prefixes: Any) -> tuple[Any, Span]:
    """Check what can be known of the input now, and describe it as sequences that start at position 0."""
    tokens, config = _array(tokens), checked(params).config
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers of shape [batch, time]; got {tokens.dtype} {list(tokens.shape)}")
    batch, time = tokens.shape
    if config.positions == "learned" and time > config.context:
        raise ValueError(f"{time} tokens are more than the {config.context} positions that this model has")
    lengths = _per_row("lengths", time if lengths is None else lengths, batch)
    if isinstance(lengths, np.ndarray) and not (0 <= lengths.min() <= lengths.max() <= time):
        raise ValueError(f"lengths must be from 0 to the {time} tokens of a row; got {lengths.tolist()}")
    if isinstance(tokens, np.ndarray) and isinstance(lengths, np.ndarray):
        check_ids(tokens[np.arange(time) < lengths[:, None]], config.vocab)
    span = Span.create(np.zeros(batch, np.int32), lengths, time)  # type: ignore
    return tokens.astype(np.int32), span.replace(prefixes=_per_row("prefix_lengths", prefixes, batch))


def _per_row(name: str, values: Any, batch: int) -> Any:
    values = _array(values)
    if values.shape not in ((), (1,), (batch,)) or not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{name} must be one integer or {batch} of them; got {values.dtype} {list(values.shape)}")
    return values.astype(np.int32) + np.zeros(batch, np.int32)


def checked(params: Any) -> Params:
    if not isinstance(params, Params):
        raise ValueError(f"params is a {type(params).__name__}, but must be model.params or model.packed")
    return params


def check_ids(ids: Any, vocab: int) -> None:
    if len(ids) and not 0 <= min(ids) <= max(ids) < vocab:
        wrong = min(ids) if min(ids) < 0 else max(ids)
        raise ValueError(f"token id {wrong} is out of range: this model's ids are 0 to {vocab - 1}")


def _array(x: Any) -> Any:
    """On the host if its values can be read there."""
    unreadable = (
        isinstance(leaf, Tracer) or not getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(x)
    )
    return jnp.asarray(x) if any(unreadable) else np.asarray(x)
