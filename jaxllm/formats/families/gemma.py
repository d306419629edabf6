"""Gemma, Gemma 2 and the text model of Gemma 3."""

import math
from dataclasses import replace

from jaxllm.config import Config
from jaxllm.formats.families.family import NAMES, Family, attention_biases, common_config, sizes, windows
from jaxllm.formats.families.rope import ropes_by_type, with_rope
from jaxllm.formats.fields import Fields


def _shared(fields: Fields, activation: str | None) -> Config:
    fields.forbid("use_bidirectional_attention")
    config = common_config(Fields(fields, hidden_act=activation or "gelu_pytorch_tanh"))
    return replace(config, embedding_scale=math.sqrt(config.width), norm_offset=1.0, biases=attention_biases(fields))


def _gemma(fields: Fields) -> Config:
    # The released configs say "gelu" and mean its tanh form.
    return _shared(fields, None if fields["hidden_act"] == "gelu" else fields["hidden_act"])


def _gemma2(fields: Fields, period: int = 2) -> Config:
    def cap(key: str) -> float | None:
        return fields.number(key) if fields.has(key) else None

    return replace(
        _shared(fields, fields.get("hidden_activation")),
        sandwich_norms=True,
        windows=windows(fields, lambda layer: (layer + 1) % period > 0),
        query_scale=fields.number("query_pre_attn_scalar") ** -0.5,
        score_cap=cap("attn_logit_softcapping"),
        logit_cap=cap("final_logit_softcapping"),
    )


def _gemma3(fields: Fields) -> Config:
    ropes = ropes_by_type(fields)
    full = with_rope(fields, ropes.section("full_attention") | fields.section("rope_scaling"), fields["rope_theta"])
    sliding = with_rope(fields, ropes.section("sliding_attention"), fields["rope_local_base_freq"])
    config = _gemma2(full, fields.size("sliding_window_pattern", 6))
    window_rope = _gemma2(sliding).rope
    return replace(config, window_rope=window_rope, qk_norm=True, score_cap=None)  # transformers applies no cap here.


_SHARED = {"head_dim": 256, "tie_word_embeddings": True, "eos_token_id": 1, "hidden_act": "gelu_pytorch_tanh"}
_LATER = _SHARED | {"num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}
SANDWICH_NAMES = NAMES | {
    "attention_out_norm": "layers.{layer}.post_attention_layernorm",
    "ffn_norm": "layers.{layer}.pre_feedforward_layernorm",
    "ffn_out_norm": "layers.{layer}.post_feedforward_layernorm",
}

GEMMA = Family(
    "GemmaForCausalLM", sizes(256000, 3072, 24576, 28, 16, 8192) | _SHARED | {"num_key_value_heads": 16}, _gemma, NAMES
)
GEMMA2 = Family(
    "Gemma2ForCausalLM",
    sizes(256000, 2304, 9216, 26, 8, 8192) | _LATER | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    _gemma2,
    SANDWICH_NAMES,
)
GEMMA3 = Family(
    "Gemma3ForCausalLM",
    sizes(262208, 2304, 9216, 26, 8, 131072) | _LATER | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    _gemma3,
    SANDWICH_NAMES,
)
