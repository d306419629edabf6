"""Saving: round trips, the stored samples, kills, and folders that hold other things."""

import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import small
from safetensors.numpy import load_file
from test_families import QUICK, slow

import jaxllm
from jaxllm.config import Attention, Experts, LayerConfig
from jaxllm.formats import open_checkpoint, write_checkpoint
from jaxllm.model.params import named, specs
from jaxllm.weights.quantized import Quantized, cut_planes, dense
from jaxllm.weights.table import Table

ROOT = Path(__file__).parent.parent
FAMILIES = ROOT / "tests" / "fixtures" / "families"
NAMES = sorted(path.name for path in FAMILIES.iterdir() if path.is_dir())
OWN_LAYER = LayerConfig(Attention(2, 1, 4, 6, scale=0.5, window=3, sinks=True), Experts(3, 2, 4, normalize=True))
SAVED_LAYERS = jaxllm.Config(9, 8, 4, 2, heads=2, kv_heads=2, head_dim=4, context=32, layer_overrides=(None, OWN_LAYER))
both_formats = pytest.mark.parametrize("format", ["orbax", "hf"])


def family(name):
    return open_checkpoint(FAMILIES / name)


def contents(checkpoint):
    tensors = {name: checkpoint.read(name) for name in specs(checkpoint.config)}
    tensors |= {name: one.rows(np.arange(one.shape[0])) for name, one in tensors.items() if isinstance(one, Table)}
    tensors = jax.tree.map(lambda part: (part.dtype.name, part.shape, np.asarray(part).tobytes()), tensors)
    return checkpoint.config, tensors, checkpoint.defaults, checkpoint.tokenizer and checkpoint.tokenizer.encode("fox")


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)], cwd=ROOT)


@both_formats
@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in NAMES])
def test_round_trip(name, format, tmp_path):
    name = name.removesuffix("-mxfp4") if format == "hf" else name  # An export holds floats.
    write_checkpoint(family(name), tmp_path, format)
    assert contents(open_checkpoint(tmp_path)) == contents(family(name))
    assert not any(bytes(tmp_path) in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "name", [name for name in NAMES if not name.endswith(("multimodal", "stacked", "gpt2", "mxfp4"))]
)
def test_an_export_holds_the_tensors_that_transformers_saved(name, tmp_path):
    write_checkpoint(family(name), tmp_path, "hf")
    original = {key: t for file in (FAMILIES / name).glob("*.safetensors") for key, t in load_file(file).items()}
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), original)


@both_formats
def test_a_model_keeps_its_type_template_and_defaults(format, tmp_path):
    model = jaxllm.load(FAMILIES / "llama", dtype="bfloat16", backend="xla")
    model.defaults = {"temperature": 0.5, "top_k": 0, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    jaxllm.save(model, tmp_path / "new" / "folder", format)
    again, chat = jaxllm.load(tmp_path / "new" / "folder", backend="xla"), [{"role": "user", "content": "Why?"}]
    assert (again.config, again.defaults) == (model.config, model.defaults)
    assert again.tokenizer.apply_chat_template(chat) == model.tokenizer.apply_chat_template(chat)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(each.params)) for each in (again, model)))


def test_quantised_tensors_are_kept_or_exported_as_floats(tmp_path):
    rng, source = np.random.default_rng(0), family("qwen3-moe")
    factors = {"scales": np.float16, "mins": np.float16, "group_scales": np.int8, "group_mins": np.int8}
    parts = {part: rng.integers(1, 9, (5, 7, 2)).astype(dtype) for part, dtype in factors.items()}
    up = Quantized(cut_planes(rng.integers(0, 32, (5, 7, 64), np.uint8), 5), **parts, bits=5, zero=0, padding=28)
    checkpoint = dataclasses.replace(source, read=lambda name: up if name == "layers.0.up" else source.read(name))
    write_checkpoint(checkpoint, tmp_path)
    assert contents(open_checkpoint(tmp_path)) == contents(checkpoint)
    np.testing.assert_array_equal(open_checkpoint(tmp_path).read("layers.0.up")[1:3].codes, up.codes[1:3])
    write_checkpoint(open_checkpoint(tmp_path), tmp_path, "hf")
    np.testing.assert_array_equal(open_checkpoint(tmp_path).read("layers.0.up"), up.dequantize())
    assert not (tmp_path / "weights").exists()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FAMILIES.parent.glob("gguf/*.gguf")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_gguf_file_converts_to_both_formats(path, tmp_path):
    source = open_checkpoint(path)
    write_checkpoint(source, tmp_path)
    assert contents(open_checkpoint(tmp_path)) == contents(source)
    exact = dataclasses.replace(source, config=dataclasses.replace(source.config, dtype="float32"))
    write_checkpoint(exact, tmp_path, "hf")
    exported = open_checkpoint(tmp_path)
    for name in "head", "layers.0.k", "layers.0.down", "layers.0.ffn_norm":
        expected = dense(jax.tree.map(np.asarray, source.read(name)), "float32")
        np.testing.assert_array_equal(exported.read(name), expected)


