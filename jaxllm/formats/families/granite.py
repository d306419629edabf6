"""Granite 3, and Granite 4 with its Mamba-2 layers."""

import math
from dataclasses import replace

from jaxllm.config import Config, Mamba2
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import (
    FULL,
    LINEAR,
    NAMES,
    Family,
    attention_biases,
    common_config,
    in_layer,
    layer_types,
    sizes,
    with_mixers,
)
from jaxllm.formats.families.llama import llama_config
from jaxllm.formats.families.modules import Conv1d, Module
from jaxllm.formats.fields import MAX_HEAD_DIM, Fields


def _with_multipliers(config: Config, fields: Fields) -> Config:
    return replace(
        config,
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        query_scale=fields.number("attention_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )


def _hybrid(fields: Fields) -> Config:
    config = _with_multipliers(common_config(fields), fields)
    config = replace(
        config,
        hidden=fields.size("shared_intermediate_size"),
        biases=attention_biases(fields),
        rope=config.rope if fields.get("position_embedding_type") == "rope" else None,
        experts=experts.GRANITE_HYBRID.experts(fields),
    )
    fields = Fields(fields, layer_types=fields.get("layers_block_type") or fields.get("layer_types"))
    types = layer_types(fields, (FULL, LINEAR), lambda layer: LINEAR)
    return with_mixers(config, lambda layer, attention: _mamba(fields) if types[layer] == LINEAR else attention)


def _mamba(fields: Fields) -> Mamba2:
    heads, groups = fields.size("mamba_n_heads"), fields.size("mamba_n_groups")
    inner = fields.size("mamba_expand") * fields.size("hidden_size")
    if inner % heads or heads % groups or fields.get("mamba_d_head", "auto") not in ("auto", inner // heads):
        fields.refuse("mamba_n_heads", f"heads that make up {inner} numbers and {groups} equal groups")
    if fields["hidden_act"] not in ("silu", "swish"):
        fields.refuse("hidden_act", "silu")
    limits = fields.get("time_step_limit") or [0.0, math.inf]
    if not isinstance(limits, list) or len(limits) != 2:
        fields.refuse("time_step_limit", "a least and a greatest time step")
    has_no_end = limits[1] in (math.inf, {"__float__": "Infinity"})  # As transformers 5 writes it.
    return Mamba2(
        heads=heads,
        head_dim=inner // heads,
        state_dim=fields.size("mamba_d_state", high=MAX_HEAD_DIM),
        groups=groups,
        taps=fields.size("mamba_d_conv", low=2),
        convolution_bias=fields.flag("mamba_conv_bias"),
        projection_bias=fields.flag("mamba_proj_bias"),
        min_time_step=Fields(time_step_limit=limits[0]).number("time_step_limit", low=0),
        max_time_step=None if has_no_end else Fields(time_step_limit=limits[1]).number("time_step_limit"),
    )


_DEFAULTS = sizes(32000, 4096, 11008, 32, 32, 2048) | {"eos_token_id": 2}
_HYBRID_DEFAULTS = {
    **experts.GRANITE_HYBRID.defaults,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
_MAMBA = "layers.{layer}.mamba."
_HYBRID_NAMES = {
    **NAMES,
    **experts.GRANITE_HYBRID.names,
    **in_layer("mamba.", mixer_gate="in_proj", mixer_in="in_proj", time_step="in_proj"),
    **in_layer("mamba.", mixer_norm="norm", mixer_out="out_proj"),
    "convolution": Conv1d(_MAMBA + "conv1d"),
    "log_rate": Module(_MAMBA + "A_log", bare=True),
    "time_step_offset": Module(_MAMBA + "dt_bias", bare=True),
    "skip": Module(_MAMBA + "D", bare=True),
}

GRANITE = Family("GraniteForCausalLM", _DEFAULTS, lambda fields: _with_multipliers(llama_config(fields), fields), NAMES)
GRANITE_HYBRID = Family("GraniteMoeHybridForCausalLM", _DEFAULTS | _HYBRID_DEFAULTS, _hybrid, _HYBRID_NAMES)
