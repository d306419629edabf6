"""Opening Hugging Face folders, whole and damaged."""

import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm.formats import open_checkpoint
from jaxllm.formats.checkpoint import Lazy
from jaxllm.model.params import specs

FAMILIES = Path(__file__).parent / "fixtures" / "families"
EMBEDDING, HEAD, KEYS = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.self_attn.k_proj.weight"
ABSENT = object()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FAMILIES / "llama", tmp_path / "llama")


def edit(path, **changes):
    load, save = (load_file, save_file) if path.suffix == ".safetensors" else (read_json, write_json)
    save({key: value for key, value in (load(path) | changes).items() if value is not ABSENT}, path)


def read_json(path):
    return json.loads(path.read_text())


def write_json(values, path):
    path.write_text(json.dumps(values))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_the_stored_type_and_values_are_kept(folder, dtype):
    stored = {name: tensor.astype(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(stored, folder / "model.safetensors")
    checkpoint = open_checkpoint(folder)
    keys = checkpoint.read("layers.1.k")
    assert checkpoint.config.dtype == keys.dtype == np.dtype(dtype).name
    assert keys.tobytes() == stored[KEYS].tobytes()
    assert not keys.flags.owndata


def test_end_tokens_come_from_every_source_and_spare_rows_are_marked(folder):
    edit(folder / "generation_config.json", eos_token_id=[9, 7, 5000])
    edit(folder / "config.json", eos_token_id=8)
    config = open_checkpoint(folder).config
    assert (sorted(config.eos_ids), config.token_limit, config.vocab) == ([2, 7, 8, 9], 296, 301)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({}, {}),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": True, "top_p": 0.9}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "min_p": 0.0}),
    ],
)
def test_generation_defaults(folder, written, expected):
    edit(folder / "generation_config.json", **written)
    assert open_checkpoint(folder).defaults == expected


@pytest.mark.parametrize("stored", ["embedding", "head", "both"])
def test_a_tied_matrix_may_have_either_name(folder, stored):
    matrix = load_file(folder / "model.safetensors")[EMBEDDING]
    names = {"embedding": {HEAD: ABSENT}, "head": {HEAD: matrix, EMBEDDING: ABSENT}, "both": {HEAD: matrix.copy()}}
    edit(folder / "model.safetensors", **names[stored])
    edit(folder / "config.json", tie_word_embeddings=True)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.config.tied_head
    np.testing.assert_array_equal(checkpoint.read("head"), matrix)


def test_a_head_that_was_trained_apart_is_used(folder):
    edit(folder / "config.json", tie_word_embeddings=True)
    checkpoint = open_checkpoint(folder)
    assert not checkpoint.config.tied_head
    np.testing.assert_array_equal(checkpoint.read("head"), load_file(folder / "model.safetensors")[HEAD])


@pytest.mark.parametrize("flag", [False, ABSENT])
def test_an_untied_head_must_be_there(folder, flag):
    edit(folder / "model.safetensors", **{HEAD: ABSENT})
    edit(folder / "config.json", tie_word_embeddings=flag)
    with pytest.raises(ValueError, match=HEAD):
        open_checkpoint(folder)


