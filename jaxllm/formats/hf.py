"""Open a Hugging Face folder: `config.json`, safetensors and a tokenizer."""

import itertools
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.config import Config
from jaxllm.formats.adapters import refuse_peft_tensors
from jaxllm.formats.checkpoint import FLOATS, Checkpoint, Lazy, with_tokens
from jaxllm.formats.families import FAMILIES, parse_config, text_config
from jaxllm.formats.families.places import Place, places
from jaxllm.formats.fields import Fields, read_json
from jaxllm.formats.generation_config import parse_defaults
from jaxllm.formats.safetensors import Stored, read_header, weight_files, weights_entry
from jaxllm.formats.tables import JoinedRows, MappedFile
from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.weights.mxfp4 import from_mxfp4
from jaxllm.weights.quantized import CHUNK, Quantized
from jaxllm.weights.table import Table

# The modules that wrap the decoder differ between classes and versions of transformers, and trainers add their own.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|module|base_model|pretrained_model)\.)+")
# torch.compile, FSDP, activation checkpointing and Lightning can wrap a module at any depth.
_INNER_WRAPPERS = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module)\.")
_OLD_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
# The parts of a multimodal model that see and hear, and heads that only training uses.
_SENSES = (
    "vision_tower.",
    "visual.",
    "audio_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "embed_audio.",
    "vision_embedder.",
)
_OTHER_PARTS = (*_SENSES, "v_head.", "value_head.", "multiple_choice_head.")
CURE = "Check that config.json belongs to these weights."


def open_hf(folder: Path) -> Checkpoint:
    hf_config = read_json(folder / "config.json")
    config, stored = parse_config(hf_config), _stored_tensors(folder, hf_config)
    _drop_all_but_weights(config, stored)
    config = _settle_tie(config, stored)
    layout = places(config, stacked_experts=any(name.endswith("experts.gate_up_proj") for name in stored))
    tables = {place.parts[0].name: _take_table(place, stored, folder) for place in layout if place.parts[0].is_table}
    packed = {place: _take_mxfp4(place, stored) for place in layout if f"{place.module.name}_blocks" in stored}
    layout = [place for place in layout if not place.parts[0].is_table and place not in packed]
    _check(layout, stored, folder)
    homes = {part.name: place for place in (*layout, *packed) for part in place.parts}

    def read(name: str) -> Any:
        if name in tables:
            return tables[name]
        place = homes[name]
        return _read_mxfp4(name, place, *packed[place]) if place in packed else _read(name, place, stored)

    weights: Any = Counter()
    for tensor in stored.values():
        weights[FLOATS[tensor.type].name] += math.prod(tensor.shape)
    config = replace(config, dtype=weights.most_common(1)[0][0])

    path = folder / "generation_config.json"
    generation = Fields(read_json(path) if path.exists() else hf_config)  # Old models keep these in the config.
    tokenizer = load_tokenizer(folder)
    return Checkpoint(
        config=with_tokens(config, tokenizer, generation.ids("eos_token_id")),
        read=read,
        tokenizer=tokenizer,
        defaults=parse_defaults(generation),
        hf_config={key: value for key, value in text_config(hf_config).items() if key != "quantization_config"},
    )


def _stored_tensors(folder: Path, hf_config: dict[str, Any]) -> dict[str, Stored]:
    entry = weights_entry(hf_config, {path.name for path in folder.iterdir() if path.is_file()})
    stored = {}
    for file in weight_files(folder, entry):
        for full_name, tensor in read_header(folder / file).items():
            name = _WRAPPERS.sub("", _INNER_WRAPPERS.sub("", full_name))
            if name in stored:
                raise ValueError(f"{folder} holds the tensor {name!r:.200} twice. Download the model again.")
            if not name.endswith(_OLD_BUFFERS) and not name.startswith(_OTHER_PARTS):
                stored[name] = tensor
    refuse_peft_tensors(folder, stored)
    return stored


def _drop_all_but_weights(config: Config, stored: dict[str, Stored]) -> None:
    family = FAMILIES[config.family]
    for name in list(filter(re.compile(family.unused(config)).match, stored)) if family.unused else ():
        del stored[name]
    for name, expected in family.constants(config).items():
        tensor = stored.pop(name, None)
        if tensor and (tensor.type != "I64" or tensor.shape != expected.shape or (tensor.map() != expected).any()):
            raise ValueError(f"{name} in {tensor.path} is not what the config gives. {CURE}")


