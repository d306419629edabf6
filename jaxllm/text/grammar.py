"""Which tokens keep a reply on the way to JSON that a schema accepts. llguidance does the parsing."""

import copy
import json
import re
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import UInt32

from jaxllm.text.tokenizer import Tokenizer

# Enough whitespace for indented JSON, and too little for a weak model to loop on.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,16}"}

_vocabularies: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()
_building = threading.Lock()


class GrammarError(ValueError):
    """The schema is at fault, and not the model or the engine."""


class Grammar:
    """The state of one reply under a JSON schema."""

    def __init__(self, tokenizer: Tokenizer, schema: dict[str, Any], vocab: int, eos_ids: Sequence[int]) -> None:
        llguidance = _llguidance()
        if not eos_ids or not all(0 <= token < vocab for token in eos_ids):
            raise ValueError(f"a schema needs end tokens below {vocab}, not {list(eos_ids)}; set eos_token_id")
        self._eos_ids = frozenset(eos_ids)
        self._end = _bits(list(eos_ids), vocab)
        self._text = _bits(slice(min(tokenizer.size, vocab)), vocab) & ~self._end
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(_vocabulary(tokenizer), _lark(schema), log_level=0, limits=limits)
        self._start = self._matcher  # Replies share it until their first tokens, so those that wait cost nothing.
        self._matcher.compute_bitmask()  # Some schemas that nothing satisfies fail only here.
        self._check("the JSON schema is invalid or not supported")

    def fresh(self) -> "Grammar":
        """For one more reply, of a grammar that has seen no token. The schema is not compiled again."""
        return copy.copy(self)

    def fill(self, mask_row: UInt32[np.ndarray, " words"]) -> None:
        """Sets bit `i % 32` of word `i // 32` if token i may come next, and clears it otherwise."""
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(mask_row)]
        self._check("the JSON schema is too complex")
        mask_row[: len(allowed)] = allowed
        mask_row &= self._text
        if self._matcher.is_accepting():
            mask_row |= self._end
        elif not mask_row.any():
            raise GrammarError("no token of this model continues the JSON; loosen the schema or change the end tokens")

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            if self._matcher is self._start:
                self._matcher = self._start.deep_copy()
            self._matcher.consume_token(int(token))
            self._check(f"the JSON schema does not allow token {token} here")

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0].rpartition("compile JSON schema: ")[2]
            reason = re.sub("Enable 'coerce_one_of'.*", "Use anyOf", reason)  # Not an option that users have.
            raise GrammarError(f"{problem}: {reason}")


def _lark(schema: dict[str, Any]) -> str:
    if not isinstance(schema, dict):
        raise ValueError(f"schema must be a JSON schema as a dict, not a {type(schema).__name__}")
    try:
        # Our options replace the schema's own, which could switch checks off.
        text = json.dumps(schema | {"x-guidance": _OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the JSON schema is not plain JSON: {error}") from error
    # Without forcing, the model chooses how fixed text splits into tokens, and llguidance never has to encode.
    return f'%llguidance {{"no_forcing": true}}\nstart: %json {text}'


def _bits(tokens: slice | list[int], vocab: int) -> UInt32[np.ndarray, " words"]:
    flags = np.zeros(-(-vocab // 32) * 32, bool)
    flags[tokens] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


class _Pieces:
    """A tokenizer as llguidance reads it. The bytes are those that `TextStream` gives, so the two always agree."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # End tokens differ between requests, so `Grammar` handles them and llguidance gets a spare one.
        self.tokens = [*map(tokenizer.piece, range(tokenizer.size)), b"<end>"]
        self.eos_token_id = tokenizer.size
        self.bos_token_id = None
        self.special_token_ids = [*tokenizer.special_ids, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


def _vocabulary(tokenizer: Tokenizer) -> Any:
    llguidance = _llguidance()
    with _building:
        if tokenizer not in _vocabularies:
            pieces = llguidance.TokenizerWrapper(_Pieces(tokenizer))
            _vocabularies[tokenizer] = llguidance.LLTokenizer(pieces, slices=llguidance.LLTokenizer.json_slices())
        return _vocabularies[tokenizer]


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise ValueError("JSON output needs the json extra; install it with: pip install llguidance") from error
    return llguidance
