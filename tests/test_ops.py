"""Each CPU kernel against its op's reference: inside XLA, and between guard pages with its work cut for 64 threads."""

import dataclasses
import functools

import guarded
import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest

from jaxllm import Rope, SamplerState, Sampling, sample
from jaxllm.backend import Backend, Choice
from jaxllm.cache.batch import FULL, Batch
from jaxllm.cache.state import KVPages, Paged, PageFormat
from jaxllm.cache.store import Store
from jaxllm.config import PAGE, SPARE_PAGE, Attention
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


@pytest.mark.parametrize(("kind", "outputs", "gated"), [("rms", 1, False), ("rms", 65, True), ("layer", 50, False)])
def test_linear_norms_its_result_before_the_residual(rng, both_ways, kind, outputs, gated):
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    matrices = tuple(matrix(rng, "float32", (outputs, 37)) for _ in range(1 + gated))
    weights = Linear(matrices, tuple(normal(outputs) for _ in matrices), "silu" if gated else None)
    out_norm = Norm(normal(outputs), normal(outputs) if kind == "layer" else None, kind, epsilon=0.5, offset=1)
    x, residual, live = normal((13, 37)), normal((13, outputs)), np.arange(13) != 2

    y, *up = (np.float64(x) @ one.T + bias for one, bias in zip(matrices, weights.biases, strict=True))
    y = plain.ACTIVATIONS["silu"](y) * up[0] if gated else y
    expected = residual + plain.norm(y, **vars(out_norm))
    op = functools.partial(linear, x, out_norm=out_norm, residual=residual, live=live)
    packed = pack_linear(weights, NUMBA, HugePages())
    for result in jax.jit(op)(weights), *both_ways(lambda: op(packed)):
        np.testing.assert_allclose(np.asarray(result)[live], expected[live], atol=3e-5)


def mixer_of(heads, kv_heads, dim, value_dim=None, **options):
    return Attention(heads, kv_heads, dim, value_dim or dim, dim**-0.5, **options)


