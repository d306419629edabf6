"""DeepSeek-V3 and GLM-4.7-Flash, with latent attention, and GLM-4.5, which has their experts alone."""

import math
from dataclasses import replace

from jaxllm.config import Config, Experts, LatentAttention
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import NAMES, Family, common_config, in_layer, sizes, with_mixers
from jaxllm.formats.families.modules import KeysAndValuesUp
from jaxllm.formats.families.rope import rope_settings
from jaxllm.formats.fields import MAX_HEAD_DIM, Fields


def _with_latent_attention(fields: Fields, ffn: Experts | None) -> Config:
    fields.forbid("attention_bias")
    rope_dim = fields.size("qk_rope_head_dim", high=MAX_HEAD_DIM // 2)
    config = replace(common_config(Fields(fields, head_dim=rope_dim, num_key_value_heads=1)), experts=ffn)
    key_dim, rope = fields.size("qk_nope_head_dim", high=MAX_HEAD_DIM), rope_settings(fields)
    scale = (key_dim + rope_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):  # YaRN's gain, for all of a head's dimensions.
        scale *= (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))) ** 2
    assert config.rope
    mixer = LatentAttention(
        heads=config.heads,
        latent_dim=fields.size("kv_lora_rank", high=MAX_HEAD_DIM // 2),
        query_rank=fields.size("q_lora_rank") if fields.has("q_lora_rank") else None,
        key_dim=key_dim,
        value_dim=fields.size("v_head_dim", high=MAX_HEAD_DIM),
        scale=scale,
        rope=config.rope,
        interleaved_rope=fields.flag("rope_interleave"),
    )
    return with_mixers(config, lambda layer, attention: mixer)


def _glm4_moe(fields: Fields) -> Config:
    return replace(
        common_config(fields, partial_rope=True),
        biases=("qkv",) if fields.flag("attention_bias") else (),
        qk_norm=fields.flag("use_qk_norm"),
        experts=experts.GLM4_MOE.experts(fields),
    )


def _prediction_layer(config: Config) -> str:
    return rf"layers\.{config.layers}\."


_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": True, "eos_token_id": 1}
_DEEPSEEK = {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
_GLM_LITE = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5}
_GLM = {"num_key_value_heads": 8, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
_NAMES = {
    **NAMES,
    **experts.DEEPSEEK_V3.names,
    **in_layer("self_attn.", q_down="q_a_proj", q_down_norm="q_a_layernorm", q_up="q_b_proj"),
    **in_layer("self_attn.", latent="kv_a_proj_with_mqa", k_rope="kv_a_proj_with_mqa", latent_norm="kv_a_layernorm"),
    **dict.fromkeys(["k_up", "v_up"], KeysAndValuesUp("layers.{layer}.self_attn.kv_b_proj")),
}

DEEPSEEK_V3 = Family(
    "DeepseekV3ForCausalLM",
    sizes(129280, 7168, 18432, 61, 128, 4096) | _LATENT | _DEEPSEEK | experts.DEEPSEEK_V3.defaults,
    lambda fields: _with_latent_attention(fields, experts.DEEPSEEK_V3.experts(fields)),
    _NAMES,
    unused=_prediction_layer,
)
GLM4_MOE_LITE = Family(
    "Glm4MoeLiteForCausalLM",
    sizes(154880, 2048, 10240, 47, 20, 202752) | _LATENT | _GLM_LITE | experts.GLM4_MOE_LITE.defaults,
    lambda fields: _with_latent_attention(fields, experts.GLM4_MOE_LITE.experts(fields)),
    _NAMES,
    unused=_prediction_layer,
)
GLM4_MOE = Family(
    "Glm4MoeForCausalLM",
    sizes(151552, 4096, 10944, 46, 96, 131072) | _GLM | experts.GLM4_MOE.defaults,
    _glm4_moe,
    _NAMES,
    unused=_prediction_layer,
)
