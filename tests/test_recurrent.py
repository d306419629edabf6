"""Recurrent layers: each mixer against a NumPy reading of its paper, and their state through every feature."""

import dataclasses
import functools

import guarded
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from conftest import TINY, computed_tokens, watching_steps
from test_engine import FREE, ids

import jaxllm
from jaxllm import generate, score
from jaxllm.cache.batch import RECURRENT, Batch
from jaxllm.config import Dense, GatedDelta, LayerConfig, Mamba2, ShortConv
from jaxllm.formats import open_checkpoint
from jaxllm.model.params import named
from jaxllm.ops.recurrent import Gates, convolve, recur
from jaxllm.weights.nodes import Convolution, Norm, Recurrence, Rule

DELTA = GatedDelta(key_heads=2, value_heads=4, key_dim=10, value_dim=36, taps=4)
MAMBA = Mamba2(heads=4, head_dim=6, state_dim=9, groups=2, taps=3, projection_bias=True, max_time_step=0.9)
CONV = ShortConv(channels=40, taps=3, bias=True)
BASE = dataclasses.replace(small.DENSE, vocab=301, hidden=32)
HYBRID = dataclasses.replace(
    BASE,
    layers=4,
    layer_overrides=(LayerConfig(DELTA, Dense(32)), None, LayerConfig(CONV, None), LayerConfig(MAMBA, None)),
)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def silu(x):
    return x / (1 + np.exp(-x))


def rms(x, scale=1):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def convolved(x, weights):
    taps = weights["convolution"].reshape(-1, x.shape[1])
    padded = np.pad(x, ((len(taps) - 1, 0), (0, 0)))
    return sum(padded[tap : tap + len(x)] * taps[tap] for tap in range(len(taps))) + weights.get("convolution_bias", 0)


