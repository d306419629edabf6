"""Find each of a config's tensors in a GGUF file, and undo what llama.cpp's converter did to it."""

from collections import defaultdict
from typing import Any

import numpy as np

from jaxllm.config import Config
from jaxllm.formats.checkpoint import FLOATS
from jaxllm.formats.gguf.blocks import CONVERTERS, read_floats, read_quantized
from jaxllm.formats.gguf.header import Tensor
from jaxllm.formats.gguf.metadata import ROPE_TENSORS
from jaxllm.model.params import specs
from jaxllm.model.weights import Spec
from jaxllm.weights.quantize import bits_for

NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "out": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "router": "ffn_gate_inp",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "ffn_out_norm": "post_ffw_norm",
    "final_norm": "output_norm",
    "head": "output",
}
CURE = "convert the model again"


def locate(config: Config, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """The stored tensor, or the rows of one, for each name of `specs(config)`."""
    members = defaultdict[str, list[Spec]](list)
    for spec in specs(config).values():
        members[_stored_name(spec, config, stored)].append(spec)
    located = {}
    for name, parts in members.items():
        if name not in stored:
            raise ValueError(f"it lacks the tensor {name}; {CURE}")
        shape, start = (sum(part.shape[0] for part in parts), *parts[0].shape[1:]), 0
        if stored[name].shape != shape:
            raise ValueError(f"its tensor {name} has shape {stored[name].shape}, not {shape}; {CURE}")
        if len(shape) == 1 and stored[name].kind.name not in FLOATS:
            raise ValueError(f"its vector {name} is {stored[name].kind.name}, not floats; {CURE}")
        for part in parts:
            located[part.name] = stored[name].part(start, part.shape[0])
            start += part.shape[0]
    if spare := stored.keys() - members.keys() - set(ROPE_TENSORS if config.rope else ()):
        raise ValueError(f"it has {len(spare)} left-over tensors, such as {min(spare)!r:.80}; {CURE}")
    return located


def read_tensor(spec: Spec, tensor: Tensor, config: Config) -> Any:
    stays_quantized = tensor.kind.name in CONVERTERS and bits_for(spec, "int8")
    values = read_quantized(tensor) if stays_quantized else read_floats(tensor)
    kind = spec.name.rpartition(".")[2]
    if config.family == "llama" and kind in ("q", "k", "q_bias", "k_bias"):  # Stored with each RoPE pair adjacent.
        return values[np.arange(tensor.shape[0]).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).ravel()]
    if config.norm_offset and kind.endswith("norm"):  # Stored with the offset added.
        return np.asarray(values, np.float32) - config.norm_offset
    return values


def _stored_name(spec: Spec, config: Config, stored: dict[str, Tensor]) -> str:
    *layer, kind = spec.name.split(".")
    block = f"blk.{layer[1]}." if layer else ""
    suffix, kind = ".bias" if kind.endswith("_bias") else ".weight", kind.removesuffix("_bias")
    if kind in ("q", "k", "v") and f"{block}attn_qkv{suffix}" in stored:
        return f"{block}attn_qkv{suffix}"
    if kind == "head" and config.tied_head:
        kind = "embedding"
    if kind == "gate" and config.family == "phi3":  # Stored ahead of the up matrix, in its tensor.
        kind = "up"
    return block + NAMES[kind] + ("_exps" if len(spec.shape) == 3 else "") + suffix
