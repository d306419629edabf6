"""What every format opens to, and what every writer takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm.config import Config
from jaxllm.text.tokenizer import Tokenizer

FLOATS = {"F32": np.dtype("float32"), "F16": np.dtype("float16"), "BF16": np.dtype(jnp.bfloat16)}  # As files name them.


@dataclass(frozen=True)
class Checkpoint:
    """A model whose names and shapes have been checked, and whose weights have not been read.

    `read` takes a name from `specs(config)`. It gives an array, a `Lazy` or a `Quantized` of either, in the spec's
    shape and the stored type. Only the slices taken from it are read, and dropping it frees them. For a spec
    that `is_table`, it may give a `Table`.
    """

    config: Config
    read: Callable[[str], Any]
    tokenizer: Tokenizer | None
    defaults: dict[str, Any]  # Settings of `generate`.
    hf_config: dict[str, Any] | None  # The model as transformers describes it, where it can.


@dataclass(frozen=True)
class Lazy:
    """A tensor that no single mapping of a file can show. `fetch` takes one slice per axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[tuple[slice, ...]], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = list(index) if isinstance(index, tuple) else [index]
        at = parts.index(...) if ... in parts else len(parts)
        parts[at : at + 1] = [slice(None)] * (self.ndim - len(parts) + (... in parts))
        picked = [range(size)[part] for part, size in zip(parts, self.shape, strict=True)]
        block = self.fetch(tuple(slice(p, p + 1) if isinstance(p, int) else _as_slice(p) for p in picked))
        return block.squeeze(tuple(axis for axis, p in enumerate(picked) if isinstance(p, int)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


def _as_slice(picked: range) -> slice:
    return slice(picked.start, max(picked.start, picked.stop), picked.step)


def watch(path: Path) -> Callable[[], None]:
    """A check that a file is still the one that was opened, so that two saves are never mixed into one model."""

    def stamp() -> tuple[int, int]:
        status = path.stat()
        return status.st_size, status.st_mtime_ns

    def check() -> None:
        if stamp() != opened:
            raise ValueError(f"{path} changed while it was being read. Load the model again.")

    opened = stamp()
    return check


def with_tokens(config: Config, tokenizer: Tokenizer | None, eos_ids: Iterable[int] = ()) -> Config:
    """Gather the end tokens from every source, and keep the head's spare rows from being drawn."""
    ends = [*eos_ids, *config.eos_ids]
    if tokenizer and tokenizer.eos_id is not None:
        ends.append(tokenizer.eos_id)
    return replace(
        config,
        eos_ids=tuple(dict.fromkeys(end for end in ends if 0 <= end < config.vocab)),
        token_limit=tokenizer.size if tokenizer and tokenizer.size < config.vocab else None,
    )