def mixed_by_numpy(mixer, x, weights):
    def project(name):
        return x @ weights[name].T + weights.get(f"{name}_bias", 0)

    if mixer is CONV:
        return project("mixer_gate") * convolved(project("input_gate") * project("mixer_in"), weights)
    inputs, gates = silu(convolved(project("mixer_in"), weights)), silu(project("mixer_gate"))
    steps, rates, results = (
        np.logaddexp(project("time_step") + weights["time_step_offset"], 0),
        np.exp(weights["log_rate"]),
        [],
    )
    memory = np.zeros((4, 10, 36) if mixer is DELTA else (4, 9, 6))
    for token, step, strength, gate in zip(
        inputs, steps, project("strength") if mixer is DELTA else steps, gates, strict=True
    ):
        if mixer is DELTA:
            q, k = (part.reshape(2, 10).repeat(2, 0) for part in (token[:20], token[20:40]))
            q, k = (part / np.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
            memory *= np.exp(-rates * step)[:, None, None]
            error = token[40:].reshape(4, 36) - np.einsum("hk,hkv->hv", k, memory)
            memory += np.einsum("h,hk,hv->hkv", 1 / (1 + np.exp(-strength)), k, error)
            results.append(rms(np.einsum("hk,hkv->hv", q / 10**0.5, memory), weights["mixer_norm"]).ravel() * gate)
        else:
            value, b, c = token[:24].reshape(4, 6), token[24:42].reshape(2, 9), token[42:].reshape(2, 9)
            step = np.minimum(step, 0.9)
            memory = memory * np.exp(-rates * step)[:, None, None] + np.einsum(
                "h,hk,hv->hkv", step, b.repeat(2, 0), value
            )
            y = np.einsum("hk,hkv->hv", c.repeat(2, 0), memory) + weights["skip"][:, None] * value
            results.append(rms((y.ravel() * gate).reshape(2, 12)).ravel() * weights["mixer_norm"])
    return np.array(results)


@pytest.mark.parametrize("backend", ["auto", slow("xla")])
@pytest.mark.parametrize("mixer", [DELTA, MAMBA, CONV], ids=["delta", "mamba", "convolution"])
def test_a_mixer_follows_its_equations_whole_and_through_the_cache(mixer, backend):
    model = small.load(
        dataclasses.replace(BASE, layers=1, layer_overrides=(LayerConfig(mixer, None),)), backend=backend
    )
    weights = {name.removeprefix("layers.0."): np.asarray(x, np.float64) for name, x in named(model.params).items()}
    tokens = np.array([ids(150), ids(150, 1)])
    expected = []
    for row in tokens:
        x = weights["embedding"][row]
        x = x + mixed_by_numpy(mixer, rms(x, weights["attention_norm"]), weights) @ weights["mixer_out"].T
        expected.append(rms(x + weights.get("mixer_out_bias", 0), weights["final_norm"]) @ weights["head"].T)
    np.testing.assert_allclose(jaxllm.forward(model.params, tokens), expected, atol=2e-4)

    _, cache = jaxllm.prefill(model.packed, tokens, [140, 1], jaxllm.KVCache.create(model.packed, 2, 150))
    for step in range(3):
        logits, cache = jaxllm.decode(model.packed, [tokens[0, 140 + step], tokens[1, 1 + step]], cache)
        np.testing.assert_allclose(logits, [expected[0][140 + step], expected[1][1 + step]], atol=2e-4)
    logits, _ = jaxllm.decode(model.packed, tokens[[1, 1, 0], [4, 4, 143]], cache.grow(200, 3).reorder([1, 1, 0]))
    np.testing.assert_allclose(logits, [expected[1][4], expected[1][4], expected[0][143]], atol=2e-4)
    with pytest.raises(ValueError, match="cannot be rewound"):
        cache.trim([3, 3])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
@pytest.mark.parametrize("is_delta", [True, False])
def test_the_kernels_stay_within_their_buffers(monkeypatch, is_delta):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    counts, slots = jnp.array([70, 0, 1, 2, 0]), jnp.array([[3], [0], [1], [4], [0]])
    batch = Batch.ragged(
        jnp.zeros(73, int), counts, past_lengths=jnp.array([0, 0, 9, 5, 0]), page_tables={RECURRENT: slots}
    )
    x, window, memory = (jnp.asarray(normal(shape)) for shape in [(73, 600), (5, 1, 3, 600), (5, 1, 4, 6, 144)])
    convolution = Convolution(normal(4 * 600) / 2, normal(600))
    weights = Recurrence(convolution, normal(4), normal(4), skip=normal(4), norm=Norm(normal(144)))
    gates = Gates(4 * x[:, :4], x[:, 4:8] if is_delta else None, x[:, :576])

    def run(backend):
        y, new_window = convolve(x, convolution, "silu", batch, window, backend)
        y, new_memory = recur(y, gates, weights, Rule(2, 6, is_delta), batch, memory, backend)
        return y, new_window[1:], new_memory[1:]

    expected = jax.jit(run, static_argnums=0)(small.load(BASE).backend)
    kernels = small.load(BASE, backend="numba").backend
    guarded.guard_kernels(monkeypatch, threads=64)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4, rtol=2e-4), run(kernels), expected)


@pytest.fixture(scope="module")
def hybrid():
    return small.load(HYBRID, backend="auto", max_batch=4)


def assert_true_logprobs(model, results):
    for result in results:
        tokens = result.prompt_tokens + result.tokens
        whole = jaxllm.token_logprobs(model.params, [np.pad(tokens, (0, 800 - len(tokens)))])[0]
        np.testing.assert_allclose(result.logprobs, whole[len(result.prompt_tokens) - 1 : len(tokens) - 1], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [slow({}), slow({"max_cache_bytes": 900_000}), exhaustive({"backend": "xla"}), exhaustive({"mesh": (2, 2)})],
    ids=str,
)
def test_the_state_follows_batches_chunks_samples_beams_and_drafts(hybrid, options):
    if "mesh" in options:
        options = {"mesh": small.mesh(*options["mesh"])}
    model = small.load(HYBRID, **{"backend": "auto", "max_batch": 4} | options)
    prompts, settings = [ids(600), ids(3), ids(600)[:300] + ids(9), [5, 6, 7] * 9, ids(1)], FREE | {"logprobs": True}
    sampled = settings | {"temperature": 1.0, "seed": 1, "max_new_tokens": 40}
    plain = generate(model, prompts, **sampled, num_return_sequences=2)
    assert_true_logprobs(hybrid, plain + generate(model, prompts[:2], **settings, num_beams=3, num_return_sequences=3))
    for draft in hybrid, small.load(HYBRID, backend="auto", dtype="bfloat16", quantize="int4", max_batch=4):
        drafted = generate(model, prompts, **sampled, num_return_sequences=2, draft=draft)
        assert [one.tokens for one in drafted] == [one.tokens for one in plain]
        if model.backend.attend.name == "numba":
            assert drafted == plain


