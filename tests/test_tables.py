"""Tables that are only looked up stay on disk."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import small
from safetensors.numpy import load_file, save_file
from test_families import ROOT

import jaxllm
from jaxllm.config import Dense, LayerConfig, NGrams, ShortConv
from jaxllm.formats import open_checkpoint
from jaxllm.formats.families import parse_config
from jaxllm.formats.families.places import places
from jaxllm.model import ngrams
from jaxllm.model.params import named
from jaxllm.weights.mxfp4 import from_mxfp4

QWEN4 = ROOT / "qwen4-moe-multimodal"
SAMPLE = Path(__file__).parents[1] / "checkpoints" / "v2-tables"
NGRAMS = NGrams((2**55 + 1, 2**54 + 3), head_rows=(5, 7), rows=12, head_dim=32, boundary_id=0, taps=2)
SMALL = jaxllm.Config(9, 8, 4, 1, 1, 1, 4, context=64).with_layers([LayerConfig(ShortConv(4, 2), Dense(4), NGRAMS)])


def with_a_quantised_table():
    """What checkpoints/v2-tables was saved from."""
    checkpoint, random = small.checkpoint(SMALL), np.random.default_rng(0)
    table = from_mxfp4(random.integers(256, size=(12, 1, 16), dtype=np.uint8), np.full((12, 1), 124, np.uint8))
    read = checkpoint.read
    return dataclasses.replace(checkpoint, read=lambda name: table if name.endswith("table") else read(name))


def write_sparse(path, name, shape):
    """A safetensors file of one float32 tensor, whose zeros take no room. Gives where they start."""
    size = 4 * shape[0] * shape[1]
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode().ljust(504)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 512 + size)
    return 512


def test_a_table_may_be_larger_than_the_memory(tmp_path):
    rows = psutil.virtual_memory().total // (4 * 256)
    text = json.loads((QWEN4 / "config.json").read_text())["text_config"]
    text |= {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "ple_layer_ids": [1], "heads_per_ngram": 1}
    text |= {"ple_embed_dim": 512, "ngram_vocab_size_base": rows}
    (tmp_path / "config.json").write_text(json.dumps(text))
    config, random = parse_config(text), np.random.default_rng(0)
    shapes = {name: place.shape for place in places(config) for name in place.names}
    table = "layers.0.ple.ple_embedding.ngram_embedding.weight"
    start = write_sparse(tmp_path / "table.safetensors", table, shapes.pop(table))
    save_file(
        {name: random.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()},
        tmp_path / "rest.safetensors",
    )
    files = {table: "table.safetensors", "others": "rest.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert (tmp_path / "table.safetensors").stat().st_size > 2 * psutil.virtual_memory().total

    def logprobs():
        model = jaxllm.load(tmp_path)
        assert model.packed.nbytes < 1e6
        return jaxllm.generate(model, [11, 12, 13], max_new_tokens=1, logprobs=True).logprobs

    before, (newest, second, third) = logprobs(), config.layer_configs[0].ngrams.multipliers
    first_rows, last_rows = config.layer_configs[0].ngrams.head_rows
    with (tmp_path / "table.safetensors").open("r+b") as file:  # The last trigram's row, in the file's second half.
        file.seek(start + 4 * 256 * (first_rows + (13 * newest ^ 12 * second ^ 11 * third) % last_rows))
        file.write(np.ones(256, np.float32).tobytes())
    assert logprobs() != before


def test_the_hash_of_real_sizes_needs_no_wide_integers():
    hf_config = {"model_type": "qwen4_moe_text", "ple_layer_ids": [2], "eos_token_id": 248044}
    config = parse_config(hf_config).layer_configs[1].ngrams
    tokens = np.random.default_rng(0).integers(248320, size=(50, 3))
    hashes = np.bitwise_xor.accumulate(tokens * np.array(config.multipliers), axis=1)[:, 1:].repeat(8, axis=1)
    expected = hashes % config.head_rows + np.cumsum(config.head_rows) - config.head_rows
    np.testing.assert_array_equal(jax.jit(ngrams._rows, static_argnums=0)(config, tokens), expected)


def test_constants_that_differ_from_the_config_are_refused(tmp_path):
    file = shutil.copytree(QWEN4, tmp_path / "model") / "model.safetensors"
    save_file({name: x + name.endswith("layer_multipliers") for name, x in load_file(file).items()}, file)
    with pytest.raises(ValueError, match="layer_multipliers"):
        open_checkpoint(file.parent)


def test_a_saved_table_keeps_its_form_and_outlives_a_save_over_it(tmp_path):
    folder, tokens = shutil.copytree(SAMPLE, tmp_path / "model"), [[1, 2, 3, 0, 4, 5]]
    expected = jaxllm.forward(jaxllm.load(with_a_quantised_table(), backend="xla").params, tokens)
    model = jaxllm.load(folder, backend="xla")
    jaxllm.save(model, folder)
    np.testing.assert_array_equal(jaxllm.forward(model.params, tokens), expected)
    table = named(jaxllm.load(folder, backend="xla").params)["layers.0.ngram_table"]
    assert table.rows(np.arange(12)).nbytes == 12 * 17
    os.truncate(folder / "tables" / "layers.0.ngram_table.codes", 10)
    with pytest.raises(ValueError, match="changed in place"):
        table.rows(np.arange(12))


@pytest.mark.slow
def test_a_prefix_on_disk_is_not_used_with_another_table(tmp_path):
    def cached(checkpoint):
        config = dataclasses.replace(checkpoint.config, context=128)
        model = jaxllm.load(dataclasses.replace(checkpoint, config=config), prompt_cache=tmp_path, max_batch=1)
        return jaxllm.generate(model, [1, 2, 3] * 30, max_new_tokens=1).cached_tokens

    first = small.checkpoint(SMALL)
    other = dataclasses.replace(first, read=lambda name: first.read(name) + name.endswith("table"))
    assert [cached(first), cached(other), cached(first)] == [0, 0, 64]
