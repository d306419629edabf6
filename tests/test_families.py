"""Every family against transformers' logits, which tests/fixtures/make_families.py stored."""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import KERNELS
from safetensors.numpy import load_file, save_file

import jaxllm
from jaxllm.formats import open_checkpoint
from jaxllm.formats.families import FAMILIES, parse_config

ROOT = Path(__file__).parent / "fixtures" / "families"
NAMES = sorted(path.name for path in ROOT.iterdir() if path.is_dir())
VARIANTS = {name: json.loads((ROOT / name / "variants.json").read_text()) for name in NAMES}
EDITS = json.loads((ROOT / "edits.json").read_text())
DECODED = 5  # The prompt before them is past the original contexts, so LongRoPE's frequencies do not change.
# The quick run has a folder for each mechanism.
QUICK = ["llama-biased", "mistral", "gemma2", "gemma3", "gpt2", "phi3", "qwen3-moe", "qwen4-moe-multimodal"]
QUICK += ["gemma4-multimodal", "gpt-oss", "lfm3", "granite-hybrid-moe", "deepseek-v3", "olmo3", "ministral3-multimodal"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def cases(quick_backend, slow_backend):
    """Every folder runs on one back end in CI, and those of the quick run on both."""
    for name in NAMES:
        for backend in "xla", KERNELS:
            if (backend, name in QUICK) == (quick_backend, True):
                yield name, backend
            else:
                in_ci = name in QUICK or backend == slow_backend
                yield pytest.param(name, backend, marks=pytest.mark.slow if in_ci else pytest.mark.exhaustive)


def reference(name, variant="logits"):
    with np.load(ROOT / name / "reference.npz") as stored:
        return stored["tokens"][None], stored.get(variant, stored["logits"])


def load(source, backend):
    return jaxllm.load(source, dtype="float32", backend=backend).packed


def test_every_family_has_a_checkpoint():
    assert {parse_config(VARIANTS[name]["sparse"]).family for name in NAMES} == set(FAMILIES) - {"qwen4_exp_text"}


@pytest.mark.parametrize(("name", "backend"), list(cases(quick_backend=None, slow_backend="xla")))
def test_whole_sequence_matches_transformers(name, backend):
    tokens, expected = reference(name)
    np.testing.assert_allclose(jaxllm.forward(load(ROOT / name, backend), tokens)[0], expected, atol=1e-3)


@pytest.mark.parametrize(("name", "backend"), list(cases(quick_backend=KERNELS, slow_backend=KERNELS)))
def test_cached_decoding_matches_transformers(name, backend):
    (tokens, expected), params = reference(name), load(ROOT / name, backend)
    cache = jaxllm.KVCache.create(params, batch=1, capacity=128)
    prompt = tokens.shape[1] - DECODED
    logits, cache = jaxllm.prefill(params, tokens[:, :prompt], [prompt], cache)
    steps = [logits[0]]
    for token in tokens.T[prompt:]:
        logits, cache = jaxllm.decode(params, token, cache)
        steps.append(logits[0])
    np.testing.assert_allclose(np.stack(steps), expected[prompt - 1 :], atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_config_with_few_keys_equals_the_one_that_transformers_writes(name):
    assert parse_config(VARIANTS[name]["sparse"]) == parse_config(json.loads((ROOT / name / "config.json").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", KERNELS])
@pytest.mark.parametrize(
    ("name", "variant"), [(name, key) for name in NAMES for key in VARIANTS[name] if key != "sparse"]
)
def test_other_configs_match_transformers(name, variant, backend, tmp_path):
    folder = shutil.copytree(ROOT / name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(VARIANTS[name][variant]))
    tokens, expected = reference(name, variant)
    np.testing.assert_allclose(jaxllm.forward(load(folder, backend), tokens)[0], expected, atol=1e-3)


@pytest.mark.parametrize("model_type", sorted(set(FAMILIES) - {"qwen4_exp_text"}))
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    written = json.loads((ROOT / "defaults.json").read_text())[model_type]
    needed = {"head_dim": 128} if model_type == "glm4_moe" else {}  # Its default cannot be halved into pairs.
    assert parse_config({"model_type": model_type} | needed) == parse_config(written | needed)


def parse_edited(name, edit):
    """What decides the logits, or None if the config is refused."""
    hf_config = VARIANTS[name]["sparse"]
    if "text_config" in hf_config:
        edit = {"text_config": hf_config["text_config"] | edit}
    try:
        return replace(parse_config(hf_config | edit), context=0)
    except ValueError:
        return None


@pytest.mark.parametrize("name", EDITS)
def test_a_key_has_an_effect_exactly_where_it_has_one_in_transformers(name):
    plain, change, keep = parse_edited(name, {}), EDITS[name]["change"], EDITS[name]["keep"]
    assert change and keep
    ignored = [key for key in change if parse_edited(name, {key: change[key]}) == plain]
    wrongly_applied = [key for key in keep if parse_edited(name, {key: keep[key]}) not in (plain, None)]
    assert (ignored, wrongly_applied) == ([], [])


def test_the_preview_of_qwen4_is_the_same_model():
    text = VARIANTS["qwen4-moe-multimodal"]["sparse"]["text_config"]
    preview = parse_config({"model_type": "qwen4_exp", "text_config": text})
    assert replace(preview, family="qwen4_moe_text") == parse_config(VARIANTS["qwen4-moe-multimodal"]["sparse"])


def test_an_edit_that_would_do_nothing_is_refused():
    params = jaxllm.load(ROOT / "lfm2", backend="xla").params
    with pytest.raises(ValueError, match=r"rope has no effect.*layer_overrides"):
        jaxllm.forward(params.replace(config=replace(params.config, rope=jaxllm.Rope.plain(6))), [[1]])


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3.5-multimodal", "mtp.fc.weight"),
        ("glm4-moe", "model.layers.2.eh_proj.weight"),
        ("gemma4-multimodal", "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("gemma4-multimodal", "model.audio_tower.output_proj.weight"),
    ],
)
def test_tensors_that_transformers_skips_are_skipped(name, tensor, tmp_path):
    file = shutil.copytree(ROOT / name, tmp_path / name) / "model.safetensors"
    save_file(load_file(file) | {tensor: np.ones(2, np.float32)}, file)
    assert open_checkpoint(file.parent).config == open_checkpoint(ROOT / name).config
    save_file(load_file(file) | {"model.layers.1.other.weight": np.ones(2, np.float32)}, file)
    with pytest.raises(ValueError, match="left-over"):
        open_checkpoint(file.parent)


def test_yarn_lengthens_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert parse_config({"model_type": "qwen2", "rope_scaling": yarn}).context == 131072


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "mamba.*llama"),
        ({"rope_scaling": {"type": "spiral"}}, "rope_type.*spiral"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_parameters": {"mrope_section": [2, 3]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"head_dim": 7}, "pairs"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        (
            {"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": {"partial_rotary_factor": 0.5}}},
            "partial_rotary_factor",
        ),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma2", "layer_types": ["chunked_attention"] * 26}, "layer_types"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "phi3", "rope_scaling": {"type": "su", "short_factor": [1.0]}}, "short_factor"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(settings, named):
    with pytest.raises(ValueError, match=named):
        parse_config({"model_type": "llama"} | settings)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", KERNELS])
def test_real_gpt2_matches_transformers(backend):
    model, stored = jaxllm.load("openai-community/gpt2", backend=backend), np.load(ROOT / "real-gpt2.npz")
    assert model.tokenizer.encode(str(stored["text"])) == stored["tokens"].tolist()
    logits = jaxllm.forward(model.packed, stored["tokens"][None])[0, :, ::97]
    np.testing.assert_allclose(logits, stored["logits"], atol=1e-3)
