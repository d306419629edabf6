"""Granite 3, and Granite 4 with or without its Mamba-2 layers."""

from jaxllm.formats.families.family import FULL, LINEAR
from jaxllm.formats.families.modules import Module
from jaxllm.formats.gguf.architectures.architecture import (
    NAMES,
    RECURRENT_NAMES,
    Architecture,
    Settings,
    decoder,
    head_dim,
    kv_heads,
)
from jaxllm.formats.gguf.keys import Keys

_MAMBA_KEYS = {
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
}
_HAS_ROPE = "rope.scaling.finetuned"  # That is its meaning in these two architectures.


def _multipliers(keys: Keys) -> Settings:
    """To llama.cpp, 0 means that a scale is not given."""
    return {
        "embedding_multiplier": keys.get("embedding_scale", float, 0.0) or 1.0,
        "attention_multiplier": keys.get("attention.scale", float, 0.0) or max(head_dim(keys), 1) ** -0.5,
        "residual_multiplier": keys.get("residual_scale", float, 0.0) or 1.0,
        "logits_scaling": keys.get("logit_scale", float, 0.0) or 1.0,
    }


def _granite(keys: Keys) -> Settings:
    keys.require(_HAS_ROPE, True)
    return decoder(keys) | _multipliers(keys)


def _hybrid(keys: Keys) -> Settings:
    experts = keys.get("expert_count", int, 0)
    shared_key = "expert_shared_feed_forward_length" if experts else "feed_forward_length"
    return {
        **decoder(keys, is_hybrid=True),
        **_multipliers(keys),
        **{name: keys.get(key, int) for name, key in _MAMBA_KEYS.items()},
        "layer_types": [FULL if heads else LINEAR for heads in kv_heads(keys)],
        "position_embedding_type": "rope" if keys.get(_HAS_ROPE, bool, True) else "nope",
        "mamba_expand": keys.get("ssm.inner_size", int) // max(keys.get("embedding_length", int), 1),
        "mamba_conv_bias": keys.has_tensor("ssm_conv1d.bias"),
        "num_local_experts": experts,
        "num_experts_per_tok": keys.get("expert_used_count", int, 0),
        "shared_intermediate_size": keys.get(shared_key, int),
    }


# A Granite 4 without Mamba-2 layers is converted to this architecture, and keeps their keys. The last is for images.
_UNUSED_KEYS = frozenset({*_MAMBA_KEYS.values(), "ssm.inner_size", "deepstack_mapping"})
_HYBRID_NAMES = {
    **NAMES,
    **RECURRENT_NAMES,
    **dict.fromkeys(["mixer_gate", "mixer_in", "time_step"], "ssm_in"),
    "skip": Module("ssm_d", bare=True),
}

GRANITE = Architecture("granite", _granite, harmless=_UNUSED_KEYS, pairs_rope=True)
GRANITE_HYBRID = Architecture("granitemoehybrid", _hybrid, _HYBRID_NAMES, pairs_rope=True)
