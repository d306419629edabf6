"""LFM2, its mixture of experts, and LFM3: short convolutions in most layers, and attention in the rest."""

from dataclasses import replace

from jaxllm.config import Attention, Config, Experts, Mixer, ShortConv
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import (
    FULL,
    NAMES,
    SLIDING,
    Family,
    attention_biases,
    common_config,
    in_layer,
    layer_types,
    sizes,
    with_mixers,
)
from jaxllm.formats.families.modules import Conv1d
from jaxllm.formats.families.rope import ropes_by_type, with_rope
from jaxllm.formats.fields import Fields

CONV = "conv"
_LFM3_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def _common(fields: Fields) -> Config:
    return replace(common_config(Fields(fields, hidden_act="silu", rms_norm_eps=fields["norm_eps"])), qk_norm=True)


def _convolution(fields: Fields) -> ShortConv:
    return ShortConv(fields.size("hidden_size"), fields.size("conv_L_cache", low=2), fields.flag("conv_bias"))


def _with_convolutions(fields: Fields, types: list[str], ffn: Experts | None = None) -> Config:
    tied = fields.flag("tie_embedding", fields.flag("tie_word_embeddings"))
    config = replace(_common(fields), tied_head=tied, experts=ffn)
    return with_mixers(config, lambda layer, attention: _convolution(fields) if types[layer] == CONV else attention)


def _lfm2(fields: Fields) -> Config:
    hidden = fields.size("block_ff_dim", fields.size("intermediate_size"))
    if fields.flag("block_auto_adjust_ff_dim"):
        hidden = 2 * hidden // 3
        if fields.has("block_ffn_dim_multiplier"):
            multiple = fields.size("block_multiple_of")
            hidden = -(-int(fields.number("block_ffn_dim_multiplier") * hidden) // multiple) * multiple

    def usual_type(layer: int) -> str:
        return FULL if not fields.has("full_attn_idxs") or layer in fields.ids("full_attn_idxs") else CONV

    return _with_convolutions(Fields(fields, intermediate_size=hidden), layer_types(fields, (FULL, CONV), usual_type))


def _lfm2_moe(fields: Fields) -> Config:
    return _with_convolutions(
        fields, layer_types(fields, (FULL, CONV), lambda layer: FULL), experts.LFM2_MOE.experts(fields)
    )


def _lfm3(fields: Fields) -> Config:
    def usual_type(layer: int) -> str:
        return {0: SLIDING, 2: FULL}.get(layer % 4, CONV) if layer else CONV

    types, ropes = layer_types(fields, (FULL, SLIDING, CONV), usual_type), ropes_by_type(fields) or Fields(_LFM3_ROPES)
    fields = Fields(fields, norm_eps=fields.get("rms_norm_eps", fields["norm_eps"]))
    configs = {kind: _common(with_rope(fields, ropes.section(kind), fields["rope_theta"])) for kind in (FULL, SLIDING)}

    def mixer(layer: int, attention: Attention) -> Mixer:
        if types[layer] == CONV:
            return _convolution(fields)
        return replace(
            attention,
            rope=configs[types[layer]].rope,
            window=fields.size("sliding_window") if types[layer] == SLIDING else None,
            gate="heads" if fields.flag("use_attention_gate") else None,
        )

    if fields.flag("use_attention_gate"):  # The gate has no bias, and shares its product with the queries.
        fields.forbid("attention_bias")
    config = replace(configs[FULL], sandwich_norms=fields.flag("use_sandwich_norm"), biases=attention_biases(fields))
    return with_mixers(config, mixer)


_DEFAULTS = {
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
    "conv_L_cache": 3,
}
_LFM3_NAMES = {
    **NAMES,
    **in_layer("", attention_norm="operator_norm", attention_out_norm="post_operator_norm"),
    **in_layer("", ffn_norm="ffn_norm", ffn_out_norm="post_ffn_norm"),
    **in_layer("self_attn.", attention_gate="gate_proj"),
    **in_layer("conv.", input_gate="in_proj", mixer_gate="in_proj", mixer_in="in_proj", mixer_out="out_proj"),
    **in_layer("feed_forward.", gate="w1", up="w3", down="w2"),
    "convolution": Conv1d("layers.{layer}.conv.conv"),
    "final_norm": "embedding_norm",
}
_LFM2_NAMES = _LFM3_NAMES | in_layer("self_attn.", q_norm="q_layernorm", k_norm="k_layernorm", out="out_proj")
_BLOCKS = {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True}
_LFM3 = {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "eos_token_id": 124900,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
}

LFM2 = Family("Lfm2ForCausalLM", sizes(65536, 2560, 12288, 32, 32, 128000) | _DEFAULTS | _BLOCKS, _lfm2, _LFM2_NAMES)
LFM2_MOE = Family(
    "Lfm2MoeForCausalLM",
    sizes(65536, 2048, 7168, 32, 32, 128000) | _DEFAULTS | experts.LFM2_MOE.defaults,
    _lfm2_moe,
    {**_LFM2_NAMES, **experts.LFM2_MOE.names},
)
LFM3 = Family("Lfm3ForCausalLM", sizes(128000, 2048, 7680, 24, 16, 128000) | _DEFAULTS | _LFM3, _lfm3, _LFM3_NAMES)
