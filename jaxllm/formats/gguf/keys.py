"""Every metadata key that can bear on a result is applied, known to be harmless, or refused.

A key that is none of these is refused too: a later llama.cpp may have given it a meaning.
"""

from typing import Any, NoReturn

import numpy as np

from jaxllm.formats.fields import MAX_LAYERS
from jaxllm.formats.gguf.header import REQUIRED, Header

# The keys under the architecture's name, such as `llama.block_count`, are applied if its table reads them.
# These are harmless where it does not.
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


class Keys:
    """The keys under the file's architecture. It records those that are read, so that the others can be refused."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.architecture = header.get("general.architecture", str)
        self.applied: set[str] = set()
        self.blocks = self.get("block_count", int)
        if not 0 < self.blocks <= MAX_LAYERS:
            self.refuse("block_count")
        self.layers = self.blocks

    def skip_prediction_heads(self) -> None:
        """They are stored as the last blocks."""
        heads = self.get("nextn_predict_layers", int, 0)
        if not 0 <= heads < self.blocks:
            self.refuse("nextn_predict_layers")
        self.layers = self.blocks - heads

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self.header.get(self._apply(key), kind, default)
        if type(value) is float and abs(value) < 1e38:
            return float(str(np.float32(value)))  # The 1e-06 that was stored as a float32, and not 9.999e-07.
        return value

    def items(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        return self.header.items(self._apply(key), kind, default)

    def by_layer(self, key: str, kind: type, default: Any = REQUIRED) -> list[Any]:
        """The file has one value for all blocks, or one for each."""
        if not self.is_list(key):
            return [self.get(key, kind, default)] * self.layers
        values = self.items(key, kind)
        if len(values) != self.blocks:
            self.refuse(key)
        return values[: self.layers]

    def require(self, key: str, value: Any) -> None:
        """The key is absent, or has this value."""
        if self.get(key, type(value), value) != value:
            self.refuse(key)

    def is_list(self, key: str) -> bool:
        return isinstance(self.header.metadata.get(f"{self.architecture}.{key}"), list)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def refuse(self, key: str) -> NoReturn:
        _refuse(self.header, f"{self.architecture}.{key}")

    def _apply(self, key: str) -> str:
        self.applied.add(key)
        return f"{self.architecture}.{key}"


def check_keys(keys: Keys, harmless: frozenset[str]) -> None:
    """The other keys under `general`, and those under `split` or `quantize`, say where the file came from."""
    header = keys.header
    token_names = {key.removeprefix("tokenizer.ggml.") for key in header.metadata if key.endswith("_token_id")}
    _check(header, f"{keys.architecture}.", keys.applied | HARMLESS | harmless, NEUTRAL)
    _check(header, "tokenizer.ggml.", TOKENIZER_APPLIED | TOKENIZER_HARMLESS | token_names, TOKENIZER_NEUTRAL)
    _check(header, "general.sampling.", SAMPLING_APPLIED | SAMPLING_HARMLESS, SAMPLING_NEUTRAL)
    _check(header, "prism.", set(), {})  # Weights that are stored rotated.


def _check(header: Header, prefix: str, accepted: set[str], neutral: dict[str, tuple[Any, ...]]) -> None:
    for key, value in header.metadata.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and name not in accepted and value not in neutral.get(name, ()):
            _refuse(header, key)


def _refuse(header: Header, key: str) -> NoReturn:
    value = header.metadata.get(key)
    raise ValueError(f"its key {key!r:.80} is {value!r:.40}, which is not supported; use a file without it")
