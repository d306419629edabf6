import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
