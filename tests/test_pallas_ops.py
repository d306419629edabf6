"""The GPU kernels of `linear` and `attend` against their references: on a Hopper GPU, or else interpreted."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_ops import matrix

from jaxllm import Config, KVCache, Rope, decode, prefill, random_params
from jaxllm.backend import Backend, Choice
from jaxllm.cache.batch import FULL, Batch
from jaxllm.cache.state import KVPages, Paged, PageFormat
from jaxllm.cache.store import Store
from jaxllm.config import PAGE, Attention, Dense, Experts, LayerConfig, ShortConv
from jaxllm.model.costs import multiplied
from jaxllm.model.packing import is_linear, pack_linear, unpack_linear
from jaxllm.model.params import layout
from jaxllm.ops import gpu_check
from jaxllm.ops.attend import attend
from jaxllm.ops.linear import embed, linear, projections
from jaxllm.weights.nodes import Heads, Linear, Norm

PALLAS = Backend(*[Choice("pallas")] * 3)
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
pytestmark = pytest.mark.skipif(
    jax.__version_info__ < ((0, 11, 2) if ON_HOPPER else (0, 12, 2)), reason="needs jax 0.11.2, or 0.12.2 to interpret"
)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def interpreted(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if not ON_HOPPER:
        monkeypatch.setattr(
            plgpu, "kernel", functools.partial(plgpu.kernel, interpret=plgpu.InterpretGPUParams(detect_races=True))
        )
        for name in "griddepcontrol_wait", "griddepcontrol_launch_dependents":  # It runs one kernel at a time.
            monkeypatch.setattr(plgpu, name, lambda: None)


def by_kernels(function):
    traced = jax.jit(function).trace()
    assert "mpmd_map" in str(traced.jaxpr)
    return jax.block_until_ready(traced.lower().compile()())


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype", "activation", "gated", "kind"),
    [
        (1, 1024, 32, "bfloat16", "silu", True, "rms"),
        slow(2, 2696, 12, "bfloat16", "gelu_tanh", True, "rms"),
        slow(2, 264, 3, "float16", "gelu", False, "layer"),
        slow(1, 960, 2, "float16", None, False, None),
    ],
)
def test_pallas_matvec_fuses_norm_bias_gate_and_residual(
    rng, interpreted, rows, inputs, outputs, dtype, activation, gated, kind
):
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    matrices = tuple(matrix(rng, dtype, (outputs, inputs)) for _ in range(1 + gated))
    weights = Linear(matrices, tuple(normal(outputs) for _ in matrices), activation, dtype)
    norm = kind and Norm(normal(inputs) / 4, normal(inputs) if kind == "layer" else None, kind, epsilon=0.5, offset=1)
    op = functools.partial(linear, normal((rows, 1, inputs)), norm=norm, residual=normal((rows, 1, outputs)))
    packed = pack_linear(weights, PALLAS, None)
    tolerance = 2e-2 if dtype == "bfloat16" else 3e-3
    np.testing.assert_allclose(by_kernels(lambda: op(packed)), jax.jit(op)(weights), atol=tolerance)
    jax.tree.map(np.testing.assert_array_equal, unpack_linear(packed), weights)


@pytest.mark.slow
def test_pallas_matvec_gives_each_row_its_expert(rng, interpreted):
    weights = Linear(tuple(matrix(rng, "float16", (3, 8, 256)) for _ in range(2)), None, "silu", "float16")
    op = functools.partial(linear, rng.standard_normal((2, 2, 256), np.float32), experts=jnp.array([[2, 0], [1, 2]]))
    packed = pack_linear(weights, PALLAS, None)
    np.testing.assert_allclose(by_kernels(lambda: op(packed)), jax.jit(op)(weights), atol=3e-3)


@pytest.mark.parametrize(
    ("form", "dtype", "rows", "inputs"),
    [
        (4, "bfloat16", 1, 300),
        slow(8, "bfloat16", 70, 256),
        slow((5, 32, None, True), "float16", 9, 96),
        slow((4, 256, 32, True), "float16", 2, 1024),
        slow((6, 256, 16, False), "float16", 300, 512),
    ],
    ids=str,
)
def test_pallas_matmul_decodes_every_form(rng, interpreted, monkeypatch, form, dtype, rows, inputs):
    monkeypatch.setattr("kernels_pallas.gpu.quantized.BLOCKS", 1 if inputs > 512 else 4)  # Long and split rows.
    weights = Linear(tuple(matrix(rng, form, (outputs, inputs)) for outputs in (45, 33)), dtype=dtype)
    packed, x = pack_linear(weights, PALLAS, None), rng.standard_normal((rows, inputs), np.float32)
    for result, stored in zip(by_kernels(lambda: projections(x, packed)), weights.matrices, strict=True):
        rounded = [np.asarray(factor).astype(jnp.dtype(dtype)).astype(float) for factor in (x, stored.dequantize())]
        np.testing.assert_allclose(result, rounded[0] @ rounded[1].T, atol=5e-4)
    jax.tree.map(np.testing.assert_array_equal, unpack_linear(packed), weights)
    ids = np.array([[0, 44], [33, 33]], np.int32)
    np.testing.assert_array_equal(jax.jit(embed)(packed, ids), jax.jit(embed)(weights, ids))


def mixer(heads, kv_heads, dim, value_dim=None, rotated=None, **options):
    rope = None if rotated == 0 else Rope.plain(rotated or dim)
    return Attention(heads, kv_heads, dim, value_dim or dim, dim**-0.5, rope, **options)


def head_weights(rng, config, norm_kind="rms", norm_bias=False):
    def vector(size=config.head_dim):
        return rng.standard_normal(size, np.float32)

    def norm():
        return Norm(vector() / 4, vector() if norm_bias else None, norm_kind, epsilon=0.1, offset=1)

    return Heads(
        q_norm=norm() if config.qk_norm else None,
        k_norm=norm() if config.qk_norm and config.kv_layer is None else None,
        query_scale=vector() if config.per_dim_query_scale else None,
        sinks=3 + vector(config.heads) if config.sinks else None,
    )


def used_pool(rng, config, dtype, pasts, counts):
    """Shuffled pages and a wide table. What no query may see is as bad as an earlier request can leave it."""
    columns = [-(-(past + count) // PAGE) for past, count in zip(pasts, counts, strict=True)]
    unused = iter(1 + rng.permutation(sum(columns)))
    shape = (1 + sum(columns), config.kv_heads, PAGE)
    keys = np.full((*shape, config.head_dim), np.nan, jnp.dtype(dtype))
    values = np.full((*shape, config.value_dim), jnp.finfo(dtype).max, jnp.dtype(dtype))
    table = np.zeros((len(pasts), 512), np.int32)
    for row, (past, count) in enumerate(zip(pasts, counts, strict=True)):
        first = max(past + 1 - config.window, 0) if config.window else 0
        for column in range(first // PAGE, columns[row]):
            table[row, column] = next(unused)
        for position in range(first, past if config.kv_layer is None else past + count):
            for array in keys, values:
                array[table[row, position // PAGE], :, position % PAGE] = rng.standard_normal(array[0, :, 0].shape)
    return KVPages(*(Store(array.view(np.uint16), None, dtype, array.shape[-1]) for array in (keys, values))), table


def random_projections(rng, config, tokens):
    widths = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.kv_heads * config.value_dim
    return [rng.standard_normal((tokens, width), np.float32) for width in widths[: 3 if config.kv_layer is None else 1]]


def check_attend(rng, config, dtype, pasts, counts, heads=None, qkv=None, prefixes=None):
    """Compares a step with the reference, and gives its results and the names of the kernels that it launched."""
    heads = heads or head_weights(rng, config)
    pages, table = used_pool(rng, config, dtype, pasts, counts)
    is_decoding = max(counts) == 1
    tokens = jnp.zeros(len(counts) if is_decoding else sum(counts) + 2, jnp.int32)
    qkv = qkv or random_projections(rng, config, len(tokens))

    def run(backend):
        batch = (Batch.padded if is_decoding else Batch.ragged)(
            tokens[:, None] if is_decoding else tokens,
            jnp.array(counts),
            past_lengths=jnp.array(pasts),
            prefix_lengths=prefixes and jnp.array(prefixes),
            page_tables={config.window or FULL: jnp.asarray(table)},
        )
        mixed, written = attend(qkv, heads, config, batch, jax.tree.map(jnp.asarray, pages), dtype, backend)
        owned_pages = (store.data[1:].view(dtype).astype(jnp.float32) for store in written)
        return jnp.where(batch.live[:, None], mixed, 0), *owned_pages

    results, tolerance = by_kernels(lambda: run(PALLAS)), 2e-2 if dtype == "bfloat16" else 3e-3
    for result, expected in zip(results, jax.jit(lambda: run(Backend()))(), strict=True):
        np.testing.assert_allclose(result, expected, atol=tolerance, rtol=tolerance)
    return results, set(re.findall(r"name=(write_heads|attention|merge)\b", str(jax.make_jaxpr(lambda: run(PALLAS))())))


@pytest.fixture
def small_card(monkeypatch):
    """The interpreter takes long over each block, so the pages are split among fewer."""
    if not ON_HOPPER:
        monkeypatch.setattr("kernels_pallas.gpu.attention.MAX_SPLITS", 2)


DECODING = [300, 70, 63], [1, 0, 1]  # Each sequence's past and new tokens.
RAGGED = [50, 9, 200, 126], [23, 0, 1, 3]  # A chunk of a prompt, a vacant row, a single token and a draft.


@pytest.mark.parametrize("step", [DECODING, slow(RAGGED)], ids=["decoding", "ragged"])
@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        pytest.param("bfloat16", mixer(3, 1, 64), id="plain"),
        slow("float16", mixer(2, 2, 128, qk_norm=True, window=70, cap=1.5), id="norms, window and cap"),
        slow("float16", mixer(4, 2, 64, sinks=True, window=5), id="sinks"),
        slow("float16", mixer(2, 1, 192, 128, rotated=64), id="narrower values"),
        slow("float16", mixer(2, 1, 128, rotated=96, qk_norm=True), id="partial RoPE"),
        slow("float16", mixer(1, 1, 96, rotated=0), id="no RoPE"),
        slow("bfloat16", mixer(1, 1, 256), id="heads of 256"),
        slow("float16", mixer(2, 1, 512, rotated=128, sinks=True), id="heads of 512"),
        slow("float16", mixer(2, 1, 64, qk_norm=True, kv_layer=0), id="another layer's cache"),
    ],
)
def test_pallas_attention_writes_and_reads_pages(rng, interpreted, small_card, dtype, config, step):
    (mixed, *_), kernels = check_attend(rng, config, dtype, *step)
    assert np.isfinite(mixed).all()
    assert kernels == {"write_heads", "attention", "merge"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "norm"),
    [
        (mixer(2, 1, 64, qk_norm=True), {"norm_bias": True}),
        (mixer(2, 1, 64, qk_norm=True, kv_layer=0), {"norm_kind": "layer"}),
        (mixer(2, 1, 64, per_dim_query_scale=True), {}),
        (mixer(2, 1, 64, rotated=20), {}),
    ],
    ids=["biased norms", "layer norm", "query gains", "unaligned RoPE"],
)
def test_xla_writes_the_heads_that_the_pallas_kernel_cannot(rng, interpreted, small_card, config, norm):
    _, kernels = check_attend(rng, config, "float16", *DECODING, heads=head_weights(rng, config, **norm))
    assert kernels == {"attention", "merge"}


@pytest.mark.slow
def test_pallas_attention_prefills_a_long_chunk_with_a_prefix_and_no_split(rng, interpreted, monkeypatch):
    monkeypatch.setattr("kernels_pallas.gpu.attention.MULTIPROCESSORS", 1)
    config = mixer(3, 1, 64, sinks=True, window=100)
    (mixed, *_), kernels = check_attend(rng, config, "float16", [0, 130, 0], [230, 1, 30], prefixes=[140, 0, 99])
    assert np.isfinite(mixed).all()
    assert kernels == {"attention"}


@pytest.mark.slow
def test_pallas_attention_splits_a_long_past_in_full(rng, interpreted):
    check_attend(rng, mixer(2, 1, 64, sinks=True), "float16", [2200], [1])


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_pallas_stores_only_finite_values_and_spoils_only_who_sees_one(rng, interpreted, small_card, bad):
    config = mixer(2, 1, 64)
    qkv = random_projections(rng, config, 9)
    qkv[2][2, 37] = bad
    (mixed, _, values), _ = check_attend(rng, config, "bfloat16", [62, 0], [4, 3], qkv=qkv)
    assert np.isfinite(values).all()
    assert np.isnan(mixed).any(axis=1).nonzero()[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (mixer(1, 1, 64), "int8"),
        (mixer(1, 1, 80), "float16"),
        (mixer(65, 1, 64), "float16"),
        (mixer(1, 1, 1024), "float16"),
    ],
    ids=["int8", "unaligned", "large group", "past shared memory"],
)
def test_xla_reads_the_pages_that_the_pallas_kernel_cannot(config, dtype):
    from jaxllm.ops.gpu.attend import reads

    state = Paged(config.kv_heads, config.head_dim, config.value_dim, None)
    assert not reads(config, PageFormat(dtype, "tokens").create(state, 2, jax.ShapeDtypeStruct))


@pytest.mark.slow
def test_pallas_attention_serves_a_reordered_cache(interpreted, small_card):
    config = Config(32, 32, 32, 1, 2, 1, 64, 128, dtype="float16", rope=Rope.plain(64))
    tokens = np.arange(10, dtype=np.int32).reshape(2, 5)

    def run(backend):
        params = random_params(config).replace(backend=backend)
        _, cache = prefill(params, tokens, np.array([5, 3]), KVCache.create(params, 2, 128))
        return decode(params, np.array([7, 8]), cache.reorder([1, 1]))[0]

    kernels = Backend(attend=Choice("pallas"))
    np.testing.assert_allclose(by_kernels(lambda: run(kernels)), run(Backend()), atol=5e-3)


LAYERS = LayerConfig(mixer(2, 1, 64, window=9), Dense(8)), LayerConfig(mixer(1, 1, 32), Experts(4, 2, 256, True))
TWO_KINDS = Config(8, 256, 8, 2, 2, 1, 64, 64, dtype="bfloat16", biases=("qkv",), layer_overrides=LAYERS)


@pytest.mark.slow
def test_the_check_of_the_pallas_kernels_has_every_matrix_of_the_model():
    other = LayerConfig(ShortConv(channels=128, taps=3), Experts(4, 2, 32, True, shared_hidden=64, shared_router=True))
    config = dataclasses.replace(TWO_KINDS, layers=3, layer_overrides=(*LAYERS, other))
    declared = jax.tree.leaves(layout(config).replace(embedding=None), is_leaf=is_linear)
    matrices = [node.matrices for node in declared if is_linear(node)]
    expected = {(sum(spec.shape[-2] for spec in specs), specs[0].shape[-1]) for specs in matrices}
    cases = gpu_check.cases(config, multiplied(config))
    packed = [node for node in jax.tree.leaves(cases, is_leaf=is_linear) if is_linear(node) and node.for_gpu]
    assert {tuple(node.matrices[0].shape[-2:]) for node in packed} == expected


@pytest.mark.slow
def test_pallas_kernels_pass_their_check(interpreted, small_card, monkeypatch):
    monkeypatch.setattr("jaxllm.ops.gpu.linear.DECODED_ROWS", 8)
    gpu_check.self_check(TWO_KINDS, multiplied(TWO_KINDS))


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["attention in layer 0, prefill", "attention in layer 1, decoding"])
def test_the_check_names_the_one_case_in_which_a_pallas_kernel_is_wrong(interpreted, small_card, monkeypatch, wrong):
    from kernels_pallas.gpu import attention

    case, right = gpu_check.cases(TWO_KINDS, multiplied(TWO_KINDS))[wrong], attention.attention
    monkeypatch.setattr(gpu_check, "cases", lambda *_: {wrong: case})
    monkeypatch.setattr(
        attention, "attention", lambda *arrays, scale, **rest: right(*arrays, scale=0.9 * scale, **rest)
    )
    with pytest.raises(RuntimeError, match=f"{wrong}, their results are .* from the reference's"):
        gpu_check.self_check(TWO_KINDS, multiplied(TWO_KINDS))


@pytest.mark.parametrize("form", ["bfloat16", 4])
def test_a_gradient_passes_weights_that_are_packed_for_the_pallas_kernels(rng, form):
    weights = Linear(tuple(matrix(rng, form, (8, 256)) for _ in range(2)), None, "silu", "bfloat16")
    gradient = jax.jit(jax.grad(lambda x, weights: linear(x, weights).sum()))
    x = rng.standard_normal((1, 256), np.float32)
    np.testing.assert_allclose(gradient(x, pack_linear(weights, PALLAS, None)), gradient(x, weights), atol=2e-3)
