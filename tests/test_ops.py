"""Each CPU kernel against its op's reference: inside XLA, and between guard pages with its work cut for 64 threads."""

import functools

import guarded
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import Config, KVCache, Rope, SamplerState, Sampling, random_params, sample
from jaxllm.backend import Backend, Choice
from jaxllm.model.packing import pack_linear, unpack_linear
from jaxllm.ops.attend import attend
from jaxllm.ops.cpu.pages import HugePages
from jaxllm.ops.linear import embed, linear, projections
from jaxllm.weights.nodes import Heads, Linear, Norm
from jaxllm.weights.quantize import quantize
from jaxllm.weights.quantized import Quantized, cut_planes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
NUMBA = Backend(*[Choice("numba")] * 3)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def both_ways(monkeypatch):
    def run(function):
        yield jax.jit(function)()
        with monkeypatch.context() as patch:
            guarded.guard_kernels(patch, threads=64)
            yield function()

    return run


def matrix(rng, form, shape):
    values = rng.standard_normal(shape, np.float32) / np.float32(shape[-1]) ** 0.5
    if isinstance(form, str):
        return values.astype(jnp.dtype(form))
    if isinstance(form, int):
        return quantize(values, form)
    bits, block, group, mins = form

    def factors(size, dtype, low, high):
        return rng.uniform(low, high, (*shape[:-1], shape[-1] // size)).astype(dtype)

    size = 1 / (2**bits * (32 if group else 1) * shape[-1] ** 0.5)
    return Quantized(
        cut_planes(rng.integers(0, 2**bits, shape, np.uint8), bits),
        factors(block, np.float16, size, 2 * size),
        factors(group, np.int8, -64, 64) if group else None,
        factors(block, np.float16, -size, size) if mins else None,
        factors(group, np.int8, 0, 64) if mins and group else None,
        bits=bits,
        zero=0 if mins else 2 ** (bits - 1),
    )


# A form is a float type, a number of bits, or (bits, block, group, mins). The last number is the tolerance.
FORMS = [
    ("float32", "float32", 37, 2e-5),
    ("bfloat16", "bfloat16", 37, 4e-3),
    ("float16", "float16", 37, 4e-3),
    (8, "float16", 70, 4e-2),
    (4, "float16", 70, 4e-2),
    ((5, 32, None, True), "float16", 96, 4e-2),
    ((4, 256, 32, True), "float16", 512, 4e-2),
    ((6, 256, 16, False), "float16", 512, 4e-2),
    ((6, 256, 16, False), "float32", 256, 2e-5),
    ((5, 256, 32, True), "float32", 256, 2e-5),
]


@pytest.mark.parametrize(("form", "dtype", "inputs", "tolerance"), FORMS, ids=str)
def test_linear_in_every_form(rng, both_ways, form, dtype, inputs, tolerance):
    weights = Linear(tuple(matrix(rng, form, (outputs, inputs)) for outputs in (45, 7, 33)), dtype=dtype)
    packed, x = pack_linear(weights, NUMBA, HugePages()), rng.standard_normal((15, inputs), np.float32)
    expected = np.concatenate(jax.jit(projections)(x, weights), axis=1)
    lives = np.arange(15) < np.array([15, 1, 10, 11])[:, None]  # Every size of a last block.
    for results in both_ways(lambda: [jnp.concatenate(projections(x, packed, live=live), axis=1) for live in lives]):
        for result, live in zip(np.asarray(results), lives, strict=True):
            np.testing.assert_allclose(result[live], expected[live], atol=tolerance)
            np.testing.assert_array_equal(result[0], results[0][0])
    jax.tree.map(np.testing.assert_array_equal, unpack_linear(packed), weights)
    ids = np.array([[0, 44], [33, 33]], np.int32)
    np.testing.assert_array_equal(jax.jit(embed)(packed, ids), jax.jit(embed)(weights, ids))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "forms", "activation", "kind", "experts"),
    [
        (1, 1, 1, ["float32"], None, "rms", ()),
        (5, 50, 65, ["float32"] * 2, "silu", "rms", ()),
        (5, 64, 31, ["float32"] * 2, "gelu_tanh", "rms_clamped", ()),
        (5, 33, 64, ["float32"], "gelu", "layer", ()),
        (5, 40, 20, ["float32", 8], "silu", "rms", ()),
        (90, 3000, 40, ["float32"], None, "rms", ()),
        (23, 20, 35, ["float32"] * 2, "silu", "rms", (5,)),
    ],
)
def test_linear_fuses_norm_bias_gate_residual_and_experts(
    rng, both_ways, rows, inputs, outputs, forms, activation, kind, experts
):
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    biases = None if experts else tuple(normal(outputs) for _ in forms)
    weights = Linear(tuple(matrix(rng, form, (*experts, outputs, inputs)) for form in forms), biases, activation)
    norm = Norm(normal(inputs), normal(inputs) if kind == "layer" else None, kind, epsilon=0.5, offset=1)
    x, live = normal((rows, inputs)) * np.float32(np.geomspace(0.1, 10, rows))[:, None], np.arange(rows) != 2
    chosen = rng.integers(1, 5, rows, np.int32) if experts else None
    op = functools.partial(linear, x, norm=norm, residual=normal((rows, outputs)), live=live, experts=chosen)
    packed, expected = pack_linear(weights, NUMBA, HugePages()), np.asarray(jax.jit(op)(weights))
    for result in both_ways(lambda: op(packed)):
        np.testing.assert_allclose(np.asarray(result)[live], expected[live], atol=3e-5, rtol=3e-5)
    jax.tree.map(np.testing.assert_array_equal, unpack_linear(packed), weights)


