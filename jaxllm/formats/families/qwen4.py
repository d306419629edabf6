"""The text model of Qwen4: Qwen3.5's layers, with several residual streams, an indexer, and embeddings of n-grams."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxllm.config import Attention, Config, Experts, IndexedAttention, Multiplier, NGrams, Streams
from jaxllm.formats.families import experts
from jaxllm.formats.families.family import Family, in_layer, sizes
from jaxllm.formats.families.modules import Conv1d
from jaxllm.formats.families.qwen3_5 import HYBRID_DEFAULTS, HYBRID_NAMES, hybrid_config, prediction_head
from jaxllm.formats.fields import MAX_HEAD_DIM, MAX_SIZE, Fields

MAX_NGRAM = 8
MAX_NGRAM_HEADS = 64


def _qwen4(fields: Fields, ffn: Experts | None = None) -> Config:
    def indexed(attention: Attention) -> IndexedAttention:
        fields.size("indexer_kv_heads", high=1)
        turned = 2 * len(attention.rope.frequencies) if attention.rope else 1
        return IndexedAttention(
            attention,
            heads=fields.size("indexer_n_heads"),
            head_dim=fields.size("indexer_head_dim", low=turned, high=MAX_HEAD_DIM),
            block=fields.size("indexer_compress_ratio"),
            budget=fields.size("indexer_budget"),
        )

    gates = {"silu": "silu", "sigmoid": "sigmoid"}
    gate = fields.choice("output_gate_type", gates) if fields.has("output_gate_type") else "silu"
    streams = Streams(fields.size("hc_count", low=2, high=64), fields.size("hc_lowrank"))
    return replace(hybrid_config(fields, ffn, gate, indexed), streams=streams, pre_norms=False)


def _qwen4_moe(fields: Fields) -> Config:
    config = _qwen4(fields, experts.QWEN4_MOE.experts(fields))
    layers, numbers = list(config.layer_configs), sorted(set(fields.ids("ple_layer_ids")))
    if numbers and not 1 <= numbers[0] <= numbers[-1] <= len(layers):
        fields.refuse("ple_layer_ids", f"layers from 1 to {len(layers)}")
    primes = _primes_from(fields.size("ngram_vocab_size_base"))
    for count, number in enumerate(numbers):
        layers[number - 1] = replace(layers[number - 1], ngrams=_ngrams(fields, config, count, primes))
    return config.with_layers(layers)


def _ngrams(fields: Fields, config: Config, earlier_tables: int, primes: Iterator[int]) -> NGrams:
    longest = fields.size("ngram_size", low=2, high=MAX_NGRAM)
    heads = (longest - 1) * fields.size("heads_per_ngram", high=MAX_NGRAM_HEADS)
    width, multiple = fields.size("ple_embed_dim", config.width), fields.size("make_ngram_vocab_size_divisible_by")
    if width % heads:
        fields.refuse("ple_embed_dim", f"a multiple of its {heads} heads of n-grams")
    if not fields.ids("eos_token_id"):
        fields.refuse("eos_token_id", "an end token, at which n-grams stop")
    head_rows = tuple(itertools.islice(primes, heads))
    if sum(head_rows) > MAX_SIZE:
        fields.refuse("ngram_vocab_size_base", f"a table of at most {MAX_SIZE:,} rows")
    # Odd numbers, so small that their products with an id fit in 63 bits.
    halves = max((2**63 - 1) // config.vocab // 2, 1)
    draws = _splitmix64(fields.size("seed", low=0, high=2**63) + 10007 * earlier_tables)
    return NGrams(
        multipliers=tuple(Multiplier(2 * (draw % halves) + 1) for draw in itertools.islice(draws, longest)),
        head_rows=head_rows,
        rows=-(-sum(head_rows) // multiple) * multiple,
        head_dim=width // heads,
        boundary_id=fields.ids("eos_token_id")[0],
        taps=fields.size("ple_conv_kernel_size", low=2),
    )


def _primes_from(first: int) -> Iterator[int]:
    return (n for n in itertools.count(max(first, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _splitmix64(seed: int) -> Iterator[int]:
    """The generator of Steele, Lea and Flood (2014), from its second number on."""
    for step in itertools.count(2):
        z = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def _hash_constants(config: Config) -> dict[str, np.ndarray]:
    constants = {}
    for index, ngrams in enumerate(layer.ngrams for layer in config.layer_configs):
        if ngrams:
            prefix = f"layers.{index}.ple.ple_embedding."
            constants[prefix + "layer_multipliers"] = np.array(ngrams.multipliers, np.int64)
            constants[prefix + "ngram_heads_vocab_sizes"] = np.array(ngrams.head_rows, np.int64)
            constants[prefix + "ngram_heads_offsets"] = np.cumsum([0, *ngrams.head_rows[:-1]], dtype=np.int64)
    return constants


def _gate_names(kind: str, module: str) -> dict[str, str]:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "write": "block_inject_weight",
    }
    return {f"{kind}_{part}": f"{module}.{name}" for part, name in parts.items()}


_DEFAULTS = HYBRID_DEFAULTS | {"hc_count": 4, "hc_lowrank": 320}
_INDEXER = {"indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_MOE_DEFAULTS = {
    **sizes(248320, 2048, 512, 40, 16, 32768),
    **_DEFAULTS,
    **_INDEXER,
    **experts.QWEN4_MOE.defaults,
    "indexer_n_heads": 4,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "seed": 1234,
}
_NAMES = {
    **HYBRID_NAMES,
    **_gate_names("mixer_streams", "layers.{layer}.attn_hyper_connection"),
    **_gate_names("ffn_streams", "layers.{layer}.mlp_hyper_connection"),
    **_gate_names("final_streams", "hyper_connection_mixer"),
    **in_layer(
        "self_attn.indexer.",
        index_q="index_qk_proj",
        index_k="index_qk_proj",
        index_q_norm="q_layernorm",
        index_k_norm="k_layernorm",
    ),
    **in_layer(
        "ple.",
        ngram_table="ple_embedding.ngram_embedding",
        ngram_key="key_proj",
        ngram_value="value_proj",
        ngram_query_norm="norm_query",
        ngram_key_norm="norm_key",
        ngram_convolution_norm="norm_conv",
    ),
    "ngram_convolution": Conv1d("layers.{layer}.ple.conv1d", taps=lambda layer: layer.ngrams.taps),
}

QWEN4 = Family(
    "Qwen4ForCausalLM",
    sizes(248320, 2048, 12288, 40, 16, 32768) | _DEFAULTS | _INDEXER | {"indexer_n_heads": 16},
    _qwen4,
    _NAMES,
    unused=prediction_head,
)
QWEN4_MOE = Family(
    "Qwen4MoeForCausalLM",
    _MOE_DEFAULTS,
    _qwen4_moe,
    {**_NAMES, **experts.QWEN4_MOE.names},
    unused=prediction_head,
    constants=_hash_constants,
)
QWEN4_EXP = replace(QWEN4_MOE, architecture="Qwen4ExpForCausalLM")  # The name of its preview.
