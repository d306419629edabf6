"""Qwen2 to Qwen4."""

import itertools
from dataclasses import replace

from jaxllm.config import Config, GatedDelta, LayerConfig, Multiplier
from jaxllm.formats.families.family import FULL, LINEAR
from jaxllm.formats.families.modules import Conv1d, Module
from jaxllm.formats.families.qwen3_5 import query_and_gate, value_heads_by_key_head
from jaxllm.formats.gguf.architectures.architecture import (
    NAMES,
    RECURRENT_NAMES,
    Architecture,
    Settings,
    attention,
    decoder,
    head_dim,
    routed_experts,
)
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import read_rope
from jaxllm.formats.gguf.vocabulary import end_ids

NGRAM_TABLE = "per_layer_token_embd"


def _delta_layers(keys: Keys) -> list[bool]:
    interval = keys.get("full_attention_interval", int, 4)
    if keys.is_list("attention.recurrent_layers"):
        return keys.by_layer("attention.recurrent_layers", bool)
    if interval < 1:
        keys.refuse("full_attention_interval")
    return [(layer + 1) % interval != 0 for layer in range(keys.layers)]


def _hybrid(keys: Keys) -> Settings:
    rope, value_heads = read_rope(keys, head_dim(keys)), keys.get("ssm.time_step_rank", int)
    return attention(keys) | {
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope,
        "layer_types": [LINEAR if is_delta else FULL for is_delta in _delta_layers(keys)],
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel", int),
        "linear_num_key_heads": keys.get("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.get("ssm.state_size", int),
        "linear_value_head_dim": keys.get("ssm.inner_size", int) // max(value_heads, 1),
    }


def _dense_hybrid(keys: Keys) -> Settings:
    return _hybrid(keys) | {"intermediate_size": keys.get("feed_forward_length", int)}


def _sparse_hybrid(keys: Keys) -> Settings:
    hidden = keys.get("feed_forward_length", int, 0)  # No layer is dense, so it only stands in for the next key.
    shared = keys.get("expert_shared_feed_forward_length", int, 0) or hidden
    sizes = {"intermediate_size": hidden or shared, "shared_expert_intermediate_size": shared}
    return _hybrid(keys) | routed_experts(keys) | sizes


def _qwen4(keys: Keys) -> Settings:
    ratios = keys.by_layer("attention.compress_ratios", int)
    blocks = {ratio for ratio, is_delta in zip(ratios, _delta_layers(keys), strict=True) if not is_delta}
    if 0 in blocks:  # The converter writes that if transformers has renamed the config's layer types.
        raise ValueError("its attention.compress_ratios give the indexer no block size; load the safetensors instead")
    if len(blocks) != 1:
        keys.refuse("attention.compress_ratios")
    return {
        **_sparse_hybrid(keys),
        **_ngrams(keys),
        "output_gate_type": "sigmoid",
        "hc_count": keys.get("hyper_connection.count", int),
        "hc_lowrank": keys.get("hyper_connection.low_rank", int),
        "indexer_n_heads": keys.get("attention.indexer.head_count", int),
        "indexer_head_dim": keys.get("attention.indexer.key_length", int),
        "indexer_budget": keys.get("attention.indexer.top_k", int),
        "indexer_compress_ratio": blocks.pop(),
    }


def _ngrams(keys: Keys) -> Settings:
    if not (layers := keys.items("ple.layers", int, [])):
        return {"ple_layer_ids": []}
    if len(layers) > 1:  # A file has room for one table.
        keys.refuse("ple.layers")
    if (table := keys.header.tensors.get(f"{NGRAM_TABLE}.weight")) is None:
        raise ValueError(f"it lacks the tensor {NGRAM_TABLE}.weight; use a file that holds its table of n-grams")
    longest, heads = keys.get("ple.ngram_size", int), keys.get("ple.heads_per_ngram", int)
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads,
        "ple_embed_dim": (longest - 1) * heads * keys.get("embedding_length_per_layer_input", int),
        "ple_conv_kernel_size": keys.get("ple.conv_kernel", int),
        "ngram_vocab_size_base": min(keys.items("ple.head_vocab_sizes", int), default=0),
        "make_ngram_vocab_size_divisible_by": table.shape[0],
        # N-grams stop at the first of these.
        "eos_token_id": list(dict.fromkeys([keys.get("ple.eos_token_id", int), *end_ids(keys.header)])),
    }


