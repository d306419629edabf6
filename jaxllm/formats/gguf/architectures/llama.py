"""Llama, with Mistral and Mixtral, and Ministral 3 and SmolLM3."""

from jaxllm.formats.gguf.architectures.architecture import Architecture, Settings, decoder
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import ORIGINAL, original_context, yarn_gain


def _llama(keys: Keys) -> Settings:
    if not (experts := keys.get("expert_count", int, 0)):
        return decoder(keys)
    per_token = keys.get("expert_used_count", int)
    return decoder(keys) | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": per_token}


def _mistral3(keys: Keys) -> Settings:
    settings: Settings = decoder(keys) | {"sliding_window": None}
    rope = settings["rope_parameters"]
    weight = keys.get("rope.scaling.yarn_log_multiplier", float, 0.0)
    if weight < 0:
        keys.refuse("rope.scaling.yarn_log_multiplier")
    if rope["rope_type"] == "yarn":
        rope["attention_factor"] /= yarn_gain(rope["factor"], weight)
    if not (growth := keys.get("attention.temperature_scale", float, 0.0)):
        return settings | {"model_type": "mistral"}
    return settings | {"rope_parameters": rope | {"llama_4_scaling_beta": growth, ORIGINAL: original_context(keys)}}


def _smollm3(keys: Keys) -> Settings:
    if not keys.is_list("attention.rope_pattern"):
        return decoder(keys) | {"no_rope_layer_interval": 4}
    return decoder(keys) | {"no_rope_layers": list(map(int, keys.by_layer("attention.rope_pattern", bool)))}


LLAMA = Architecture("llama", _llama, pairs_rope=True)
MISTRAL3 = Architecture("ministral3", _mistral3, pairs_rope=True)
SMOLLM3 = Architecture("smollm3", _smollm3, pairs_rope=True)
