"""Passes through the model: over whole sequences, or over new tokens with a cache."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

from jaxllm.cache.batch import Batch
from jaxllm.cache.kv import KVCache
from jaxllm.config import Config
from jaxllm.model import explicit
from jaxllm.model.decoder import Decoded, logits_of, run_layers
from jaxllm.model.params import Params

Tokens = Int[Array, "batch time"]
Lengths = Int[Array, " batch"]
SCORED_AT_ONCE = 128  # Tokens whose logits exist together.


class TokenScores(NamedTuple):
    logprobs: Float[Array, "..."]
    is_greedy: Bool[Array, "..."]
    best_ids: Int[Array, "..."]  # The likeliest token in each place.
    best_logprobs: Float[Array, "..."]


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
    tokens, lengths = _checked_tokens(params, tokens, lengths)
    prefix_lengths = _per_row("prefix_lengths", prefix_lengths, len(tokens))
    return _forward(params, tokens, lengths, prefix_lengths, hidden_states=output_hidden_states)


def token_logprobs(
    params: Params, tokens: Tokens, lengths: Any = None, *, prefix_lengths: Any = 0
) -> Float[Array, "batch time-1"]:
    """The log-probability of each token after the first, zero at padding. The full logits never exist."""
    tokens, lengths = _checked_tokens(params, tokens, lengths)
    return _token_logprobs(params, tokens, lengths, _per_row("prefix_lengths", prefix_lengths, len(tokens)))


def prefill(
    params: Params, tokens: Tokens, lengths: Any, cache: KVCache
) -> tuple[Float[Array, "batch vocab"], KVCache]:
    """Append tokens to the cache, and give the logits after each row's last one.

    A row with no tokens stays as it was and has zero logits. One that the cache cannot take raises, or, where the
    lengths are traced, stays as it was and has NaN logits.
    """
    tokens, lengths = _checked_tokens(params, tokens, lengths)
    if len(tokens) != cache.batch:
        raise ValueError(f"the tokens have {len(tokens)} rows and the cache has {cache.batch}; make them agree")
    _check_room(params, cache, lengths)
    return _prefill(params, tokens, lengths, cache)


def decode(params: Params, token: Lengths, cache: KVCache) -> tuple[Float[Array, "batch vocab"], KVCache]:
    """Append one token to each row, and give the next logits."""
    return prefill(params, _array(token)[..., None], None, cache)


def score_targets(
    params: Params, x: Float[Array, "batch time width"], targets: Tokens, live: Bool[Array, "batch time"]
) -> TokenScores:
    """How likely each target is after its hidden state. Only a block of the logits exists at a time."""

    @jax.checkpoint  # The backward pass recomputes a block's logits too.
    def block(inputs: tuple[Array, Array, Array]) -> TokenScores:
        x, targets, live = inputs
        logits = logits_of(params, x, live)
        # A traced id out of range gives NaN, even a negative one.
        chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, wrap_negative_indices=False)[..., 0]
        best, total = logits.max(axis=-1), jax.nn.logsumexp(logits, axis=-1)
        return TokenScores(
            logprobs=jnp.where(live, chosen - total, 0),
            is_greedy=live & (chosen == best),
            best_ids=logits.argmax(axis=-1),
            best_logprobs=best - total,
        )

    # A block has a few positions of every row, so that all devices of a data axis share in it.
    batch, time = live.shape
    size = max(min(time, SCORED_AT_ONCE // batch), 1)

    def blocks(array: Array) -> Array:
        array = jnp.pad(array, [(0, 0), (0, -time % size)] + [(0, 0)] * (array.ndim - 2))
        return array.reshape(batch, array.shape[1] // size, size, *array.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(block, (blocks(x), blocks(targets), blocks(live)))
    return jax.tree.map(lambda result: jax.lax.collapse(result.swapaxes(0, 1), 1)[:, :time], results)


@functools.partial(explicit.jit, axes=["batch"])
def _forward(params: Params, tokens: Tokens, lengths: Lengths, prefix_lengths: Lengths, *, hidden_states: bool) -> Any:
    decoded, live = _run_whole(params, tokens, lengths, prefix_lengths)
    outputs = logits_of(params, decoded.output, live), tuple(decoded.hidden_states)
    outputs = jax.tree.map(lambda x: jnp.where(live[..., None], x, 0), outputs)
    return outputs if hidden_states else outputs[0]


@explicit.jit
def _token_logprobs(
    params: Params, tokens: Tokens, lengths: Lengths, prefix_lengths: Lengths
) -> Float[Array, "batch time-1"]:
    decoded, live = _run_whole(params, tokens, lengths, prefix_lengths)
    has_target = live[:, 1:]
    return score_targets(params, decoded.output[:, :-1], jnp.where(has_target, tokens[:, 1:], 0), has_target).logprobs


def _run_whole(
    params: Params, tokens: Tokens, lengths: Lengths, prefix_lengths: Lengths
) -> tuple[Decoded, Bool[Array, "batch time"]]:
    """The hidden states of whole sequences as `[batch, time, width]`, and which of them are not padding."""
    batch = Batch.padded(tokens, lengths, prefix_lengths=prefix_lengths)
    decoded = jax.tree.map(lambda x: x.reshape(*tokens.shape, -1), run_layers(params, batch))
    return decoded, batch.live.reshape(tokens.shape)


@explicit.jit
def _prefill(params: Params, tokens: Tokens, counts: Lengths, cache: KVCache) -> tuple[Array, KVCache]:
    batch, cache = cache.reserve(params, tokens, counts)
    is_last = batch.live & (batch.positions + 1 == batch.for_each_token(batch.lengths))
    decoded = run_layers(params, batch, cache.layers, wanted=is_last if tokens.shape[1] > 1 else None)
    taken = batch.query_lengths > 0
    logits = logits_of(params, batch.take(decoded.output, batch.query_starts + batch.query_lengths - 1), taken)
    otherwise = jnp.where(counts != 0, jnp.float32(jnp.nan), 0)
    return jnp.where(taken[:, None], logits, otherwise[:, None]), cache.replace(layers=decoded.cache)


def _check_room(params: Params, cache: KVCache, counts: Any) -> None:
    if not isinstance(counts, np.ndarray) or not isinstance(lengths := _array(cache.lengths), np.ndarray):
        return
    for row in np.flatnonzero(lengths + counts > cache.capacity):
        raise ValueError(
            f"row {row} has {lengths[row]} tokens, and {counts[row]} more do not fit the cache's capacity of "
            f"{cache.capacity}; make more room with cache.grow"
        )
    check_length(params.config, int((lengths + counts)[counts > 0].max(initial=0)))
    on_host = cache.replace(lengths=lengths, long_rope=np.asarray(cache.long_rope))
    for row in np.flatnonzero(on_host.would_be_stale(params, counts)):
        raise ValueError(
            f"this model's RoPE changes past {params.config.long_rope_after} tokens, so the keys in row {row} are "
            "stale at its new length; trim the row to 0 and prefill the whole sequence"
        )


def _checked_tokens(params: Params, tokens: Any, lengths: Any) -> tuple[Any, Any]:
    """Check what can be known of the input now."""
    tokens, config = _array(tokens), checked(params).config
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers of shape [batch, time]; got {tokens.dtype} {list(tokens.shape)}")
    batch, time = tokens.shape
    if config.positions == "learned":  # Even padding needs a position.
        check_length(config, time)
    lengths = _per_row("lengths", time if lengths is None else lengths, batch)
    if isinstance(lengths, np.ndarray) and not (0 <= lengths.min() <= lengths.max() <= time):
        raise ValueError(f"lengths must be from 0 to the {time} tokens of a row; got {lengths.tolist()}")
    if isinstance(lengths, np.ndarray):
        check_length(config, int(lengths.max()))
    if isinstance(tokens, np.ndarray) and isinstance(lengths, np.ndarray):
        check_ids(tokens[np.arange(time) < lengths[:, None]], config.vocab)
    return tokens.astype(np.int32), lengths


def _per_row(name: str, values: Any, batch: int) -> Any:
    values = _array(values)
    if values.shape not in ((), (1,), (batch,)) or not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{name} must be one integer or {batch} of them; got {values.dtype} {list(values.shape)}")
    return values.astype(np.int32) + np.zeros(batch, np.int32)


def checked(params: Any) -> Params:
    if not isinstance(params, Params):
        raise ValueError(f"params is a {type(params).__name__}, but must be model.params or model.packed")
    return params


def check_length(config: Config, length: int) -> None:
    """Most models run on past their context. These two kinds cannot."""
    if config.positions == "learned" and length > config.context:
        raise ValueError(f"{length} tokens are more than the {config.context} positions that this model has")
    for rope in (mixer.rope for mixer in config.attentions):
        if rope and rope.max_length is not None and length > rope.max_length:
            raise ValueError(
                f"{length} tokens are more than the {rope.max_length} past which this model's dynamic RoPE rescales, "
                "and that is not supported; shorten the sequence"
            )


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
