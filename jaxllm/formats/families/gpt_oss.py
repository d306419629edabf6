"""gpt-oss."""

from dataclasses import replace

from jaxllm.config import Config
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import NAMES, Family, attention_biases, common_config, sizes, windows, with_mixers
from jaxllm.formats.families.modules import Module
from jaxllm.formats.fields import Fields


def _gpt_oss(fields: Fields) -> Config:
    config = replace(
        common_config(Fields(fields, hidden_act="silu")),
        biases=attention_biases(fields),
        windows=windows(fields, lambda layer: layer % 2 == 0),
        experts=experts.GPT_OSS.experts(fields),
    )
    return with_mixers(config, lambda layer, attention: replace(attention, sinks=True))


_DEFAULTS = sizes(201088, 2880, 2880, 36, 64, 131072) | {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "rope_theta": 150_000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
    **experts.GPT_OSS.defaults,
}
_NAMES = {**NAMES, **experts.GPT_OSS.names, "sinks": Module("layers.{layer}.self_attn.sinks", bare=True)}

GPT_OSS = Family("GptOssForCausalLM", _DEFAULTS, _gpt_oss, _NAMES)
