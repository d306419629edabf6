"""The GPU kernels of `linear` and `attend` against their references: on a Hopper GPU, or else interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_ops import matrix

from jaxllm import Config, KVCache, Rope, random_params
from jaxllm.backend import Backend, Choice
from jaxllm.model.packing import pack_linear, unpack_linear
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


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        slow("bfloat16", (3, 1, 64), {"rope": Rope.plain(64)}),
        slow("float16", (2, 2, 128), {"rope": Rope.plain(128), "normed": True, "window": 70, "cap": 1.5}),
        slow("float16", (1, 1, 96), {"prefix": 140}),
    ],
    ids=str,
)
def test_pallas_attention_prefills_ragged_rows_into_slots_and_then_steps(rng, interpreted, dtype, shape, options):
    (heads, kv_heads, dim), options = shape, dict(options)
    prefixes = jnp.full(3, options.pop("prefix", 0), jnp.int32)
    norm = Norm(rng.standard_normal(dim, np.float32) / 4, offset=1) if options.pop("normed", False) else None
    layer = Heads(norm, norm, None, dim, dim**-0.5, **options)
    calls = [(150, [150, 0, 31], [2, 3, 0]), (1, [1, 1, 1], None), (2, [2, 0, 1], None)]
    inputs = [
        [rng.standard_normal((3, call[0], n * dim), np.float32) for n in (heads, kv_heads, kv_heads)] for call in calls
    ]
    params = random_params(Config(8, 8, 8, 1, *shape, 1024)).replace(backend=PALLAS)
    empty = KVCache.create(params, 3, 100, dtype).grow(160)

    def run(backend):
        cache, results = empty, []
        for qkv, (time, counts, slots) in zip(inputs, calls, strict=True):
            span, cache = cache.reserve(jnp.array(counts, jnp.int32), time, slots and jnp.array(slots, jnp.int32))
            mixed, stores = attend(qkv, layer, span.replace(prefixes=prefixes), cache.layers[0], backend)
            cache = cache.replace(layers=(stores,))
            results += [jnp.where(span.live[..., None], mixed, 0), *(s.read(span).astype(jnp.float32) for s in stores)]
        return results

    tolerance = 2e-2 if dtype == "bfloat16" else 3e-3
    for result, expected in zip(by_kernels(lambda: run(PALLAS)), jax.jit(lambda: run(Backend()))(), strict=True):
        np.testing.assert_allclose(result, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.slow
def test_pallas_kernels_pass_their_check_unless_one_is_wrong(interpreted, monkeypatch):
    gpu_check.self_check(Config(8, 256, 8, 1, 2, 1, 64, 64))
    monkeypatch.setattr("kernels_pallas.gpu.attention.LOG2_E", 0.5)
    with pytest.raises(RuntimeError, match="from the reference's"):
        gpu_check.self_check(Config(8, 256, 8, 1, 2, 1, 64, 64))


@pytest.mark.parametrize("form", ["bfloat16", 4])
def test_a_gradient_passes_weights_that_are_packed_for_the_pallas_kernels(rng, form):
    weights = Linear(tuple(matrix(rng, form, (8, 256)) for _ in range(2)), None, "silu", "bfloat16")
    gradient = jax.jit(jax.grad(lambda x, weights: linear(x, weights).sum()))
    x = rng.standard_normal((1, 256), np.float32)
    np.testing.assert_allclose(gradient(x, pack_linear(weights, PALLAS, None)), gradient(x, weights), atol=2e-3)
