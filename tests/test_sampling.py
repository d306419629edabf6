"""The reference sampler and its state."""

import json
from pathlib import Path

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import chi2

from jaxllm.ops.sample import sample
from jaxllm.sampling import SamplerState, Sampling, reference
from kernels_pallas.noise import gumbel, threefry

create_state = jax.jit(SamplerState.create, static_argnums=3)
step = jax.jit(sample, static_argnames="limit")


def state_after(sampling, vocab, prompt=(), output=()):
    batch = len(sampling.seed)
    tokens = np.tile(np.array([*prompt, *output, 0], np.int32), (batch, 1))  # The 0 is padding.
    return create_state(sampling, tokens, np.full(batch, tokens.shape[1] - 1), vocab, np.full(batch, len(prompt)))


@jax.jit
def adjusted(logits, sampling, state):
    return reference.adjust(logits, sampling, state, None, logits.shape[1])


@jax.jit
def kept(logits, sampling, state):
    return reference.survivors(adjusted(logits, sampling, state), sampling, ~state.done)


def draws(logits, count=64, *, limit=None, allowed=None, **settings):
    sampling = Sampling.create(count, seed=0, **settings)
    logits = np.tile(logits, (count, 1))
    return np.asarray(step(logits, sampling, state_after(sampling, logits.shape[1]), limit=limit, allowed=allowed)[0])


def test_matches_transformers_logits_processors():
    stored = np.load(Path(__file__).parent / "fixtures" / "sampling.npz")
    cases = json.loads(str(stored["cases"]))
    for case in cases:
        case["logit_bias"] = {int(token): bias for token, bias in case.get("logit_bias", {}).items()}
    sampling = Sampling.stack([Sampling.create(1, **case).with_default_eos(()) for case in cases])
    logits, tokens = stored["logits"], stored["tokens"]
    lengths = [np.full(len(cases), length) for length in (tokens.shape[1], stored["prompt_length"])]
    state = create_state(sampling, tokens, lengths[0], logits.shape[1], lengths[1])
    survivors = np.asarray(kept(logits, sampling, state))
    np.testing.assert_array_equal(survivors, stored["kept"])
    weights = np.exp(np.asarray(adjusted(logits, sampling, state)) / sampling.temperature[:, None]) * survivors
    np.testing.assert_allclose(weights / weights.sum(axis=1, keepdims=True), stored["probabilities"], rtol=1e-4)


def test_worked_example_and_its_tensorrt_form():
    sampling = Sampling.create(
        2,
        temperature=0.5,
        repetition_penalty=2,
        logit_bias={3: 0.4},
        presence_penalty=[0.5, 0.5 * 0.5],
        frequency_penalty=[0.25, 0.25 * 0.5],
        penalize_prompt=[False, True],
    )
    x = adjusted(np.array([[2, -1, 1, 0]] * 2, np.float32), sampling, state_after(sampling, 4, [0, 1], [0, 2]))
    np.testing.assert_allclose(np.asarray(x) / 0.5, [[0.5, -4, -0.5, 0.8], [1, -4.75, 0.25, 0.8]])


def test_presence_and_frequency_spare_the_prompt_and_no_penalty_reaches_padding():
    sampling = Sampling.create(2, frequency_penalty=[0.5, 0], presence_penalty=[0.25, 0], repetition_penalty=[1, 2])
    x = adjusted(np.ones((2, 8), np.float32), sampling, state_after(sampling, 8, [5, 5, 5], [7, 7]))
    np.testing.assert_array_equal(x, [[1, 1, 1, 1, 1, 1, 1, -0.25], [1, 1, 1, 1, 1, 0.5, 1, 0.5]])


def test_the_token_that_crosses_p_stays_and_so_do_ties():
    logits = np.log(np.array([[0.4, 0.2, 0.2, 0.1, 0.05, 0.05]] * 5, np.float32))
    sampling = Sampling.create(5, top_k=[2, 0, 0, 4, 0], top_p=[1, 0.39, 0.41, 0.85, 1], min_p=[0, 0, 0, 0, 1])
    assert np.sum(kept(logits, sampling, state_after(sampling, 6)), axis=1).tolist() == [3, 1, 3, 3, 1]


def test_noise_is_threefry_of_seed_step_and_id():
    key, ids = np.array([0x9E3779B9, 7], np.uint32), np.arange(64, dtype=np.uint32)
    steps = np.full(64, 3, np.uint32)
    bits = np.asarray(jax.extend.random.threefry_2x32(key, np.concatenate([steps, ids])))
    np.testing.assert_array_equal(np.concatenate(threefry(key[:1], key[1:], steps, ids)), bits)
    expected = -np.log(-np.log(((bits[:64] >> 9) + 0.5) / 2**23))
    np.testing.assert_allclose(jax.jit(gumbel)(key[:1], key[1:], steps, ids), expected, atol=1e-5)


