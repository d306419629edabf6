"""Each kind of mixture of experts against a plain NumPy reading, on XLA and on the CPU kernels."""

import functools
from dataclasses import replace

import gguf
import guarded
import jax
import numpy as np
import plain
import pytest
import small

from jaxllm.backend import Backend, Choice
from jaxllm.config import Config, Dense, Experts, LayerConfig
from jaxllm.config.feed_forwards import ClampedSwiglu
from jaxllm.engine.placing import place
from jaxllm.formats.families import experts as mixtures
from jaxllm.formats.fields import Fields
from jaxllm.model import feed_forward
from jaxllm.model.packing import pack_linear, unpack_linear
from jaxllm.model.params import specs
from jaxllm.ops.cpu.pages import HugePages
from jaxllm.ops.linear import linear
from jaxllm.weights.banded import Banded
from jaxllm.weights.mxfp4 import from_mxfp4
from jaxllm.weights.nodes import Linear
from jaxllm.weights.quantize import bits_for, quantize

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
NUMBA = Backend(*[Choice("numba")] * 3)
BASE = Config(8, 45, 20, 1, heads=1, kv_heads=1, head_dim=8, context=8)
USUAL = Experts(count=36, per_token=3, hidden=34, normalize=True)
SIGMOID = replace(USUAL, scoring="sigmoid", selection_bias=True, routing_scale=2.5)
KINDS = {
    "dense": Dense(34),
    "unnormalized": replace(USUAL, normalize=False),
    "qwen3_5": replace(USUAL, shared_hidden=22, shared_router=True),
    "gemma4": replace(USUAL, shared_hidden=22, own_norms=True),
    "gpt_oss": replace(USUAL, biased=True, clamp=ClampedSwiglu(alpha=1.702, limit=0.7)),
    "lfm2": replace(SIGMOID, normalize_epsilon=0.1),
    "deepseek_v3": replace(SIGMOID, groups=6, groups_per_token=2, shared_hidden=22),
}
LIVE = np.arange(19) != 2


@functools.cache
def block(kind, width=BASE.width):
    """A config whose one layer has that feed-forward, its tensors by name, and inputs."""
    layer = LayerConfig(BASE.layer_configs[0].mixer, KINDS[kind])
    config = replace(BASE, width=width, layer_overrides=(layer,), sandwich_norms=kind == "gemma4")
    return config, small.checkpoint(config).read, np.random.default_rng(1).standard_normal((19, width), np.float32)


def applied(config, layer, x, live=LIVE, mesh=None, **options):
    return feed_forward.apply(config.layer_configs[0].ffn, layer, x, live, config, mesh, **options)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def plain_branch(config, read, x, normed_first=True):
    """One token's feed-forward, without the residual."""
    ffn = config.layer_configs[0].ffn

    def tensor(name):
        return np.float64(read(f"layers.0.{name}"))

    def network(x, prefix=""):
        gate, up, down = (tensor(prefix + name) for name in ("gate", "up", "down"))
        return down @ (plain.ACTIVATIONS["silu"](gate @ x) * (up @ x))

    def expert(x, index):
        def project(name, x):
            return tensor(name)[index] @ x + (tensor(f"{name}_bias").reshape(ffn.count, -1)[index] if ffn.biased else 0)

        gate, up = project("gate", x), project("up", x)
        if not ffn.clamp:
            return project("down", plain.ACTIVATIONS["silu"](gate) * up)
        gate, up = np.minimum(gate, ffn.clamp.limit), np.clip(up, -ffn.clamp.limit, ffn.clamp.limit)
        return project("down", gate * sigmoid(ffn.clamp.alpha * gate) * (up + 1))

    normed = plain.norm(x, tensor("ffn_norm")) if normed_first else x
    if isinstance(ffn, Dense):
        return network(normed)
    for_router = plain.norm(x, tensor("router_norm")) / np.sqrt(len(x)) if ffn.own_norms else normed
    logits = tensor("router") @ for_router + (tensor("router_bias") if ffn.biased else 0)
    scores = sigmoid(logits) if ffn.scoring == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
    ranked = scores + (tensor("selection_bias") if ffn.selection_bias else 0)
    groups = sorted(np.split(np.arange(ffn.count), ffn.groups), key=lambda group: -np.sort(ranked[group])[-2:].sum())
    chosen = sorted(np.concatenate(groups[: ffn.groups_per_token]), key=lambda index: -ranked[index])[: ffn.per_token]
    weights = ffn.routing_scale * scores / (scores[chosen].sum() + ffn.normalize_epsilon if ffn.normalize else 1)
    if ffn.own_norms:
        own, weights = plain.norm(x, tensor("expert_norm")), weights * tensor("expert_scales")
        routed = plain.norm(sum(weights[index] * expert(own, index) for index in chosen), tensor("expert_out_norm"))
        shared = plain.norm(network(normed, "shared_"), tensor("shared_out_norm"))
        return plain.norm(routed + shared, tensor("ffn_out_norm"))
    shared = network(normed, "shared_") if ffn.shared_hidden else 0
    shared_weight = sigmoid(tensor("shared_router") @ normed) if ffn.shared_router else 1
    return sum(weights[index] * expert(normed, index) for index in chosen) + shared_weight * shared


