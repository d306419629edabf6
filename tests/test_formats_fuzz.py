"""Damaged checkpoints give a result or an error of one line, and huge claims cost no memory."""

import json
import os
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from test_ulm import LAYER, write_folder

from jaxllm.formats import open_checkpoint
from jaxllm.formats.families import parse_config
from jaxllm.model.params import specs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
FAMILIES = ROOT / "tests" / "fixtures" / "families"
ODD = [None, True, False, 0, 1, -1, 3, 2.5, 1e-40, 1e29, 1e308, 10**6, 10**400, float("nan"), float("inf")]
ODD += ["", "x\n\x1b[2J", "yarn", "llama3", "longrope", "gemma3", [], [1], [[]], ["x"], {}, {"a": 1}, {"type": "yarn"}]


def mutated(value, rng):
    """The JSON value with one of its parts dropped or replaced."""
    if not value or not isinstance(value, dict | list):
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutated(copy[key], rng) if rng.random() < 0.8 else rng.choice(ODD)
    return copy


def succeeds(action, *arguments):
    try:
        action(*arguments)
    except (ValueError, FileNotFoundError) as error:
        assert type(error) in (ValueError, FileNotFoundError) and str(error).isprintable() and len(str(error)) < 700
        assert str(error).endswith("."), "This is some library's message, not one of ours."
        return False
    return True


def read_all(folder):
    checkpoint = open_checkpoint(folder)
    for name, spec in specs(checkpoint.config).items():
        assert checkpoint.read(name)[:].shape == spec.shape


def test_configs():
    rng = random.Random(0)
    configs = [json.loads(path.read_text()) for path in sorted(FAMILIES.glob("*/config.json"))]
    configs += [c for path in sorted(FAMILIES.glob("*/variants.json")) for c in json.loads(path.read_text()).values()]
    results = {succeeds(parse_config, mutated(mutated(rng.choice(configs), rng), rng)) for _ in range(10_000)}
    assert results == {True, False}


@pytest.mark.parametrize(
    ("source", "file"),
    [
        (FAMILIES / "qwen3-moe", "config.json"),
        (FAMILIES / "mistral", "model.safetensors.index.json"),
        (FAMILIES / "gpt2", "generation_config.json"),
        (FAMILIES / "llama", "tokenizer_config.json"),
        (FAMILIES / "llama", "tokenizer.json"),
        (ROOT / "checkpoints" / "v1-int8", "jaxllm.json"),
    ],
)
def test_json_files(source, file, tmp_path):
    rng, folder = random.Random(0), shutil.copytree(source, tmp_path / "model")
    original, results = json.loads((folder / file).read_text()), set()
    for _ in range(100):
        (folder / file).write_text(json.dumps(mutated(original, rng)))
        results.add(succeeds(read_all, folder))
    assert results == {True, False}


def with_header(folder, change):
    data = (FAMILIES / "phi3" / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(change(json.loads(data[8:end]))).encode()
    shutil.copy(FAMILIES / "phi3" / "config.json", folder)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])


def test_safetensors(tmp_path):
    rng, path, results = random.Random(0), tmp_path / "model.safetensors", set()
    for trial in range(200):
        with_header(tmp_path, lambda header: mutated(header, rng) if trial % 2 else header)  # noqa: B023
        if not trial % 2:
            data = bytearray(path.read_bytes())
            data[rng.randrange(2000)] = rng.randrange(256)
            path.write_bytes(data)
        results.add(succeeds(read_all, tmp_path))
    assert results == {True, False}


@pytest.mark.parametrize(
    "respell", [lambda entry: list(entry.values()), lambda entry: entry | {"dtype": {entry["dtype"]: None}}]
)
def test_spellings_that_only_the_safetensors_library_takes(respell, tmp_path):
    with_header(tmp_path, lambda header: header | {"model.norm.weight": respell(header["model.norm.weight"])})
    assert not succeeds(read_all, tmp_path)


def test_ulm_folders(tmp_path):
    rng, results = np.random.default_rng(0), set()
    write_folder(tmp_path, int8=True)
    originals = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    for _ in range(100):
        ending = rng.choice(list(originals)).name[-rng.integers(2, 40) :]
        chosen, size = [path for path in originals if path.name.endswith(ending)], rng.choice([0, 3, 4, 8, 24, 72, 80])
        for path in chosen:
            path.write_bytes(bytes(int(size)))
        results.add(succeeds(read_all, tmp_path))
        for path in chosen:
            path.write_bytes(originals[path])
    assert results == {True, False}


def terabyte_tensor(folder):
    with_header(folder, lambda _: {"w": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}})


def terabyte_header(folder):
    with_header(folder, dict)
    (folder / "model.safetensors").write_bytes((2**40).to_bytes(8, "little") + b"{}")


def claim(**settings):
    def make(folder):
        shutil.copytree(FAMILIES / "qwen3-moe", folder, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))

    return make


def oversized(name):
    def make(folder):
        shutil.copytree(FAMILIES / "llama", folder, dirs_exist_ok=True)
        os.truncate(folder / name, 100_000_001)

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (terabyte_tensor, "model.safetensors"),
        (terabyte_header, "model.safetensors"),
        (claim(num_hidden_layers=10**6), "num_hidden_layers.*1,024"),
        (claim(head_dim=10**9), "head_dim.*4,096"),
        (claim(num_experts=4097, num_local_experts=4097), "experts.*4,096"),
        (claim(hidden_size=2**30 + 1), "hidden_size.*1,073,741,824"),
        *((oversized(name), f"{name} is over") for name in ("config.json", "tokenizer.json", "chat_template.jinja")),
        (claim(vocab_size=10**9), "embed_tokens"),
        (claim(num_hidden_layers=1024, num_experts=4096, num_local_experts=4096), "experts|gate"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**6), "config.json"),
        (lambda folder: (folder / f"{LAYER.format(10**6)}x").touch(), "limit is 1024 layers"),
    ],
)
def test_huge_claims_are_refused_cheaply(make, message, tmp_path):
    make(tmp_path)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            open_checkpoint(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