class Traffic:
    """Four sequences that come in three ragged steps, on scattered pages that others have used before."""

    STEPS = (290, 0, 31, 1), (1, 1, 40, 1), (3, 70, 1, 0)
    TOKENS, COLUMNS = 330, 5

    def __init__(self, rng, mixer, prefix=0):
        normal = functools.partial(rng.standard_normal, dtype=np.float32)
        self.mixer, self.prefixes = mixer, np.int32([prefix, 0, 0, 0])
        dim = mixer.head_dim
        norms = [Norm(normal(dim) / 4, normal(dim) / 4, "layer", offset=1) if mixer.qk_norm else None for _ in "qk"]
        self.heads = Heads(
            *norms,
            query_scale=normal(dim) if mixer.per_dim_query_scale else None,
            sinks=3 * normal(mixer.heads) if mixer.sinks else None,
        )
        shapes = (mixer.heads, dim), (mixer.kv_heads, dim), (mixer.kv_heads, mixer.value_dim)
        self.sequences = [[normal((length, *shape)) for shape in shapes] for length in np.sum(self.STEPS, axis=0)]
        self.table = 1 + rng.permutation(4 * self.COLUMNS).astype(np.int32).reshape(4, self.COLUMNS)

    def prepared(self, x, norm):
        return plain.rotate(plain.norm(x, **vars(norm)) if norm else np.float64(x), self.mixer.rope)

    def expected(self):
        heads, results = self.heads, []
        gains = 1 if heads.query_scale is None else np.log1p(np.exp(heads.query_scale))
        for (q, k, v), prefix in zip(self.sequences, self.prefixes, strict=True):
            q, k = self.prepared(q, heads.q_norm) * gains, self.prepared(k, heads.k_norm)
            results.append(plain.attention(q, k, v, self.mixer, heads.sinks, prefix))
        return np.concatenate(results)

    def used_pages(self, dtype, layout):
        """Every key is NaN, and every value is large."""
        state = Paged(self.mixer.kv_heads, self.mixer.head_dim, self.mixer.value_dim, None)

        def filled(numbers):
            def allocate(shape, stored):
                return np.full(shape, numbers[stored], stored)

            return PageFormat(dtype, layout).create(state, self.table.size + 1, allocate)

        nans = filled({"float32": np.nan, "uint16": 0x7FFF, "int8": 100, "uint32": 0x7FC07FC0})
        large = filled({"float32": 1e4, "uint16": 0x7000, "int8": 100, "uint32": 0x42004200})
        return KVPages(nans.keys, large.values)

    def steps(self):
        """Each step's projections and batch. Padding is NaN."""
        past = np.zeros(4, np.int32)
        for counts in map(np.int32, self.STEPS):
            qkv = []
            for part in zip(*self.sequences, strict=True):
                new = np.concatenate([x[at : at + count] for x, at, count in zip(part, past, counts, strict=True)])
                padding = (0, self.TOKENS - len(new)), (0, 0)
                qkv.append(np.pad(new.reshape(len(new), -1), padding, constant_values=np.nan))
            first_seen = past + 1 - (self.mixer.window or 10**6)
            table = np.where(np.arange(self.COLUMNS) < first_seen[:, None] // PAGE, SPARE_PAGE, self.table)
            tables = {self.mixer.window or FULL: table}
            yield qkv, ragged(np.zeros(self.TOKENS, np.int32), counts, past, self.prefixes, tables)
            past = past + counts

    def run(self, op, backend, dtype, layout, shared=False):
        """Each sequence's results in turn, and the pages. With `shared`, the results are those of a second layer."""
        pages, results = self.used_pages(dtype, layout), [[] for _ in self.sequences]
        for qkv, batch in self.steps():
            mixed, pages = op(qkv, self.heads, self.mixer, batch, pages, "float32", backend)
            if shared:
                reader = dataclasses.replace(self.mixer, kv_layer=0)
                mixed, after = op(qkv[:1], self.heads.replace(k_norm=None), reader, batch, pages, "float32", backend)
                jax.tree.map(np.testing.assert_array_equal, after, pages)
            runs = np.split(np.asarray(mixed), np.cumsum(np.asarray(batch.query_lengths)))
            for result, run in zip(results, runs[:-1], strict=True):
                result.append(run)
        return np.concatenate([run for result in results for run in result]), pages


@jax.jit
def ragged(tokens, counts, past_lengths, prefix_lengths, tables):
    return Batch.ragged(tokens, counts, past_lengths=past_lengths, prefix_lengths=prefix_lengths, page_tables=tables)


jitted_attend = jax.jit(attend, static_argnums=(2, 5, 6))


@pytest.fixture
def three_ways(monkeypatch):
    """On XLA, on the kernel, and on the kernel between guard pages."""

    def run(traffic, dtype, shared=False):
        yield traffic.run(jitted_attend, Backend(), dtype, "tokens", shared)
        yield traffic.run(jitted_attend, NUMBA, dtype, "tiles", shared)
        with monkeypatch.context() as patch:
            guarded.guard_kernels(patch, threads=64)
            yield traffic.run(attend, NUMBA, dtype, "tiles", shared)

    return run


def decoded(store, table):
    """As [sequences, positions, heads, dim]."""
    data, affine = jax.device_get(jax.jit(Store.read)(store, table))
    values = np.float32(data) if affine is None else data * affine[0][..., None] + affine[1][..., None]
    return values.swapaxes(1, 2)


# How far a result may be from the exact one, and the kernel's from XLA's.
TOLERANCES = {"float32": (5e-5, 2e-5), "bfloat16": (3e-2, 3e-2), "float16": (4e-3, 4e-3), "int8": (4e-2, 2e-3)}
ATTEND_CASES = {
    "rope": ("float32", mixer_of(6, 2, 10, rope=Rope.plain(10)), {}),
    "partial rope, window, cap": ("float32", mixer_of(3, 3, 80, rope=Rope.plain(72), window=37, cap=1.5), {}),
    "biased norms, prefix": ("float32", mixer_of(11, 1, 32, qk_norm=True, per_dim_query_scale=True), {"prefix": 280}),
    "sinks, small values": ("float32", mixer_of(4, 2, 48, 20, sinks=True, window=100), {}),
    "heads of 512": ("float32", mixer_of(2, 1, 512, rope=Rope.plain(128)), {}),
    "another layer's cache": ("float32", mixer_of(4, 2, 12, 40, rope=Rope.plain(12), qk_norm=True), {"shared": True}),
    "heads of 256": ("bfloat16", mixer_of(6, 2, 256, rope=Rope.plain(256)), {}),
    "float16": ("float16", mixer_of(4, 2, 6), {}),
    "int8": ("int8", mixer_of(6, 2, 40, 70, window=200, sinks=True), {"shared": True}),
}


@pytest.mark.parametrize(("dtype", "mixer", "options"), ATTEND_CASES.values(), ids=ATTEND_CASES)
def test_attend_mixes_chunks_and_single_tokens_over_scattered_pages(rng, three_ways, dtype, mixer, options):
    traffic = Traffic(rng, mixer, options.get("prefix", 0))
    from_exact, from_xla = TOLERANCES[dtype]
    close = functools.partial(np.testing.assert_allclose, atol=from_exact, rtol=from_exact)
    outcomes, expected = list(three_ways(traffic, dtype, options.get("shared", False))), traffic.expected()
    for result, pages in outcomes:
        close(result, expected)
        np.testing.assert_allclose(result, outcomes[0][0], atol=from_xla, rtol=from_xla)
        stored = (decoded(store, traffic.table) for store in pages)
        for (_, k, v), keys, values in zip(traffic.sequences, *stored, strict=True):
            close(keys[: len(k)], traffic.prepared(k, traffic.heads.k_norm))
            close(values[: len(v)], v)
            assert np.isnan(keys[len(k) :]).all()  # Nothing else was written.


@pytest.mark.parametrize(("dtype", "case"), [("float32", "rope"), ("float16", "float16"), ("int8", "int8")])
def test_a_nan_value_reaches_its_own_later_tokens_and_no_others(rng, three_ways, dtype, case):
    _, mixer, _ = ATTEND_CASES[case]
    traffic = Traffic(rng, mixer)
    expected = traffic.expected()
    _, _, values = traffic.sequences[0]
    values[70, 0, 1] = np.nan
    end = 70 + mixer.window if mixer.window else len(values)
    expected[70:end, : mixer.group * mixer.value_dim] = np.nan
    for result, _ in three_ways(traffic, dtype):
        np.testing.assert_allclose(result, expected, atol=TOLERANCES[dtype][0], equal_nan=True)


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
    pages = PageFormat("float32", "tiles").create(Paged(3, 64, 64, None), 129, np.zeros)
    one, table = np.ones(1, np.int32), np.arange(1, 129, dtype=np.int32)[None]
    qkv = [np.ones((1, heads * 64), np.float32) for heads in (9, 3, 3)]
    batch = ragged(one, one, 8000 * one, 0 * one, {FULL: table})
    attend(qkv, Heads(), mixer_of(9, 3, 64), batch, pages, "float32", NUMBA)
    assert max(guarded.task_counts) >= 96