def expected(config, read, x, **options):
    return np.stack([plain_branch(config, read, token, **options) for token in np.float64(x)])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_xla(kind):
    config, read, x = block(kind)
    (layer,) = place(config, Backend(), read).layers
    result = jax.jit(functools.partial(applied, config, scale=0.3))(layer, x)
    np.testing.assert_allclose(result[LIVE], (x + 0.3 * expected(config, read, x))[LIVE], atol=2e-5)


@on_cpu
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_the_kernels_with_the_same_bits_in_any_batch(kind):
    config, read, x = block(kind)
    (layer,) = place(config, NUMBA, read).layers
    run = jax.jit(functools.partial(applied, config, scale=0.3))
    together = np.asarray(run(layer, x))
    np.testing.assert_allclose(together[LIVE], (x + 0.3 * expected(config, read, x))[LIVE], atol=2e-5)
    alone = np.concatenate([run(layer, token[None], LIVE[:1]) for token in x])
    np.testing.assert_array_equal(alone[LIVE], together[LIVE])


@pytest.mark.parametrize("backend", [Backend(), pytest.param(NUMBA, marks=on_cpu)], ids=["xla", "numba"])
@pytest.mark.parametrize("kind", ["dense", "qwen3_5"])
def test_the_branch_alone_without_a_norm(kind, backend):
    config, read, x = block(kind)
    layer = place(config, backend, read).layers[0].replace(ffn_norm=None)
    result = jax.jit(functools.partial(applied, config, residual=False))(layer, x)
    np.testing.assert_allclose(result[LIVE], expected(config, read, x, normed_first=False)[LIVE], atol=2e-5)


@on_cpu
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma4", "gpt_oss", "deepseek_v3"])
def test_the_kernels_stay_in_bounds_and_a_nan_stays_in_its_token(kind, monkeypatch):
    config, read, x = block(kind)
    (layer,) = place(config, NUMBA, read).layers
    guarded.guard_kernels(monkeypatch, threads=64)
    is_broken = np.arange(len(x)) == 18
    result = np.asarray(applied(config, layer, np.where(is_broken[:, None], np.float32("nan"), x)))
    assert np.isnan(result[is_broken]).all()
    np.testing.assert_allclose(result[LIVE & ~is_broken], (x + expected(config, read, x))[LIVE & ~is_broken], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma4", "gpt_oss", "deepseek_v3"])
def test_gradients_under_vmap_match_finite_differences(kind):
    config, read, x = block(kind)
    (layer,) = place(config, Backend(), read).layers
    direction = np.random.default_rng(2).standard_normal(x.shape)
    gradient = jax.grad(lambda token: applied(config, layer, token[None], LIVE[:1], residual=False).sum())
    slopes = (jax.jit(jax.vmap(gradient))(x) * direction).sum(1)
    above, below = (expected(config, read, x + step * direction).sum(1) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(slopes, (above - below) / 2e-6, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "mode"), [("gpt_oss", None), ("gemma4", "int8"), ("qwen3_5", "int4")])
def test_on_a_mesh_and_quantised(kind, mode):
    config, read, x = block(kind, width=64)
    mesh = small.mesh(2, 2)
    (layer,) = place(config, Backend(mesh=mesh), read, mode).layers

    @functools.cache
    def rounded(name):
        bits = mode and bits_for(specs(config)[name], mode)
        return np.asarray(quantize(read(name), bits).dequantize()) if bits else read(name)

    x, live = x[3:], LIVE[3:]
    result = jax.jit(functools.partial(applied, config, mesh=mesh))(layer, x, live)
    np.testing.assert_allclose(result, x + expected(config, rounded, x), atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 5}, "equal groups"),
        ({"groups": 36, "groups_per_token": 9}, "two or more"),
        ({"groups": 0}, "1 of 0 groups"),
        ({"groups": 2, "groups_per_token": 3}, "3 of 2 groups"),
        ({"groups": 18}, "fewer than 3 experts"),
        ({"shared_router": True}, "shared_hidden"),
    ],
)
def test_impossible_experts_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(USUAL, **changes)


