"""A mesh of CPU devices gives what one device gives."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np
import pytest
import small
from conftest import no_compiling
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from small import DENSE, SPARSE, mesh

import jaxllm
from jaxllm.formats import open_checkpoint
from jaxllm.formats.checkpoint import Lazy
from jaxllm.model.params import named

ROOT = Path(__file__).parents[1]
FAMILIES = [ROOT / "tests/fixtures/families" / name for name in ("gemma2", "gpt2", "phi3", "qwen3", "qwen3-moe")]
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
SETTINGS = {"max_new_tokens": 10, "temperature": [0, 0.9, 1.2], "top_k": 20, "seed": 3, "repetition_penalty": 1.2}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_same(sharded, single, prompts=PROMPTS, **settings):
    results = [jaxllm.generate(model, prompts, logprobs=True, **(settings or SETTINGS)) for model in (sharded, single)]
    for got, expected in zip(*results, strict=True):
        assert got.tokens == expected.tokens
        np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=2e-3 if single.backend.kv_cache else 1e-4)
    return results[0]


@pytest.fixture(scope="module")
def single():
    return small.load()


@pytest.mark.parametrize("shape", [slow((8, 1)), (2, 4), slow((4, 2)), slow((1, 8))], ids=str)
def test_tokens(single, shape):
    assert_same(small.load(mesh=mesh(*shape)), single)


@pytest.mark.slow
@pytest.mark.parametrize("heads, kv_heads, devices", [(8, 2, 4), (6, 3, 2)])
def test_heads_that_do_not_divide(heads, kv_heads, devices):
    config = dataclasses.replace(DENSE, heads=heads, kv_heads=kv_heads, layers=1)
    assert_same(small.load(config, mesh=mesh(1, devices)), small.load(config))


@pytest.mark.slow
@pytest.mark.parametrize("folder", [*FAMILIES, ROOT / "checkpoints/tiny-ulm"], ids=lambda folder: folder.name)
def test_each_kind_of_tensor_can_be_split(folder):
    """With sizes that divide, since the stored ones would leave most tensors replicated."""
    config = open_checkpoint(folder).config
    experts = config.experts and dataclasses.replace(config.experts, hidden=16)
    sizes = {"vocab": 96, "hidden": 64, "heads": 4, "kv_heads": 2, "experts": experts}
    config = dataclasses.replace(config, **sizes, dtype="float32", eos_ids=(), token_limit=None)
    sharded, tokens = small.load(config, mesh=mesh(2, 2)), np.arange(1, 21).reshape(2, 10)
    result = jaxllm.generate(sharded, tokens.tolist(), max_new_tokens=6, logprobs=True)
    whole = np.concatenate([tokens, [row.tokens for row in result]], axis=1)
    logits = np.asarray(jaxllm.forward(small.load(config).params, whole, prefix_lengths=10 * config.prefix_lm))[:, 9:-1]
    np.testing.assert_array_equal(logits.argmax(-1), whole[:, 10:])
    expected = logits.max(-1) - np.log(np.exp(logits).sum(-1))
    np.testing.assert_allclose([row.logprobs for row in result], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config, options",
    [
        (DENSE, {"quantize": "int4", "kv_cache": "int8"}),
        (SPARSE, {"quantize": "int8"}),
        (dataclasses.replace(SPARSE, experts=dataclasses.replace(SPARSE.experts, hidden=40)), {"quantize": "int4"}),
    ],
    ids=["dense", "experts", "padded experts"],
)
def test_quantised(config, options):
    config, options = dataclasses.replace(config, layers=1), options | {"dtype": "float32"}
    sharded, single = small.load(config, mesh=mesh(2, 4), **options), small.load(config, **options)
    jax.tree.map(np.testing.assert_array_equal, named(sharded.params), named(single.params))
    assert_same(sharded, single)


@pytest.mark.slow
def test_beams_drafts_and_scores():
    sharded, single = small.load(mesh=mesh(2, 4), kv_cache="int8"), small.load(kv_cache="int8")
    assert_same(sharded, single, PROMPTS[:1], num_beams=3, num_return_sequences=3, max_new_tokens=6)
    plain = jaxllm.generate(single, PROMPTS, **SETTINGS)
    for draft in "ngram", sharded:
        assert [row.tokens for row in jaxllm.generate(sharded, PROMPTS, draft=draft, **SETTINGS)] == [
            row.tokens for row in plain
        ]
    np.testing.assert_allclose(*(jaxllm.score(model, PROMPTS[0]).logprobs for model in (sharded, single)), atol=2e-3)


@pytest.mark.slow
def test_growth_and_prefix_copies_keep_their_shardings():
    sharded, single = small.load(mesh=mesh(2, 4)), small.load()
    sharded.engine.tuning = dataclasses.replace(sharded.engine.tuning, first_pool_pages=4)
    shared = list(range(50))
    assert_same(sharded, single, [shared], max_new_tokens=4)
    before = jax.tree.map(lambda x: (x.sharding, len(x)), sharded.engine.runner.pool.layers)
    assert before[0].keys.data == (NamedSharding(mesh(2, 4), PartitionSpec("data", "model")), 2 * 4)
    prompts = [[*shared, 1], [*shared, 2], [*shared, 3], shared * 6]
    results = assert_same(sharded, single, prompts, max_new_tokens=4)
    assert sorted(row.cached_tokens for row in results) == [0, 50, 50, 50]  # The second shard had yet to compute it.
    for array in jax.tree.leaves(sharded.engine.runner.pool.layers):
        assert (array.sharding, len(array)) == (before[0].keys.data[0], 2 * 8)
    jaxllm.generate(sharded, prompts[::-1], max_new_tokens=2)
    with no_compiling():
        jaxllm.generate(sharded, prompts[::-1], max_new_tokens=20, temperature=0.5)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_device_reads_only_its_slice(quantize):
    stored, reads = small.checkpoint(), {}

    def read(name):
        def fetch(index):
            reads.setdefault(name, []).append(tensor[index].shape)
            return tensor[index]

        tensor = stored.read(name)
        return Lazy(tensor.shape, tensor.dtype, fetch)

    jaxllm.load(dataclasses.replace(stored, read=read), mesh=mesh(2, 4), backend="xla", quantize=quantize)
    expected = {"q": (64, 64), "k": (32, 64), "out": (64, 64), "up": (64, 64), "down": (64, 64)}
    assert {name: reads[f"layers.1.{name}"] for name in expected} == {n: [shape] * 4 for n, shape in expected.items()}
    assert reads["head"] == reads["embedding"] == [(24, 64)] * 4


def test_orbax_opens_on_another_mesh(single, tmp_path):
    jaxllm.save(small.load(mesh=mesh(2, 4)), tmp_path / "saved")
    for other in mesh(1, 8), None:
        tensors = named(jaxllm.load(tmp_path / "saved", mesh=other, backend="xla").params)
        jax.tree.map(np.testing.assert_array_equal, tensors, named(single.params))
        assert tensors["head"].addressable_shards[0].data.shape == (12 if other else 96, 64)


def test_the_engine_ignores_the_active_mesh(single):
    explicit = mesh(2, 4, kind=AxisType.Explicit)
    with jax.set_mesh(explicit):
        sharded = small.load(mesh=explicit)
        assert_same(sharded, single)
        with no_compiling():
            assert_same(sharded.replace(params=sharded.params), single)


@pytest.mark.parametrize("kind", [slow(AxisType.Explicit), slow(AxisType.Auto)], ids=str)
def test_the_pure_layer_under_an_active_mesh(kind):
    def program(params, tokens, lengths):
        loss, gradient = jax.value_and_grad(lambda p: jaxllm.token_logprobs(p, tokens, lengths).sum())(params)
        params = jax.tree.map(lambda weight, slope: weight + 1e-3 * slope, params, gradient)
        sampling = jaxllm.Sampling.create(2, temperature=1.0, seed=1)
        rollout = jaxllm.generate_tokens(params, tokens, lengths, sampling, max_new_tokens=3)
        logits, cache = jaxllm.prefill(params, tokens, lengths, jaxllm.KVCache.create(params, 2, 8))
        state = jaxllm.SamplerState.create(sampling, np.ones((2, 1), np.int32), [1, 1], config.vocab)
        logits, _ = jaxllm.decode(params, jaxllm.sample(logits, sampling, state)[0], cache.trim(1).grow(16))
        return loss, rollout, logits, jaxllm.forward(params, tokens)

    config = dataclasses.replace(SPARSE if kind == AxisType.Auto else DENSE, layers=1)
    tokens, lengths = jaxllm.pad(PROMPTS[:2])
    expected = jax.jit(program)(small.load(config).params, tokens, lengths)
    with jax.set_mesh(devices := mesh(2, 4, kind=kind)):
        rows = jax.device_put((tokens, lengths), NamedSharding(devices, PartitionSpec("data")))
        got = jax.jit(program)(small.load(config, mesh=devices).params, *rows)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, expected)
