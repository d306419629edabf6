"""Each family's mixture of experts: its keys in config.json, and where its tensors lie.

In the tables of names, "expert." marks a checkpoint with a module for each expert, and "stacked." one with a single
parameter for all.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxllm.config import ClampedSwiglu, Experts
from jaxllm.formats.families.modules import Module
from jaxllm.formats.fields import MAX_EXPERTS, MAX_LAYERS, Fields


class Mixture(NamedTuple):
    """The experts' part of a `Family`."""

    defaults: dict[str, Any]  # What transformers assumes for an absent key.
    experts: Callable[[Fields], Experts | None]  # None if every layer is dense.
    names: Mapping[str, str | Module]


def _sized(fields: Fields, count: str, hidden: str, per_token: str = "num_experts_per_tok") -> Experts:
    """Softmax routing with normalised weights, from the keys of its three sizes."""
    experts = fields.size(count, high=MAX_EXPERTS)
    return Experts(experts, fields.size(per_token, high=experts), fields.size(hidden), normalize=True)


def _alias_or(fields: Fields, alias: str, key: str) -> str:
    return alias if fields.has(alias) else key


def _layers(fields: Fields) -> range:
    return range(fields.size("num_hidden_layers", high=MAX_LAYERS))


def _only(fields: Fields, **wanted: Any) -> None:
    """Keys that transformers does not read, though other code does. Each must say what transformers computes."""
    for key, value in wanted.items():
        if fields.has(key) and fields[key] != value:
            fields.refuse(key, f"{value!r} in this family")


def _mixtral(fields: Fields) -> Experts:
    return _sized(fields, _alias_or(fields, "num_experts", "num_local_experts"), "intermediate_size")


def _qwen4_moe(fields: Fields) -> Experts:
    _only(fields, mlp_only_layers=[], decoder_sparse_step=1)
    return _with_gated_shared_expert(fields)


def _qwen3_5_moe(fields: Fields) -> Experts:
    _only(fields, norm_topk_prob=True)
    return replace(_qwen4_moe(fields), normalize=True)


def _qwen3_next(fields: Fields) -> Experts | None:
    if not fields.size("num_experts", low=0):
        return None
    step, dense = fields.size("decoder_sparse_step", 1), set(fields.ids("mlp_only_layers"))
    dense_layers = tuple(layer for layer in _layers(fields) if layer in dense or (layer + 1) % step)
    return replace(_with_gated_shared_expert(fields), dense_layers=dense_layers)


def _with_gated_shared_expert(fields: Fields) -> Experts:
    return replace(
        _sized(fields, "num_experts", "moe_intermediate_size"),
        normalize=fields.flag("norm_topk_prob"),
        shared_hidden=fields.size("shared_expert_intermediate_size"),
        shared_router=True,
    )


def _gemma4(fields: Fields) -> Experts | None:
    """The dense feed-forward is the shared expert. The config must have `sandwich_norms` too."""
    if not fields.flag("enable_moe_block"):
        return None
    if fields.size("num_kv_shared_layers", 0, low=0):
        fields.forbid("use_double_wide_mlp")
    experts = _sized(fields, "num_experts", "moe_intermediate_size", per_token="top_k_experts")
    return replace(experts, shared_hidden=fields.size("intermediate_size"), own_norms=True)


def _gpt_oss(fields: Fields) -> Experts:
    experts = _mixtral(fields)
    _only(fields, experts_per_token=experts.per_token, hidden_act="silu")
    clamp = ClampedSwiglu(alpha=fields.number("swiglu_alpha"), limit=fields.number("swiglu_limit"))
    return replace(experts, biased=True, clamp=clamp)


def _lfm2_moe(fields: Fields) -> Experts:
    return replace(
        _sized(fields, "num_experts", "moe_intermediate_size"),
        normalize=fields.flag("norm_topk_prob"),
        dense_layers=tuple(_layers(fields)[: fields.size("num_dense_layers", low=0)]),
        scoring="sigmoid",
        selection_bias=fields.flag("use_expert_bias"),
        normalize_epsilon=1e-6,
        routing_scale=fields.number("routed_scaling_factor"),
    )


def _granite_hybrid(fields: Fields) -> Experts | None:
    """Without experts, the shared one is the dense feed-forward, so that has `shared_intermediate_size`."""
    if not fields.size("num_local_experts", 0, low=0):
        return None
    experts = _sized(fields, "num_local_experts", "intermediate_size")
    return replace(experts, shared_hidden=fields.size("shared_intermediate_size"))


def _deepseek_v3(fields: Fields) -> Experts:
    dense = fields.size("first_k_dense_replace", low=0)
    return replace(_grouped_sigmoid(fields), dense_layers=tuple(_layers(fields)[:dense]))


def _glm4_moe_lite(fields: Fields) -> Experts:
    layers = _layers(fields)
    if not fields.has("mlp_layer_types"):
        _only(fields, first_k_dense_replace=1)
        return replace(_grouped_sigmoid(fields), dense_layers=(0,))
    types = fields["mlp_layer_types"]
    if not isinstance(types, list) or len(types) != len(layers) or any(t not in ("dense", "sparse") for t in types):
        fields.refuse("mlp_layer_types", f"dense or sparse for each of its {len(layers)} layers")
    return replace(_grouped_sigmoid(fields), dense_layers=tuple(layer for layer in layers if types[layer] == "dense"))


