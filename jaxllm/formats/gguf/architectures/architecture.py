"""What an architecture declares, and the parts that most architectures share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxllm.config import Config
from jaxllm.formats.families.family import FULL, SLIDING
from jaxllm.formats.families.modules import Conv1d, Module
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import read_rope

Settings = dict[str, Any]  # A part of transformers' config.
SIGMOID = 2  # A value of expert_gating_func.

NAMES: dict[str, str | Module] = {
    "embedding": "token_embd",
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "out": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "ffn_out_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "selection_bias": Module("exp_probs_b.bias", bare=True),
    "shared_router": "ffn_gate_inp_shexp",
    "shared_gate": "ffn_gate_shexp",
    "shared_up": "ffn_up_shexp",
    "shared_down": "ffn_down_shexp",
    "final_norm": "output_norm",
    "head": "output",
}
RECURRENT_NAMES: dict[str, str | Module] = {
    "convolution": Conv1d("ssm_conv1d"),
    "log_rate": Module("ssm_a", bare=True),
    "time_step_offset": Module("ssm_dt.bias", bare=True),
    "mixer_norm": "ssm_norm",
    "mixer_out": "ssm_out",
}


@dataclass(frozen=True)
class Architecture:
    """`names` maps each tensor of `specs`, without its layer, to its name in a file, without its block.

    Tensors that share a name are stored one after the other along their outputs. A `Module` in place of a name
    describes any other layout. Routed experts have "_exps" after their names.
    """

    model_type: str  # In transformers, unless `config` gives another.
    config: Callable[[Keys], Settings]  # Beyond the sizes that every file has. A key that it does not read is refused.
    names: Mapping[str, str | Module] = field(default_factory=lambda: NAMES)
    harmless: frozenset[str] = frozenset()  # Keys that change nothing here.
    has_rope: bool = True
    pairs_rope: bool = False  # The converter reorders queries and keys, so that each RoPE pair is adjacent.
    has_prediction_heads: bool = False
    # For what the file has and transformers' config cannot say.
    as_stored: Callable[[Keys, Config], Config] = lambda keys, config: config


def decoder(keys: Keys, is_hybrid: bool = False) -> Settings:
    """A decoder with RMS norms, RoPE and a gated feed-forward, which has the same sizes in every layer."""
    return attention(keys, is_hybrid) | {
        "intermediate_size": keys.get("feed_forward_length", int),
        "mlp_bias": keys.has_tensor("ffn_down.bias"),
        "rope_parameters": read_rope(keys, head_dim(keys)),
    }


def attention(keys: Keys, is_hybrid: bool = False) -> Settings:
    """In a hybrid, a layer with no key heads has another mixer."""
    counts = set(kv_heads(keys)) - ({0} if is_hybrid else set())
    if len(counts) != 1:
        keys.refuse("attention.head_count_kv")
    return {
        "num_key_value_heads": counts.pop(),
        "head_dim": head_dim(keys),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": keys.has_tensor("attn_output.bias"),
    }


def head_dim(keys: Keys) -> int:
    usual = keys.get("embedding_length", int) // max(keys.get("attention.head_count", int), 1)
    return keys.get("attention.key_length", int, usual)


def kv_heads(keys: Keys) -> list[int]:
    return keys.by_layer("attention.head_count_kv", int, keys.get("attention.head_count", int))


def routed_experts(keys: Keys) -> Settings:
    return {
        "num_experts": keys.get("expert_count", int),
        "num_experts_per_tok": keys.get("expert_used_count", int),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", int),
        "norm_topk_prob": True,
    }


def window_types(keys: Keys, usual_period: int = 0) -> list[str]:
    """The pattern is a flag for each layer, or the period of the layers that have no window."""
    key = "attention.sliding_window_pattern"
    if keys.is_list(key):
        slides = keys.by_layer(key, bool)
    else:
        period = keys.get(key, int, usual_period)
        slides = [period == 0 or (layer + 1) % period != 0 for layer in range(keys.layers)]
    return [SLIDING if flag else FULL for flag in slides]