def test_orbax_stores_chunks_that_are_all_zero(tmp_path):
    """Zarr may leave them out, and the reader takes a missing chunk for damage."""
    source = family("gemma")
    zeros = dataclasses.replace(source, read=lambda name: np.zeros_like(source.read(name)))
    write_checkpoint(zeros, tmp_path)
    assert contents(open_checkpoint(tmp_path)) == contents(zeros)


def test_orbax_itself_restores_the_weights(tmp_path):
    import orbax.checkpoint as ocp

    write_checkpoint(family("gpt2"), tmp_path)
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "weights")
    np.testing.assert_array_equal(restored["layers.1.k"], family("gpt2").read("layers.1.k"))


@pytest.mark.parametrize(("sample", "tolerance"), [("v1-int8", 0.3), ("v1-hf", 1e-3)])
def test_the_stored_samples_open(sample, tolerance):
    model, reference = jaxllm.load(ROOT / "checkpoints" / sample), np.load(FAMILIES / "qwen3" / "reference.npz")
    assert isinstance(model.params.layers[0].qkv.matrices[0], Quantized) == (sample == "v1-int8")
    logits = jaxllm.forward(model.packed, reference["tokens"][None])[0]
    np.testing.assert_allclose(logits, reference["logits"], atol=tolerance)


def test_the_sample_of_version_2_opens_with_its_own_layers():
    model = jaxllm.load(ROOT / "checkpoints" / "v2-layers", backend="xla")
    assert model.config == SAVED_LAYERS
    jax.tree.map(np.testing.assert_array_equal, named(model.params), named(small.load(SAVED_LAYERS).params))


def test_a_save_of_version_1_learns_where_its_dynamic_rope_ends(tmp_path):
    folder = shutil.copytree(ROOT / "checkpoints" / "v1-int8", tmp_path / "model")
    manifest = json.loads((folder / "jaxllm.json").read_text())
    manifest["hf_config"]["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    (folder / "jaxllm.json").write_text(json.dumps(manifest))
    model = jaxllm.load(folder, backend="xla")
    assert model.config.rope.max_length == manifest["hf_config"]["max_position_embeddings"]
    jaxllm.save(model, tmp_path / "export", "hf")
    assert open_checkpoint(tmp_path / "export").config.rope == model.config.rope


def test_what_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match=r"ulm.*format='orbax'"):
        write_checkpoint(open_checkpoint(ROOT / "checkpoints" / "tiny-ulm"), tmp_path / "out", "hf")
    llama = family("llama")
    changed = dataclasses.replace(llama, config=dataclasses.replace(llama.config, score_cap=5.0))
    with pytest.raises(ValueError, match="differs"):
        write_checkpoint(changed, tmp_path / "out", "hf")
    with pytest.raises(ValueError, match="'orbax' or 'hf'"):
        write_checkpoint(llama, tmp_path / "out", "gguf")
    assert not (tmp_path / "out").exists()


@both_formats
def test_a_folder_that_holds_something_else_is_left_alone(format, tmp_path):
    folder = shutil.copytree(FAMILIES / "qwen2", tmp_path / "model")
    for target in folder, folder / "config.json", tmp_path:
        with pytest.raises(ValueError, match="new or empty folder"):
            write_checkpoint(family("llama"), target, format)
    assert files(folder) == files(FAMILIES / "qwen2")


@both_formats
def test_saving_again_drops_the_old_files_and_keeps_the_users(format, tmp_path):
    write_checkpoint(family("llama"), tmp_path)
    mine = {"README.md": b"mine", "weights/notes.txt": b"mine too"}
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)
    write_checkpoint(family("gpt2"), tmp_path, format)
    assert contents(open_checkpoint(tmp_path)) == contents(family("gpt2"))
    listed = json.loads((tmp_path / "jaxllm.json").read_text())["files"]
    assert {name: data for name, data in files(tmp_path).items() if name not in (*listed, "jaxllm.json")} == mine

    (tmp_path / "tokenizer.json").write_text("mine")
    before = files(tmp_path)
    with pytest.raises(ValueError, match=r"overwrite.*tokenizer.json"):
        write_checkpoint(family("llama"), tmp_path, format)
    assert files(tmp_path) == before


@both_formats
def test_a_newer_version_is_neither_read_nor_replaced(format, tmp_path):
    write_checkpoint(family("llama"), tmp_path, format)
    manifest = tmp_path / "jaxllm.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    for action in open_checkpoint, lambda folder: write_checkpoint(family("llama"), folder):
        with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
            action(tmp_path)


def test_each_cut_or_missing_file_is_named(tmp_path):
    write_checkpoint(family("llama"), tmp_path)
    for name, data in files(tmp_path).items():
        (tmp_path / name).write_bytes(data[:-100])
        with pytest.raises(ValueError, match=name):
            open_checkpoint(tmp_path)
        (tmp_path / name).unlink()
        with pytest.raises(FileNotFoundError, match=name):
            open_checkpoint(tmp_path)
        (tmp_path / name).write_bytes(data)


