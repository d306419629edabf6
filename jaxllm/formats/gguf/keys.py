"""Every metadata key that can bear on a result is applied, known to be harmless, or refused.

A key that is in none of these tables is refused too: a later llama.cpp may have given it a meaning.
"""

from typing import Any

from jaxllm.formats.gguf.header import Header

# The keys under the architecture's name, such as `llama.block_count`.
_SIZES = {"block_count", "context_length", "embedding_length", "feed_forward_length", "attention.head_count"}
_ROTARY = _SIZES | {
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.type",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
}
_ONE_ROPE = _ROTARY | {"rope.scaling.attn_factor"}
_WINDOWS = {"attention.sliding_window", "attention.sliding_window_pattern", "final_logit_softcapping"}
APPLIED = {
    "llama": _ONE_ROPE,
    "qwen2": _ONE_ROPE,
    "qwen3": _ONE_ROPE,
    "qwen3moe": _ONE_ROPE | {"expert_count", "expert_used_count", "expert_feed_forward_length"},
    "gemma": _ONE_ROPE,
    "gemma2": _ONE_ROPE | _WINDOWS | {"attn_logit_softcapping"},
    "gemma3": _ROTARY | _WINDOWS | {"rope.freq_base_swa"},
    "phi3": _ONE_ROPE | {"attention.sliding_window"},
    "gpt2": _SIZES | {"attention.layer_norm_epsilon"},
}
# Harmless in an architecture that does not apply them.
HARMLESS = {
    # They repeat what the tensors' shapes say, and those are checked.
    "vocab_size",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    # The converter copies them from any config, and neither llama.cpp nor transformers uses them here.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "attention.rope_pattern",
    "attention.sliding_window",
    "attn_logit_softcapping",
    "expert_gating_func",
    "rope.scaling.yarn_ext_factor",
    "use_parallel_residual",
    # llama.cpp works YaRN's scale out from the factor, whatever this says. It holds DeepSeek's `attn_factor`, which
    # transformers does not read either.
    "rope.scaling.yarn_attn_factor",
    # They describe the model, or its use for embeddings.
    "pooling_type",
    "rope.scaling.finetuned",
    "tensor_data_layout",
}
# Accepted only with a value that changes nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "nextn_predict_layers": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}

# The keys under `tokenizer.ggml`. Those that end in `_token_id` only name a token, and are always accepted.
TOKENIZER_APPLIED = {"model", "pre", "tokens", "token_type", "scores", "merges", "suppress_tokens", "normalizer.nfc"}
TOKENIZER_APPLIED |= {"add_bos_token", "add_eos_token", "add_space_prefix", "metaspace.prepend_scheme"}
TOKENIZER_HARMLESS = {
    "add_sep_token",  # For pairs of texts.
    "token_type_count",  # Likewise.
    "add_padding_token",  # No tokenizer adds either.
    "add_unknown_token",
    "added_tokens",  # They are among the tokens too.
    "clean_spaces",  # Would take the spaces before punctuation out of a reply, which is given as the model wrote it.
}
TOKENIZER_NEUTRAL = dict.fromkeys(
    ["normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"], (False,)
)

# The keys under `general.sampling`.
SAMPLING_APPLIED = {"temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n"}
SAMPLING_HARMLESS = {"mirostat_tau", "mirostat_eta", "xtc_threshold"}  # Of samplers that must be off.
SAMPLING_NEUTRAL = {"mirostat": (0,), "xtc_probability": (0,)}


def check_keys(header: Header, architecture: str) -> None:
    """The other keys under `general`, and those under `split` or `quantize`, say where the file came from."""
    token_names = {key.removeprefix("tokenizer.ggml.") for key in header.metadata if key.endswith("_token_id")}
    _check(header, f"{architecture}.", APPLIED[architecture] | HARMLESS, NEUTRAL)
    _check(header, "tokenizer.ggml.", TOKENIZER_APPLIED | TOKENIZER_HARMLESS | token_names, TOKENIZER_NEUTRAL)
    _check(header, "general.sampling.", SAMPLING_APPLIED | SAMPLING_HARMLESS, SAMPLING_NEUTRAL)
    _check(header, "prism.", set(), {})  # Weights that are stored rotated.


def _check(header: Header, prefix: str, accepted: set[str], neutral: dict[str, tuple[Any, ...]]) -> None:
    for key, value in header.metadata.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and name not in accepted and value not in neutral.get(name, ()):
            raise ValueError(f"its key {key!r:.80} is {value!r:.40}, which is not supported; use a file without it")
