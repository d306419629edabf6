"""Qwen3-Next and the text model of Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Callable
from dataclasses import replace

from jaxllm.config import Attention, Config, Experts, GatedDelta, LayerConfig, Mixer
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import (
    FULL,
    INDEXED,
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
from jaxllm.formats.families.modules import Conv1d, Module
from jaxllm.formats.fields import MAX_HEAD_DIM, Fields


def hybrid_config(
    fields: Fields,
    ffn: Experts | None = None,
    gate: str = "silu",
    around_attention: Callable[[Attention], Mixer] | None = None,
) -> Config:
    if fields["hidden_act"] not in ("silu", "swish"):
        fields.refuse("hidden_act", "silu")
    # Text has the same position in each of a multimodal RoPE's sections, so they do not matter.
    ropes = {key: fields.section(key) for key in ("rope_parameters", "rope_scaling")}
    ropes = {key: {name: x for name, x in rope.items() if name != "mrope_section"} for key, rope in ropes.items()}
    config = common_config(Fields(fields | ropes), partial_rope=True)
    config = replace(config, norm_offset=1.0, qk_norm=True, biases=attention_biases(fields), experts=ffn)
    key_heads = fields.size("linear_num_key_heads")
    delta = GatedDelta(
        key_heads=key_heads,
        value_heads=fields.size("linear_num_value_heads"),
        key_dim=fields.size("linear_key_head_dim", high=MAX_HEAD_DIM),
        value_dim=fields.size("linear_value_head_dim", high=MAX_HEAD_DIM),
        taps=fields.size("linear_conv_kernel_dim", low=2),
        gate="sigmoid" if gate == "sigmoid" else "silu",
    )
    if delta.value_heads % key_heads:
        fields.refuse("linear_num_value_heads", f"a multiple of its {key_heads} key heads")
    known = (FULL, LINEAR, INDEXED) if around_attention else (FULL, LINEAR)
    types = layer_types(
        fields, known, lambda layer: LINEAR if (layer + 1) % fields.size("full_attention_interval", 4) else FULL
    )

    def mixer(layer: int, attention: Attention) -> Mixer:
        if types[layer] == LINEAR:
            return delta
        gated = replace(attention, gate="values")
        return around_attention(gated) if around_attention else gated

    return with_mixers(config, mixer)


def query_and_gate(layer: LayerConfig) -> tuple[int, int]:
    head_dim = getattr(layer.mixer, "attention", layer.mixer).head_dim  # pyright: ignore[reportAttributeAccessIssue]
    return head_dim, head_dim


def _by_key_head(layer: LayerConfig) -> tuple[int, ...]:
    """A key head's query and key, and the values and gates of its value heads."""
    mixer = layer.mixer
    assert isinstance(mixer, GatedDelta)
    values = mixer.value_heads // mixer.key_heads * mixer.value_dim
    return mixer.key_dim, mixer.key_dim, values, values


def value_heads_by_key_head(layer: LayerConfig) -> tuple[int, int]:
    mixer = layer.mixer
    assert isinstance(mixer, GatedDelta)
    return (mixer.value_heads // mixer.key_heads,) * 2  # pyright: ignore[reportReturnType]


def prediction_head(config: Config) -> str:
    return r"mtp\."


HYBRID_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DELTA = "layers.{layer}.linear_attn."
HYBRID_NAMES = {
    **NAMES,
    **dict.fromkeys(["q", "attention_gate"], Module(NAMES["q"], turns=query_and_gate)),
    **in_layer(
        "linear_attn.",
        mixer_in="in_proj_qkv",
        mixer_gate="in_proj_z",
        strength="in_proj_b",
        time_step="in_proj_a",
        mixer_norm="norm",
        mixer_out="out_proj",
    ),
    "convolution": Conv1d(_DELTA + "conv1d"),
    "log_rate": Module(_DELTA + "A_log", bare=True),
    "time_step_offset": Module(_DELTA + "dt_bias", bare=True),
}
_DEFAULTS = HYBRID_DEFAULTS | {"partial_rotary_factor": 0.25}

QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    sizes(248320, 4096, 12288, 32, 16, 32768) | _DEFAULTS | {"num_key_value_heads": 4},
    hybrid_config,
    HYBRID_NAMES,
    unused=prediction_head,
)
QWEN3_5_MOE = Family(
    "Qwen3_5MoeForCausalLM",
    sizes(248320, 2048, 512, 40, 16, 32768) | _DEFAULTS | experts.QWEN3_5_MOE.defaults,
    lambda fields: hybrid_config(fields, experts.QWEN3_5_MOE.experts(fields)),
    {**HYBRID_NAMES, **experts.QWEN3_5_MOE.names},
    unused=prediction_head,
)
QWEN3_NEXT = Family(
    "Qwen3NextForCausalLM",
    sizes(151936, 2048, 5632, 48, 16, 32768) | _DEFAULTS | experts.QWEN3_NEXT.defaults,
    lambda fields: hybrid_config(fields, experts.QWEN3_NEXT.experts(fields)),
    {**HYBRID_NAMES, **experts.QWEN3_NEXT.names}
    | dict.fromkeys(["mixer_in", "mixer_gate"], Module(_DELTA + "in_proj_qkvz", turns=_by_key_head))
    | dict.fromkeys(["strength", "time_step"], Module(_DELTA + "in_proj_ba", turns=value_heads_by_key_head)),
    unused=prediction_head,
)