def _take_table(place: Place, stored: dict[str, Stored], folder: Path) -> Table:
    """It is one tensor, or shards of its rows."""
    (name,), (rows, dim) = place.names, place.shape
    shard_names = (f"{name.removesuffix('.weight')}.shard_{index}.weight" for index in itertools.count())
    names = [name] if name in stored else list(itertools.takewhile(stored.__contains__, shard_names))
    if not names:
        raise ValueError(f"{folder} lacks the tensor {name}. {CURE}")
    shards = [stored.pop(name) for name in names]
    is_alike = all(shard.shape[1:] == (dim,) and shard.type == shards[0].type for shard in shards)
    if not is_alike or sum(shard.shape[0] for shard in shards) != rows or shards[0].type not in FLOATS:
        raise ValueError(f"{name} in {folder} is not {rows:,} rows of {dim} floats. {CURE}")
    files = {path: MappedFile(path) for path in {shard.path for shard in shards}}
    for shard in shards:
        shard.unchanged()
    joined = JoinedRows([files[shard.path].rows(shard.offset, shard.shape, FLOATS[shard.type]) for shard in shards])
    return Table((rows, dim), joined.__getitem__, joined.identity)


def _take_mxfp4(place: Place, stored: dict[str, Stored]) -> tuple[Stored, Stored]:
    """A stack of experts as its blocks and their scales. Unlike floats, these are never transposed."""
    name = place.module.name
    blocks, scales = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales", None)
    *rows, inputs = replace(place, module=replace(place.module, transposed=False)).shape
    shape = (*rows, inputs // CHUNK)
    forms = [(tensor.type, tensor.shape) for tensor in (blocks, scales) if tensor]
    if scales is None or inputs % CHUNK or forms != [("U8", (*shape, CHUNK // 2)), ("U8", shape)]:
        raise ValueError(f"{name} in {blocks.path} is not MXFP4 with {shape} blocks and scales. {CURE}")
    return blocks, scales


def _read_mxfp4(name: str, place: Place, blocks: Stored, scales: Stored) -> Quantized:
    place = replace(place, module=replace(place.module, transposed=False))
    own_scales = place.part(scales.map(), name)
    own_blocks = place.part(blocks.map().reshape(*scales.shape[:-1], -1), name)
    return from_mxfp4(own_blocks.reshape(*own_scales.shape, -1), own_scales)


def _settle_tie(config: Config, stored: dict[str, Stored]) -> Config:
    """A tied matrix may be stored under either name or both. If the two differ, the head was trained apart."""
    embedding, head = (f"{FAMILIES[config.family].names[kind]}.weight" for kind in ("embedding", "head"))
    if not config.tied_head or head not in stored:
        return config
    if embedding in stored and not _same(stored[embedding], stored[head]):
        return replace(config, tied_head=False)
    stored[embedding] = stored.pop(head)
    return config


def _same(one: Stored, other: Stored, rows: int = 4096) -> bool:
    if (one.shape, one.type) != (other.shape, other.type) or one.type not in FLOATS or len(one.shape) != 2:
        return False
    return 0 not in one.shape and all(
        one.map()[at : at + rows].tobytes() == other.map()[at : at + rows].tobytes()
        for at in range(0, one.shape[0], rows)
    )


def _check(layout: list[Place], stored: dict[str, Stored], folder: Path) -> None:
    spare = set(stored)
    for place in layout:
        for name in place.names:
            if name not in stored:
                raise ValueError(f"{folder} lacks the tensor {name}. {CURE}")
            tensor = stored[name]
            if tensor.shape != place.shape:
                raise ValueError(f"{name} in {tensor.path} has shape {tensor.shape!s:.80}, not {place.shape}. {CURE}")
            if tensor.type not in FLOATS:
                raise ValueError(f"{name} in {tensor.path} is {tensor.type}. Use weights in {', '.join(FLOATS)}.")
            spare.remove(name)
    if spare:
        raise ValueError(f"{folder} has {len(spare)} left-over tensors, such as {min(spare)!r:.200}. {CURE}")


def _read(name: str, place: Place, stored: dict[str, Stored]) -> np.ndarray | Lazy:
    pieces = [stored[piece] for piece in place.names]
    if not place.per_expert:
        return place.part(pieces[0].map(), name)
    dtype = FLOATS[pieces[0].type]

    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        experts = [place.part(piece.map(), name)[index[1:]] for piece in pieces[index[0]]]
        return np.stack(experts, dtype=dtype, casting="unsafe")

    return Lazy(next(part.shape for part in place.parts if part.name == name), dtype, fetch)
