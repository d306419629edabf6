"""Tokens that may not be sampled: `bad_words_ids`, `suppress_tokens`, `begin_suppress_tokens`, `no_repeat_ngram_size`.

A ban that is the same at every step becomes a logit bias of minus infinity, which costs nothing. The others depend on
the tokens so far, so the host works them out before each step.
"""

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import UInt32

from jaxllm.config import Config
from jaxllm.sampling.limits import Limits, id_limits

BAN_SETTINGS = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size")
MAX_IDS = 2**18  # In each setting.
NGRAM_SIZE = Limits(np.int32, 0, 256, "an integer in [0, 256]")


@dataclass(frozen=True)
class Bans:
    """The bans that change from step to step. It holds no state, so sequences and beams can share one."""

    at_start: tuple[int, ...]  # Banned as the first new token.
    word_ends: Mapping[tuple[int, ...], list[int]]  # The last tokens of the bad words, by what comes before them.
    prefix_lengths: frozenset[int]  # Of the keys of `word_ends`.
    ngram_size: int  # No run of this many tokens may occur twice. 0 is off.
    always: frozenset[int]  # Banned by the logit bias. With `drawable`, it tells when no token is left.
    drawable: int  # Ids from here up are never sampled.

    def banned(self, tokens: list[int], prompt_length: int) -> list[int]:
        """The ids that may not follow `tokens`, which are the prompt and the reply so far."""
        banned = set(self.at_start if len(tokens) == prompt_length else ())
        for length in self.prefix_lengths:
            banned.update(self.word_ends.get(tuple(tokens[-length:]), ()))
        if 0 < self.ngram_size <= len(tokens):
            banned.update(_ngram_ends(tokens, self.ngram_size))
        return sorted(banned)

    def mask(self, allowed: UInt32[np.ndarray, " words"], tokens: list[int], prompt_length: int) -> None:
        """Clears the banned ids in a row of the sampler's bit mask. Raises if no token is left."""
        banned = self.banned(tokens, prompt_length)
        _check_some_left(self.always.union(banned), self.drawable)
        ids = np.array(banned, np.uint32)
        np.bitwise_and.at(allowed, ids // 32, ~(np.uint32(1) << ids % 32))


def _check_some_left(banned: Collection[int], drawable: int) -> None:
    if len(banned) >= drawable and all(token in banned for token in range(drawable)):
        raise ValueError(f"every token is banned; loosen one of {', '.join(BAN_SETTINGS)}")


def _ngram_ends(tokens: list[int], size: int) -> list[int]:
    """The tokens that followed the last `size - 1` tokens wherever those came before."""
    ids = np.fromiter(tokens, np.int32, len(tokens))
    count = len(ids) - size + 1  # Of the n-grams. The unfinished one starts at this index.
    matches = np.ones(count, bool)
    for offset, token in enumerate(ids[count:]):
        matches &= ids[offset : offset + count] == token
    return np.unique(ids[size - 1 :][matches]).tolist()


def parse_bans(settings: Mapping[str, Any], config: Config, eos_ids: Collection[int]) -> tuple[set[int], Bans | None]:
    """Checks the settings. Gives the ids that are always banned, and the other bans if there are any."""
    vocab = config.vocab
    always = set(_ids("suppress_tokens", settings.get("suppress_tokens", ()), vocab))
    at_start = _ids("begin_suppress_tokens", settings.get("begin_suppress_tokens", ()), vocab)
    ngram_size = NGRAM_SIZE.check("no_repeat_ngram_size", settings.get("no_repeat_ngram_size", 0))
    word_ends: dict[tuple[int, ...], list[int]] = {}
    for *prefix, last in _bad_words(settings.get("bad_words_ids", ()), vocab):
        if prefix:
            word_ends.setdefault(tuple(prefix), []).append(last)
        elif last not in eos_ids:  # As in transformers, an end token alone is no bad word.
            always.add(last)
    _check_some_left(always, config.drawable)
    if not (at_start or word_ends or ngram_size):
        return always, None
    return always, Bans(
        at_start, word_ends, frozenset(map(len, word_ends)), ngram_size, frozenset(always), config.drawable
    )


def with_banned(logit_bias: Any, ids: Collection[int]) -> Any:
    """One row's `logit_bias`, with these ids banned. A malformed one is left for `Sampling.create` to report."""
    if not ids or not isinstance(logit_bias, Mapping | None):
        return logit_bias
    return {**(logit_bias or {}), **dict.fromkeys(ids, -math.inf)}


def _bad_words(value: Any, vocab: int) -> list[tuple[int, ...]]:
    words = [_list("each word of bad_words_ids", word) for word in _list("bad_words_ids", value)]
    if not all(words):
        raise ValueError("bad_words_ids holds an empty word; give each word as a list of token ids")
    _ids("bad_words_ids", [token for word in words for token in word], vocab)
    return [tuple(map(int, word)) for word in words]


def _ids(name: str, value: Any, vocab: int) -> tuple[int, ...]:
    ids, limits = _list(name, value), id_limits(vocab)
    if len(ids) > MAX_IDS:
        raise ValueError(f"{name} holds more than {MAX_IDS:,} ids; give fewer")
    return tuple(limits.check(f"an id in {name}", token) for token in ids)


def _list(name: str, value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range | set):
        raise ValueError(f"{name} must be a list, but is {reprlib.repr(value)}")
    return list(value)
