"""Find each of a config's tensors in a GGUF file, and undo what llama.cpp's converter did to it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxllm.config import Config, Experts, LayerConfig
from jaxllm.formats.checkpoint import FLOATS
from jaxllm.formats.families.modules import Conv1d, Module
from jaxllm.formats.gguf.architectures import Architecture
from jaxllm.formats.gguf.blocks import CONVERTERS, Rows, read_floats, read_quantized, read_table
from jaxllm.formats.gguf.header import Tensor
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import ROPE_TENSORS
from jaxllm.model.params import layout, specs
from jaxllm.model.weights import Spec
from jaxllm.weights.nodes import Norm
from jaxllm.weights.quantize import bits_for

# A file may have any of these in place of its pieces, which it holds one after the other along their outputs.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
CURE = "convert the model again"


@dataclass(frozen=True)
class Place:
    """Where the tensor of a spec lies, and what was done to it."""

    spec: Spec
    tensor: Tensor
    outputs: Rows | None = None  # Which rows of a stored matrix, or numbers of a stored vector. None for all, in order.
    is_convolution: bool = False  # Stored as channels by taps.
    offset: float = 0.0  # A norm's, which the converter has added.

    def read(self) -> Any:
        if self.spec.is_table:
            return read_table(self.tensor)
        if len(self.spec.shape) == 1:
            return self._read_vector()
        stays_quantized = self.tensor.kind.name in CONVERTERS and bits_for(self.spec, "int8")
        return (read_quantized if stays_quantized else read_floats)(self.tensor, self.outputs)

    def _read_vector(self) -> np.ndarray:
        stored = read_floats(self.tensor).astype(np.float32)
        values = (stored.T if self.is_convolution else stored).ravel()
        if self.outputs is not None:
            values = values[self.outputs]
        if _kind(self.spec) != "log_rate":
            return values - self.offset
        if not (values <= 0).all():  # Stored as -exp(log_rate).
            raise ValueError(f"{self.tensor.path}: its decay rates for {self.spec.name} are not negative; {CURE}")
        return np.log(np.maximum(-values, np.finfo(np.float32).tiny))


@dataclass(frozen=True)
class _Piece:
    """What one of llama.cpp's tensors holds, unless it is fused with others."""

    module: Module
    layer: LayerConfig | None
    parts: list[Spec]

    @property
    def outputs(self) -> int:
        return sum(map(_outputs, self.parts))


def locate(config: Config, architecture: Architecture, keys: Keys) -> dict[str, Place]:
    """The place of each name of `specs(config)`."""
    stored = keys.header.tensors
    pieces: dict[str, _Piece] = {}
    for spec in specs(config).values():
        prefix, _, _ = spec.name.rpartition(".")
        index = int(prefix.removeprefix("layers.")) if prefix else None
        module = _module(spec, index, config, architecture)
        layer = None if index is None else config.layer_configs[index]
        pieces.setdefault(module.name, _Piece(module, layer, [])).parts.append(spec)

    contents = defaultdict[str, list[_Piece]](list)
    for name, piece in pieces.items():
        contents[name if name in stored else _fused_name(name, stored)].append(piece)
    places = {place.spec.name: place for name, own in contents.items() for place in _places(name, stored[name], own)}

    spare = stored.keys() - contents.keys() - set(ROPE_TENSORS if architecture.has_rope else ())
    if spare := {name for name in spare if not _is_unused(name, config, keys.blocks)}:
        raise ValueError(f"it has {len(spare)} left-over tensors, such as {min(spare)!r:.80}; {CURE}")

    for node in jax.tree.leaves(layout(config), is_leaf=lambda node: isinstance(node, Norm)):
        if isinstance(node, Norm) and isinstance(spec := node.scale, Spec):
            places[spec.name] = replace(places[spec.name], offset=node.offset)
    for name, place in places.items():
        if architecture.pairs_rope and _kind(place.spec) in ("q", "k", "q_bias", "k_bias"):
            places[name] = _with_rope_halves(place, config.head_dim)
    return places


