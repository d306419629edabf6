"""What a family declares, and the parts that most families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxllm.config import Activation, Attention, Biased, Config, Mixer
from jaxllm.formats.families.modules import Module
from jaxllm.formats.families.rope import parse_rope, rope_settings, scaled_context
from jaxllm.formats.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields


@dataclass(frozen=True)
class Family:
    """`names` maps each tensor of `specs`, without its layer, to the module that holds it in transformers.

    Tensors that share a module are stored one after the other along their outputs. A `Module` in place of a
    name describes any other layout.
    """

    architecture: str  # The class in transformers.
    defaults: Mapping[str, Any]  # What transformers assumes for an absent key.
    config: Callable[[Fields], Config]
    names: Mapping[str, str | Module]
    prefix: str = "model."  # Comes before every name but the head's.
    transposed: bool = False  # Whether the layers' matrices are stored as inputs by outputs.
    # A pattern for the stored tensors that transformers ignores too, such as a head that predicts further tokens.
    unused: Callable[[Config], str] | None = None
    # Stored tensors that are no weights, and follow from the config.
    constants: Callable[[Config], dict[str, np.ndarray]] = lambda config: {}
    reads_per_layer_config: bool = False


NAMES = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{layer}.input_layernorm",
    "q": "layers.{layer}.self_attn.q_proj",
    "k": "layers.{layer}.self_attn.k_proj",
    "v": "layers.{layer}.self_attn.v_proj",
    "q_norm": "layers.{layer}.self_attn.q_norm",
    "k_norm": "layers.{layer}.self_attn.k_norm",
    "out": "layers.{layer}.self_attn.o_proj",
    "ffn_norm": "layers.{layer}.post_attention_layernorm",
    "gate": "layers.{layer}.mlp.gate_proj",
    "up": "layers.{layer}.mlp.up_proj",
    "down": "layers.{layer}.mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}

FULL, SLIDING, LINEAR, INDEXED = "full_attention", "sliding_attention", "linear_attention", "indexed_attention"
_OLD_TYPES = {"mamba": LINEAR, "attention": FULL, "qwen_sparse_attention": INDEXED}

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def sizes(vocab: int, width: int, hidden: int, layers: int, heads: int, context: int) -> dict[str, Any]:
    """A family's default sizes, under transformers' keys."""
    return {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "hidden_act": "silu",
    }


def common_config(fields: Fields, partial_rope: bool = False) -> Config:
    """A decoder with RMS norms, RoPE and a gated feed-forward block."""
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"a number that divides its {heads} heads")
    head_dim = fields.size("head_dim", width // heads, high=MAX_HEAD_DIM)
    rope = rope_settings(fields)
    partial_rope |= rope["rope_type"] == "proportional"
    if not partial_rope and rope.number("partial_rotary_factor", 1.0) != 1:
        rope.refuse("partial_rotary_factor", "1 in this family")
    return Config(
        vocab=fields.size("vocab_size"),
        width=width,
        hidden=fields.size("intermediate_size"),
        layers=fields.size("num_hidden_layers", high=MAX_LAYERS),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=scaled_context(rope),
        tied_head=fields.flag("tie_word_embeddings"),
        norm_epsilon=fields.number("rms_norm_eps", 1e-6, low=0),
        rope=parse_rope(rope, head_dim),
        activation=fields.choice("hidden_act", ACTIVATIONS),
    )


def attention_biases(fields: Fields) -> tuple[Biased, ...]:
    return ("qkv", "attention_out") if fields.flag("attention_bias") else ()


def layer_types(fields: Fields, known: Sequence[str], default: Callable[[int], str]) -> list[str]:
    """Each layer's type, under the name that transformers now has for it."""
    layers = fields.size("num_hidden_layers", high=MAX_LAYERS)
    types = fields["layer_types"] if fields.has("layer_types") else [default(layer) for layer in range(layers)]
    if isinstance(types, list):
        types = [_OLD_TYPES.get(kind, kind) if isinstance(kind, str) else None for kind in types]
    if not isinstance(types, list) or len(types) != layers or not all(kind in known for kind in types):
        fields.refuse("layer_types", f"{' or '.join(known)} for each of its {layers} layers")
    return types  # pyright: ignore[reportReturnType]


def windows(fields: Fields, slides: Callable[[int], bool] = lambda layer: True) -> tuple[int | None, ...]:
    """Each layer's window. `slides` says which layers have one, where `layer_types` does not."""
    types = layer_types(fields, (FULL, SLIDING), lambda layer: SLIDING if slides(layer) else FULL)
    if not fields.has("sliding_window") or SLIDING not in types:
        return ()
    return tuple(fields.size("sliding_window") if kind == SLIDING else None for kind in types)


def with_mixers(config: Config, mixer: Callable[[int, Attention], Mixer]) -> Config:
    """Give each layer the mixer that follows from its number and from the attention that it would have had."""
    layers = enumerate(config.layer_configs)
    return config.with_layers(replace(layer, mixer=mixer(index, layer.mixer)) for index, layer in layers)  # pyright: ignore


def in_layer(prefix: str, **names: str) -> dict[str, str]:
    """Names of the modules inside one of a layer's."""
    return {kind: f"layers.{{layer}}.{prefix}{name}" for kind, name in names.items()}