@pytest.mark.parametrize("name", ["../mine.txt", "link/mine.txt"])
def test_a_manifest_cannot_reach_outside_its_folder(name, tmp_path):
    folder = tmp_path / "model"
    (folder / ".jaxllm-committed").mkdir(parents=True)
    (folder / "link").symlink_to(tmp_path)
    (tmp_path / "mine.txt").write_text("mine")
    (folder / "jaxllm.json").write_text(json.dumps({"version": 1, "files": {name: 4}}))
    (folder / ".jaxllm-committed" / "jaxllm.json").write_text(json.dumps({"version": 1, "files": {}}))
    with pytest.raises(ValueError, match=r"inside its folder|outside"):
        open_checkpoint(folder)
    assert (tmp_path / "mine.txt").read_text() == "mine"


@both_formats
def test_a_save_during_a_load_is_not_mixed_in(format, tmp_path):
    write_checkpoint(family("llama"), tmp_path, format)
    opened = open_checkpoint(tmp_path)
    write_checkpoint(family("llama"), tmp_path, format)
    with pytest.raises(ValueError, match="changed while"):
        np.asarray(opened.read("head"))


# Before each change to the folder, this copies what a kill at that moment would leave. Then it does die, mid-save.
KILLED = """
import itertools, os, shutil, signal, sys
from jaxllm.formats import open_checkpoint, write_checkpoint
source, folder, format, fatal = sys.argv[1:]
count = itertools.count()

def before(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir") and str(arguments[0]).startswith(folder + "/"):
        if ".jaxllm-writing/" not in str(arguments[0]):
            shutil.copytree(folder, f"{folder}-moment{next(count):02}")
        if str(arguments[0]).endswith(fatal):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(before)
write_checkpoint(open_checkpoint(source), folder, format)
"""


@pytest.mark.parametrize(
    ("format", "fatal", "survivor"),
    [
        ("hf", ".jaxllm-committed/jaxllm.json", "gpt2"),
        pytest.param("hf", ".jaxllm-writing", "llama", marks=pytest.mark.slow),
        pytest.param("orbax", "orbax-checkpoint-tmp", "llama", marks=pytest.mark.slow),
        pytest.param("orbax", ".jaxllm-committed/jaxllm.json", "gpt2", marks=pytest.mark.slow),
    ],
)
def test_a_killed_save_leaves_one_whole_checkpoint(format, fatal, survivor, tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(family("llama"), folder, format)
    assert python(KILLED, FAMILIES / "gpt2", folder, format, fatal).wait(120) == -signal.SIGKILL
    assert contents(open_checkpoint(folder)) == contents(family(survivor))
    for moment in tmp_path.glob("model-moment*"):
        assert contents(open_checkpoint(moment)) == contents(family("llama" if "moment00" in moment.name else "gpt2"))
    write_checkpoint(family("qwen2"), folder, format)
    assert contents(open_checkpoint(folder)) == contents(family("qwen2"))
    assert not list(folder.glob(".*"))


DISTRIBUTED = """
import sys, jax, numpy as np, pytest
address, process, source, out = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 1)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
import jaxllm
model = jaxllm.load(source, mesh=jax.sharding.Mesh(np.array(jax.devices()), ("model",)))
assert not model.params.layers[0].qkv.matrices[0].is_fully_replicated
for format in "orbax", "hf", "orbax":
    jaxllm.save(model, f"{out}/{format}", format)
    jaxllm.load(f"{out}/{format}", mesh=model.backend.mesh)
with pytest.raises(ValueError):
    jaxllm.save(model, out)
"""


@pytest.mark.slow
def test_two_processes_save_together(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [python(DISTRIBUTED, address, index, FAMILIES / "llama", tmp_path) for index in range(2)]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for format in "orbax", "hf":
        assert contents(open_checkpoint(tmp_path / format)) == contents(family("llama"))


def test_a_manifest_with_equal_longrope_lists_still_exports(tmp_path):
    jaxllm.save(jaxllm.load(FAMILIES / "llama", backend="xla"), tmp_path / "saved")
    manifest = json.loads((path := tmp_path / "saved" / "jaxllm.json").read_text())
    rope = manifest["config"]["rope"]
    rope |= {"long_frequencies": rope["frequencies"], "long_after": 16}
    path.write_text(json.dumps(manifest))
    jaxllm.save(jaxllm.load(tmp_path / "saved", backend="xla"), tmp_path / "hf", format="hf")
    assert jaxllm.load(tmp_path / "hf", backend="xla").config.rope.frequencies == tuple(rope["frequencies"])


def test_a_config_saved_as_utf16_reads_like_a_clean_one(tmp_path):
    clean = FAMILIES / "gpt2"
    folder = shutil.copytree(clean, tmp_path / "model")
    (folder / "config.json").write_text((clean / "config.json").read_text(), encoding="utf-16")
    assert open_checkpoint(folder).config == open_checkpoint(clean).config
