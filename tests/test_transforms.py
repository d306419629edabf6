"""The pure layer inside a user's jit, grad and vmap."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from conftest import no_compiling
from small import DENSE, SPARSE

import jaxllm

TOKENS, LENGTHS = np.array([[5, 6, 7, 8, 9], [10, 11, 0, 0, 0], [0, 0, 0, 0, 0]], np.int32), np.array([5, 2, 0])
GEMMA = {"sandwich_norms": True, "qk_norm": True, "score_cap": 5.0, "logit_cap": 5.0, "windows": (2,)}
GPT2 = {"norm": "layer", "gated": False, "positions": "learned", "rope": None, "biases": ("qkv", "ffn", "norm")}
ULM = {"norm": "rms_clamped", "per_dim_query_scale": True, "positions": "sinusoidal", "tied_head": True}
ONE = dataclasses.replace(DENSE, layers=1)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
close = functools.partial(np.testing.assert_allclose, atol=1e-4)


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="module")
def params():
    return small.load(ONE).params


def rollout(params, seed, temperature=1.0):
    sampling = jaxllm.Sampling.create(3, temperature=temperature, top_k=20, seed=seed)
    return jaxllm.generate_tokens(params, TOKENS, LENGTHS, sampling, max_new_tokens=6)


def test_rollouts_with_traced_seeds_on_plain_and_packed_weights():
    model, jitted = small.load(ONE, backend="auto"), jax.jit(rollout)
    plain = jitted(model.params, jnp.array([1, 2, 3]), 0.9)
    jax.tree.map(close, plain, jitted(model.packed, jnp.array([1, 2, 3]), 0.9))
    assert plain.lengths.tolist() == [6, 6, 0]
    settings = {"max_new_tokens": 6, "temperature": 0.9, "top_k": 20, "seed": [1, 2], "logprobs": True}
    for row, result in enumerate(jaxllm.generate(model, [[5, 6, 7, 8, 9], [10, 11]], **settings)):
        assert result.tokens == plain.tokens[row].tolist()
        close(result.logprobs, plain.logprobs[row])
    seeds = jnp.array([4, 5, 6])
    with no_compiling():
        assert not np.array_equal(jitted(model.params, seeds, 1.1).tokens, plain.tokens)


@pytest.mark.parametrize(
    "config",
    [
        dataclasses.replace(SPARSE, layers=1),
        slow(DENSE),
        *(slow(dataclasses.replace(ONE, **family)) for family in (GEMMA, GPT2, ULM)),
    ],
    ids=["experts", "llama", "gemma", "gpt2", "ulm"],
)
def test_gradients_match_finite_differences(config):
    def loss(params):
        return jaxllm.token_logprobs(params, TOKENS, LENGTHS).sum()

    leaves, tree = jax.tree.flatten(jax.device_get(small.load(config).params))
    slopes = jax.tree.leaves(jax.device_get(jax.jit(jax.grad(loss))(tree.unflatten(leaves))))
    for index, slope in enumerate(slopes):
        steepness = np.linalg.norm(slope)
        assert np.isfinite(steepness)
        # Along the claimed gradient, and along a random direction, which shows a part that is missing.
        noise = np.random.default_rng(index).standard_normal(slope.shape, np.float32)
        for direction in slope / max(steepness, 1e-9), noise / np.linalg.norm(noise):
            moved = ([*leaves[:index], leaves[index] + h * direction, *leaves[index + 1 :]] for h in (4e-3, -4e-3))
            above, below = (float(loss(tree.unflatten(one))) for one in moved)
            assert (above - below) / 8e-3 == pytest.approx(np.vdot(slope, direction), rel=0.01, abs=2e-3)


def test_token_logprobs_and_their_gradient_are_those_of_the_logits(params):
    tokens = np.random.default_rng(0).integers(96, size=(3, 50), dtype=np.int32)  # More than one block.

    def from_logits(params):
        logprobs = jax.nn.log_softmax(jaxllm.forward(params, tokens)[:, :-1])
        return jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=2)[..., 0]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradient(function, params):
        values, pull = jax.vjp(function, params)
        return values, pull(jnp.cos(values))

    expected = with_gradient(from_logits, params)
    got = with_gradient(lambda params: jaxllm.token_logprobs(params, tokens), params)
    jax.tree.map(functools.partial(close, atol=1e-3), got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("config", [ONE, slow(dataclasses.replace(SPARSE, layers=1))], ids=["dense", "experts"])
def test_vmap_over_weights_tokens_and_seeds(config):
    def program(params, tokens, lengths, seed):
        return jaxllm.forward(params, tokens, lengths), jaxllm.token_logprobs(params, tokens), rollout(params, seed)

    cases = [(small.load(config, n).params, TOKENS + n, np.roll(LENGTHS, n), np.int32(n)) for n in range(2)]
    stack = functools.partial(jax.tree.map, lambda *parts: np.stack(parts))
    jax.tree.map(close, jax.jit(jax.vmap(program))(*stack(*cases)), stack(*(jax.jit(program)(*one) for one in cases)))


def test_token_logprobs_never_holds_the_full_logits():
    config = dataclasses.replace(ONE, vocab=128_256, heads=1, kv_heads=1)
    params, tokens = jax.eval_shape(lambda: jaxllm.random_params(config)), jax.ShapeDtypeStruct((32, 512), jnp.int32)
    for function in jaxllm.token_logprobs, jax.grad(lambda *inputs: jaxllm.token_logprobs(*inputs).sum()):
        memory = jax.jit(function).lower(params, tokens).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 32 * 512 * config.vocab * 4 / 16


@pytest.mark.parametrize(
    "config, options",
    [
        slow(dataclasses.replace(SPARSE, layers=1), {"dtype": "bfloat16", "kv_cache": "int8"}),
        slow(dataclasses.replace(ONE, **GPT2), {"dtype": "float16"}),
        slow(dataclasses.replace(ONE, **GEMMA | ULM), {"quantize": "int4", "dtype": "float32"}),
    ],
)
def test_x64_changes_nothing(config, options):
    @jax.jit
    def program(params, seed):
        return rollout(params, seed), jaxllm.token_logprobs(params, TOKENS, LENGTHS)

    params = small.load(config, **options).params
    expected = program(params, 7)
    with jax.enable_x64():
        got = program(params, 7)
        tokens = jaxllm.generate(small.load(config, **options), TOKENS[0].tolist(), max_new_tokens=6, top_k=20, seed=7)
    jax.tree.map(functools.partial(close, strict=True), got, expected)
    assert tokens.tokens == expected[0].tokens[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_replace_compiles_nothing_and_drops_prefixes(backend):
    model, other, prompt = small.load(ONE, backend=backend), small.load(ONE, 1, backend), list(range(20))
    jaxllm.generate(model, prompt, max_new_tokens=8)
    expected = jaxllm.generate(other, prompt, max_new_tokens=8)
    trained = jax.device_put(other.params, jax.devices()[0])  # Committed, as a training step's results may be.
    with no_compiling():
        got = jaxllm.generate(model.replace(params=trained), prompt, max_new_tokens=8)
    assert (got.tokens, got.cached_tokens) == (expected.tokens, 0)
    assert jaxllm.generate(model, prompt, max_new_tokens=8).cached_tokens == 19


def test_params_may_first_be_used_inside_a_trace_or_a_mesh():
    model = small.load(ONE, backend="auto")
    with jax.set_mesh(small.mesh(2, 4, kind=jax.sharding.AxisType.Explicit)):
        jax.eval_shape(lambda: model.params)
    assert all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(model.params))


@pytest.mark.parametrize("lengths", [[1, 2], [1.5, 2, 3], [[1], [2], [3]]])
def test_lengths_that_do_not_fit_are_refused(params, lengths):
    with pytest.raises(ValueError, match="lengths must be one integer or 3"):
        jaxllm.forward(params, TOKENS, lengths)


def test_a_traced_target_out_of_range_gives_nan(params):
    tokens = np.array([[5, 6, -1], [5, 6, 96], [5, 6, 95]], np.int32)
    logprobs = jax.jit(jaxllm.token_logprobs)(params, tokens)
    assert np.isnan(logprobs).tolist() == [[False, True], [False, True], [False, False]]


@pytest.mark.slow
def test_a_minimum_length_without_end_tokens_raises_or_if_traced_gives_nan():
    sampling, logits = jaxllm.Sampling.create(3, min_new_tokens=[0, 2, 0]), np.zeros((3, 96), np.float32)
    state = jaxllm.SamplerState.create(sampling, TOKENS, LENGTHS.astype(np.int32), 96)
    with pytest.raises(ValueError, match="min_new_tokens needs end tokens"):
        jaxllm.sample(logits, sampling, state)
    _, logprobs, _ = jax.jit(jaxllm.sample)(logits, sampling, state)
    close(logprobs, [-np.log(96), np.nan, -np.log(96)])
