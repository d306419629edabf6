"""Open a GGUF file: config, weights, tokenizer and chat template."""

import math
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxllm.config import FloatType
from jaxllm.formats.checkpoint import FLOATS, Checkpoint, with_tokens
from jaxllm.formats.families import parse_config
from jaxllm.formats.gguf.blocks import CONVERTERS, decodable
from jaxllm.formats.gguf.header import Header, read_header
from jaxllm.formats.gguf.keys import Keys, check_keys
from jaxllm.formats.gguf.metadata import find_architecture, read_defaults, read_hf_config
from jaxllm.formats.gguf.tensors import Place, locate
from jaxllm.formats.gguf.vocabulary import read_tokenizer


def open_gguf(path: Path) -> Checkpoint:
    try:
        return _open(read_header(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _open(header: Header) -> Checkpoint:
    architecture = find_architecture(header)
    keys = Keys(header)
    hf_config = read_hf_config(keys, architecture)
    config = architecture.as_stored(keys, parse_config(hf_config))
    check_keys(keys, architecture.harmless)
    places = locate(config, architecture, keys)
    tokenizer = read_tokenizer(header)
    if tokenizer and tokenizer.size > config.vocab:
        raise ValueError(f"it has {tokenizer.size} tokens but embeds only {config.vocab}; convert the model again")
    _check_types(places.values())
    return Checkpoint(
        config=with_tokens(replace(config, dtype=_float_type(places.values())), tokenizer),
        read=lambda name: places[name].read(),
        tokenizer=tokenizer,
        defaults=read_defaults(header),
        hf_config=hf_config,
    )


def _check_types(places: Collection[Place]) -> None:
    others = [place for place in places if place.tensor.kind.name not in CONVERTERS | FLOATS]
    cure = "use a Q4_0, Q4_K_M, Q5_K_M, Q6_K or Q8_0 file"
    if unknown := [kind.name for kind in sorted({place.tensor.kind for place in others}) if not decodable(kind)]:
        raise ValueError(f"its {', '.join(unknown)} tensors cannot be decoded; {cure}")
    if expanded := sorted({place.tensor.kind for place in others if not place.spec.is_table}):
        names, file = ", ".join(kind.name for kind in expanded), others[0].tensor.path
        warnings.warn(
            f"{file}: its {names} tensors load as floats. For less memory and more speed, {cure}.", stacklevel=1
        )


def _float_type(places: Collection[Place]) -> FloatType:
    weights: Any = Counter()
    for place in places:
        kind = place.tensor.kind.name
        if kind == "MXFP4" or place.spec.is_table or len(place.spec.shape) == 1:  # None of these needs a type.
            continue
        if kind not in FLOATS:
            return "float16"  # The type of the blocks' scales.
        weights[FLOATS[kind].name] += math.prod(place.spec.shape)
    return max(weights, key=weights.get, default="bfloat16")
