"""Layers that differ from each other, and configs that are edited after loading, against plain NumPy."""

import functools
import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import plain
import pytest
import small
from conftest import TINY

import jaxllm
from jaxllm import Config, KVCache, Rope
from jaxllm.config import Attention, Dense, Experts, LayerConfig

close = functools.partial(np.testing.assert_allclose, atol=2e-4, equal_nan=False)
backends = pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.slow), "auto"])

TOKENS = np.random.default_rng(0).integers(40, size=(1, 67))
BASE = Config(40, 16, 24, 1, heads=4, kv_heads=2, head_dim=8, context=128, rope=Rope.plain(8))
WINDOWED = Attention(2, 1, head_dim=20, value_dim=12, scale=0.3, rope=Rope.plain(8), window=5, qk_norm=True, sinks=True)
MIXED = replace(
    BASE,
    layers=4,
    sandwich_norms=True,
    biases=("qkv", "norm"),
    layer_overrides=(
        LayerConfig(WINDOWED, Dense(10)),
        None,
        LayerConfig(replace(WINDOWED, heads=3, kv_layer=0), None),
        LayerConfig(replace(WINDOWED, window=None, sinks=False), Experts(4, 2, 12, normalize=True)),
    ),
)


def exact(config, tokens=TOKENS[0], weights_of=None):
    return plain.logits(config, small.checkpoint(weights_of or config).read, tokens)


def through_the_cache(params, tokens, prompt):
    """The logits from the prompt's last token on."""
    logits, cache = jaxllm.prefill(params, tokens[:, :prompt], None, KVCache.create(params, 1, 128))
    steps = [logits]
    for token in tokens.T[prompt:]:
        logits, cache = jaxllm.decode(params, token, cache)
        steps.append(logits)
    return np.concatenate(steps)


@backends
def test_layers_that_differ_whole_through_the_cache_and_in_the_engine(backend):
    model, expected = small.load(MIXED, backend=backend), exact(MIXED)
    close(jaxllm.forward(model.packed, TOKENS)[0], expected)
    close(through_the_cache(model.packed, TOKENS, 62), expected[61:])
    assert KVCache.create(model.packed, 1, 8).layers[2] is None

    result = jaxllm.generate(model, TOKENS[0, :62].tolist(), max_new_tokens=12, logprobs=True)
    logits = exact(MIXED, result.prompt_tokens + result.tokens)[61:-1]
    assert result.tokens == logits.argmax(axis=1).tolist()
    close(result.logprobs, logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1)))


def test_layers_that_differ_are_saved(tmp_path):
    jaxllm.save(small.load(MIXED), tmp_path / "saved")
    assert jaxllm.load(tmp_path / "saved", backend="xla").config == MIXED


@pytest.mark.parametrize("edit", [{"kv_layer": 1}, {"kv_layer": 0, "window": 6}, {"kv_layer": 0, "value_dim": 8}])
def test_a_layer_cannot_read_a_cache_that_is_unlike_its_own(edit):
    overrides = LayerConfig(WINDOWED, None), LayerConfig(replace(WINDOWED, **edit), None)
    with pytest.raises(ValueError, match="layer 1 reads the cache of layer"):
        jaxllm.forward(small.load(replace(BASE, layers=2, layer_overrides=overrides)).params, TOKENS)


def test_experts_with_biases_are_refused():
    with pytest.raises(ValueError, match="experts cannot have biases"):
        jaxllm.random_params(replace(small.SPARSE, biases=("ffn",)))


@functools.cache
def base_model(backend):
    return small.load(BASE, backend=backend)


def edited(params, **edit):
    return params.replace(config=replace(params.config, **edit))


