"""A tokenizer and its chat templates, to and from the files of a Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from jaxllm.formats.fields import read_json, read_text
from jaxllm.text.tokenizer import Tokenizer


def load_tokenizer(folder: Path) -> Tokenizer | None:
    if not (folder / "tokenizer.json").is_file():
        return None
    definition, settings = read_text(folder / "tokenizer.json"), _settings(folder)
    try:
        tokenizer = Tokenizer(definition, settings)
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from error
    # GPT-2 names its BOS and end token only by id, in the model's config.
    config = _optional(folder / "config.json")
    ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token") if name not in settings}
    names = {name: tokenizer.decode([i], False) for name, i in ids.items() if i in list(tokenizer.special_ids)}
    return Tokenizer(definition, settings | names) if names else tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer.settings
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _settings(folder: Path) -> dict[str, Any]:
    settings = _optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _optional(folder / "special_tokens_map.json")
    # As in transformers, tokenizer.json has the last word on which tokens surround a text.
    settings.pop("add_bos_token", None)
    settings.pop("add_eos_token", None)

    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        named = [{"name": name, "template": read_text(file)} for name, file in files.items()]
        settings["chat_template"] = named[0]["template"] if list(files) == ["default"] else named
    elif not settings.get("chat_template"):  # Only transformers' processors read this file, so it comes last.
        settings |= _optional(folder / "chat_template.json")
    return settings


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
