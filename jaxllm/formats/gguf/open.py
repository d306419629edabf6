"""Open a GGUF file: config, weights, tokenizer and chat template."""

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
from jaxllm.formats.gguf.header import Header, Tensor, read_header
from jaxllm.formats.gguf.metadata import read_defaults, read_hf_config
from jaxllm.formats.gguf.tensors import locate, read_tensor
from jaxllm.formats.gguf.vocabulary import read_tokenizer
from jaxllm.model.params import specs


def open_gguf(path: Path) -> Checkpoint:
    try:
        return _open(read_header(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _open(header: Header) -> Checkpoint:
    hf_config = read_hf_config(header)
    config = parse_config(hf_config)
    tensors, tokenizer = locate(config, header.tensors), read_tokenizer(header)
    if tokenizer and tokenizer.size > config.vocab:
        raise ValueError(f"it has {tokenizer.size} tokens but embeds only {config.vocab}; convert the model again")
    _check_types(tensors.values())
    config = with_tokens(replace(config, dtype=_float_type(tensors.values())), tokenizer)
    declared = specs(config)
    return Checkpoint(
        config=config,
        read=lambda name: read_tensor(declared[name], tensors[name], config),
        tokenizer=tokenizer,
        defaults=read_defaults(header),
        hf_config=hf_config,
    )


def _check_types(tensors: Collection[Tensor]) -> None:
    others = sorted({tensor.kind for tensor in tensors if tensor.kind.name not in CONVERTERS | FLOATS})
    cure = "use a Q4_0, Q4_K_M, Q5_K_M, Q6_K or Q8_0 file"
    if unknown := [kind.name for kind in others if not decodable(kind)]:
        raise ValueError(f"its {', '.join(unknown)} tensors cannot be decoded; {cure}")
    if others:
        names, file = ", ".join(kind.name for kind in others), next(iter(tensors)).path
        warnings.warn(
            f"{file}: its {names} tensors load as floats. For less memory and more speed, {cure}.", stacklevel=1
        )


def _float_type(tensors: Collection[Tensor]) -> FloatType:
    if any(tensor.kind.name not in FLOATS for tensor in tensors):
        return "float16"  # The type of the blocks' scales.
    matrices: Any = Counter(FLOATS[tensor.kind.name].name for tensor in tensors if len(tensor.shape) > 1)
    return matrices.most_common(1)[0][0]
