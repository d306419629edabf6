"""jaxllm's own format: an Orbax checkpoint of the tensors, beside the tokenizer and a manifest.

Orbax writes it. It is read with TensorStore, which Orbax stores through, so that any slice can be read alone.
A table that stays on disk has a file of bare rows for each of its arrays instead, which can be mapped.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from jaxllm.config import Config, Rope
from jaxllm.formats.checkpoint import FLOATS, Checkpoint, Lazy, watch
from jaxllm.formats.config_json import config_from_json, config_to_json
from jaxllm.formats.families import parse_config
from jaxllm.formats.fields import Fields
from jaxllm.formats.generation_config import check_defaults
from jaxllm.formats.saved import on_first_process, replacing
from jaxllm.formats.tables import MappedFile, MappedRows
from jaxllm.formats.tokenizer_files import load_tokenizer, save_tokenizer
from jaxllm.model.params import specs
from jaxllm.model.weights import Spec
from jaxllm.weights.quantized import CHUNK, PLANES, Quantized
from jaxllm.weights.table import Table

WEIGHTS, TABLES = "weights", "tables"
CHUNK_BYTES = 4 << 20  # The least that a reader of a slice must fetch.
# The parts of a quantised matrix: their types, and how many inputs share one value.
_FACTORS = {
    "scales": (("float16", "float32", "int8"), (32, 256)),
    "mins": (("float16", "float32"), (32, 256)),
    "group_scales": (("int8",), (16, 32)),
    "group_mins": (("int8",), (16, 32)),
}


def write_orbax(checkpoint: Checkpoint, folder: Path) -> None:
    import orbax.checkpoint as ocp

    arrays, quantized, tables = {}, {}, {}
    for name in specs(checkpoint.config):
        tensor = checkpoint.read(name)
        if isinstance(tensor, Table):
            tables[name], tensor = tensor, tensor.form(tensor.shape[0])
        if isinstance(tensor, Quantized):
            quantized[name] = _form(tensor)
        arrays |= _arrays(name, tensor)
    mapped = {name: arrays.pop(name) for name in list(arrays) if isinstance(arrays[name], jax.ShapeDtypeStruct)}
    arrays = {name: _storable(array) for name, array in arrays.items()}
    manifest = {
        "version": 2,
        "format": "orbax",
        "config": config_to_json(checkpoint.config),
        "defaults": checkpoint.defaults,
        "hf_config": checkpoint.hf_config,
        "quantized": quantized,
        TABLES: {name: {"dtype": form.dtype.name, "shape": form.shape} for name, form in mapped.items()},
    }
    with replacing(folder, manifest) as staging:
        chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES))
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)
        with ocp.Checkpointer(handler) as writer:
            writer.save(staging / WEIGHTS, ocp.args.PyTreeSave(arrays, save_args=chunks))
        on_first_process(lambda: _hide_path(staging / WEIGHTS))
        on_first_process(lambda: _write_tables(tables, staging / TABLES))
        if tokenizer := checkpoint.tokenizer:
            on_first_process(lambda: save_tokenizer(tokenizer, staging))


def _form(matrix: Quantized) -> dict[str, Any]:
    factors = [part for part in _FACTORS if getattr(matrix, part) is not None]
    form = {"bits": matrix.bits, "zero": matrix.zero, "padding": matrix.padding, "factors": factors}
    return form | {"codebook": matrix.codebook} if matrix.codebook else form


def _arrays(name: str, tensor: Any) -> dict[str, Any]:
    if not isinstance(tensor, Quantized):
        return {name: tensor}
    return {f"{name}.{part}": getattr(tensor, part) for part in ("codes", *_form(tensor)["factors"])}


def _write_tables(tables: dict[str, Table], folder: Path) -> None:
    for name, table in tables.items():
        folder.mkdir(exist_ok=True)
        for block in table.blocks():
            for part, rows in _arrays(name, table.rows(np.array(block))).items():
                with (folder / part).open("ab") as file:
                    file.write(np.ascontiguousarray(rows).view(np.uint8).data)


def _hide_path(weights: Path) -> None:
    """Orbax notes the folder's absolute path, which is no business of those who get the checkpoint."""
    (weights / "commit_success.txt").write_text("Committed.\n")


def _storable(tensor: Any) -> Any:
    """Orbax takes an array that spans the hosts from each of them, and a NumPy array from the first alone."""
    sharded = isinstance(tensor, jax.Array) and len(tensor.sharding.device_set) > 1
    return tensor if sharded and (jax.process_count() == 1 or not tensor.is_fully_addressable) else np.asarray(tensor)


