"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from jaxllm.config import Config, Experts
from jaxllm.formats.families.family import NAMES, Family, attention_biases, common_config, sizes, windows
from jaxllm.formats.fields import MAX_EXPERTS, Fields


def _qwen2(fields: Fields) -> Config:
    config = replace(common_config(fields), biases=("qkv",))
    if not fields.flag("use_sliding_window"):
        return config
    return replace(config, windows=windows(fields, lambda layer: layer >= fields.size("max_window_layers", low=0)))


def _qwen3(fields: Fields) -> Config:
    return replace(_qwen2(fields), biases=attention_biases(fields), qk_norm=True)


def _qwen3_moe(fields: Fields) -> Config:
    config = _qwen3(Fields(fields, max_window_layers=0, layer_types=None))  # A window covers every layer.
    count = fields.size("num_local_experts" if fields.has("num_local_experts") else "num_experts", high=MAX_EXPERTS)
    step, dense = fields.size("decoder_sparse_step", 1), set(fields.ids("mlp_only_layers"))
    experts = Experts(
        count=count,
        per_token=fields.size("num_experts_per_tok", high=count),
        hidden=fields.size("moe_intermediate_size"),
        normalize=fields.flag("norm_topk_prob"),
        dense_layers=tuple(layer for layer in range(config.layers) if layer in dense or (layer + 1) % step),
    )
    return replace(config, experts=experts)


_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}
_DENSE = sizes(151936, 4096, 22016, 32, 32, 32768) | _WINDOW | {"num_key_value_heads": 32}
_EXPERTS = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_EXPERT_NAMES = {
    "router": "layers.{layer}.mlp.gate",
    "expert.gate": "layers.{layer}.mlp.experts.{expert}.gate_proj",
    "expert.up": "layers.{layer}.mlp.experts.{expert}.up_proj",
    "expert.down": "layers.{layer}.mlp.experts.{expert}.down_proj",
    "stacked.gate": "layers.{layer}.mlp.experts.gate_up_proj",
    "stacked.up": "layers.{layer}.mlp.experts.gate_up_proj",
    "stacked.down": "layers.{layer}.mlp.experts.down_proj",
}

QWEN2 = Family("Qwen2ForCausalLM", _DENSE, _qwen2, NAMES)
QWEN3 = Family("Qwen3ForCausalLM", _DENSE | {"head_dim": 128}, _qwen3, NAMES)
QWEN3_MOE = Family(
    "Qwen3MoeForCausalLM",
    sizes(151936, 2048, 6144, 24, 32, 32768) | _WINDOW | _EXPERTS,
    _qwen3_moe,
    NAMES | _EXPERT_NAMES,
)
