"""Digests of what decides a batch's results, so that one output never holds the rows of two different runs."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxllm.cli.options import Loading
from jaxllm.cli.prompts import Framing
from jaxllm.engine.model import Model
from jaxllm.formats import open_checkpoint

# The flags of `load` that leave the results alone. The model is known by its digest, wherever it came from.
FREE_FLAGS = ("model", "mesh", "backend", "max_batch", "verbose")
FREE_FLAGS += ("max_cache_bytes", "prompt_cache", "max_prompt_cache_bytes")
IDLE_BYTES = 64 << 20  # Rows that share a prefix keep it in use, so little is kept of those that have ended.
WHOLE_TENSOR = 1 << 16  # A tensor of at most so many values is sampled whole.
ROW_SHARE, COLUMNS = 256, 256  # Of a larger one, one row in so many at each end, and so many columns of each.


@dataclass(frozen=True)
class Identity:
    model: str
    options: str
    options_v1: str  # Version 1 had no digest of the model, and counted the last part of its name as an option.


def load_identified(loading: Loading, framing: Framing, settings: dict[str, Any]) -> tuple[Model, Identity]:
    """Each tensor is sampled as `load` reads it, so the digest is of the weights that run, on any back end or mesh."""
    checkpoint = open_checkpoint(loading.model, loading.revision, loading.max_context)
    samples: dict[str, str] = {}

    def read(name: str) -> Any:
        tensor = checkpoint.read(name)
        samples[name] = _sample(tensor)
        return tensor

    model = dataclasses.replace(loading, model=dataclasses.replace(checkpoint, read=read)).load(
        max_idle_bytes=IDLE_BYTES
    )
    template = model.tokenizer.settings.get("chat_template") if model.tokenizer else None
    content = [sorted(samples.values()), template, model.hf_config, model.defaults]
    flags = {name: value for name, value in vars(loading).items() if name not in FREE_FLAGS}
    flags |= vars(framing) | settings | {"seed": None, "draft": None}
    name = os.path.basename(os.path.abspath(loading.model))
    return model, Identity(
        model=_digest(json.dumps(content, sort_keys=True, default=str)),
        options=_digest_flags(flags),
        options_v1=_digest_flags(flags | {"model": name}),
    )


def _sample(tensor: Any) -> str:
    """Training changes every row of a matrix, or else the last rows, where an embedding has its new tokens."""
    digest = hashlib.sha256()
    for part in jax.tree.leaves(tensor):  # A quantised matrix has several.
        if part.ndim == 1 or np.prod(part.shape) <= WHOLE_TENSOR:
            windows = [part[...]]
        else:
            rows = -(-part.shape[-2] // ROW_SHARE)
            windows = [part[..., :rows, :COLUMNS], part[..., -rows:, -COLUMNS:]]
        for window in windows:
            digest.update(np.asarray(window).tobytes())
    return digest.hexdigest()


def _digest_flags(flags: dict[str, Any]) -> str:
    given = sorted((name, value) for name, value in flags.items() if value is not None and value is not False)
    return _digest(json.dumps(given))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
