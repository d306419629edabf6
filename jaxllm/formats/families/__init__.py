"""Model families. Each turns transformers' config into a `Config`, and names its tensors."""

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

from jaxllm.config import Config
from jaxllm.formats.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm,
    llama,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen4,
)
from jaxllm.formats.families.family import Family
from jaxllm.formats.fields import Fields
from jaxllm.model.mixers import MIXERS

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
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "qwen4_text": qwen4.QWEN4,
    "qwen4_moe_text": qwen4.QWEN4_MOE,
    "qwen4_exp_text": qwen4.QWEN4_EXP,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "lfm2": lfm.LFM2,
    "lfm2_moe": lfm.LFM2_MOE,
    "lfm3": lfm.LFM3,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE_HYBRID,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "glm4_moe": deepseek.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "smollm3": llama.SMOLLM3,
    "ministral3": llama.MINISTRAL3,
    "mixtral": llama.MIXTRAL,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
}
# Each multimodal model that holds a text model of ours, and the type of that one unless its config names another.
MULTIMODAL = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")} | {"mistral3": "mistral"}


def register_family(model_type: str, family: Family, mixers: Mapping[type, Any] | None = None) -> None:
    """Let `load` open checkpoints of this `model_type`, from now on in this process.

    `mixers` maps the frozen dataclass of each new mixer to a module or class with `parameters`, `state` and `apply`.
    """
    if not isinstance(model_type, str) or not isinstance(family, Family):
        raise ValueError("register_family takes a model_type, and a Family from jaxllm.formats.families")
    if model_type in _BUILT_IN:
        raise ValueError(f"{model_type!r} is one of jaxllm's own families; choose another model_type")
    for kind, mixer in (mixers or {}).items():
        if not is_dataclass(kind) or not all(hasattr(mixer, name) for name in ("parameters", "state", "apply")):
            raise ValueError(f"the mixer {kind!r} must be a dataclass that maps to parameters, state and apply")
    FAMILIES[model_type] = family
    MIXERS.update(mixers or {})


_BUILT_IN = {*FAMILIES, *MULTIMODAL}


def text_config(hf_config: dict[str, Any]) -> Fields:
    """The language model's own config, which a multimodal one holds inside itself."""
    outer = Fields(hf_config)
    if not isinstance(name := outer.get("model_type"), str) or name not in MULTIMODAL:
        return outer
    inner = outer.section("text_config")
    kept = {key: outer[key] for key in ("eos_token_id", "quantization_config") if outer.has(key)}
    if "ple_layer_ids" in inner:  # N-grams stop at the text model's own end token.
        kept["eos_token_id"] = [*inner.ids("eos_token_id"), *outer.ids("eos_token_id")]
    if name == "gemma3":  # transformers' multimodal class does not apply it.
        kept["final_logit_softcapping"] = None
    model_type = inner.get("model_type", MULTIMODAL[name]) if name == "mistral3" else MULTIMODAL[name]
    is_usually_tied = name == "mistral3" or FAMILIES[MULTIMODAL[name]].defaults.get("tie_word_embeddings", False)
    tied = outer.flag("tie_word_embeddings", inner.flag("tie_word_embeddings", is_usually_tied))
    return Fields(inner | kept, model_type=model_type, tie_word_embeddings=tied)


def parse_config(hf_config: dict[str, Any]) -> Config:
    """Read a `config.json` of transformers 4 or 5. The float type is left for the stored tensors to decide."""
    fields = text_config(hf_config)
    family = fields.choice("model_type", FAMILIES)
    fields = Fields({**family.defaults, **fields})
    if fields.get("quantization_config") and fields.section("quantization_config").get("quant_method") != "mxfp4":
        raise ValueError(
            "The model has a quantization_config (GPTQ, AWQ, FP8 or the like), which jaxllm does not read. "
            "Load a GGUF file of it, or its float weights with quantize='int8' or 'int4'."
        )
    if not family.reads_per_layer_config:
        fields.forbid("per_layer_config")
    fields.forbid("pruned_heads", "configuration_files")
    if not fields.flag("is_causal", True):
        fields.refuse("is_causal", "a causal model")
    return replace(family.config(fields), family=fields["model_type"], eos_ids=fields.ids("eos_token_id"))
