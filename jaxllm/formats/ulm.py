"""Open MediaPipe's ULM weight folder: one headerless file per tensor, whose sizes give every dimension."""

import math
import re
from pathlib import Path

import numpy as np

from jaxllm.config import Config, Rope
from jaxllm.formats.checkpoint import Checkpoint, with_tokens
from jaxllm.formats.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.model.params import specs
from jaxllm.model.weights import Spec
from jaxllm.weights.quantized import CHUNK, Quantized

DEFAULT_CONTEXT = 2048
_SCALE = "_quantized_scale"
_LAYER = "params.lm.transformer.x_layers_"
_FILES = {
    "attention_norm": "pre_layer_norm.scale",
    "q": "self_attention.q.w",
    "k": "self_attention.k.w",
    "v": "self_attention.v.w",
    "query_scale": "self_attention.per_dim_scale.per_dim_scale",
    "out": "self_attention.post.w",
    "attention_out_norm": "post_layer_norm.scale",
    "ffn_norm": "ff_layer.pre_layer_norm.scale",
    "gate": "ff_layer.ffn_layer1_gate.linear.w",
    "gate_bias": "ff_layer.ffn_layer1_gate.bias.b",
    "up": "ff_layer.ffn_layer1.linear.w",
    "up_bias": "ff_layer.ffn_layer1.bias.b",
    "down": "ff_layer.ffn_layer2.linear.w",
    "down_bias": "ff_layer.ffn_layer2.bias.b",
    "ffn_out_norm": "ff_layer.post_layer_norm.scale",
    "final_norm": "params.lm.final_ln.scale",
    "head": "params.lm.softmax.logits_ffn.linear.w",
    "head_bias": "params.lm.softmax.logits_ffn.bias.b",
}


def ulm_config(vocab: int, width: int, hidden: int, layers: int, heads: int, head_dim: int, context: int) -> Config:
    return Config(
        vocab=vocab,
        width=width,
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        context=context,
        family="ulm",
        embedding_scale=math.sqrt(width),
        positions="sinusoidal",
        tied_head=True,
        biases=("ffn", "head"),
        norm="rms_clamped",
        norm_offset=1.0,
        sandwich_norms=True,
        rope=Rope.plain(head_dim),
        query_scale=1.442695041 / math.sqrt(head_dim),
        per_dim_query_scale=True,
        score_cap=50.0,
        prefix_lm=True,
        activation="gelu_tanh",
    )


def is_ulm(folder: Path) -> bool:
    return any(folder.glob("params.lm.*"))


def open_ulm(folder: Path, context: int | None = None) -> Checkpoint:
    config = _measure(folder, Fields(max_context=context).size("max_context", DEFAULT_CONTEXT))
    wanted = specs(config)
    for spec in wanted.values():
        path = _file(folder, spec.name)
        if len(spec.shape) == 2 and _scales(path).exists():
            _check_size(path, spec.shape, "int8")
            _check_size(_scales(path), spec.shape[:1], "float32")
        else:
            _check_size(path, spec.shape, "float32")
    tokenizer = load_tokenizer(folder)
    return Checkpoint(with_tokens(config, tokenizer), lambda name: _read(folder, wanted[name]), tokenizer, {}, None)


def _file(folder: Path, name: str) -> Path:
    *layer, kind = name.split(".")
    return folder / (f"{_LAYER}{layer[1]}.{_FILES[kind]}" if layer else _FILES[kind])


def _scales(path: Path) -> Path:
    return path.with_name(path.name + _SCALE)


def _bytes(path: Path) -> int:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing from the ULM's weights. Copy the folder again.")
    return path.stat().st_size


def _check_size(path: Path, shape: tuple[int, ...], dtype: str) -> None:
    expected = math.prod(shape) * np.dtype(dtype).itemsize
    if _bytes(path) != expected:
        lost = dtype == "float32" and len(shape) == 2 and _bytes(path) * 4 == expected
        raise ValueError(
            f"{path} has {_bytes(path):,} bytes, but {shape} in {dtype} takes {expected:,}. "
            + (f"If it is int8, it needs {_scales(path).name} beside it." if lost else "Copy the folder again.")
        )


def _measure(folder: Path, context: int) -> Config:
    numbers = (re.match(rf"{re.escape(_LAYER)}(\d+)\.", path.name) for path in folder.iterdir())
    layers = 1 + max((int(number[1]) for number in numbers if number), default=0)
    if layers > MAX_LAYERS:
        raise ValueError(f"{folder} has a file for layer {layers - 1}, and the limit is {MAX_LAYERS} layers.")

    def size(names: list[str], unit: int = 1, multiple_of: int = 1) -> int:
        """The size that most of these files have. Cutting shortens a file, so the larger wins a tie."""
        paths = [_file(folder, name) for name in names]
        counts = [_bytes(path) / (unit * (1 if unit > 1 and _scales(path).exists() else 4)) for path in paths]
        count = max(set(counts), key=lambda count: (counts.count(count), count))
        if not count or count % multiple_of:
            path = paths[counts.index(count)]
            raise ValueError(f"{path} has {_bytes(path):,} bytes, which fits no ULM. Copy the folder again.")
        return int(count)

    def each(*kinds: str) -> list[str]:
        return [f"layers.{layer}.{kind}" for layer in range(layers) for kind in kinds]

    width = size(["final_norm", *each("attention_norm", "ffn_norm")], multiple_of=2)
    head_dim = size(each("query_scale"), multiple_of=2)
    inner = size(each("q", "k", "v"), unit=width)
    if inner % head_dim or head_dim > MAX_HEAD_DIM:
        path = _file(folder, "layers.0.query_scale")
        raise ValueError(f"{path} gives heads of {head_dim}, which do not fit {inner} outputs. Copy the folder again.")
    vocab = max(_bytes(_file(folder, "head_bias")) // 4, _whole_rows(_file(folder, "head"), width), 1)
    return ulm_config(vocab, width, size(each("gate_bias", "up_bias")), layers, inner // head_dim, head_dim, context)


def _whole_rows(path: Path, width: int) -> int:
    rows, rest = divmod(_bytes(path), width * (1 if _scales(path).exists() else 4))
    return 0 if rest else rows


def _read(folder: Path, spec: Spec) -> np.ndarray | Quantized:
    path, as_stored = _file(folder, spec.name), spec.name.endswith(".out")
    quantized = len(spec.shape) == 2 and _scales(path).exists()
    stored = np.memmap(path, np.uint8 if quantized else "<f4", "r", shape=spec.shape[:: 1 if as_stored else -1])
    values = np.asarray(stored if as_stored else stored.T)
    if not quantized:
        return values
    padding = -spec.shape[1] % CHUNK
    codes = np.ascontiguousarray(np.pad(values, [(0, 0), (0, padding)]))
    codes ^= 128  # Adds 128 to a signed byte.
    scales = np.fromfile(_scales(path), "<f4")[:, None].repeat(codes.shape[1] // CHUNK, axis=1)
    return Quantized(codes, scales, padding=padding)  # pyright: ignore[reportArgumentType]
