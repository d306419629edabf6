"""What `tokenizer_config.json` adds to a tokenizer's definition."""

from collections.abc import Mapping
from typing import Any

import tokenizers


def build_backend(definition: str, settings: Mapping[str, Any], named: dict[str, str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()

    # The settings may declare tokens that the definition lacks, or holds only as ordinary vocabulary.
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda item: int(item[0]))
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    for _, token in declared:
        if token["content"] not in known:
            options = {flag: token[flag] for flag in flags if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
            known.add(token["content"])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    listed = map(_content, extra.values() if isinstance(extra, dict) else extra)
    if new := [content for content in (*named.values(), *listed) if content not in known]:
        backend.add_special_tokens(new)

    if settings.get("add_bos_token") is not None or settings.get("add_eos_token") is not None:
        ends = [name for name in ("bos_token", "eos_token") if settings.get(f"add_{name}") and name in named]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[part for part in ("bos_token", "$A", "eos_token") if part == "$A" or part in ends],
            special_tokens=[
                {"id": name, "ids": [backend.token_to_id(named[name])], "tokens": [named[name]]} for name in ends
            ],
        )
    return backend


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, which templates can use."""
    return {
        name: _content(token)
        for name, token in settings.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def named_templates(setting: Any) -> dict[str, str]:
    if isinstance(setting, list):
        return {entry["name"]: entry["template"] for entry in setting}
    return {"default": setting} if setting and isinstance(setting, str) else dict(setting or {})
