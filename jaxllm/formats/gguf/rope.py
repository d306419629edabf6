"""A GGUF file's RoPE keys and tensors, as transformers' `rope_parameters`."""

import math
from typing import Any

from jaxllm.formats.checkpoint import FLOATS
from jaxllm.formats.fields import MAX_HEAD_DIM
from jaxllm.formats.gguf.blocks import read_floats
from jaxllm.formats.gguf.keys import Keys

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
ORIGINAL = "original_max_position_embeddings"
# llama.cpp's converter writes these, but only transformers applies them.
YARN = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", float),
    "beta_slow": ("rope.scaling.yarn_beta_slow", float),
    "truncate": ("rope.scaling.yarn_truncate", bool),
}


def read_rope(keys: Keys, head_dim: int) -> dict[str, Any]:
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"its RoPE scaling, {kind!r:.40}, is not supported; use a model with linear, yarn or longrope")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    is_scaled = kind != "none" and factor not in (0, 1)
    gain = keys.get("rope.scaling.attn_factor", float, 1.0)
    original = {ORIGINAL: original_context(keys)}
    yarn = {name: value for name, (key, type_) in YARN.items() if (value := keys.get(key, type_, None)) is not None}
    rope = plain_rope(keys.get("rope.freq_base", float, 10_000.0))
    if (dims := keys.get("rope.dimension_count", int, head_dim)) != head_dim:
        rope["partial_rotary_factor"] = _fraction(dims, head_dim)

    shared, short, long = (_divisors(keys, name) for name in ROPE_TENSORS)
    if shared or short or long:  # Llama 3's scaling is stored as divisors too, which is LongRoPE with one list.
        if is_scaled:
            raise ValueError("it has both a RoPE factor and a tensor of factors; convert the model again")
        factors = {"short_factor": shared or short, "long_factor": shared or long, "attention_factor": gain}
        return rope | original | factors | {"rope_type": "longrope"}
    if is_scaled and kind == "yarn":
        yarn["attention_factor"] = gain * yarn_gain(factor)
        return rope | original | yarn | {"rope_type": "yarn", "factor": factor}
    if gain != 1:
        raise ValueError(f"its rope.scaling.attn_factor is {gain:g} without YaRN or LongRoPE; convert the model again")
    if kind == "longrope":
        raise ValueError(f"its RoPE scaling needs the tensor {ROPE_TENSORS[1]}; convert the model again")
    return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope


def read_proportional_rope(keys: Keys, head_dim: int) -> dict[str, Any]:
    """The converter stores it as divisors: 1 for the pairs that turn, and then 1e30 for those that do not."""
    keys.require("rope.dimension_count", head_dim)
    keys.require("rope.scaling.type", "none")
    divisors = _divisors(keys, ROPE_TENSORS[0]) or []
    turning = divisors.count(1)
    is_proportional = 2 * len(divisors) == head_dim and all(divisor > 1e29 for divisor in divisors[turning:])
    if not is_proportional or keys.has_tensor(ROPE_TENSORS[1]) or keys.has_tensor(ROPE_TENSORS[2]):
        raise ValueError(f"its tensor {ROPE_TENSORS[0]} does not describe a proportional RoPE; convert the model again")
    base = keys.get("rope.freq_base", float, 10_000.0)
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": _fraction(2 * turning, head_dim)}


def with_window_rope(keys: Keys, rope: dict[str, Any], usual_base: float = 10_000.0) -> dict[str, Any]:
    """The layers with a window have a base of their own, and no scaling."""
    keys.require("rope.scaling.attn_factor", 1.0)  # llama.cpp would apply it to them too.
    return {"full_attention": rope, "sliding_attention": plain_rope(keys.get("rope.freq_base_swa", float, usual_base))}


def plain_rope(base: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": base}


def original_context(keys: Keys) -> int:
    return keys.get("rope.scaling.original_context_length", int, keys.get("context_length", int))


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _fraction(dims: int, head_dim: int) -> float:
    """Its product with `head_dim` is floored, and must give `dims`."""
    fraction = dims / max(head_dim, 1)
    return fraction if int(fraction * head_dim) == dims else math.nextafter(fraction, math.inf)


def _divisors(keys: Keys, name: str) -> list[float] | None:
    if (tensor := keys.header.tensors.get(name)) is None:
        return None
    if len(tensor.shape) != 1 or tensor.shape[0] > MAX_HEAD_DIM or tensor.kind.name not in FLOATS:
        raise ValueError(f"its tensor {name} is not a short vector of floats; get a fresh copy")
    return read_floats(tensor).astype(float).tolist()
