"""GGUF's metadata, as the `config.json` that transformers would have for the same model."""

import math
from typing import Any

from jaxllm.formats.adapters import NOT_APPLIED
from jaxllm.formats.checkpoint import FLOATS
from jaxllm.formats.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxllm.formats.generation_config import parse_defaults
from jaxllm.formats.gguf.blocks import read_floats
from jaxllm.formats.gguf.header import Header
from jaxllm.formats.gguf.keys import check_keys
from jaxllm.formats.gguf.vocabulary import end_ids

MODEL_TYPES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "gpt2")}
MODEL_TYPES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # Only that size scales queries differently, and no key says so.

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# llama.cpp's converter writes these, but only transformers applies them.
YARN = {
    "rope.scaling.yarn_beta_fast": ("beta_fast", float),
    "rope.scaling.yarn_beta_slow": ("beta_slow", float),
    "rope.scaling.yarn_truncate": ("truncate", bool),
}
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


class _Model:
    """The keys under the file's architecture."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, header.get("general.architecture", str)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        return self.header.get(f"{self.architecture}.{key}", kind, *default)

    def raw(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(f"{self.architecture}.{key}", default)


def read_hf_config(header: Header) -> dict[str, Any]:
    model, tensors = _Model(header), header.tensors
    if header.get("general.type", str, "model") == "adapter":
        raise ValueError(f"it is a LoRA adapter, and {NOT_APPLIED}")
    if (name := model.architecture) not in MODEL_TYPES:
        raise ValueError(f"its architecture is {name!r:.40}; use a model of one of {', '.join(MODEL_TYPES)}")
    check_keys(header, name)
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks the tensor token_embd.weight; give a whole model, not only a vocabulary")

    width, heads = model.get("embedding_length", int), model.get("attention.head_count", int)
    config = {
        "model_type": MODEL_TYPES[name],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "num_hidden_layers": model.get("block_count", int),
        "num_attention_heads": heads,
        "max_position_embeddings": model.get("context_length", int),
        "tie_word_embeddings": "output.weight" not in tensors,
        "eos_token_id": end_ids(header),
    }
    hidden = model.get("feed_forward_length", int)
    if name == "gpt2":
        return config | {"n_inner": hidden, "layer_norm_epsilon": model.get("attention.layer_norm_epsilon", float)}
    head_dim = model.get("attention.key_length", int, width // max(heads, 1))
    config |= {
        "intermediate_size": hidden,
        "num_key_value_heads": model.get("attention.head_count_kv", int, heads),
        "head_dim": head_dim,
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon", float),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": _rope(model, head_dim, config["max_position_embeddings"]),
    }
    return config | _particulars(model, config)


def read_defaults(header: Header) -> dict[str, Any]:
    """Converters copy these from `generation_config.json`."""

    def setting(key: str) -> float | None:
        value = header.get(f"general.sampling.{key}", float, None)
        return value and round(value, 6)  # 0.7 was stored as a float32.

    sampling = {name: setting(key) for key, name in SAMPLING.items()}
    sampled = any(value is not None for value in sampling.values())
    penalty, last_n = setting("penalty_repeat"), header.get("general.sampling.penalty_last_n", int, -1)
    if last_n == 0:
        penalty = None
    elif last_n > 0 and penalty not in (None, 1):
        raise ValueError(f"its general.sampling.penalty_last_n is {last_n}, but jaxllm penalises all earlier tokens")
    suppressed = header.items("tokenizer.ggml.suppress_tokens", int, None)
    return parse_defaults(Fields(sampling, do_sample=sampled, repetition_penalty=penalty, suppress_tokens=suppressed))


def _particulars(model: _Model, config: dict[str, Any]) -> dict[str, Any]:
    name, rope = model.architecture, config["rope_parameters"]
    if name == "qwen3moe":
        return {
            "num_experts": model.get("expert_count", int),
            "num_experts_per_tok": model.get("expert_used_count", int),
            "moe_intermediate_size": model.get("expert_feed_forward_length", int),
            "norm_topk_prob": True,
        }
    if name == "phi3":
        original = rope["original_max_position_embeddings"]
        window = model.get("attention.sliding_window", int, 0) or None
        return {"sliding_window": window, "original_max_position_embeddings": original}
    if name not in GEMMA_27B_LAYERS:
        return {}

    largest = config["num_hidden_layers"] == GEMMA_27B_LAYERS[name]
    divided = config["hidden_size"] // max(config["num_attention_heads"], 1)
    gemma2 = name == "gemma2"
    settings = {
        "query_pre_attn_scalar": divided if largest else config["head_dim"],
        "sliding_window": model.get("attention.sliding_window", int, 4096 if gemma2 else 0) or None,
        "attn_logit_softcapping": model.get("attn_logit_softcapping", float, 50.0 if gemma2 else 0.0) or None,
        "final_logit_softcapping": model.get("final_logit_softcapping", float, 30.0 if gemma2 else 0.0) or None,
    }
    if settings["sliding_window"]:
        settings["layer_types"] = _layer_types(model, 2 if gemma2 else 6)
    if not gemma2:
        local = {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", float, 10_000.0)}
        settings["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
    return settings


def _layer_types(model: _Model, period: int) -> list[str]:
    """The pattern is a flag for each layer, or the period of the layers that have no window."""
    key = "attention.sliding_window_pattern"
    if not isinstance(slides := model.raw(key), list):
        period = model.get(key, int, period)
        layers = range(min(model.get("block_count", int), MAX_LAYERS))
        slides = [period == 0 or (layer + 1) % period != 0 for layer in layers]
    return ["sliding_attention" if flag else "full_attention" for flag in slides]


def _rope(model: _Model, head_dim: int, context: int) -> dict[str, Any]:
    kind = model.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise ValueError(f"its RoPE scaling, {kind!r:.40}, is not supported; use a model with linear, yarn or longrope")
    factor = model.get("rope.scaling.factor", float, model.get("rope.scale_linear", float, 0.0))
    scaled, gain = kind != "none" and factor not in (0, 1), model.get("rope.scaling.attn_factor", float, 1.0)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": model.get("rope.freq_base", float, 10_000.0)}
    if (dims := model.get("rope.dimension_count", int, head_dim)) != head_dim:
        rope["partial_rotary_factor"] = math.nextafter(dims / max(head_dim, 1), math.inf)  # Its product is floored.
    original = {"original_max_position_embeddings": model.get("rope.scaling.original_context_length", int, context)}

    shared, short, long = (_divisors(model.header, name) for name in ROPE_TENSORS)
    if shared or short or long:  # Llama 3's scaling is stored as divisors too, which is LongRoPE with one list.
        if scaled:
            raise ValueError("it has both a RoPE factor and a tensor of factors; convert the model again")
        factors = {"short_factor": shared or short, "long_factor": shared or long, "attention_factor": gain}
        return rope | original | factors | {"rope_type": "longrope"}
    if scaled and kind == "yarn":
        given = {name: model.get(key, type_) for key, (name, type_) in YARN.items() if model.raw(key) is not None}
        given["attention_factor"] = gain * (1 + 0.1 * math.log(max(factor, 1)))
        return rope | original | given | {"rope_type": "yarn", "factor": factor}
    if gain != 1:
        raise ValueError(f"its rope.scaling.attn_factor is {gain:g} without YaRN or LongRoPE; convert the model again")
    if kind == "longrope":
        raise ValueError(f"its RoPE scaling needs the tensor {ROPE_TENSORS[1]}; convert the model again")
    rope |= original if model.architecture == "phi3" else {}
    return rope | {"rope_type": "linear", "factor": factor} if scaled else rope


def _divisors(header: Header, name: str) -> list[float] | None:
    if (tensor := header.tensors.get(name)) is None:
        return None
    if len(tensor.shape) != 1 or tensor.shape[0] > MAX_HEAD_DIM or tensor.kind.name not in FLOATS:
        raise ValueError(f"its tensor {name} is not a short vector of floats; get a fresh copy")
    return read_floats(tensor).astype(float).tolist()
