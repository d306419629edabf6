"""Open a Hugging Face folder: `config.json`, safetensors and a tokenizer."""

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
from jaxllm.formats.tokenizer_files import load_tokenizer

# The modules that wrap the decoder differ between classes and versions of transformers, and trainers add their own.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|module|base_model|pretrained_model)\.)+")
# torch.compile, FSDP, activation checkpointing and Lightning can wrap a module at any depth.
_INNER_WRAPPERS = re.compile(r"\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module|forward_module)\.")
_OLD_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
# The image half of a multimodal model, and heads that only training uses.
_OTHER_PARTS = ("vision_tower.", "multi_modal_projector.", "v_head.", "value_head.", "multiple_choice_head.")


def open_hf(folder: Path) -> Checkpoint:
    hf_config = read_json(folder / "config.json")
    config, stored = parse_config(hf_config), _stored_tensors(folder, hf_config)
    config = _settle_tie(config, stored)
    layout = places(config, stacked_experts=any(name.endswith("experts.gate_up_proj") for name in stored))
    _check(layout, stored, folder)
    homes = {part.name: place for place in layout for part in place.parts}

    weights: Any = Counter()
    for tensor in stored.values():
        weights[FLOATS[tensor.type].name] += math.prod(tensor.shape)
    config = replace(config, dtype=weights.most_common(1)[0][0])

    path = folder / "generation_config.json"
    generation = Fields(read_json(path) if path.exists() else hf_config)  # Old models keep these in the config.
    tokenizer = load_tokenizer(folder)
    return Checkpoint(
        config=with_tokens(config, tokenizer, generation.ids("eos_token_id")),
        read=lambda name: _read(name, homes[name], stored),
        tokenizer=tokenizer,
        defaults=parse_defaults(generation),
        hf_config=dict(text_config(hf_config)),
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
    spare, cure = set(stored), "Check that config.json belongs to these weights."
    for place in layout:
        for name in place.names:
            if name not in stored:
                raise ValueError(f"{folder} lacks the tensor {name}. {cure}")
            tensor = stored[name]
            if tensor.shape != place.shape:
                raise ValueError(f"{name} in {tensor.path} has shape {tensor.shape!s:.80}, not {place.shape}. {cure}")
            if tensor.type not in FLOATS:
                raise ValueError(f"{name} in {tensor.path} is {tensor.type}. Use weights in {', '.join(FLOATS)}.")
            spare.remove(name)
    if spare:
        raise ValueError(f"{folder} has {len(spare)} left-over tensors, such as {min(spare)!r:.200}. {cure}")


def _read(name: str, place: Place, stored: dict[str, Stored]) -> np.ndarray | Lazy:
    pieces = [stored[piece] for piece in place.names]
    if place.per_expert:
        shape, dtype = place.parts[0].shape, FLOATS[pieces[0].type]

        def fetch(index: tuple[slice, ...]) -> np.ndarray:
            return np.stack([piece.map()[index[1:]] for piece in pieces[index[0]]], dtype=dtype, casting="unsafe")

        return Lazy(shape, dtype, fetch)
    whole = pieces[0].map().T if place.transposed else pieces[0].map()
    ends = np.cumsum([part.shape[place.axis] for part in place.parts])
    return np.split(whole, ends, place.axis)[[part.name for part in place.parts].index(name)]
