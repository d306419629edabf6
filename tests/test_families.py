"""Every family against transformers' logits, which tests/fixtures/make_families.py stored."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import KERNELS

import jaxllm
from jaxllm.formats.families import FAMILIES, parse_config

ROOT = Path(__file__).parent / "fixtures" / "families"
NAMES = sorted(path.name for path in ROOT.iterdir() if path.is_dir())
VARIANTS = {name: json.loads((ROOT / name / "variants.json").read_text()) for name in NAMES}
EDITS = json.loads((ROOT / "edits.json").read_text())
PROMPT = 19  # Past the original contexts, so that LongRoPE uses the same frequencies as for the whole sequence.
# These differ from another folder only in how their files name things.
RENAMED = ("gemma3-multimodal", "qwen3-moe-stacked", "ministral")


def reference(name, variant="logits"):
    with np.load(ROOT / name / "reference.npz") as stored:
        return stored["tokens"][None], stored.get(variant, stored["logits"])


def load(source, backend):
    return jaxllm.load(source, dtype="float32", backend=backend).packed


def test_every_family_has_a_checkpoint():
    assert {parse_config(VARIANTS[name]["sparse"]).family for name in NAMES} == set(FAMILIES)


@pytest.mark.parametrize("backend", ["xla", KERNELS])
@pytest.mark.parametrize("name", NAMES)
def test_whole_sequence_matches_transformers(name, backend):
    tokens, expected = reference(name)
    np.testing.assert_allclose(jaxllm.forward(load(ROOT / name, backend), tokens)[0], expected, atol=1e-3)


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.slow), KERNELS])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in RENAMED])
def test_cached_decoding_matches_transformers(name, backend):
    (tokens, expected), params = reference(name), load(ROOT / name, backend)
    cache = jaxllm.KVCache.create(params, batch=1, capacity=32)
    logits, cache = jaxllm.prefill(params, tokens[:, :PROMPT], [PROMPT], cache)
    steps = [logits[0]]
    for token in tokens.T[PROMPT:]:
        logits, cache = jaxllm.decode(params, token, cache)
        steps.append(logits[0])
    np.testing.assert_allclose(np.stack(steps), expected[PROMPT - 1 :], atol=1e-3)


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.slow), KERNELS])
@pytest.mark.parametrize(("name", "variant"), [(name, variant) for name in NAMES for variant in VARIANTS[name]])
def test_other_configs_match_transformers(name, variant, backend, tmp_path):
    folder = shutil.copytree(ROOT / name, tmp_path / name)
    (folder / "config.json").write_text(json.dumps(VARIANTS[name][variant]))
    tokens, expected = reference(name, variant)
    np.testing.assert_allclose(jaxllm.forward(load(folder, backend), tokens)[0], expected, atol=1e-3)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    written = json.loads((ROOT / "defaults.json").read_text())[model_type]
    assert parse_config({"model_type": model_type}) == parse_config(written)


def parse_edited(name, edit):
    """What decides the logits, or None if the config is refused."""
    hf_config = VARIANTS[name]["sparse"]
    if "text_config" in hf_config:
        edit = {"text_config": hf_config["text_config"] | edit}
    try:
        return replace(parse_config(hf_config | edit), context=0)
    except ValueError:
        return None


@pytest.mark.parametrize("name", NAMES)
def test_a_key_has_an_effect_exactly_where_it_has_one_in_transformers(name):
    plain, change, keep = parse_edited(name, {}), EDITS[name]["change"], EDITS[name]["keep"]
    assert change and keep
    ignored = [key for key in change if parse_edited(name, {key: change[key]}) == plain]
    wrongly_applied = [key for key in keep if parse_edited(name, {key: keep[key]}) not in (plain, None)]
    assert (ignored, wrongly_applied) == ([], [])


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