def one_layer(heads, kv_heads, dim):
    return random_params(Config(8, 8, 8, 1, heads, kv_heads, dim, 1024)).replace(backend=NUMBA)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "shape", "options"),
    [
        ("float32", 2e-5, (6, 2, 10), {"rope": Rope.plain(10)}),
        ("float32", 2e-5, (3, 3, 80), {"rope": Rope.plain(72), "window": 37, "cap": 1.5}),
        ("float32", 2e-5, (11, 1, 32), {"normed": True, "prefix": 290}),
        ("bfloat16", 3e-2, (6, 2, 64), {"rope": Rope.plain(64)}),
        ("float16", 4e-3, (4, 2, 6), {}),
        ("int8", 2e-3, (6, 2, 40), {"window": 200}),
    ],
    ids=str,
)
def test_attend_prefills_ragged_rows_into_slots_and_then_steps_through_a_table(
    rng, both_ways, dtype, tolerance, shape, options
):
    (heads, kv_heads, dim), options = shape, dict(options)
    prefixes = jnp.full(3, options.pop("prefix", 0), jnp.int32)
    norm = Norm(rng.standard_normal(dim, np.float32), offset=1) if options.pop("normed", False) else None
    layer = Heads(norm, norm, norm and rng.standard_normal(dim, np.float32), dim, dim**-0.5, **options)
    calls = [(300, [300, 0, 31], [2, 3, 0], None), (1, [1, 1, 1], None, [2, 0, 2]), (3, [3, 2, 0], None, [2, 0, 1])]
    inputs = [
        [rng.standard_normal((3, call[0], n * dim), np.float32) for n in (heads, kv_heads, kv_heads)] for call in calls
    ]
    empty = KVCache.create(one_layer(*shape), 3, 310, dtype)

    def run(backend):
        cache, results = empty, []
        for qkv, (time, counts, slots, parents) in zip(inputs, calls, strict=True):
            cache = cache.reorder(parents) if parents else cache
            span, cache = cache.reserve(jnp.array(counts, jnp.int32), time, slots and jnp.array(slots, jnp.int32))
            mixed, stores = attend(qkv, layer, span.replace(prefixes=prefixes), cache.layers[0], backend)
            cache = cache.replace(layers=(stores,))
            results += [jnp.where(span.live[..., None], mixed, 0), *(s.read(span).astype(jnp.float32) for s in stores)]
        return results

    expected = jax.jit(lambda: run(Backend()))()
    for results in both_ways(lambda: run(NUMBA)):
        for result, reference in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, reference, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("vocab", [8, 2049])
def test_sample_stays_within_its_buffers(rng, both_ways, vocab):
    cuts = {"top_k": [0, 5, 0, 9000], "top_p": [1, 0.9, 0.7, 1], "temperature": [0, 1, 2, 1]}
    sampling = Sampling.create(
        4, **cuts, repetition_penalty=2, logit_bias={7: 1}, eos_token_id=3, min_new_tokens=1, seed=1
    )
    state = jax.jit(SamplerState.create, static_argnums=3)(
        sampling, np.full((4, 1), vocab - 1), np.ones(4, np.int32), vocab
    )
    allowed = rng.integers(1, 2**32, (4, -(-vocab // 32)), np.uint32)
    op = functools.partial(sample, rng.standard_normal((4, vocab), np.float32), sampling, state, allowed=allowed)
    token, logprob, _ = jax.jit(op)()
    for drawn in both_ways(lambda: op(backend=NUMBA)):
        np.testing.assert_array_equal(drawn[0], token)
        np.testing.assert_allclose(drawn[1], logprob, atol=1e-5)


def test_one_row_with_three_key_heads_gives_64_threads_work(rng, monkeypatch):
    guarded.guard_kernels(monkeypatch, threads=64)
    weights = pack_linear(Linear((matrix(rng, "float32", (4096, 64)),)), NUMBA, HugePages())
    linear(np.ones((1, 64), np.float32), weights)
    assert guarded.task_counts[-1] == 128
    cache = KVCache.create(one_layer(9, 3, 64), 1, 8192).replace(lengths=jnp.array([8000], jnp.int32))
    qkv, (span, cache) = (
        [np.ones((1, 1, n * 64), np.float32) for n in (9, 3, 3)],
        cache.reserve(jnp.ones(1, jnp.int32), 1),
    )
    attend(qkv, Heads(None, None, None, 64, 1.0), span, cache.layers[0], NUMBA)
    assert max(guarded.task_counts) >= 96
