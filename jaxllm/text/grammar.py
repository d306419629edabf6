"""Which tokens keep a reply on the way to a text that a grammar accepts. llguidance does the parsing."""

import copy
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import UInt32

from jaxllm.text.schemas import enforceable
from jaxllm.text.tokenizer import Tokenizer

TokenMask = UInt32[np.ndarray, " words"]  # Bit `i % 32` of word `i // 32` stands for token i.

ANSWER_SETTINGS = ("schema", "regex", "grammar")
# Enough whitespace for indented JSON, and too little for a weak model to loop on.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,16}", "json_allow_general_unicode_escapes": True}
# Without forcing, the model chooses how fixed text splits into tokens, and llguidance never has to encode.
_NO_FORCING = '%llguidance {"no_forcing": true}'
KEPT_GRAMMARS, KEPT_CHARACTERS = 8, 30_000  # A compiled one takes about 100 bytes for each character.

_vocabularies: WeakKeyDictionary[Tokenizer, Any] = WeakKeyDictionary()
_matchers: WeakKeyDictionary[Tokenizer, OrderedDict[str, Any]] = WeakKeyDictionary()
_building = threading.Lock()


class GrammarError(ValueError):
    """The schema, regex or grammar is at fault, and not the model or the engine."""


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    size: int  # The model's, which may have more or fewer rows than the tokenizer.
    eos_ids: Collection[int]


@dataclass(frozen=True)
class Answer:
    """What an answer has to be."""

    setting: str  # One of `ANSWER_SETTINGS`.
    lark: str

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Answer | None":
        given = [name for name in ANSWER_SETTINGS if name in settings]
        if len(given) > 1:
            raise ValueError(f"{given[0]} does not work with {given[1]}; leave one of them out")
        if not given:
            return None
        name, value = given[0], settings[given[0]]
        if name == "schema":
            if not isinstance(value, dict):
                raise ValueError(f"schema must be a JSON schema as a dict, not a {type(value).__name__}")
            return cls(name, f"start: {json_rule(value)}")
        if not isinstance(value, str) or not value:
            raise ValueError(f"{name} is {value!r:.80}, but must be a string that is not empty")
        return cls(name, f"start: {lark_regex(value)}" if name == "regex" else value)

    @property
    def is_json(self) -> bool:
        return self.setting == "schema"


def json_rule(schema: Any, is_lenient: bool = False) -> str:
    """The body of a Lark rule. A lenient one passes over the keywords that cannot be enforced."""
    options = _OPTIONS | ({"lenient": True, "coerce_one_of": True} if is_lenient else {})
    try:
        schema = enforceable(schema) if isinstance(schema, dict) else {"allOf": [schema]}
        # Our options replace the schema's own, which could switch checks off.
        return f"%json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the JSON schema is not plain JSON: {error}") from error


def lark_regex(source: str) -> str:
    return f"/{_llguidance().regex_to_lark(source, 'd')}/"


