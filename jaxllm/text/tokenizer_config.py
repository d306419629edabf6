"""What `tokenizer_config.json` adds to a tokenizer's definition."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

from jaxllm.text.split_patterns import TEKKEN
from jaxllm.text.tokenizer_classes import CLASSES, Backend, Settings, rebuild, token_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A token that the vocabulary lacks gets the next free id, so the order in which they are added matters.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def build_backend(definition: str, settings: Settings) -> tokenizers.Tokenizer:
    backend: Backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    if "added_tokens_decoder" in settings:
        added = {int(index): _added_token(token) for index, token in (settings["added_tokens_decoder"] or {}).items()}
    else:
        added = backend.get_added_tokens_decoder()
    if settings.get("tokenizer_class") in CLASSES:
        backend = rebuild(backend, settings["tokenizer_class"], settings)
    _add_tokens(backend, [added[index] for index in sorted(added)], settings)
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    is_tekken = backend.get_vocab_size(False) > 100_000  # Mistral's smaller vocabularies are SentencePiece's.
    has_split = isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.Sequence)
    if settings.get("fix_mistral_regex") and is_tekken and has_split:
        backend.pre_tokenizer[0] = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TEKKEN), "isolated")

    if settings.get("add_bos_token") is not None or settings.get("add_eos_token") is not None:
        named = named_tokens(settings)
        ends = [name for name in ("bos_token", "eos_token") if settings.get(f"add_{name}") and name in named]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[part for part in ("bos_token", "$A", "eos_token") if part == "$A" or part in ends],
            special_tokens=[
                {"id": name, "ids": [backend.token_to_id(named[name])], "tokens": [named[name]]} for name in ends
            ],
        )
    return backend


def _add_tokens(backend: Backend, declared: list[AddedToken], settings: Settings) -> None:
    """The settings may declare tokens that the definition lacks, holds as plain vocabulary, or flags otherwise."""
    present = {token.content: _flags(token) for token in backend.get_added_tokens_decoder().values()}
    new = {token.content: token for token in declared if present.get(token.content) != _flags(token)}
    special = special_tokens(settings)
    for token in special:
        if token_text(token) not in present:
            new.setdefault(token_text(token), _added_token(token, special=True))
    for text in new.keys() & named_tokens(settings).values():
        new[text].special = True
    if settings.get("tokenizer_class") == "Qwen2Tokenizer":  # That class resets the flags of these.
        new |= {token_text(token): AddedToken(token_text(token), special=True) for token in special}
    backend.add_tokens(list(new.values()))


def _added_token(token: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token_text(token), **flags | overrides)


def _flags(token: AddedToken) -> list[bool]:
    return [getattr(token, flag) for flag in _FLAGS]


def _named(settings: Settings) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(_STANDARD_NAMES) | {
        name: token for name, token in settings.items() if name.endswith("_token")
    }
    named |= extra if isinstance(extra, dict) else {}
    return {name: token for name, token in named.items() if token and isinstance(token, str | dict)}


def special_tokens(settings: Settings) -> list[Any]:
    """The named tokens, and then those that are only listed."""
    return [*_named(settings).values(), *listed_tokens(settings)]


def listed_tokens(settings: Settings) -> list[Any]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return [] if isinstance(extra, dict) else extra


def lists_special_tokens(settings: Settings) -> bool:
    """Whether the settings have such a list, even an empty one."""
    return any(isinstance(settings.get(key), list) for key in ("extra_special_tokens", "additional_special_tokens"))


def named_tokens(settings: Settings) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, which templates can use."""
    return {name: token_text(token) for name, token in _named(settings).items()}


def named_templates(setting: Any) -> dict[str, str]:
    if isinstance(setting, list):
        return {entry["name"]: entry["template"] for entry in setting}
    return {"default": setting} if setting and isinstance(setting, str) else dict(setting or {})