def _with_tiled_heads(keys: Keys, config: Config) -> Config:
    """The converter reorders the value heads. They run in that order, since quantised columns cannot be moved."""

    def tiled(layer: LayerConfig) -> LayerConfig:
        mixer = layer.mixer
        is_reordered = isinstance(mixer, GatedDelta) and 1 < mixer.key_heads < mixer.value_heads
        return replace(layer, mixer=replace(mixer, tiled_heads=True)) if is_reordered else layer

    return config.with_layers(map(tiled, config.layer_configs))


def _with_stored_hashes(keys: Keys, config: Config) -> Config:
    """The file has the hashes' multipliers, and not the seed that they came from."""

    def hashed(layer: LayerConfig) -> LayerConfig:
        if not (ngrams := layer.ngrams):
            return layer
        layout = {
            "ple.head_vocab_sizes": list(ngrams.head_rows),
            "ple.head_offsets": [0, *itertools.accumulate(ngrams.head_rows[:-1])],
        }
        for key, expected in layout.items():
            if keys.items(key, int) != expected:
                keys.refuse(key)
        multipliers = keys.items("ple.layer_multipliers", int)
        if len(multipliers) != len(ngrams.multipliers) or not all(0 <= one < 2**63 for one in multipliers):
            keys.refuse("ple.layer_multipliers")
        return replace(layer, ngrams=replace(ngrams, multipliers=tuple(map(Multiplier, multipliers))))

    return _with_tiled_heads(keys, config.with_layers(map(hashed, config.layer_configs)))


_HYBRID_NAMES = {
    **NAMES,
    **RECURRENT_NAMES,
    **dict.fromkeys(["q", "attention_gate"], Module("attn_q", turns=query_and_gate)),
    "mixer_in": "attn_qkv",
    "mixer_gate": "attn_gate",
    "strength": "ssm_beta",
    "time_step": "ssm_alpha",
    "ffn_norm": "post_attention_norm",
}
_NEXT_NAMES = _HYBRID_NAMES | dict.fromkeys(["strength", "time_step"], Module("ssm_ba", turns=value_heads_by_key_head))
_STREAMS = {"mixer_streams": "hc_attn", "ffn_streams": "hc_ffn", "final_streams": "output_hc"}
_GATES = {"norm": "norm", "down": "down", "up": "up", "write": "inject"}
_QWEN4_NAMES = {
    **_HYBRID_NAMES,
    **{f"{kind}_{part}": f"{name}_{gate}" for kind, name in _STREAMS.items() for part, gate in _GATES.items()},
    "index_q": "indexer.q_proj",
    "index_k": "indexer.k_proj",
    "index_q_norm": "indexer.q_norm",
    "index_k_norm": "indexer.k_norm",
    "ngram_table": NGRAM_TABLE,
    "ngram_key": "ple_key",
    "ngram_value": "ple_value",
    "ngram_query_norm": "ple_norm_query",
    "ngram_key_norm": "ple_norm_key",
    "ngram_convolution_norm": "ple_norm_conv",
    "ngram_convolution": Conv1d("ple_conv1d", taps=lambda layer: layer.ngrams.taps),
}
_FOR_IMAGES = frozenset({"rope.dimension_sections", "ple.image_token_id"})

QWEN2 = Architecture("qwen2", decoder)
QWEN3 = Architecture("qwen3", decoder)
QWEN3_MOE = Architecture("qwen3_moe", lambda keys: decoder(keys) | routed_experts(keys))
QWEN3_NEXT = Architecture("qwen3_next", _sparse_hybrid, _NEXT_NAMES, has_prediction_heads=True)
QWEN3_5 = Architecture(
    "qwen3_5_text", _dense_hybrid, _HYBRID_NAMES, _FOR_IMAGES, has_prediction_heads=True, as_stored=_with_tiled_heads
)
QWEN3_5_MOE = replace(QWEN3_5, model_type="qwen3_5_moe_text", config=_sparse_hybrid)
QWEN4 = replace(QWEN3_5, model_type="qwen4_exp_text", config=_qwen4, names=_QWEN4_NAMES, as_stored=_with_stored_hashes)
