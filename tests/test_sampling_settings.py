import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.sampling import Sampling, row_seeds


def test_a_setting_is_absent_one_value_or_one_per_row():
    sampling = Sampling.create(3, top_k=np.int64(4), min_p=np.array([0, 0.5, 1]), repetition_penalty=[2, None, 3])
    assert sampling.top_p.tolist() == [1, 1, 1]
    assert sampling.top_k.tolist() == [4, 4, 4]
    assert sampling.min_p.tolist() == [0, 0.5, 1]
    assert sampling.repetition_penalty.tolist() == [2, 1, 3]
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(sampling))


def test_rows_are_greedy_until_given_a_temperature_or_a_cut():
    sampling = Sampling.create(4, temperature=[None, None, 0, 0.5], top_p=[None, 0.9, 0.9, None], presence_penalty=1)
    assert sampling.temperature.tolist() == [0, 1, 0, 0.5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": [1, -0.5]}, "temperature is -0.5 in row 1, but must be a number in [0, inf)"),
        ({"temperature": float("nan")}, "temperature is nan in row 0"),
        ({"temperature": 1e39}, "temperature is 1e+39"),
        ({"temperature": "hot"}, "temperature is 'hot'"),
        ({"temperature": True}, "temperature is True"),
        ({"temperature": [1, 1, 1]}, "temperature has 3 values for a batch of 2"),
        ({"temperature": []}, "temperature has 0 values"),
        ({"temperature": np.ones((2, 2))}, "temperature is [1.0, 1.0] in row 0"),
        ({"top_p": 0}, "top_p is 0 in row 0, but must be a number in (0, 1]"),
        ({"top_p": jnp.array([1, 1.5])}, "top_p is 1.5 in row 1"),
        ({"min_p": 1.01}, "min_p is 1.01 in row 0, but must be a number in [0, 1]"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": 2.5}, "top_k is 2.5 in row 0, but must be an integer"),
        ({"top_k": 2**31}, "top_k is 2147483648"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0 in row 0, but must be a number in (0, inf)"),
        ({"presence_penalty": float("inf")}, "presence_penalty is inf"),
        ({"frequency_penalty": float("nan")}, "frequency_penalty is nan"),
        ({"min_new_tokens": -1}, "min_new_tokens is -1"),
        ({"penalize_prompt": "no"}, "penalize_prompt is 'no' in row 0, but must be True or False"),
        ({"seed": [1, 2**64]}, "seed is 18446744073709551616 in row 1, but must be an integer in [0, 2**64)"),
        ({"seed": -1}, "seed is -1"),
        ({"seed": [1, 2, 3]}, "seed has 3 values"),
        ({"logit_bias": [{}, {10: 1}]}, "an id in logit_bias is 10 in row 1, but must be an integer in [0, 10)"),
        ({"logit_bias": {-1: 1}}, "an id in logit_bias is -1"),
        ({"logit_bias": {"3": 1}}, "an id in logit_bias is '3'"),
        ({"logit_bias": {3: float("inf")}}, "logit_bias[3] is inf"),
        ({"logit_bias": [(3, 1.0)]}, "logit_bias is a tuple in row 0, but must be a dict"),
        ({"eos_token_id": [2, 10]}, "eos_token_id is 10, but must be an integer in [0, 10)"),
        ({"eos_token_id": -1}, "eos_token_id is -1"),
    ],
)
def test_a_bad_setting_is_named_with_its_value_row_and_limits(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Sampling.create(2, vocab=10, **settings)


def test_seeds():
    seed = 2**63 + 2**32 + 1
    seeds = row_seeds(seed, 4)
    assert seeds[0] == seed
    assert len({*seeds, *row_seeds(seed + 1, 4)}) == 8
    assert seeds[:2] == row_seeds(seed, 2)
    np.testing.assert_array_equal(Sampling.create(4, seed=seed).seed, [[s % 2**32, s >> 32] for s in seeds])
    assert row_seeds([7, 7], 2) == [7, 7]
    mixed = row_seeds([None, 7, None], 3)
    assert mixed[1] == 7
    assert len({*mixed, *row_seeds(None, 2), *row_seeds(None, 2)}) == 7


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "traced"])
def test_a_key_of_either_style_is_one_seed(generator, make_key, transform):
    def seeds(batch, seed):
        return transform(lambda seed: Sampling.create(batch, temperature=1, seed=seed).seed)(seed).tolist()

    with jax.default_prng_impl(generator):
        for batch in 1, 2, 4:
            assert seeds(batch, make_key(7)) == Sampling.create(batch, seed=7).seed.tolist()
        assert seeds(2, jnp.stack([make_key(7), make_key(8)])) == [[7, 0], [8, 0]]
        assert seeds(2, [make_key(7), 8]) == [[7, 0], [8, 0]]
        assert seeds(2, np.array([7, 8], np.int32)) == [[7, 0], [8, 0]]
        assert seeds(3, np.array([7, 8, 9], np.uint32)) == [[7, 0], [8, 0], [9, 0]]
        with pytest.raises(ValueError, match="seed has 3 values for a batch of 2"):
            seeds(2, jax.random.split(make_key(7), 3))


