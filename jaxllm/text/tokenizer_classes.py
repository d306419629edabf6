"""transformers' tokenizer classes.

A class takes only the vocabulary, the merges and the post-processor from a folder's files. It builds the rest of the
pipeline itself, from the flags in `tokenizer_config.json`. Any other class name leaves `tokenizer.json` as it is.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from jaxllm.text.split_patterns import QWEN2, QWEN3_5

Settings = Mapping[str, Any]
Backend = Any  # A `tokenizers.Tokenizer`, whose stubs hide that its parts can be set.

GENERIC = "PreTrainedTokenizerFast"


def split_to_bytes(pattern: str, prefix_space: bool = False) -> Any:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def sentencepiece_decoder(prefix_space: bool) -> Any:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix_space else steps)


def _llama(backend: Backend, settings: Settings) -> None:
    prefix_space = settings.get("add_prefix_space") is not False
    # With `legacy`, the text after each special token gets a prefix space too.
    scheme = "never" if not prefix_space else "always" if settings.get("legacy") else "first"
    backend.model.byte_fallback = backend.model.fuse_unk = True
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = sentencepiece_decoder(prefix_space)


def _code_llama(backend: Backend, settings: Settings) -> None:
    _llama(backend, {**settings, "legacy": False})
    backend.model.unk_token = token_text(settings["unk_token"])
    backend.decoder = sentencepiece_decoder(prefix_space=True)


def _gemma(backend: Backend, settings: Settings) -> None:
    backend.model.byte_fallback = backend.model.fuse_unk = True
    backend.model.unk_token = token_text(settings["unk_token"])
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = sentencepiece_decoder(prefix_space=False)


def _gpt2(backend: Backend, settings: Settings) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def _gpt_neox(backend: Backend, settings: Settings) -> None:
    _gpt2(backend, settings)
    backend.normalizer = normalizers.NFC()


def _qwen(pattern: str, backend: Backend, settings: Settings) -> None:
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = split_to_bytes(pattern, bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


class TokenizerClass(NamedTuple):
    build: Callable[[Backend, Settings], None]
    defaults: Mapping[Any, Any]  # What it assumes for a key that tokenizer_config.json lacks.


_LLAMA = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_INFILLING = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_GEMMA = {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")}
_GPT2 = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_QWEN = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")

CLASSES = {
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA),
    "CodeLlamaTokenizer": TokenizerClass(
        _code_llama, _LLAMA | _INFILLING | {"fill_token": "<FILL_ME>", "add_bos_token": True}
    ),
    "GemmaTokenizer": TokenizerClass(_gemma, _GEMMA),
    "GPT2Tokenizer": TokenizerClass(_gpt2, _GPT2),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, _GPT2 | {"pad_token": "<|padding|>", "add_bos_token": False}),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, QWEN2), _QWEN),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, QWEN3_5), _QWEN),
}
# The class that transformers has on record for a model type. It has none for "llama", Gemma 4, gpt-oss or LFM.
_REGISTERED = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2Tokenizer"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    **dict.fromkeys(("mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3"), GENERIC),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite", "granite", "granitemoehybrid", "olmo2", "olmo3"), GENERIC),
    "gpt2": "GPT2Tokenizer",
}
# Published folders of these types name a wrong class, so transformers takes the one on record.
_MISNAMED = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp", "phi3")


def choose_class(settings: Settings, config: Settings, byte_level: bool) -> str:
    """The class that `AutoTokenizer` picks, from tokenizer_config.json and config.json."""
    model_type = str(config.get("model_type"))
    registered = _REGISTERED.get(model_type)
    declared = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    has_own_code = "auto_map" in settings
    overrules = (registered == GENERIC or model_type in _MISNAMED) and not has_own_code
    if registered and (overrules or not declared):
        return registered
    if declared == "LlamaTokenizer" and byte_level:
        return GENERIC
    return declared if declared in CLASSES else GENERIC


def rebuild(stored: Backend, name: str, settings: Settings) -> Backend:
    """The class's pipeline around the stored vocabulary. It has no added tokens yet."""
    model = stored.model
    if not isinstance(model, tokenizers.models.BPE):
        raise ValueError(f"a {name} needs a BPE vocabulary, not {type(model).__name__}")
    plain = dict.fromkeys(("unk_token", "dropout", "continuing_subword_prefix", "end_of_word_suffix"))
    for option, value in (plain | dict.fromkeys(("byte_fallback", "fuse_unk", "ignore_merges"), False)).items():
        setattr(model, option, value)
    backend: Backend = tokenizers.Tokenizer(model)
    backend.post_processor = stored.post_processor
    CLASSES[name].build(backend, settings)
    # SmolLM2 names this class, but was trained with one more rule, which splits digits. transformers loses that rule.
    if name == "GPT2Tokenizer" and isinstance(stored.pre_tokenizer, pre_tokenizers.Sequence):
        backend.pre_tokenizer = stored.pre_tokenizer
    return backend


def token_text(token: str | Mapping[str, Any]) -> str:
    """The settings give a token as its text, or as an object with flags."""
    return token if isinstance(token, str) else token["content"]