def open_orbax(folder: Path, manifest: Fields) -> Checkpoint:
    for name, size in manifest.section("files").items():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{str(folder / name)!r} is missing. Copy or save the model again.")
        if name.startswith((f"{WEIGHTS}/", f"{TABLES}/")) and (folder / name).stat().st_size != size:
            raise ValueError(f"{str(folder / name)!r} is cut short or damaged. Copy or save the model again.")
    config, quantized = config_from_json(manifest.section("config")), manifest.section("quantized")
    array = functools.partial(_array, folder, ts.Context(), watch(folder / WEIGHTS / "manifest.ocdbt"))
    mapped = manifest.section(TABLES)

    def tensor(spec: Spec) -> Any:
        is_mapped = spec.is_table and not mapped.keys().isdisjoint([spec.name, f"{spec.name}.codes"])
        open_array = functools.partial(_mapped_array, folder / TABLES, mapped) if is_mapped else array
        if spec.name in quantized and len(spec.shape) > 1:
            stored = _quantized(spec, quantized.section(spec.name), open_array)
        else:
            stored = open_array(spec.name, [dtype.name for dtype in FLOATS.values()], [spec.shape])
        if not is_mapped:
            return stored
        identity = b"".join(part.identity() for part in jax.tree.leaves(stored))
        return Table(spec.shape, stored.__getitem__, lambda: identity)

    tensors = {name: tensor(spec) for name, spec in specs(config).items()}
    defaults, hf_config = check_defaults(manifest.section("defaults")), dict(manifest.section("hf_config")) or None
    if manifest.size("version") == 1:
        config = _from_version_1(config, hf_config)
    return Checkpoint(config, tensors.__getitem__, load_tokenizer(folder), defaults, hf_config)


def _from_version_1(config: Config, hf_config: dict[str, Any] | None) -> Config:
    """Its config has the same fields, but did not say where dynamic RoPE ends. The transformers config does."""

    def with_end(rope: Rope | None, source: Rope | None) -> Rope | None:
        return dataclasses.replace(rope, max_length=source.max_length) if rope and source else rope

    if hf_config is None or "dynamic" not in json.dumps(hf_config):
        return config
    source = parse_config(hf_config)
    ropes = {name: with_end(getattr(config, name), getattr(source, name)) for name in ("rope", "window_rope")}
    return dataclasses.replace(config, **ropes)


def _quantized(spec: Spec, form: Fields, array: Callable[..., Any]) -> Quantized:
    bits, padding, factors = form.size("bits"), form.size("padding", low=0, high=CHUNK - 1), form.get("factors")
    *rows, inputs = *spec.shape[:-1], spec.shape[-1] + padding
    known = isinstance(factors, list) and "scales" in factors and all(part in list(_FACTORS) for part in factors)
    if bits not in PLANES or inputs % CHUNK or not known:
        raise ValueError(f"The manifest describes {spec.name} in no known quantised form. Save the model again.")
    parts = {"codes": array(f"{spec.name}.codes", ["uint8"], [(*rows, inputs * bits // 8)])}
    for part in form["factors"]:
        dtypes, spans = _FACTORS[part]
        parts[part] = array(f"{spec.name}.{part}", dtypes, [(*rows, inputs // n) for n in spans if inputs % n == 0])
    codebook = form.ids("codebook") or None
    if codebook and (bits != 4 or len(codebook) != 16 or not all(0 <= entry <= 255 for entry in codebook)):
        form.refuse("codebook", "16 bytes, for codes of 4 bits")
    zero = form.size("zero", low=0, high=255)
    return Quantized(**parts, bits=bits, zero=zero, padding=padding, codebook=codebook)


def _mapped_array(folder: Path, forms: Fields, name: str, dtypes: list[str], shapes: list[tuple]) -> MappedRows:
    form = forms.section(name)
    dtype, shape = np.dtype(form.choice("dtype", {dtype: dtype for dtype in dtypes})), form.ids("shape")
    if shape not in shapes or (folder / name).stat().st_size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} in {folder} is unlike its config. Save the model again.")
    return MappedFile(folder / name).rows(0, shape, dtype)


def _array(
    folder: Path, context: Any, unchanged: Callable[[], None], name: str, dtypes: list[str], shapes: list[tuple]
) -> Lazy:
    def result(future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            reason = str(error).partition(" [")[0]
            raise ValueError(f"{name} in {folder} is missing or damaged ({reason!r:.200}). Save it again.") from None
        finally:
            unchanged()

    def fetch(index: tuple[slice, ...]) -> np.ndarray:
        return result(store[index].read())

    kvstore = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder.resolve() / WEIGHTS}/"}, "path": name}
    spec = {"driver": "zarr3", "kvstore": kvstore, "fill_missing_data_reads": False}
    store = result(ts.open(spec, read=True, context=context))
    if store.shape not in shapes or store.dtype.name not in dtypes:
        raise ValueError(f"{name} in {folder} is {store.dtype.name} {store.shape}, unlike its config. Save it again.")
    return Lazy(store.shape, store.dtype.numpy_dtype, fetch)
