"""The text model of Gemma 4."""

import math
from dataclasses import replace

from jaxllm.config import Attention, Config, Dense, LayerConfig, LayerInputs
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import (
    FULL,
    SLIDING,
    Family,
    attention_biases,
    common_config,
    in_layer,
    layer_types,
    sizes,
)
from jaxllm.formats.families.gemma import SANDWICH_NAMES
from jaxllm.formats.families.modules import Module
from jaxllm.formats.families.rope import ropes_by_type, with_rope
from jaxllm.formats.fields import Fields

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _gemma4(fields: Fields) -> Config:
    if fields.get("use_bidirectional_attention") not in (None, "vision"):
        fields.refuse("use_bidirectional_attention", "a causal model")
    types = layer_types(fields, (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % 6 else FULL)
    types[-1] = FULL  # As in transformers.
    ropes = ropes_by_type(fields) or Fields(_ROPES)
    fields = Fields(fields, hidden_act=fields["hidden_activation"], partial_rotary_factor=None)
    writers = types[: len(types) - fields.size("num_kv_shared_layers", 0, low=0, high=len(types))]
    if set(writers) != set(types):
        fields.refuse("num_kv_shared_layers", "a layer of each type that writes a cache")
    last_writer = {kind: index for index, kind in enumerate(writers)}

    def layer(index: int, kind: str) -> LayerConfig:
        own = common_config(with_rope(Fields(fields | _own_sizes(fields, index, kind)), ropes.section(kind)))
        is_shared = index >= len(writers)
        attention = Attention(
            own.heads,
            own.kv_heads,
            own.head_dim,
            own.head_dim,
            scale=1.0,
            rope=own.rope,
            window=fields.size("sliding_window") if kind == SLIDING else None,
            qk_norm=True,
            v_norm=True,
            k_as_v=fields.flag("attention_k_eq_v") and kind == FULL,
            kv_layer=last_writer[kind] if is_shared else None,
        )
        hidden = own.hidden * (2 if is_shared and fields.flag("use_double_wide_mlp") else 1)
        return LayerConfig(attention, experts.GEMMA4.experts(fields) or Dense(hidden))

    config = common_config(with_rope(fields, ropes.section(FULL)))
    input_dim = fields.size("hidden_size_per_layer_input", 0, low=0)
    return replace(
        config.with_layers(map(layer, range(len(types)), types)),
        embedding_scale=math.sqrt(config.width),
        biases=attention_biases(fields),
        sandwich_norms=True,
        layer_scales=True,
        layer_inputs=LayerInputs(fields.size("vocab_size_per_layer_input"), input_dim) if input_dim else None,
        logit_cap=fields.number("final_logit_softcapping") if fields.has("final_logit_softcapping") else None,
    )


def _own_sizes(fields: Fields, index: int, kind: str) -> dict[str, int]:
    """The sizes in which a layer differs from the config's."""
    if "per_layer_config" not in fields:
        sizes = {"head_dim": fields.size("global_head_dim", 512)}
        if fields.flag("attention_k_eq_v") and fields.has("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = fields.size("num_global_key_value_heads")
        return sizes if kind == FULL else {}
    layers = fields.section("per_layer_config")
    own = next((layers.section(key) for key in layers if key.lstrip("0") == str(index).lstrip("0")), {})
    if own.keys() - {"head_dim", "num_key_value_heads"}:
        fields.refuse("per_layer_config", "layers that differ in head_dim and num_key_value_heads alone")
    return own


def _unified(fields: Fields) -> Config:
    return _gemma4(Fields(fields, hidden_size_per_layer_input=0, enable_moe_block=False))


def _unused(config: Config) -> str:
    """Checkpoints keep keys and values for the layers that read another's."""
    shared = "|".join(str(index) for index, mixer in enumerate(config.attentions) if mixer.kv_layer is not None)
    return rf"layers\.({shared})\.self_attn\.[kv]_"


_DEFAULTS = sizes(262144, 2304, 9216, 30, 8, 131072) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "eos_token_id": 1,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
}
_NAMES = {
    **SANDWICH_NAMES,
    **experts.GEMMA4.names,
    "inputs_table": "embed_tokens_per_layer",
    "inputs_projection": "per_layer_model_projection",
    "inputs_norm": "per_layer_projection_norm",
    **in_layer(
        "",
        layer_input_gate="per_layer_input_gate",
        layer_input_out="per_layer_projection",
        layer_input_norm="post_per_layer_input_norm",
    ),
    "layer_scale": Module("layers.{layer}.layer_scalar", bare=True),
}

GEMMA4 = Family("Gemma4ForCausalLM", _DEFAULTS, _gemma4, _NAMES, unused=_unused, reads_per_layer_config=True)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    architecture="Gemma4UnifiedForCausalLM",
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    config=_unified,
)
