"""gpt-oss, OLMo 2 and 3, Phi-3 and GPT-2."""

from jaxllm.formats.gguf.architectures.architecture import NAMES, Architecture, Settings, decoder, window_types
from jaxllm.formats.gguf.keys import Keys
from jaxllm.formats.gguf.rope import ORIGINAL, original_context, with_window_rope


def _gpt_oss(keys: Keys) -> Settings:
    settings = decoder(keys)
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"].setdefault("truncate", False)  # As in the released models. Old files lack the key.
    return settings | {
        "intermediate_size": keys.get("expert_feed_forward_length", int),
        "num_local_experts": keys.get("expert_count", int),
        "num_experts_per_tok": keys.get("expert_used_count", int),
        "sliding_window": keys.get("attention.sliding_window", int),
        "layer_types": window_types(keys, usual_period=2),
    }


def _olmo2(keys: Keys) -> Settings:
    settings = decoder(keys)
    if not (window := keys.get("attention.sliding_window", int, 0)):
        return settings
    rope = settings["rope_parameters"]
    return settings | {
        "model_type": "olmo3",
        "sliding_window": window,
        "layer_types": window_types(keys, usual_period=4),
        "rope_parameters": with_window_rope(keys, rope, rope["rope_theta"]),
    }


def _phi3(keys: Keys) -> Settings:
    window = keys.get("attention.sliding_window", int, 0) or None
    return decoder(keys) | {"sliding_window": window, ORIGINAL: original_context(keys)}


def _gpt2(keys: Keys) -> Settings:
    return {
        "n_inner": keys.get("feed_forward_length", int),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


GPT_OSS = Architecture("gpt_oss", _gpt_oss, NAMES | {"ffn_norm": "post_attention_norm", "sinks": "attn_sinks"})
OLMO2 = Architecture("olmo2", _olmo2, NAMES | {"joint_q_norm": "attn_q_norm", "joint_k_norm": "attn_k_norm"})
PHI3 = Architecture("phi3", _phi3, NAMES | {"gate": "ffn_up"})
GPT2 = Architecture("gpt2", _gpt2, NAMES | {"positions": "position_embd"}, has_rope=False)
