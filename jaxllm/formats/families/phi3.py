"""Phi-3, and the Phi-3.5 and Phi-4 models that share its architecture."""

from dataclasses import replace

from jaxllm.config import Config
from jaxllm.formats.families.family import NAMES, Family, common_config, sizes, windows
from jaxllm.formats.families.rope import rope_settings
from jaxllm.formats.fields import Fields


def _phi3(fields: Fields) -> Config:
    rope = rope_settings(fields)
    if rope["rope_type"] in ("su", "yarn"):  # LongRoPE's names in the first releases.
        rope["rope_type"] = "longrope"
    config = common_config(Fields(fields, rope_scaling=rope), partial_rope=True)
    return replace(config, windows=windows(Fields(fields, layer_types=None)))  # A window covers every layer.


PHI3 = Family(
    "Phi3ForCausalLM",
    sizes(32064, 3072, 8192, 32, 32, 4096)
    | {"original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 32000},
    _phi3,
    NAMES
    | dict.fromkeys(["q", "k", "v"], "layers.{layer}.self_attn.qkv_proj")
    | dict.fromkeys(["gate", "up"], "layers.{layer}.mlp.gate_up_proj"),
)
