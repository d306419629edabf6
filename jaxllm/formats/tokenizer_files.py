"""A tokenizer and its chat templates, to and from the files of a Hugging Face folder."""

import json
import os
from pathlib import Path
from typing import Any

from jaxllm.formats.fields import Fields, read_json, read_text
from jaxllm.formats.vocabularies import convert, vocabulary_file
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tokenizer_classes import CLASSES, GENERIC, choose_class, token_text
from jaxllm.text.tokenizer_config import lists_special_tokens, special_tokens


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer that `AutoTokenizer` builds from the folder, if it has one."""
    config = _optional(folder / "config.json")
    if (folder / "tokenizer.json").is_file():
        definition = read_text(folder / "tokenizer.json")
        settings = _settings(folder / "tokenizer.json", config, byte_level='"ByteLevel"' in definition)
    elif file := vocabulary_file(folder):
        backend, settings = convert(file, _settings(file, config))
        definition = backend.to_str()
    else:
        return None
    try:
        tokenizer = Tokenizer(definition, settings)
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from error
    # Some folders name their BOS and end token only by id, in the model's config.
    ids = {name: config.get(f"{name}_id") for name in ("bos_token", "eos_token") if name not in settings}
    names = {name: tokenizer.decode([i], False) for name, i in ids.items() if i in list(tokenizer.special_ids)}
    return Tokenizer(definition, settings | names) if names else tokenizer


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    settings = {"tokenizer_class": GENERIC} | tokenizer.settings
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")


def override_template(tokenizer: Tokenizer | None, template: Any) -> Tokenizer | None:
    """The tokenizer with the template that `load` was given, if any: its text, or the path of a file that holds it."""
    if template is None:
        return tokenizer
    if tokenizer is None:
        raise ValueError("chat_template needs a tokenizer, and this model has none")
    return tokenizer.with_chat_template(_template_text(template))


def _template_text(template: Any) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    if not isinstance(template, str | os.PathLike) or not os.path.isfile(os.path.expanduser(template)):
        raise ValueError(f"chat_template is {template!r:.200}, but must be a Jinja template or the path of one")
    path = Path(template).expanduser()
    text = read_json(path).get("chat_template") if path.suffix == ".json" else read_text(path)
    if not isinstance(text, str) or not text:
        raise ValueError(f"{path} holds no chat template; give a Jinja file")
    return text


def _settings(source: Path, config: dict[str, Any], byte_level: bool = False) -> dict[str, Any]:
    """tokenizer_config.json, with what the folder's other files and the tokenizer's class add to it.

    `source` is the file that holds the vocabulary.
    """
    folder = source.parent
    settings = _optional(folder / "tokenizer_config.json")
    if source.name == "tokenizer.json":  # As in transformers, it has the last word on which tokens surround a text.
        settings.pop("add_bos_token", None)
        settings.pop("add_eos_token", None)
    if "added_tokens_decoder" not in settings:
        mapped = _optional(folder / "special_tokens_map.json")
        listed = mapped.pop("additional_special_tokens", None)
        settings |= mapped
        if (folder / "added_tokens.json").is_file():
            settings["added_tokens_decoder"] = _added_tokens(folder, settings)
        # As in transformers, the map's list gives way to that of the settings, and to a SentencePiece model's own.
        if listed and not lists_special_tokens(settings) and source.suffix != ".model":
            settings["additional_special_tokens"] = listed
    name = choose_class(settings, config, byte_level)
    defaults = CLASSES[name].defaults if name in CLASSES else {}
    settings |= {key: value for key, value in defaults.items() if key not in settings} | {"tokenizer_class": name}
    if config and not _may_need_mistral_fix(config):
        settings.pop("fix_mistral_regex", None)
    ends = Fields(config).ids("eos_token_id") + Fields(_optional(folder / "generation_config.json")).ids("eos_token_id")
    if ends:
        settings["end_token_ids"] = sorted(set(ends))
    return settings | _templates(folder, settings)


def _added_tokens(folder: Path, settings: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """The older layout lists the added tokens in a file of their own, with no flags."""
    listed = Fields(read_json(folder / "added_tokens.json"))
    try:
        special = set(map(token_text, special_tokens(settings)))
        stored = {token.pop("id"): token for token in _optional(folder / "tokenizer.json").get("added_tokens", [])}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder}: the tokenizer's added tokens are malformed. Get a fresh copy.") from error
    tokens = {
        listed.size(text, low=0): {"content": text, "normalized": text not in special, "special": text in special}
        for text in listed
    }
    return tokens | stored


def _may_need_mistral_fix(config: dict[str, Any]) -> bool:
    """transformers 4 converted Mistral's rule for splitting words wrongly. The flag repairs only such folders."""
    written_by = str(config.get("transformers_version") or "4")
    return config.get("model_type") in ("mistral", "mistral3", "ministral") and written_by.startswith("4")


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        named = [{"name": name, "template": read_text(file)} for name, file in files.items()]
        return {"chat_template": named[0]["template"] if list(files) == ["default"] else named}
    # Only transformers' processors read this file, so it comes last.
    return {} if settings.get("chat_template") else _optional(folder / "chat_template.json")


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
