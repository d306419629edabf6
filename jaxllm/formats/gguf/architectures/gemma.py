"""Gemma 1 to 4."""

from jaxllm.formats.families.family import FULL
from jaxllm.formats.families.modules import Module
from jaxllm.formats.gguf.architectures.architecture import (
    NAMES,
    Architecture,
    Settings,
    decoder,
    head_dim,
    kv_heads,
    window_types,
)
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import read_proportional_rope, with_window_rope


def _query_scalar(keys: Keys, layers_of_27b: int) -> int:
    """Only that size scales queries differently, and no key says so."""
    if keys.layers != layers_of_27b:
        return head_dim(keys)
    return keys.get("embedding_length", int) // max(keys.get("attention.head_count", int), 1)


def _windows(keys: Keys, usual_window: int, usual_period: int) -> Settings:
    window, types = keys.get("attention.sliding_window", int, usual_window), window_types(keys, usual_period)
    return {"sliding_window": window, "layer_types": types} if window else {"sliding_window": None}


def _gemma2(keys: Keys) -> Settings:
    return {
        **decoder(keys),
        **_windows(keys, usual_window=4096, usual_period=2),
        "query_pre_attn_scalar": _query_scalar(keys, layers_of_27b=46),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0) or None,
    }


def _gemma3(keys: Keys) -> Settings:
    settings = decoder(keys)
    return {
        **settings,
        **_windows(keys, usual_window=0, usual_period=6),
        "query_pre_attn_scalar": _query_scalar(keys, layers_of_27b=62),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": with_window_rope(keys, settings["rope_parameters"]),
    }


def _gemma4(keys: Keys) -> Settings:
    types, heads = window_types(keys), kv_heads(keys)
    if types[-1] != FULL:
        keys.refuse("attention.sliding_window_pattern")
    window_dim = keys.get("attention.key_length_swa", int)
    keys.require("attention.value_length_swa", window_dim)
    keys.require("rope.dimension_count_swa", window_dim)
    dims = [head_dim(keys) if kind == FULL else window_dim for kind in types]
    own_sizes = {
        str(layer): {"head_dim": dims[layer], "num_key_value_heads": heads[layer]}
        for layer in range(keys.layers)
        if (dims[layer], heads[layer]) != (window_dim, heads[0])
    }
    hidden = keys.by_layer("feed_forward_length", int)  # The tensors' shapes hold each layer to its own.
    first_full = f"blk.{types.index(FULL)}."
    return _gemma4_experts(keys) | {
        "intermediate_size": hidden[0],
        "use_double_wide_mlp": hidden[-1] != hidden[0],
        "num_key_value_heads": heads[0],
        "head_dim": window_dim,
        "per_layer_config": own_sizes,
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "layer_types": types,
        "sliding_window": keys.get("attention.sliding_window", int),
        "rope_parameters": with_window_rope(keys, read_proportional_rope(keys, head_dim(keys))),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "attention_k_eq_v": not any(keys.has_tensor(f"{first_full}{name}.weight") for name in ("attn_v", "attn_qkv")),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int),
        "vocab_size_per_layer_input": keys.header.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0) or None,
    }


def _gemma4_experts(keys: Keys) -> Settings:
    count, per_token = keys.get("expert_count", int, 0), keys.get("expert_used_count", int, 0)
    if not keys.has_tensor("ffn_gate_inp.weight"):
        return {}
    hidden = keys.get("expert_feed_forward_length", int)
    return {"enable_moe_block": True, "num_experts": count, "top_k_experts": per_token, "moe_intermediate_size": hidden}


_GEMMA4_NAMES = NAMES | {
    "inputs_table": "per_layer_token_embd",
    "inputs_projection": "per_layer_model_proj",
    "inputs_norm": "per_layer_proj_norm",
    "layer_input_gate": "inp_gate",
    "layer_input_out": "proj",
    "layer_input_norm": "post_norm",
    "layer_scale": "layer_output_scale",
    "router_norm": Module("ffn_gate_inp.scale", bare=True),
    "expert_scales": Module("ffn_down_exps.scale", bare=True),
    "expert_norm": "pre_ffw_norm_2",
    "expert_out_norm": "post_ffw_norm_2",
    "shared_gate": "ffn_gate",
    "shared_up": "ffn_up",
    "shared_down": "ffn_down",
    "shared_out_norm": "post_ffw_norm_1",
}

GEMMA = Architecture("gemma", decoder)
GEMMA2 = Architecture("gemma2", _gemma2)
GEMMA3 = Architecture("gemma3_text", _gemma3)
GEMMA4 = Architecture("gemma4_text", _gemma4, _GEMMA4_NAMES)