# Those that the ops read from the config, those that the weights' nodes carry, and another split of the same matrices.
EDITS = [
    {"rope": Rope.plain(8, 50.0), "windows": (3,), "query_scale": 0.7, "score_cap": 2.0, "logit_cap": 2.0},
    {"norm_epsilon": 0.5, "norm": "layer", "norm_offset": 0.3, "activation": "gelu", "embedding_scale": 2.0},
    pytest.param({"heads": 2, "kv_heads": 1, "head_dim": 16}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: next(iter(edit)))
def test_an_edited_config_has_its_effect(edit):
    model, tokens = base_model("auto"), TOKENS[:, :9]
    expected = exact(replace(BASE, **edit), tokens[0], weights_of=BASE)
    for name in edit.keys() - {"heads", "kv_heads", "head_dim"}:  # Each edit would show if it alone were dropped.
        others = {key: value for key, value in edit.items() if key != name}
        assert np.abs(exact(replace(BASE, **others), tokens[0], weights_of=BASE) - expected).max() > 1e-3

    logprobs = expected - np.log(np.exp(expected).sum(axis=1, keepdims=True))
    for params in edited(model.params, **edit), edited(model.packed, **edit):
        close(jaxllm.forward(params, tokens)[0], expected)
        close(through_the_cache(params, tokens, 8), expected[7:])
        score = jaxllm.score(model.replace(params=params), tokens[0, 1:].tolist(), context=tokens[0, :1].tolist())
        close(score.logprobs, logprobs[np.arange(8), tokens[0, 1:]])


def test_an_edited_float_type_has_its_effect_or_raises():
    model, tokens = base_model("auto"), TOKENS[:, :9]
    expected = exact(BASE, tokens[0])
    replaced = model.replace(params=edited(model.params, dtype="bfloat16"))
    for params in edited(model.params, dtype="bfloat16"), replaced.packed:
        assert 1e-3 < np.abs(jaxllm.forward(params, tokens)[0] - expected).max() < 0.2
    with pytest.raises(ValueError, match="packed for float32"):
        jaxllm.forward(edited(model.packed, dtype="bfloat16"), tokens)


@pytest.mark.parametrize(
    "edit",
    [
        {"layers": 2},
        {"vocab": 39},
        {"hidden": 12},
        {"kv_heads": 4},
        {"gated": False},
        {"qk_norm": True},
        {"sandwich_norms": True},
        {"tied_head": True},
        {"positions": "learned"},
        {"biases": ("qkv",)},
        {"biases": ("norm",)},
        {"per_dim_query_scale": True},
        {"experts": Experts(2, 1, 24, normalize=True)},
    ],
    ids=str,
)
def test_an_edit_that_asks_for_other_tensors_raises(edit):
    model = base_model("auto")
    for params in edited(model.params, **edit), edited(model.packed, **edit):
        with pytest.raises(ValueError, match="these weights"):
            jaxllm.forward(params, TOKENS[:, :2] % 39)
        with pytest.raises(ValueError, match="these weights"):
            jaxllm.decode(params, [1], KVCache.create(params, 1, 8))
        with pytest.raises(ValueError, match="these weights"):
            model.replace(params=params)


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("rope") / "dynamic")
    edit = {"max_position_embeddings": 8, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(json.loads((TINY / "config.json").read_text()) | edit))
    return folder


@backends
def test_dynamic_rope_past_the_context_raises_or_if_traced_gives_nan(dynamic, backend):
    params, tokens = jaxllm.load(dynamic, backend=backend).packed, np.tile(TOKENS[:, :9], (2, 1))
    whole = jaxllm.forward(params, tokens, 8)
    _, cache = jaxllm.prefill(params, tokens, [8, 7], KVCache.create(params, 2, 16))
    for call in (
        lambda: jaxllm.forward(params, tokens),
        lambda: jaxllm.token_logprobs(params, tokens, [2, 9]),
        lambda: jaxllm.decode(params, tokens[:, 7], cache),
        lambda: jaxllm.generate_tokens(params, tokens[:, :5], None, jaxllm.Sampling.create(2), 5),
    ):
        with pytest.raises(ValueError, match="9 tokens are more than the 8 past which this model's dynamic RoPE"):
            call()

    logits = jax.jit(jaxllm.forward)(params, tokens, np.array([9, 8]))
    assert np.isnan(logits[0]).all()
    close(logits[1], whole[1])
    logits, _ = jax.jit(jaxllm.decode)(params, tokens[:, 7], cache)
    assert np.isnan(logits[0]).all()
    close(logits[1], whole[1, 7])


def test_dynamic_rope_generates_to_the_end_of_the_context(dynamic):
    result = jaxllm.generate(jaxllm.load(dynamic), [5, 6, 7], logit_bias={2: -100})
    assert (len(result.tokens), result.finish_reason) == (5, "length")


def test_a_config_survives_a_save(dynamic, tmp_path):
    jaxllm.save(jaxllm.load(dynamic), tmp_path / "dynamic", format="orbax")
    assert jaxllm.load(tmp_path / "dynamic").config.rope.max_length == 8

    released = TINY.parents[3] / "checkpoints" / "v1-int8"
    jaxllm.save(jaxllm.load(released), tmp_path / "again")
    assert jaxllm.load(tmp_path / "again").config == jaxllm.load(released).config
