"""The public layers against plain NumPy."""

import jax.numpy as jnp
import numpy as np

import jaxllm
from jaxllm.layers import matmul

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def test_rms_norm():
    x, scale = normal(2, 3, 10), normal(10)
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * scale
    np.testing.assert_allclose(jaxllm.rms_norm(x, scale, 0.1), expected, atol=1e-6)


def test_gated_ffn():
    x, gate, up, down = normal(3, 6), normal(9, 6), normal(9, 6), normal(6, 9)
    expected = (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
    np.testing.assert_allclose(jaxllm.gated_ffn(x, gate, up, down), expected, atol=1e-4)


def test_rope_keeps_float32_angles_for_bfloat16_heads():
    x, positions = normal(1, 3, 2, 8).astype(jnp.bfloat16), np.array([[256, 257, 8000]], np.int32)
    pairs = x[..., :4].astype(np.float64) + 1j * x[..., 4:].astype(np.float64)
    turned = pairs * np.exp(1j * positions[..., None, None] * 10_000.0 ** (-np.arange(4) / 4))
    np.testing.assert_allclose(jaxllm.rope(x, positions), np.concatenate([turned.real, turned.imag], -1), atol=2e-4)


def test_attention_shares_each_key_head_among_its_group():
    q, k, v, mask = normal(1, 3, 4, 8), normal(1, 2, 5, 8), normal(1, 2, 5, 8), np.tri(3, 5, 2, dtype=bool)[None]
    mixed = jaxllm.attention(q, k, v, mask)
    for head in range(4):
        weights = np.exp(q[0, :, head] @ k[0, head // 2].T / np.sqrt(8)) * mask[0]
        np.testing.assert_allclose(
            mixed[0, :, head], weights / weights.sum(1, keepdims=True) @ v[0, head // 2], atol=1e-5
        )


def test_float16_weights_take_activations_past_their_range():
    x, weight = 1e5 * normal(2, 16), normal(4, 16).astype(np.float16)
    np.testing.assert_allclose(matmul(jnp.asarray(x), jnp.asarray(weight)), x @ weight.T.astype(np.float32), atol=500)
