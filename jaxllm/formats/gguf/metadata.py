"""GGUF's metadata, as the `config.json` that transformers would have for the same model."""

from typing import Any

from jaxllm.formats.adapters import NOT_APPLIED
from jaxllm.formats.fields import Fields
from jaxllm.formats.generation_config import parse_defaults
from jaxllm.formats.gguf.architectures import ARCHITECTURES, Architecture
from jaxllm.formats.gguf.header import Header
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.vocabulary import end_ids

SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def find_architecture(header: Header) -> Architecture:
    if header.get("general.type", str, "model") == "adapter":
        raise ValueError(f"it is a LoRA adapter, and {NOT_APPLIED}")
    if (name := header.get("general.architecture", str)) not in ARCHITECTURES:
        raise ValueError(f"its architecture is {name!r:.40}; use a model of one of {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def read_hf_config(keys: Keys, architecture: Architecture) -> dict[str, Any]:
    tensors = keys.header.tensors
    if "token_embd.weight" not in tensors:
        raise ValueError("it lacks the tensor token_embd.weight; give a whole model, not only a vocabulary")
    if architecture.has_prediction_heads:
        keys.skip_prediction_heads()
    config = {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": keys.get("embedding_length", int),
        "num_hidden_layers": keys.layers,
        "num_attention_heads": keys.get("attention.head_count", int),
        "max_position_embeddings": keys.get("context_length", int),
        "tie_word_embeddings": "output.weight" not in tensors,
        "eos_token_id": end_ids(keys.header),
    }
    return config | architecture.config(keys)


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
