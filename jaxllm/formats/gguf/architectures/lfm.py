"""LFM2, its mixture of experts, and LFM3."""

from jaxllm.formats.families.family import FULL
from jaxllm.formats.families.lfm import CONV
from jaxllm.formats.families.modules import Conv1d
from jaxllm.formats.gguf.architectures.architecture import (
    NAMES,
    SIGMOID,
    Architecture,
    Settings,
    attention,
    decoder,
    head_dim,
    kv_heads,
    routed_experts,
    window_types,
)
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import read_proportional_rope, with_window_rope


def _convolutions(keys: Keys, attention_types: list[str]) -> Settings:
    return {
        "layer_types": [kind if heads else CONV for kind, heads in zip(attention_types, kv_heads(keys), strict=True)],
        "conv_L_cache": keys.get("shortconv.l_cache", int),
        "norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
    }


def _lfm2(keys: Keys) -> Settings:
    keys.require("attention.sliding_window", 0)  # llama.cpp would apply it, and transformers' LFM2 has none.
    return (
        decoder(keys, is_hybrid=True) | _convolutions(keys, [FULL] * keys.layers) | {"block_auto_adjust_ff_dim": False}
    )


def _lfm2_moe(keys: Keys) -> Settings:
    keys.require("expert_gating_func", SIGMOID)
    return {
        **decoder(keys, is_hybrid=True),
        **_convolutions(keys, [FULL] * keys.layers),
        **routed_experts(keys),
        "num_dense_layers": keys.get("leading_dense_block_count", int, 0),
    }


def _lfm3(keys: Keys) -> Settings:
    return {
        **attention(keys, is_hybrid=True),
        **_convolutions(keys, window_types(keys)),
        "intermediate_size": keys.get("feed_forward_length", int),
        "sliding_window": keys.get("attention.sliding_window", int),
        "rope_parameters": with_window_rope(keys, read_proportional_rope(keys, head_dim(keys))),
        "use_sandwich_norm": keys.has_tensor("post_attention_norm.weight"),
        "use_attention_gate": keys.has_tensor("attn_gate.weight"),
    }


_NAMES = NAMES | {
    **dict.fromkeys(["input_gate", "mixer_gate", "mixer_in"], "shortconv.in_proj"),
    "convolution": Conv1d("shortconv.conv"),
    "mixer_out": "shortconv.out_proj",
    "attention_gate": "attn_gate",
}
_LFM2_NAMES = _NAMES | {"final_norm": "token_embd_norm"}

LFM2 = Architecture("lfm2", _lfm2, _LFM2_NAMES)
LFM2_MOE = Architecture("lfm2_moe", _lfm2_moe, _LFM2_NAMES)
LFM3 = Architecture("lfm3", _lfm3, _NAMES)