def token_mask(tokens: slice | list[int], vocab: int) -> TokenMask:
    flags = np.zeros(-(-vocab // 32) * 32, bool)
    flags[tokens] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def has_token(mask: TokenMask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


class Grammar:
    """The state of one reply under a Lark grammar."""

    def __init__(
        self, vocabulary: Vocabulary, lark: str, answer: Answer | None = None, marker_ids: Collection[int] = ()
    ) -> None:
        """`lark` refers to the answer as `@answer`. Of the special tokens, only `marker_ids` may spell its text."""
        tokenizer, vocab = vocabulary.tokenizer, vocabulary.size
        self._name = "JSON schema" if answer is None or answer.is_json else answer.setting
        eos_ids = sorted(vocabulary.eos_ids)
        if not eos_ids or not all(0 <= token < vocab for token in eos_ids):
            raise ValueError(f"a {self._name} needs end tokens below {vocab}, not {eos_ids}; set eos_token_id")
        self._eos_ids = frozenset(eos_ids)
        self._first_byte = tokenizer.size
        self._end = token_mask(eos_ids, vocab)
        textless = [token for token in tokenizer.special_ids if token not in marker_ids and token < vocab]
        self._text = token_mask(slice(min(tokenizer.size, vocab)), vocab) & ~self._end & ~token_mask(textless, vocab)
        grammars = [{"name": "reply", "lark_grammar": f"{_NO_FORCING}\n{lark}"}]
        grammars += [{"name": "answer", "lark_grammar": answer.lark}] if answer else []
        self._matcher = _new_matcher(tokenizer, json.dumps({"grammars": grammars}))
        self._start = self._matcher  # Replies share it until their first tokens, so those that wait cost nothing.
        self._check(f"the {self._name} is invalid or not supported")

    def fresh(self) -> "Grammar":
        """For one more reply, of a grammar that has seen no token. It is not compiled again."""
        return copy.copy(self)

    def fill(self, mask_row: TokenMask) -> None:
        """Sets the tokens that may come next, and clears the others."""
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(mask_row)]
        self._check(f"the {self._name} is too complex")
        mask_row[: len(allowed)] = allowed
        mask_row &= self._text
        if self._matcher.is_accepting():
            mask_row |= self._end
        elif not mask_row.any():
            raise GrammarError(f"no token of this model continues the {self._name}; loosen it or change the end tokens")

    def advance(self, token: int) -> None:
        if token not in self._eos_ids:
            self._own_matcher().consume_token(int(token))
            self._check(f"the {self._name} does not allow token {token} here")

    def try_text(self, text: str) -> bool:
        """Advances over the text, if all of it is allowed."""
        tokens = [self._first_byte + byte for byte in text.encode()]
        if tokens and self._matcher.validate_tokens(tokens) < len(tokens):
            return False
        return not tokens or self._own_matcher().consume_tokens(tokens)

    def _own_matcher(self) -> Any:
        if self._matcher is self._start:
            self._matcher = self._start.deep_copy()
        return self._matcher

    def _check(self, problem: str) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0].rpartition("compile JSON schema: ")[2]
            reason = re.sub("Enable 'coerce_one_of'.*", "Use anyOf", reason)  # Not an option that users have.
            raise GrammarError(f"{problem}: {reason}")


class _Pieces:
    """A tokenizer as llguidance reads it. The bytes are those that `TextStream` gives, so the two always agree.

    Special tokens are their text here, so that a marker matches however it is spelled. After the tokenizer's own
    comes a token for each byte, for `try_text`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        # End tokens differ between requests, so `Grammar` handles them and llguidance gets a spare one.
        self.tokens = [*map(tokenizer.piece, range(tokenizer.size)), *(bytes([byte]) for byte in range(255)), b"<end>"]
        self.eos_token_id = len(self.tokens) - 1
        self.bos_token_id = None
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


def _new_matcher(tokenizer: Tokenizer, definition: str) -> Any:
    """An agent sends the same tools with every request, so the last few grammars are kept."""
    with _building:
        kept = _matchers.setdefault(tokenizer, OrderedDict())
        if definition in kept:
            kept.move_to_end(definition)
            return kept[definition].deep_copy()
    llguidance = _llguidance()
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(_vocabulary(tokenizer), definition, log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some schemas that nothing satisfies fail only here.
    if len(definition) <= KEPT_CHARACTERS and not matcher.is_error():
        with _building:
            kept[definition] = matcher.deep_copy()
            if len(kept) > KEPT_GRAMMARS:
                kept.popitem(last=False)
    return matcher


def _vocabulary(tokenizer: Tokenizer) -> Any:
    llguidance = _llguidance()
    with _building:
        if tokenizer not in _vocabularies:
            pieces = llguidance.TokenizerWrapper(_Pieces(tokenizer))
            _vocabularies[tokenizer] = llguidance.LLTokenizer(pieces, slices=llguidance.LLTokenizer.json_slices())
        return _vocabularies[tokenizer]


def _llguidance() -> ModuleType:
    import llguidance  # Most runs never need it.

    return llguidance