def _grouped_sigmoid(fields: Fields) -> Experts:
    _only(fields, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    experts = _sized(fields, _alias_or(fields, "num_local_experts", "n_routed_experts"), "moe_intermediate_size")
    groups = fields.size("n_group", 1, high=experts.count)
    return replace(
        experts,
        normalize=fields.flag("norm_topk_prob"),
        scoring="sigmoid",
        selection_bias=True,
        groups=groups,
        groups_per_token=fields.size("topk_group", 1, high=groups),
        normalize_epsilon=1e-20,
        routing_scale=fields.number("routed_scaling_factor"),
        shared_hidden=experts.hidden * fields.size("n_shared_experts", 0, low=0, high=MAX_EXPERTS),
    )


def _network(kind: str, module: str, gate: str, up: str, down: str) -> dict[str, str]:
    parts = {"gate": gate, "up": up, "down": down}
    return {kind + name: f"layers.{{layer}}.{module}.{part}" for name, part in parts.items()}


_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_NUMBERED = "w1", "w3", "w2"
_STACKS = "gate_up_proj", "gate_up_proj", "down_proj"
_ROUTED = {
    "router": "layers.{layer}.mlp.gate",
    **_network("expert.", "mlp.experts.{expert}", *_PROJECTIONS),
    **_network("stacked.", "mlp.experts", *_STACKS),
}

# Each expert apart. transformers' own modules, which it can also save, are stacks under "mlp".
_MIXTRAL_NAMES = {
    "router": "layers.{layer}.block_sparse_moe.gate",
    **_network("expert.", "block_sparse_moe.experts.{expert}", *_NUMBERED),
}
# transformers reads either form in all three families. Qwen3-Next is published with each expert apart.
_QWEN_NAMES = {
    **_ROUTED,
    **_network("shared_", "mlp.shared_expert", *_PROJECTIONS),
    "shared_router": "layers.{layer}.mlp.shared_expert_gate",
}
_GEMMA4_NAMES = {
    "router": "layers.{layer}.router.proj",
    "router_norm": Module("layers.{layer}.router.scale", bare=True),
    "expert_scales": Module("layers.{layer}.router.per_expert_scale", bare=True),
    **_network("stacked.", "experts", *_STACKS),
    **_network("shared_", "mlp", *_PROJECTIONS),
    "expert_norm": "layers.{layer}.pre_feedforward_layernorm_2",
    "expert_out_norm": "layers.{layer}.post_feedforward_layernorm_2",
    "shared_out_norm": "layers.{layer}.post_feedforward_layernorm_1",
}
_INTERLEAVED = Module("layers.{layer}.mlp.experts.gate_up_proj", bare=True, transposed=True, turns=lambda layer: (1, 1))
_GPT_OSS_NAMES = {
    "router": "layers.{layer}.mlp.router",
    "stacked.gate": _INTERLEAVED,
    "stacked.up": _INTERLEAVED,
    "stacked.down": Module("layers.{layer}.mlp.experts.down_proj", bare=True, transposed=True),
}
_LFM2_NAMES = {
    "router": "layers.{layer}.feed_forward.gate",
    "selection_bias": Module("layers.{layer}.feed_forward.expert_bias", bare=True),
    **_network("expert.", "feed_forward.experts.{expert}", *_NUMBERED),
    **_network("stacked.", "feed_forward.experts", *_STACKS),
}
# Stacks, as modules with a ".weight". transformers renames them on loading, to "router" and to stacks under "experts".
_GRANITE_NAMES = {
    "router": "layers.{layer}.block_sparse_moe.router.layer",
    **_network("stacked.", "block_sparse_moe", "input_linear.weight", "input_linear.weight", "output_linear.weight"),
    **_network("shared_", "shared_mlp", "input_linear", "input_linear", "output_linear"),
    **_network("", "shared_mlp", "input_linear", "input_linear", "output_linear"),
}
_DEEPSEEK_NAMES = {
    **_ROUTED,
    "selection_bias": Module("layers.{layer}.mlp.gate.e_score_correction_bias", bare=True),
    **_network("shared_", "mlp.shared_experts", *_PROJECTIONS),
}

_QWEN = {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
_GPT_OSS = {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_LFM2 = {
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "use_expert_bias": True,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
}
_GRANITE = {"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024}


def _grouped_defaults(count: int, per_token: int, hidden: int, scale: float, **rest: int) -> dict[str, Any]:
    sizes = {"n_routed_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": hidden}
    return sizes | {"routed_scaling_factor": scale, "n_shared_experts": 1, "norm_topk_prob": True} | rest


MIXTRAL = Mixture({"num_local_experts": 8, "num_experts_per_tok": 2}, _mixtral, _MIXTRAL_NAMES)
QWEN3_NEXT = Mixture(_QWEN, _qwen3_next, _QWEN_NAMES)
QWEN3_5_MOE = Mixture(_QWEN | {"num_experts": 256, "num_experts_per_tok": 8}, _qwen3_5_moe, _QWEN_NAMES)
QWEN4_MOE = Mixture(_QWEN, _qwen4_moe, _QWEN_NAMES)
GEMMA4 = Mixture({}, _gemma4, _GEMMA4_NAMES)
GPT_OSS = Mixture(_GPT_OSS, _gpt_oss, _GPT_OSS_NAMES)
LFM2_MOE = Mixture(_LFM2, _lfm2_moe, _LFM2_NAMES)
GRANITE_HYBRID = Mixture(_GRANITE, _granite_hybrid, _GRANITE_NAMES)
GLM4_MOE = Mixture(_grouped_defaults(128, 8, 1408, 1.0, first_k_dense_replace=1), _deepseek_v3, _DEEPSEEK_NAMES)
GLM4_MOE_LITE = Mixture(_grouped_defaults(64, 4, 1536, 1.8), _glm4_moe_lite, _DEEPSEEK_NAMES)
DEEPSEEK_V3 = Mixture(
    _grouped_defaults(256, 8, 2048, 2.5, n_group=8, topk_group=4, first_k_dense_replace=3),
    _deepseek_v3,
    _DEEPSEEK_NAMES,
)
