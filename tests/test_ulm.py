"""The ULM: its weight folder against a plain NumPy reading of the model, and the tiny trained one."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from conftest import KERNELS

import jaxllm
from checkpoints.train_tiny_ulm import held_out, numbers, spell
from jaxllm.formats import open_checkpoint
from jaxllm.weights.quantized import Quantized

TINY = Path(__file__).parent.parent / "checkpoints" / "tiny-ulm"
LAYERS, D, F, N, H, V = 2, 20, 44, 3, 6, 37
TOKENS, PROMPT = np.random.default_rng(1).integers(V, size=11), 6
LAYER = "params.lm.transformer.x_layers_{}."
LAYER_SHAPES = {
    **{f"{block}{side}_layer_norm.scale": (D,) for block in ("", "ff_layer.") for side in ("pre", "post")},
    **{f"self_attention.{name}.w": (D, N * H) for name in ("q", "k", "v", "post")},
    "self_attention.per_dim_scale.per_dim_scale": (H,),
    **{f"ff_layer.ffn_layer1{gate}.linear.w": (D, F) for gate in ("", "_gate")},
    **{f"ff_layer.ffn_layer1{gate}.bias.b": (F,) for gate in ("", "_gate")},
    "ff_layer.ffn_layer2.linear.w": (F, D),
    "ff_layer.ffn_layer2.bias.b": (D,),
}
SHAPES = {LAYER.format(i) + name: shape for i in range(LAYERS) for name, shape in LAYER_SHAPES.items()} | {
    "params.lm.final_ln.scale": (D,),
    "params.lm.softmax.logits_ffn.linear.w": (D, V),
    "params.lm.softmax.logits_ffn.bias.b": (V,),
}


def write_folder(folder, int8=False):
    """Write random weights, and give the values that they stand for."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in SHAPES.items():
        spread = 0.8 if name.endswith(("q.w", "k.w")) else 0.3  # Scores large enough for the cap to matter.
        stored = weights[name] = rng.normal(0, spread, shape).astype("<f4")
        if int8 and len(shape) == 2:
            stored = rng.integers(-128, 128, shape, np.int8)
            outputs = (-1, 1) if name.endswith("post.w") else (1, -1)
            scales = (rng.uniform(0.5, 1.5, shape[outputs.index(-1)]) * spread / 74).astype("<f4")
            scales.tofile(folder / f"{name}_quantized_scale")
            weights[name] = stored * scales.reshape(outputs)
        stored.tofile(folder / name)
    return {name: weight.astype(np.float64) for name, weight in weights.items()}


def norm(x, scale):
    return (1 + scale) * x / np.maximum(np.sqrt((x**2).mean(-1, keepdims=True)), 1e-6)


