"""OLMo 2 and 3, whose norms come after each branch."""

from dataclasses import replace

from jaxllm.config import Config
from jaxllm.formats.families.family import (
    FULL,
    NAMES,
    SLIDING,
    Family,
    attention_biases,
    common_config,
    in_layer,
    sizes,
    windows,
    with_mixers,
)
from jaxllm.formats.families.rope import ropes_by_type, with_rope
from jaxllm.formats.fields import Fields

_OLMO3_BASE = 500_000.0


def _with_norms(config: Config, fields: Fields) -> Config:
    config = replace(config, biases=attention_biases(fields), pre_norms=False, sandwich_norms=True)
    return with_mixers(config, lambda layer, attention: replace(attention, joint_qk_norm=True))


def _olmo3(fields: Fields) -> Config:
    """Scaling, and a base that is given for all layers, apply only to those without a window."""
    ropes = ropes_by_type(fields)
    full = with_rope(fields, ropes.section(FULL) | fields.section("rope_scaling"), fields["rope_theta"])
    window_rope = common_config(with_rope(fields, ropes.section(SLIDING), _OLMO3_BASE)).rope
    layer_windows = windows(fields, lambda layer: (layer + 1) % 4 > 0)
    return _with_norms(replace(common_config(full), window_rope=window_rope, windows=layer_windows), fields)


_DEFAULTS = sizes(50304, 4096, 11008, 32, 32, 2048) | {"rms_norm_eps": 1e-5, "eos_token_id": 50279}
_NAMES = {
    **NAMES,
    **in_layer("", attention_out_norm="post_attention_layernorm", ffn_out_norm="post_feedforward_layernorm"),
    **in_layer("self_attn.", joint_q_norm="q_norm", joint_k_norm="k_norm"),
}

OLMO2 = Family("Olmo2ForCausalLM", _DEFAULTS, lambda fields: _with_norms(common_config(fields), fields), _NAMES)
OLMO3 = Family("Olmo3ForCausalLM", _DEFAULTS | {"sliding_window": 4096, "rope_theta": _OLMO3_BASE}, _olmo3, _NAMES)