def test_generate_takes_an_old_style_key_as_one_seed(tiny):
    def seeds(seed):
        return [one.seed for one in jaxllm.generate(tiny, [[5], [6]], temperature=1.0, max_new_tokens=0, seed=seed)]

    key = jax.random.PRNGKey(7)
    assert seeds(key) == seeds(np.asarray(key)) == seeds(7) and seeds(7)[0] == 7
    keys = jax.random.split(key)
    assert seeds(keys) == seeds(list(keys)) == [high << 32 | low for high, low in keys.tolist()]


@pytest.mark.parametrize(
    "settings", [{"temperature": 1.0}, {"top_k": 5}, {"temperature": [0, 1], "seed": [3, None]}], ids=str
)
def test_sampling_without_a_seed_is_refused_where_it_would_repeat(settings):
    def seed(*_):
        return Sampling.create(2, **settings).seed[1, 0]

    for staged in jax.jit(seed), lambda: jax.lax.map(seed, np.arange(2)):
        with pytest.raises(ValueError, match="has no seed"):
            staged()
    eager = jax.grad(lambda x: x * seed())  # It runs anew at each call.
    assert eager(1.0) != eager(1.0)


def test_only_rows_that_are_known_to_be_greedy_need_no_seed_under_jit():
    for settings in {}, {"temperature": 0, "top_k": 5}, {"temperature": [0, 1], "seed": [None, 3]}:
        assert jax.jit(lambda: Sampling.create(2, **settings))().temperature[0] == 0  # noqa: B023
    with pytest.raises(ValueError, match="has no seed"):
        jax.jit(lambda temperature: Sampling.create(2, temperature=temperature))(0.0)


def test_tracers_give_what_values_give():
    def create(number, integer, integers):
        return (
            Sampling.create(3, temperature=number, top_k=integers, seed=integer, logit_bias={2: number}),
            Sampling.create(3, top_p=[number, None, 1], seed=integers, eos_token_id=integers),
            Sampling.create(3, seed=[integer, 2**50, 3], penalize_prompt=integers > 2, eos_token_id=integer),
        )

    arguments = 0.5, 9, np.array([1, 2, 3], np.int32)
    traced, concrete = jax.jit(create)(*arguments), create(*arguments)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), traced, concrete)
    with pytest.raises(ValueError, match="top_k has 3 values for a batch of 2"):
        jax.jit(lambda k: Sampling.create(2, top_k=k))(arguments[2])
    with pytest.raises(ValueError, match=r"top_k is .* must be an integer"):
        jax.jit(lambda k: Sampling.create(2, top_k=k))(0.5)


def test_stack_pads_the_lists():
    rows = [
        Sampling.create(1, logit_bias={4: 1.5}, seed=1).with_default_eos([2]),
        Sampling.create(1, logit_bias=dict.fromkeys(range(513), 1), eos_token_id=range(17), seed=2),
    ]
    sampling = Sampling.stack(rows).with_default_eos([9])
    assert sampling.bias_ids.tolist() == [[4] + [-1] * 1023, [*range(513)] + [-1] * 511]
    assert sampling.bias_values[:, 0].tolist() == [1.5, 1]
    assert sampling.eos_ids.tolist() == [[2] + [-1] * 31, [*range(17)] + [-1] * 15]
    assert sampling.seed.tolist() == [[1, 0], [2, 0]]
    with pytest.raises(ValueError, match="with_default_eos"):
        Sampling.stack([rows[0], Sampling.create(1)])