@pytest.mark.parametrize("along", ["rows", "steps"])
def test_draws_pass_a_chi_squared_test(along):
    count, logits = 8000, np.linspace(2, -2, 12, dtype=np.float32)
    sampling = Sampling.create(count, temperature=0.8, top_k=9, top_p=0.95, seed=1 if along == "rows" else [1] * count)
    state = state_after(sampling, 12)
    state = state.replace(steps=np.arange(count, dtype=np.int32)) if along == "steps" else state
    observed = np.bincount(step(np.tile(logits, (count, 1)), sampling, state)[0], minlength=12)
    weights = np.exp(logits[:9].astype(float) / 0.8)
    weights = weights[: np.searchsorted(np.cumsum(weights), 0.95 * weights.sum()) + 1]
    assert not observed[len(weights) :].any()
    expected = count * weights / weights.sum()
    assert chi2.sf(np.sum((observed[: len(weights)] - expected) ** 2 / expected), len(weights) - 1) > 0.01


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_extreme_settings_give_the_best_token(dtype):
    logits = np.array([-6e4, 3, 6e4, 5e4, -np.inf, 0, 0, 0], dtype)
    for tiny in (1e-6, 1e-37, 1e-44, 1e-300):
        assert set(draws(logits, temperature=tiny)) == {2}
        assert set(draws(logits, temperature=1e5, top_p=tiny)) == {2}


def test_greedy_takes_the_lowest_id_among_equals():
    assert set(draws(np.array([0, 1, 5, 5, 1, 5, 0, 0], np.float32))) == {2}


def test_spare_rows_and_what_a_grammar_bars_are_never_drawn():
    logits = np.concatenate([np.zeros(32), np.full(8, 50)]).astype(np.float32)
    assert draws(logits, temperature=1, limit=32).max() < 32
    allowed = np.tile(np.array([1 << 31 | 1 << 4, 0b11], np.uint32), (64, 1))
    assert set(draws(logits, temperature=100, limit=33, allowed=allowed)) == {4, 31, 32}


def test_a_seeded_row_draws_the_same_in_any_slot():
    logits = np.random.default_rng(0).standard_normal(40).astype(np.float32)

    def tokens(seeds):
        sampling = Sampling.create(len(seeds), temperature=1, top_p=0.9, repetition_penalty=1.5, seed=seeds)
        state, drawn = state_after(sampling, 40), []
        for _ in range(12):
            token, _, state = step(np.tile(logits, (len(seeds), 1)), sampling, state)
            drawn.append(np.asarray(token))
        return np.stack(drawn, axis=1).tolist()

    seed = 2**32 + 1
    [alone], first, last = tokens([seed]), tokens([seed, None, 1]), tokens([None, None, seed])
    assert alone == first[0] == last[2]
    assert alone not in first[1:]


def test_an_end_token_waits_for_the_minimum_and_then_freezes_the_row():
    sampling = Sampling.create(2, eos_token_id=[6, 7], min_new_tokens=[0, 2])
    logits, state, drawn = np.tile(np.arange(8, dtype=np.float32), (2, 1)), state_after(sampling, 8, [5]), []
    for _ in range(4):
        token, logprob, state = step(logits, sampling, state)
        drawn.append(token.tolist())
    assert drawn == [[7, 5], [0, 5], [0, 7], [0, 0]]
    assert (logprob.tolist(), state.steps.tolist(), state.done.tolist()) == ([0, 0], [1, 3], [True, True])
    assert state.history.tolist() == [[0, 0, 0, 0, 0, 0x8000, 0, 1], [0, 0, 0, 0, 0, 0x8002, 0, 1]]
    resumed = state_after(sampling, 8, [5], [5, 5, 7])
    assert (resumed.history[1].tolist(), resumed.steps[1]) == (state.history[1].tolist(), 3)


def test_counts_saturate_below_the_prompt_bit():
    sampling = Sampling.create(1)
    state = state_after(sampling, 4, [1], [2] * 40_000 + [1] * 0x7FFE)
    for token in (1, 1, 2):
        state = jax.jit(SamplerState.advance)(state, np.array([token]), sampling)
    assert state.history.tolist() == [[0, 0xFFFF, 0x7FFF, 0]]


def test_put_sets_its_slots_and_no_others():
    old = state_after(Sampling.create(3), 4, [1])
    new = state_after(Sampling.create(3, logit_bias={3: 2.0}), 4, [], [2])
    state = jax.jit(SamplerState.put)(old, np.array([3, 1, -1]), new)
    assert state.history.tolist() == [[0, 0x8000, 0, 0], [0, 0, 1, 0], [0, 0x8000, 0, 0]]
    assert state.bias.tolist() == [[0, 0, 0, 0], [0, 0, 0, 2], [0, 0, 0, 0]]
    assert (state.biased.tolist(), state.steps.tolist()) == ([False, True, False], [0, 1, 0])


def test_new_settings_do_not_recompile():
    traces = []
    counted = jax.jit(lambda *arguments: traces.append(1) or sample(*arguments))
    for settings in ({}, {"top_k": 3, "seed": 2**63}, {"logit_bias": {1: 2, 3: 4}, "eos_token_id": [1, 2, 3]}):
        sampling = Sampling.create(1, **settings).with_default_eos([0])
        counted(np.zeros((1, 8), np.float32), sampling, state_after(sampling, 8))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (np.zeros((2, 9), np.float32), {}, r"\(2, 9\).*\(2, 8\)"),
        (np.zeros((2, 8), np.int32), {}, "int32"),
        (np.zeros((2, 8), np.float32), {"allowed": np.ones((2, 8), bool)}, "bit mask"),
        (np.zeros((2, 8), np.float32), {"limit": 0}, "limit is 0"),
    ],
)
def test_mismatched_arguments_raise(logits, options, message):
    sampling = Sampling.create(2)
    with pytest.raises(ValueError, match=message):
        sample(logits, sampling, state_after(sampling, 8), **options)
