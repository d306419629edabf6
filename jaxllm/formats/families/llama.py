"""Llama 2 and 3, SmolLM, Mistral and Ministral."""

from dataclasses import replace

from jaxllm.config import Config
from jaxllm.formats.families.family import NAMES, Family, attention_biases, common_config, sizes, windows
from jaxllm.formats.fields import Fields


def _llama(fields: Fields) -> Config:
    biases = attention_biases(fields) + (("ffn",) if fields.flag("mlp_bias") else ())
    return replace(common_config(fields), biases=biases)


def _mistral(fields: Fields) -> Config:
    return replace(common_config(fields), windows=windows(fields))


LLAMA = Family("LlamaForCausalLM", sizes(32000, 4096, 11008, 32, 32, 2048) | {"eos_token_id": 2}, _llama, NAMES)
MISTRAL = Family(
    "MistralForCausalLM",
    sizes(32000, 4096, 14336, 32, 32, 131072) | {"num_key_value_heads": 8, "sliding_window": 4096, "eos_token_id": 2},
    _mistral,
    NAMES,
)
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM")  # transformers' name for Mistral with layer_types.
