"""`load` and `save`."""

import dataclasses
import math
import os
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.cache.store import STORED
from jaxllm.config import Config, FloatType
from jaxllm.engine.engine import CacheOptions
from jaxllm.engine.memory.budget import total_memory
from jaxllm.engine.model import Model
from jaxllm.engine.placing import place
from jaxllm.engine.worker import check_not_forked
from jaxllm.formats import Checkpoint, open_checkpoint, write_checkpoint
from jaxllm.formats.generation_config import override_defaults
from jaxllm.formats.open import local_path
from jaxllm.formats.tokenizer_files import override_template
from jaxllm.model.costs import multiplied
from jaxllm.model.packing import unpack
from jaxllm.model.params import named, specs
from jaxllm.ops.choice import choose_backend
from jaxllm.ops.tuning import tuning
from jaxllm.sampling.limits import Limits
from jaxllm.sharding import data_shards
from jaxllm.weights.quantize import Mode
from jaxllm.weights.quantized import Quantized

CAP = Limits(np.int32, 1, math.inf, "a whole number from 1 up")


def load(
    source: str | os.PathLike[str] | Checkpoint,
    revision: str | None = None,
    *,
    dtype: Any = None,
    quantize: str | None = None,
    kv_cache: Any = None,
    mesh: Mesh | str | None = None,
    backend: str = "auto",
    max_batch: int | None = None,
    max_context: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    max_cache_bytes: int | None = None,
    prompt_cache: str | os.PathLike[str] | None = None,
    max_prompt_cache_bytes: int | None = None,
    generation_config: dict[str, Any] | None = None,
    **unknown: Any,
) -> Model:
    """Open a hub name, a Hugging Face folder, a GGUF file, a ULM weight folder or a folder that `save` wrote."""
    if unknown:
        options = ", ".join(["revision", *(load.__kwdefaults__ or ())])
        raise ValueError(f"load has no option {next(iter(unknown))!r}; it takes {options}")
    dtype, kv_cache = _one_of("dtype", dtype, get_args(FloatType)), _one_of("kv_cache", kv_cache, tuple(STORED))
    mode = _one_of("quantize", quantize, get_args(Mode))
    max_batch = None if max_batch is None else CAP.check("max_batch", max_batch)
    max_context = None if max_context is None else CAP.check("max_context", max_context)
    cache_options = _cache_options(max_cache_bytes, prompt_cache, max_prompt_cache_bytes)
    check_not_forked()
    devices = _checked_mesh(mesh)
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(source, revision, max_context)
    config = dataclasses.replace(checkpoint.config, dtype=dtype or _default_dtype(checkpoint.config.dtype, mode))
    tokenizer = override_template(checkpoint.tokenizer, chat_template)
    defaults = override_defaults(checkpoint.defaults, generation_config)
    _check_memory(checkpoint, config, mode, devices)
    chosen = dataclasses.replace(choose_backend(backend, config, devices, multiplied(config)), kv_cache=kv_cache)
    return Model(
        packed=place(config, chosen, checkpoint.read, mode),
        tokenizer=tokenizer,
        max_batch=max_batch or tuning(chosen).max_batch,
        max_context=min(max_context or config.context, config.context),
        name=config.family if isinstance(source, Checkpoint) else os.fspath(source),
        defaults=defaults,
        hf_config=checkpoint.hf_config,
        cache_options=cache_options,
    )


def save(model: Model, folder: str | os.PathLike[str], format: str = "orbax") -> None:
    """Write a folder that `load` opens on any mesh or back end. With `format="hf"`, transformers opens it too."""
    read = named(unpack(model.packed)).__getitem__
    write_checkpoint(Checkpoint(model.config, read, model.tokenizer, model.defaults, model.hf_config), folder, format)


def _default_dtype(stored: FloatType, mode: str | None) -> FloatType:
    """float32 rules out the fast quantised products. bfloat16 has its range, so nothing can overflow that did not."""
    return "bfloat16" if mode and stored == "float32" else stored


def _cache_options(max_bytes: Any, folder: Any, max_folder_bytes: Any) -> CacheOptions:
    def size(name: str, value: Any) -> int | None:
        is_whole_float = isinstance(value, float) and value.is_integer()  # As in 4e9.
        return None if value is None else CAP.check(name, int(value) if is_whole_float else value)

    if not isinstance(folder, str | os.PathLike | None) or folder == "":
        raise ValueError(f"prompt_cache is {folder!r}, but must be the path of a folder")
    if folder is None and max_folder_bytes is not None:
        raise ValueError("max_prompt_cache_bytes caps the folder that prompt_cache names; give that too")
    return CacheOptions(
        max_cache_bytes=size("max_cache_bytes", max_bytes),
        prompt_cache=None if folder is None else local_path(folder),
        max_prompt_cache_bytes=size("max_prompt_cache_bytes", max_folder_bytes),
    )


def _check_memory(checkpoint: Checkpoint, config: Config, mode: str | None, mesh: Mesh | None) -> None:
    """Refuse at once what the system would otherwise kill halfway. One matrix stands for the rest."""
    held = [spec for spec in specs(config).values() if not spec.is_table]
    in_layers = (spec for spec in held if spec.name.startswith("layers."))
    sample = checkpoint.read(next(spec.name for spec in in_layers if len(spec.shape) > 1))
    bits = sample.bits if isinstance(sample, Quantized) else int(mode[3:]) if mode else jnp.finfo(config.dtype).bits
    needed = sum(math.prod(spec.shape) for spec in held) * bits / 8
    needed *= data_shards(mesh)  # Each has a copy.
    if needed > (available := total_memory(mesh)):
        sizes = f"at least {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f} GB of memory"
        raise ValueError(f"the weights take {sizes}; quantize them, use a larger mesh, or pick a smaller model")


def _one_of(option: str, value: Any, names: tuple[str, ...]) -> Any:
    name = jnp.dtype(value).name if isinstance(value, type | np.dtype) else value
    if name is not None and name not in names:
        raise ValueError(f"{option} is {value!r}, but must be one of {', '.join(names)}")
    return name


def _checked_mesh(mesh: Mesh | str | None) -> Mesh | None:
    if mesh is None or (mesh == "auto" and jax.device_count() == 1):
        return None
    if mesh == "auto":
        return Mesh(np.array(jax.devices()), ("model",))
    if not isinstance(mesh, Mesh) or not set(mesh.axis_names) <= {"data", "model"}:
        raise ValueError(f'mesh is {mesh!r}, but must be "auto" or a Mesh with the axes "data" and/or "model"')
    return mesh