def parsed(mixture, **keys):
    return mixture.experts(Fields(mixture.defaults | {"num_hidden_layers": 4, "intermediate_size": 40} | keys))


@pytest.mark.parametrize(
    ("mixture", "keys", "dense_layers"),
    [
        (mixtures.QWEN3_NEXT, {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, (0, 2, 3)),
        (mixtures.LFM2_MOE, {}, (0, 1)),
        (mixtures.DEEPSEEK_V3, {"first_k_dense_replace": 9}, (0, 1, 2, 3)),
        (mixtures.GLM4_MOE_LITE, {}, (0,)),
        (mixtures.GLM4_MOE_LITE, {"mlp_layer_types": ["sparse", "dense"] * 2}, (1, 3)),
    ],
)
def test_each_family_says_which_layers_are_dense(mixture, keys, dense_layers):
    assert parsed(mixture, **keys).dense_layers == dense_layers


@pytest.mark.parametrize(
    ("mixture", "key", "value"),
    [
        (mixtures.QWEN3_5_MOE, "norm_topk_prob", False),
        (mixtures.QWEN4_MOE, "mlp_only_layers", [0]),
        (mixtures.GPT_OSS, "experts_per_token", 2),
        (mixtures.MIXTRAL, "num_experts_per_tok", 9),
        (mixtures.DEEPSEEK_V3, "scoring_func", "softmax"),
        (mixtures.DEEPSEEK_V3, "topk_group", 9),
        (mixtures.GLM4_MOE_LITE, "mlp_layer_types", ["dense"]),
    ],
)
def test_a_key_that_cannot_be_applied_is_refused(mixture, key, value):
    with pytest.raises(ValueError, match=key):
        parsed(mixture, **{key: value})


def mxfp4(*shape, spread=1.0):
    """A matrix that gguf quantised, and the values that gguf reads from it."""
    kind = gguf.GGMLQuantizationType.MXFP4
    stored = gguf.quantize(np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(spread), kind)
    blocks = stored.reshape(*shape[:-1], -1, 17)
    return from_mxfp4(blocks[..., 1:], blocks[..., 0], adjacent=False), gguf.dequantize(stored, kind)


def test_mxfp4_keeps_every_value_in_the_same_bytes():
    matrix, values = mxfp4(40, 96, spread=np.append(0, np.geomspace(1e-30, 1e30, 39))[:, None])
    assert matrix.nbytes == 40 * 3 * 17
    np.testing.assert_array_equal(jax.jit(lambda matrix: matrix.dequantize())(matrix), values)
    for_gpu = jax.jit(lambda matrix: Banded.create(matrix)[np.arange(40)].dequantize())
    np.testing.assert_array_equal(for_gpu(matrix), values)


def test_mxfp4_from_safetensors_has_adjacent_inputs_in_a_byte():
    random = np.random.default_rng(0)
    codes, scales = (
        random.integers(16, size=(2, 5, 3, 32), dtype=np.uint8),
        random.integers(99, 140, (2, 5, 3), np.uint8),
    )
    values = np.where(codes < 8, 1, -1) * np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8]
    values *= 2 ** (scales[..., None] - 127.0)
    matrix = from_mxfp4(codes[..., ::2] | codes[..., 1::2] << 4, scales)
    np.testing.assert_array_equal(jax.jit(lambda matrix: matrix.dequantize())(matrix), values.reshape(2, 5, 96))
    with pytest.raises(ValueError, match="MXFP4 needs"):
        from_mxfp4(codes, scales)


@on_cpu
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_mxfp4_experts_on_the_kernels(dtype):
    matrix, values = mxfp4(3, 45, 96, spread=np.append(0, np.geomspace(0.01, 10, 44))[:, None])
    weights, chosen = Linear((matrix,), dtype=dtype), np.array([2, 0], np.int32)
    packed = pack_linear(weights, NUMBA, HugePages())
    x = np.random.default_rng(1).integers(-127, 128, (2, 96)).astype(np.float32)
    x[:, ::32] = 127  # So rounding to int8 changes nothing.
    result = jax.jit(linear)(x, packed, experts=chosen)
    np.testing.assert_allclose(result, np.einsum("roi,ri->ro", np.float64(values[chosen]), x), rtol=1e-5, atol=1e-3)
    jax.tree.map(np.testing.assert_array_equal, unpack_linear(packed), weights)