def _module(spec: Spec, layer: int | None, config: Config, architecture: Architecture) -> Module:
    """With the tensor's whole name."""
    kind = _kind(spec)
    is_bias = kind.endswith("_bias") and kind not in architecture.names
    kind = kind.removesuffix("_bias") if is_bias else kind
    if kind == "head" and config.tied_head:
        kind = "embedding"
    module = architecture.names[kind]
    module = Module(module) if isinstance(module, str) else module
    name = module.name if layer is None or spec.is_table else f"blk.{layer}.{module.name}"
    if layer is not None and kind in ("gate", "up", "down") and isinstance(config.layer_configs[layer].ffn, Experts):
        name += "_exps"
    if is_bias:
        return Module(f"{name}.bias", turns=module.turns)
    return replace(module, name=name if module.bare else f"{name}.weight")


def _fused_name(name: str, stored: dict[str, Tensor]) -> str:
    for fused, pieces in FUSED.items():
        for piece in pieces:
            if (found := name.replace(f".{piece}.", f".{fused}.")) in stored:
                return found
    raise ValueError(f"it lacks the tensor {name}; {CURE}")


def _places(name: str, tensor: Tensor, pieces: list[_Piece]) -> Iterator[Place]:
    total, first = sum(piece.outputs for piece in pieces), 0
    tensor = _checked(name, tensor, pieces[0], total)
    for piece in pieces:
        shapes = [(_outputs(part), 1) for part in piece.parts]
        for index, part in enumerate(piece.parts):
            if _outputs(part) == total:
                yield Place(part, tensor, is_convolution=isinstance(piece.module, Conv1d))
                continue
            rows = np.arange(first, first + piece.outputs)[:, None]
            yield Place(part, tensor, piece.module.part(rows, shapes, index, piece.layer).ravel())
        first += piece.outputs


def _checked(name: str, tensor: Tensor, piece: _Piece, outputs: int) -> Tensor:
    """A vector may be stored in rows, and a matrix of one row as a vector."""
    shape = piece.parts[0].shape
    if len(shape) > 1:
        expected = (*shape[:-2], outputs, shape[-1])
        fits = expected in (tensor.shape, (1, *tensor.shape))
    elif tensor.kind.name not in FLOATS:
        raise ValueError(f"its vector {name} is {tensor.kind.name}, not floats; {CURE}")
    elif isinstance(piece.module, Conv1d):
        taps = piece.module.taps(piece.layer)
        expected = (outputs // taps, taps)
        fits = tensor.shape == expected
    else:
        expected = (outputs,)
        fits = math.prod(tensor.shape) == outputs
    if not fits:
        raise ValueError(f"its tensor {name} has shape {tensor.shape}, not {expected}; {CURE}")
    return replace(tensor, shape=expected)


def _is_unused(name: str, config: Config, blocks: int) -> bool:
    """Prediction heads, and the keys and values of a layer that reads another's."""
    if not (match := re.fullmatch(r"blk\.([0-9]{1,4})\.(.*)", name)):
        return False
    block, rest = int(match[1]), match[2]
    if block >= config.layers:
        return block < blocks
    is_shared = getattr(config.layer_configs[block].mixer, "kv_layer", None) is not None
    return is_shared and rest in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")


def _with_rope_halves(place: Place, head_dim: int) -> Place:
    """The file has the two dimensions of each RoPE pair adjacent. Here they lie half a head apart."""
    outputs = np.arange(_outputs(place.spec)) if place.outputs is None else place.outputs
    return replace(place, outputs=outputs.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def _outputs(spec: Spec) -> int:
    return spec.shape[0] if len(spec.shape) == 1 else spec.shape[-2]


def _kind(spec: Spec) -> str:
    return spec.name.rpartition(".")[2]
