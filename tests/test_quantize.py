import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

from jaxllm.config import Config, Experts
from jaxllm.model.params import specs
from jaxllm.weights.quantize import BATCH, bits_for, quantize
from jaxllm.weights.quantized import PLANES, Quantized, cut_planes


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def read_code(row, index, bits):
    """One code, found as `Quantized`'s docstring says."""
    chunk, i = divmod(index, 32)
    code, low = 0, 0
    for width in PLANES[bits]:
        byte = int(row[chunk * 4 * bits + 4 * low + i % (4 * width)])
        code |= (byte >> width * (i // (4 * width))) % 2**width << low
        low += width
    return code


@pytest.mark.parametrize("bits", PLANES)
def test_planes_and_values_follow_the_definition(bits):
    random = np.random.default_rng(bits)
    codes = random.integers(0, 2**bits, (2, 3, 512), np.uint8)
    stored = cut_planes(codes, bits)
    assert [read_code(stored[1, 2], i, bits) for i in range(512)] == codes[1, 2].tolist()

    scales, mins = normal(2, 2, 3, 2).astype(np.float16)
    group_scales, group_mins = random.integers(-128, 128, (2, 2, 3, 32), np.int8)
    matrix = Quantized(stored, scales, group_scales, mins, group_mins, bits=bits, zero=3, padding=5)
    block, group = np.arange(512) // 256, np.arange(512) // 16
    expected = scales.astype(float)[..., block] * group_scales[..., group] * (codes - 3.0)
    expected -= mins.astype(float)[..., block] * group_mins[..., group]
    assert matrix.shape == (2, 3, 507)
    np.testing.assert_allclose(jax.jit(Quantized.dequantize)(matrix), expected[..., :507], rtol=1e-6)


@pytest.mark.parametrize(("bits", "rival"), [(4, "Q4_0"), (8, "Q8_0")])
def test_error_is_below_llama_cpps_at_the_same_size(bits, rival):
    matrix, kind = normal(BATCH // 4 + 3, 128), gguf.GGMLQuantizationType[rival]
    ours, theirs = quantize(matrix, bits), gguf.quantize(matrix, kind)
    assert ours.nbytes == theirs.nbytes
    assert all(isinstance(part, np.ndarray) for part in jax.tree.leaves(ours))
    our_error, their_error = (np.square(m - matrix) for m in (ours.dequantize(), gguf.dequantize(theirs, kind)))
    assert our_error.sum() < their_error.sum()
    importance = matrix**2 + np.square(matrix).reshape(-1, 4, 32).mean(-1).repeat(32, -1)  # What the search minimises.
    our_loss, their_loss = (importance * our_error).sum(1), (importance * their_error).sum(1)
    assert our_loss.sum() < 0.92 * their_loss.sum()
    assert (our_loss < 1.05 * their_loss).all()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(1, 1), (5, 33), (3, 2, 70)])
def test_any_shape(bits, shape):
    matrix = normal(*shape).astype(ml_dtypes.bfloat16)
    result = quantize(matrix, bits)
    assert result.shape == shape
    np.testing.assert_allclose(result.dequantize(), matrix.astype(np.float32), atol=4 / 2 ** (bits - 1))


@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_stay_exact_and_extremes_finite(bits):
    matrix = normal(4, 64) * np.float32([[1], [1e-30], [1e-6], [1e12]])
    matrix[0, :40] = 0
    values = np.asarray(quantize(matrix, bits).dequantize())
    assert not values[0, :40].any()
    assert np.isfinite(values).all()


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_weight_is_not_hidden(broken):
    matrix = normal(2, 32)
    matrix[0, 3] = broken
    assert np.isfinite(quantize(matrix, 4).dequantize()).all(1).tolist() == [False, True]


def test_only_the_large_matrices_are_quantised():
    sizes = dict(vocab=8, width=4, hidden=4, layers=1, heads=1, kv_heads=1, head_dim=4, context=4)
    config = Config(**sizes, positions="learned", biases=("qkv", "head"), experts=Experts(2, 1, 4, True))
    chosen = {name: bits for name, spec in specs(config).items() if (bits := bits_for(spec, "int4"))}
    matrices = [f"layers.0.{name}" for name in ("q", "k", "v", "out", "gate", "up", "down")]
    assert chosen == {"embedding": 4, "head": 8} | dict.fromkeys(matrices, 4)
    assert {bits_for(specs(config)[name], "int8") for name in chosen} == {8}
