"""Model families. Each turns transformers' config into a `Config`, and names its tensors."""

from dataclasses import replace
from typing import Any

from jaxllm.config import Config
from jaxllm.formats.families import gemma, gpt2, llama, phi3, qwen
from jaxllm.formats.fields import Fields

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral": llama.MINISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "phi3": phi3.PHI3,
    "gpt2": gpt2.GPT2,
}


def text_config(hf_config: dict[str, Any]) -> Fields:
    """The language model's own config, which a multimodal one holds inside itself."""
    outer = Fields(hf_config)
    if outer.get("model_type") != "gemma3":
        return outer
    inner = outer.section("text_config")
    kept = {key: outer[key] for key in ("eos_token_id", "quantization_config") if outer.has(key)}
    tied = outer.flag("tie_word_embeddings", True) and inner.flag("tie_word_embeddings", True)
    kept["final_logit_softcapping"] = None  # transformers' multimodal class does not apply it.
    return Fields(inner | kept, model_type="gemma3_text", tie_word_embeddings=tied)


def parse_config(hf_config: dict[str, Any]) -> Config:
    """Read a `config.json` of transformers 4 or 5. The float type is left for the stored tensors to decide."""
    fields = text_config(hf_config)
    family = fields.choice("model_type", FAMILIES)
    fields = Fields({**family.defaults, **fields})
    if fields.get("quantization_config"):
        raise ValueError(
            "The model has a quantization_config (GPTQ, AWQ, FP8 or the like), which jaxllm does not read. "
            "Load a GGUF file of it, or its float weights with quantize='int8' or 'int4'."
        )
    fields.forbid("per_layer_config", "pruned_heads", "configuration_files")
    if not fields.flag("is_causal", True):
        fields.refuse("is_causal", "a causal model")
    return replace(family.config(fields), family=fields["model_type"], eos_ids=fields.ids("eos_token_id"))
