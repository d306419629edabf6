"""Llama 2 and 3, SmolLM, Mistral, Ministral and Mixtral."""

from dataclasses import replace

from jaxllm.config import Config
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import NAMES, Family, attention_biases, common_config, sizes, windows, with_mixers
from jaxllm.formats.families.rope import rope_settings
from jaxllm.formats.fields import Fields


def llama_config(fields: Fields) -> Config:
    biases = attention_biases(fields) + (("ffn",) if fields.flag("mlp_bias") else ())
    return replace(common_config(fields), biases=biases)


def _mistral(fields: Fields) -> Config:
    return replace(common_config(fields), windows=windows(fields))


def _smollm3(fields: Fields) -> Config:
    config, interval = llama_config(fields), fields.size("no_rope_layer_interval", 4)
    has_rope = fields.ids("no_rope_layers") or [(layer + 1) % interval for layer in range(config.layers)]
    if len(has_rope) < config.layers:
        fields.refuse("no_rope_layers", f"0 or 1 for each of its {config.layers} layers")
    if fields.flag("use_sliding_window") or fields.has("layer_types"):
        config = replace(config, windows=windows(fields, lambda layer: not has_rope[layer]))
    return with_mixers(config, lambda layer, attention: attention if has_rope[layer] else replace(attention, rope=None))


def _with_one_window(fields: Fields) -> Config:
    return _mistral(Fields(fields, layer_types=None))


def _ministral3(fields: Fields) -> Config:
    rope = rope_settings(fields)
    growth, period = rope.number("llama_4_scaling_beta", low=0), rope.size("original_max_position_embeddings")
    return with_mixers(
        _with_one_window(fields),
        lambda layer, attention: replace(attention, query_growth=growth, query_growth_period=period),
    )


LLAMA = Family("LlamaForCausalLM", sizes(32000, 4096, 11008, 32, 32, 2048) | {"eos_token_id": 2}, llama_config, NAMES)
MISTRAL = Family(
    "MistralForCausalLM",
    sizes(32000, 4096, 14336, 32, 32, 131072) | {"num_key_value_heads": 8, "sliding_window": 4096, "eos_token_id": 2},
    _mistral,
    NAMES,
)
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM")  # transformers' name for Mistral with layer_types.

_LATER_MISTRAL = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "eos_token_id": 2}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL3 = Family(
    "Ministral3ForCausalLM",
    sizes(131072, 4096, 14336, 34, 32, 262144)
    | _LATER_MISTRAL
    | {"head_dim": 128, "rope_parameters": _MINISTRAL3_ROPE},
    _ministral3,
    NAMES,
)
MIXTRAL = Family(
    "MixtralForCausalLM",
    sizes(32000, 4096, 14336, 32, 32, 131072) | _LATER_MISTRAL | {"rope_theta": 1e6} | experts.MIXTRAL.defaults,
    lambda fields: replace(_with_one_window(fields), experts=experts.MIXTRAL.experts(fields)),
    {**NAMES, **experts.MIXTRAL.names},
)
SMOLLM3 = Family(
    "SmolLM3ForCausalLM",
    sizes(128256, 2048, 11008, 36, 16, 32768)
    | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "eos_token_id": 128001},
    _smollm3,
    NAMES,
)
