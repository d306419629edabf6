"""Write a folder that transformers opens, by running a family's table of names backwards."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxllm.config import Config
from jaxllm.formats.checkpoint import Checkpoint
from jaxllm.formats.families import FAMILIES, parse_config
from jaxllm.formats.families.places import Place, places
from jaxllm.formats.generation_config import dump_defaults
from jaxllm.formats.safetensors import SINGLE, write_file
from jaxllm.formats.saved import on_first_process, replacing
from jaxllm.formats.tokenizer_files import save_tokenizer
from jaxllm.weights.quantized import Quantized
from jaxllm.weights.table import Table


def write_hf(checkpoint: Checkpoint, folder: Path) -> None:
    config, hf_config = checkpoint.config, _hf_config(checkpoint)
    family = FAMILIES[config.family]
    # Vectors stay float32, as the model holds them. The widest types come first, so that every tensor is aligned.
    constants = family.constants(config)
    ordered = sorted(places(config), key=lambda place: len(place.parts[0].shape))
    layout = {family.prefix + name: (values.shape, values.dtype) for name, values in constants.items()}
    for place in ordered:
        dtype = np.dtype(config.dtype if len(place.parts[0].shape) > 1 else "float32")
        prefix = "" if place.module.name.startswith(str(family.names["head"])) else family.prefix
        layout |= {prefix + name: (place.shape, dtype) for name in place.names}
    generation = dump_defaults(checkpoint.defaults, config.eos_ids)

    def write_rest() -> None:
        (staging / "config.json").write_text(json.dumps(hf_config, indent=2))
        (staging / "generation_config.json").write_text(json.dumps(generation, indent=2))
        if checkpoint.tokenizer:
            save_tokenizer(checkpoint.tokenizer, staging)

    with replacing(folder, {"version": 1, "format": "hf"}) as staging:
        weights = (blocks for place in ordered for blocks in _stored(checkpoint, place))
        tensors = itertools.chain(([values] for values in constants.values()), weights)
        if jax.process_index() == 0:
            write_file(staging / SINGLE, layout, tensors)
        for _ in tensors:  # The other processes take part in each gather.
            pass
        on_first_process(write_rest)


def _hf_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    if config.family not in FAMILIES or checkpoint.hf_config is None:
        raise ValueError(f"transformers has no config for this {config.family} model. Save it with format='orbax'.")
    dropped = ("auto_map", "transformers_weights")  # They name files that are not saved.
    hf_config = {key: value for key, value in checkpoint.hf_config.items() if key not in dropped} | {
        "architectures": [FAMILIES[config.family].architecture],
        "tie_word_embeddings": config.tied_head,
        "dtype": config.dtype,
        "torch_dtype": config.dtype,
        "pad_token_id": checkpoint.hf_config.get("pad_token_id"),  # A family's default may lie past the vocabulary.
    }
    if _essence(parse_config(hf_config)) != _essence(config):
        raise ValueError("The model differs from the transformers config it came with. Save it with format='orbax'.")
    return hf_config


def _essence(config: Config) -> Config:
    """The part of a config that decides the logits."""
    return dataclasses.replace(config, dtype="float32", eos_ids=(), token_limit=None)


def _stored(checkpoint: Checkpoint, place: Place) -> Iterator[Iterable[np.ndarray]]:
    """Each stored tensor, in blocks of rows."""
    parts = [checkpoint.read(part.name) for part in place.parts]
    if isinstance(table := parts[0], Table):
        yield (_on_host(table.rows(np.array(block))) for block in table.blocks())
    else:
        yield from ([tensor] for tensor in place.stored([_on_host(part) for part in parts]))


def _on_host(tensor: Any) -> np.ndarray:
    def gather(part: Any) -> np.ndarray:
        return np.asarray(part if getattr(part, "is_fully_addressable", True) else process_allgather(part, tiled=True))

    tensor = jax.tree.map(gather, tensor)
    return np.asarray(tensor.dequantize()) if isinstance(tensor, Quantized) else tensor