def test_a_shared_prompt_is_computed_once_and_the_state_outlives_the_model(hybrid, tmp_path):
    model, document = dataclasses.replace(hybrid), ids(500)
    with watching_steps() as steps:
        generate(model, document, max_new_tokens=1, temperature=1.0, num_return_sequences=4)
        options = score(model, [[3 + number] * 5 for number in range(4)], context=ids(500, 1))
    assert computed_tokens(steps) == (500 + 3) + (505 + 3 * 6)
    whole = jaxllm.token_logprobs(model.params, [ids(500, 1) + [6] * 5 + [0] * 295])[0, 499:504]
    np.testing.assert_allclose(options[3].logprobs, whole, atol=1e-3)
    # The first question to branch off finds no state there, and leaves one for the next.
    assert [generate(model, document[:400] + [end] * 30, **FREE).cached_tokens for end in (1, 2)] == [0, 400]

    cold, warm = (
        generate(small.load(HYBRID, backend="auto", max_batch=4, prompt_cache=tmp_path), document, **FREE)
        for _ in range(2)
    )
    assert (warm.cached_tokens, warm.tokens) == (448, cold.tokens)


def test_a_turn_prefills_nothing_from_before_the_last_reply_though_its_reasoning_is_dropped():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content[-5:] if m.role == 'assistant' else m.content }}\n"
        "{% endfor %}{% if add_generation_prompt %}assistant: <think>{% endif %}"
    )
    checkpoint = dataclasses.replace(small.checkpoint(HYBRID), tokenizer=open_checkpoint(TINY).tokenizer)
    chat = jaxllm.Chat(model := jaxllm.load(checkpoint, max_batch=4, chat_template=template), system="Be brief. " * 9)
    chat.send("One", **FREE)
    for text in "Two", "Three":
        before = model.tokenizer.apply_chat_template(chat.messages[:-1], add_generation_prompt=False)
        reply = chat.send(text, **FREE, logprobs=True)
        assert reply.cached_tokens >= len(before)
    del chat.messages[-2:]  # As /undo does.
    assert chat.send("Three", **FREE, logprobs=True) == reply
    assert_true_logprobs(model, [reply])


@pytest.mark.slow
def test_rollouts_and_gradients(hybrid):
    tokens, lengths = jaxllm.pad([ids(70), ids(3)])
    rollout = jaxllm.generate_tokens(hybrid.packed, tokens, lengths, jaxllm.Sampling.create(2, eos_token_id=[]), 12)
    assert rollout.tokens.tolist() == [one.tokens for one in generate(hybrid, [ids(70), ids(3)], **FREE)]

    def loss(params):
        return jaxllm.token_logprobs(params, tokens, lengths).sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        slopes = jax.grad(loss)(hybrid.params)
    for index, (name, slope) in enumerate(named(slopes).items()):
        direction = np.random.default_rng(index).standard_normal(slope.shape, np.float32)
        direction /= np.linalg.norm(direction)
        leaves, tree = jax.tree.flatten(hybrid.params)
        moved = ([*leaves[:index], leaves[index] + h * direction, *leaves[index + 1 :]] for h in (1e-2, -1e-2))
        above, below = (float(loss(tree.unflatten(one))) for one in moved)
        assert (above - below) / 2e-2 == pytest.approx(np.vdot(slope, direction), rel=0.03, abs=0.02), name
