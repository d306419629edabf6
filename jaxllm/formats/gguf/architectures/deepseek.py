"""DeepSeek-V3, whose architecture GLM-4.7-Flash has too, and GLM-4.5."""

from jaxllm.formats.gguf.architectures.architecture import NAMES, SIGMOID, Architecture, Settings, attention, decoder
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import read_rope, yarn_gain

GLM_FLASH_VOCAB = 154880


def _grouped_experts(keys: Keys) -> Settings:
    keys.require("expert_gating_func", SIGMOID)
    return {
        "n_routed_experts": keys.get("expert_count", int),
        "num_experts_per_tok": keys.get("expert_used_count", int),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", int),
        "n_shared_experts": keys.get("expert_shared_count", int),
        "n_group": keys.get("expert_group_count", int, 0) or 1,
        "topk_group": keys.get("expert_group_used_count", int, 0) or 1,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0.0) or 1.0,
        "first_k_dense_replace": keys.get("leading_dense_block_count", int, 0),
    }


def _deepseek2(keys: Keys) -> Settings:
    # Without the key, llama.cpp takes a softmax, unless the sizes are those of GLM-4.7-Flash.
    is_glm = keys.layers in (47, 48) and keys.get("vocab_size", int, 0) == GLM_FLASH_VOCAB
    if not is_glm and keys.get("expert_gating_func", int, None) != SIGMOID:
        raise ValueError("its experts are routed by a softmax, as in DeepSeek-V2, which is not supported")
    rope_dim = keys.get("rope.dimension_count", int)
    rope = read_rope(keys, rope_dim)
    weight = round(10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0), 6)  # A tenth of it is stored.
    if weight and rope["rope_type"] == "yarn":  # YaRN's gain then goes into the softmax's scale.
        keys.require("rope.scaling.attn_factor", 1.0)
        rope |= {"mscale": weight, "mscale_all_dim": weight}
        rope["attention_factor"] /= yarn_gain(rope["factor"])
    return {
        **attention(keys),
        **_grouped_experts(keys),
        "intermediate_size": keys.get("feed_forward_length", int),
        "num_key_value_heads": keys.get("attention.head_count", int),
        "head_dim": rope_dim,
        "rope_parameters": rope,
        "q_lora_rank": keys.get("attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": keys.get("attention.kv_lora_rank", int),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.get("attention.key_length_mla", int) - rope_dim,
        "v_head_dim": keys.get("attention.value_length_mla", int),
    }


def _glm4_moe(keys: Keys) -> Settings:
    settings = decoder(keys)
    return {
        **settings,
        **_grouped_experts(keys),
        "partial_rotary_factor": settings["rope_parameters"].get("partial_rotary_factor", 1.0),
        "attention_bias": keys.has_tensor("attn_q.bias") or keys.has_tensor("attn_qkv.bias"),
        "use_qk_norm": keys.has_tensor("attn_q_norm.weight"),
    }


_LATENT_NAMES = NAMES | {
    "q_down": "attn_q_a",
    "q_down_norm": "attn_q_a_norm",
    "q_up": "attn_q_b",
    "latent": "attn_kv_a_mqa",
    "k_rope": "attn_kv_a_mqa",
    "latent_norm": "attn_kv_a_norm",
    "k_up": "attn_k_b",
    "v_up": "attn_v_b",
}

DEEPSEEK2 = Architecture("deepseek_v3", _deepseek2, _LATENT_NAMES, has_prediction_heads=True)
GLM4_MOE = Architecture("glm4_moe", _glm4_moe, NAMES | {"ffn_norm": "post_attention_norm"}, has_prediction_heads=True)