def turn(x):
    angles = np.arange(len(x))[:, None, None] * 10000.0 ** (-np.arange(H // 2) / (H // 2))
    turned = (x[..., : H // 2] + 1j * x[..., H // 2 :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def self_attention(x, w, prompt):
    q, k, v = ((x @ w[f"self_attention.{name}.w"]).reshape(len(x), N, H) for name in "qkv")
    q = turn(q) * np.log1p(np.exp(w["self_attention.per_dim_scale.per_dim_scale"])) * 1.442695041 / np.sqrt(H)
    scores = 50 * np.tanh(np.einsum("tnh,snh->nts", q, turn(k)) / 50)
    seen = np.array([[s <= t or s < prompt for s in range(len(x))] for t in range(len(x))])
    shares = np.exp(scores) * seen
    mixed = np.einsum("nts,snh->tnh", shares / shares.sum(-1, keepdims=True), v)
    return mixed.reshape(len(x), N * H) @ w["self_attention.post.w"].T


def feed_forward(x, w):
    def dense(x, name):
        return x @ w[f"ff_layer.ffn_layer{name}.linear.w"] + w[f"ff_layer.ffn_layer{name}.bias.b"]

    gate = dense(x, "1_gate")
    return dense(dense(x, "1") * gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))), "2")


def reference(weights, tokens, prompt):
    """The logits, and the hidden states before the final norm."""
    head = weights["params.lm.softmax.logits_ffn.linear.w"]
    angles = np.arange(len(tokens))[:, None] * 10000.0 ** (-np.arange(D // 2) / (D // 2 - 1))
    x = np.sqrt(D) * head.T[tokens] + np.concatenate([np.sin(angles), np.cos(angles)], -1)
    for layer in range(LAYERS):
        w = {name: weights[LAYER.format(layer) + name] for name in LAYER_SHAPES}
        x = x + norm(self_attention(norm(x, w["pre_layer_norm.scale"]), w, prompt), w["post_layer_norm.scale"])
        x = x + norm(feed_forward(norm(x, w["ff_layer.pre_layer_norm.scale"]), w), w["ff_layer.post_layer_norm.scale"])
    return norm(x, weights["params.lm.final_ln.scale"]) @ head + weights["params.lm.softmax.logits_ffn.bias.b"], x


@pytest.mark.parametrize("backend", ["xla", KERNELS])
@pytest.mark.parametrize("int8", [False, True])
def test_logits_match_a_plain_reading(tmp_path, int8, backend):
    weights = write_folder(tmp_path, int8)
    params = jaxllm.load(tmp_path, dtype="float32", backend=backend).packed
    rows = [(TOKENS, PROMPT), (TOKENS, 0), (TOKENS[:4], 4)]
    logits, states = jaxllm.forward(
        params,
        *jaxllm.pad([tokens for tokens, _ in rows]),
        prefix_lengths=[prompt for _, prompt in rows],
        output_hidden_states=True,
    )
    for row, (tokens, prompt) in enumerate(rows):
        for ours, expected in zip((logits, states[-1]), reference(weights, tokens, prompt), strict=True):
            np.testing.assert_allclose(np.asarray(ours)[row, : len(tokens)], expected, atol=1e-4)


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.slow), KERNELS])
def test_cached_decoding_matches_the_whole_sequence(tmp_path, backend):
    write_folder(tmp_path)
    params = jaxllm.load(tmp_path, backend=backend).packed
    whole = np.asarray(jaxllm.forward(params, TOKENS[None], prefix_lengths=PROMPT))[0]
    cache = jaxllm.KVCache.create(params, batch=1, capacity=16)
    logits, cache = jaxllm.prefill(params, TOKENS[None, :PROMPT], [PROMPT], cache)
    steps = [logits]
    for token in TOKENS[PROMPT:]:
        logits, cache = jaxllm.decode(params, token[None], cache)
        steps.append(logits)
    np.testing.assert_allclose(np.concatenate(steps), whole[PROMPT - 1 :], atol=1e-4)


@pytest.mark.parametrize("int8", [False, True])
def test_file_sizes_give_the_dimensions(tmp_path, int8):
    write_folder(tmp_path, int8)
    checkpoint = open_checkpoint(tmp_path, max_context=99)
    c = checkpoint.config
    assert (c.layers, c.width, c.hidden, c.heads, c.head_dim, c.vocab, c.context) == (LAYERS, D, F, N, H, V, 99)
    assert isinstance(checkpoint.read("head"), Quantized) == int8


@pytest.mark.parametrize("int8", [False, True])
def test_each_missing_or_cut_file_is_named(tmp_path, int8):
    write_folder(tmp_path, int8)
    for path in sorted(tmp_path.iterdir()):
        data = path.read_bytes()
        for cut in 1, 8, 100, len(data):
            path.write_bytes(data[:-cut])
            with pytest.raises(ValueError, match=re.escape(f"{path.name} ")):
                open_checkpoint(tmp_path)
        path.unlink()
        with pytest.raises((FileNotFoundError, ValueError), match=re.escape(path.name)):
            open_checkpoint(tmp_path)
        path.write_bytes(data)


def test_the_maximum_length_ends_generation(tmp_path):
    write_folder(tmp_path)
    result = jaxllm.generate(jaxllm.load(tmp_path, max_context=12), [1, 2, 3, 4, 5], max_new_tokens=50)
    assert (len(result.tokens), result.finish_reason, result.text) == (7, "length", None)


def test_the_tiny_ulm_spells_numbers_that_it_never_saw():
    assert [spell(4017), spell(900_340)] == ["four thousand seventeen", "nine hundred thousand three hundred forty"]
    unseen = list(itertools.islice(filter(held_out, numbers(np.random.default_rng(1))), 200))
    results = jaxllm.generate(jaxllm.load(TINY), [str(number) for number in unseen])
    assert np.mean([result.text == spell(number) for result, number in zip(results, unseen, strict=True)]) >= 0.95
    assert sum(path.stat().st_size for path in TINY.rglob("*")) < 3e6