def test_a_multimodal_config_can_untie_the_head_of_its_text_model(tmp_path):
    folder = shutil.copytree(FAMILIES / "gemma3-multimodal", tmp_path / "gemma")
    text = read_json(folder / "config.json")["text_config"]
    edit(folder / "config.json", text_config=text | {"tie_word_embeddings": False}, tie_word_embeddings=ABSENT)
    with pytest.raises(ValueError, match=HEAD):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KEYS: ABSENT}, "lacks.*layers.1.self_attn.k_proj.weight"),
        ({KEYS: np.zeros((36, 12), np.float32)}, r"k_proj.weight.*\(36, 12\), not \(12, 36\)"),
        ({KEYS: np.zeros((12, 36), np.int8)}, "k_proj.weight.*I8"),
        ({KEYS.replace("weight", "bias"): np.zeros(12, np.float32)}, "left-over.*k_proj.bias"),
        ({KEYS.removeprefix("model."): np.zeros((12, 36), np.float32)}, "twice"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit(folder / "model.safetensors", **changes)
    with pytest.raises(ValueError, match=message):
        open_checkpoint(folder)


def test_old_buffers_are_ignored(folder):
    edit(folder / "model.safetensors", **{"model.layers.0.self_attn.rotary_emb.inv_freq": np.zeros(3, np.float32)})
    assert open_checkpoint(folder).config.layers == 2


def assert_is_the_llama(folder):
    found, expected = open_checkpoint(folder), open_checkpoint(FAMILIES / "llama")
    assert found.config == expected.config
    for name in specs(expected.config):
        np.testing.assert_array_equal(found.read(name), expected.read(name))


@pytest.mark.parametrize(
    ("pattern", "wrapped"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "pretrained_model."),
        ("^", "_forward_module.model."),
        (r"layers\.\d\.", r"\g<0>_fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_a_trainers_wrappers_and_value_head_are_passed_over(folder, pattern, wrapped):
    tensors = load_file(folder / "model.safetensors") | {"v_head.summary.weight": np.ones((1, 36), np.float32)}
    save_file({re.sub(pattern, wrapped, name): value for name, value in tensors.items()}, folder / "model.safetensors")
    assert_is_the_llama(folder)


def test_the_config_may_name_the_weights(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit(folder / "model.safetensors", **{KEYS: np.zeros((12, 36), np.float32)})
    edit(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_is_the_llama(folder)
    edit(folder / "config.json", transformers_weights="../tuned.safetensors")
    with pytest.raises(ValueError, match=r"transformers_weights.*inside its folder"):
        open_checkpoint(folder)


@pytest.mark.parametrize("base", [True, False])
@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_refused(folder, file, base):
    target = folder if base else folder / "adapter"
    target.mkdir(exist_ok=True)
    (target / file).touch()
    with pytest.raises(ValueError, match=f"peft adapter .{file}.*merge_and_unload"):
        open_checkpoint(target)


def test_an_adapter_among_the_weights_is_refused(folder):
    factor = "base_model.model." + KEYS.replace("weight", "lora_A.default.weight")
    edit(folder / "model.safetensors", **{factor: np.ones((2, 36), np.float32)})
    with pytest.raises(ValueError, match=r"peft adapter.*lora_A"):
        open_checkpoint(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"])
def test_a_cut_file_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-100])
    with pytest.raises(ValueError, match=file):
        open_checkpoint(folder)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never a pickle"):
        open_checkpoint(folder)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "a/../../outside.safetensors", "{absolute}", "", None])
def test_shard_names_stay_inside_the_folder(folder, shard):
    outside = (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    write_json(
        {"weight_map": {HEAD: shard and shard.format(absolute=outside)}}, folder / "model.safetensors.index.json"
    )
    with pytest.raises(ValueError, match="inside its folder"):
        open_checkpoint(folder)


def test_weights_that_change_after_opening_are_not_mixed_in(folder):
    checkpoint = open_checkpoint(folder)
    edit(folder / "model.safetensors", extra=np.zeros(1, np.float32))
    with pytest.raises(ValueError, match="changed while"):
        checkpoint.read("head")


def test_sources_that_are_no_model(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no model"):
        open_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="its folder"):
        open_checkpoint(folder / "model.safetensors")
    with pytest.raises(ValueError, match="revision"):
        open_checkpoint(folder, revision="main")


@pytest.mark.parametrize("index", [..., 1, np.s_[1:], np.s_[..., -1], np.s_[:, 1:3], np.s_[-1, ..., ::2], np.s_[2:1]])
def test_lazy_tensors_slice_like_arrays(index):
    array = np.arange(60).reshape(3, 4, 5)
    np.testing.assert_array_equal(Lazy(array.shape, array.dtype, array.__getitem__)[index], array[index], strict=True)
