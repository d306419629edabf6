"""The decoder's formulas in float64 NumPy, for one whole sequence and with no cache."""

import math

import numpy as np

from jaxllm.config import Experts

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
}


def norm(x, scale, bias=None, kind="rms", epsilon=1e-6, offset=0.0):
    x = np.float64(x)
    if kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    normed = x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * (np.float64(scale) + offset)
    return normed if bias is None else normed + bias


def rotate(x, rope):
    """`x` is [time, heads, dim]."""
    if rope is None:
        return x
    is_long = rope.long_frequencies and len(x) > rope.long_after
    frequencies = np.array(rope.long_frequencies if is_long else rope.frequencies)
    pairs = len(frequencies)
    angles = np.arange(len(x))[:, None, None] * frequencies
    rotated = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * angles) * rope.scale
    return np.concatenate([rotated.real, rotated.imag, x[..., 2 * pairs :]], axis=-1)


def attention(q, k, v, mixer, sinks=None, prefix=0):
    """Each of the three is [time, heads, dim]."""
    k, v = (np.repeat(np.float64(x), mixer.heads // mixer.kv_heads, axis=1) for x in (k, v))
    logits = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) * mixer.scale
    if mixer.cap:
        logits = mixer.cap * np.tanh(logits / mixer.cap)
    query, key = np.indices(logits.shape[1:])
    is_seen = ((key <= query) | (key < prefix)) & (query - key < (mixer.window or len(q)))
    weights = np.exp(logits) * is_seen
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return (weights / total @ v.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(len(q), -1)


def logits(config, read, tokens):
    """`read` gives a tensor by name. Biases may be on the norms and on q, k and v."""

    def normed(x, name):
        bias = read(f"{name}_bias") if "norm" in config.biases else None
        return norm(x, read(name), bias, config.norm, config.norm_epsilon, config.norm_offset)

    def by_head(x, name, count, mixer=None):
        y = x @ read(name).T + (read(f"{name}_bias") if "qkv" in config.biases else 0)
        y = y.reshape(len(x), count, -1)
        return rotate(normed(y, f"{name}_norm") if mixer.qk_norm else y, mixer.rope) if mixer else y

    def network(x, gate, up, down):
        return (ACTIVATIONS[config.activation](x @ gate.T) * (x @ up.T)) @ down.T

    def feed_forward(x, at, ffn):
        matrices = [read(at + name) for name in ("gate", "up", "down")]
        if not isinstance(ffn, Experts):
            return network(x, *matrices)
        routing = np.exp(x @ read(at + "router").T)
        chosen = routing * (routing >= np.sort(routing)[:, -ffn.per_token, None])
        chosen /= (chosen if ffn.normalize else routing).sum(-1, keepdims=True)
        return sum(chosen[:, [expert]] * network(x, *own) for expert, own in enumerate(zip(*matrices, strict=True)))

    x, kept = np.float64(read("embedding"))[tokens] * config.embedding_scale, {}
    for index, layer in enumerate(config.layer_configs):
        at, mixer = f"layers.{index}.", layer.mixer
        y = normed(x, at + "attention_norm")
        if mixer.kv_layer is None:
            kept[index] = by_head(y, at + "k", mixer.kv_heads, mixer), by_head(y, at + "v", mixer.kv_heads)
        k, v = kept[index if mixer.kv_layer is None else mixer.kv_layer]
        sinks = read(at + "sinks") if mixer.sinks else None
        y = attention(by_head(y, at + "q", mixer.heads, mixer), k, v, mixer, sinks) @ read(at + "out").T
        x = x + (normed(y, at + "attention_out_norm") if config.sandwich_norms else y)
        if layer.ffn:
            y = feed_forward(normed(x, at + "ffn_norm"), at, layer.ffn)
            x = x + (normed(y, at + "ffn_out_norm") if config.sandwich_norms else y)
    result = normed(x, "final_norm") @ read("head").T
    return config.logit_cap * np.tanh(result / config.logit_cap) if config.logit_cap else result
