"""What makes one model differ from another. Every family is a `Config` of the one decoder."""

from dataclasses import dataclass
from typing import Literal

FloatType = Literal["float32", "bfloat16", "float16"]
Activation = Literal["silu", "gelu", "gelu_tanh"]
# "rms" adds epsilon under the root, "rms_clamped" bounds the root by it, and "layer" removes the mean first.
NormKind = Literal["rms", "rms_clamped", "layer"]
Biased = Literal["qkv", "attention_out", "ffn", "head", "norm"]


@dataclass(frozen=True)
class Rope:
    """Rotary positions, with any scaling already folded into the frequencies.

    Dimension i turns with dimension i + len(frequencies); a head's remaining dimensions do not turn.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0  # Multiplies the sines and cosines.
    long_frequencies: tuple[float, ...] | None = None  # LongRoPE: for a sequence longer than `long_after`.
    long_after: int = 0

    def __post_init__(self) -> None:
        if self.long_frequencies == self.frequencies:  # Nothing changes at that length, whichever file said so.
            object.__setattr__(self, "long_frequencies", None)
            object.__setattr__(self, "long_after", 0)

    def check_unchanged(self, shortest: int, longest: int) -> None:
        """For callers that cannot turn their cached keys anew."""
        if self.long_frequencies and shortest <= self.long_after < longest:
            raise ValueError(
                f"this model's RoPE changes past {self.long_after} tokens, which the reply could pass; "
                "lower max_new_tokens, or use generate without beams"
            )

    @classmethod
    def plain(cls, dims: int, base: float = 10_000.0) -> "Rope":
        return cls(tuple(base ** (-i / dims) for i in range(0, dims, 2)))


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    hidden: int
    normalize: bool  # Whether the chosen experts' shares are scaled to sum to 1.
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Config:
    vocab: int  # Rows of the embedding and the head.
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    family: str = "llama"
    dtype: FloatType = "float32"
    eos_ids: tuple[int, ...] = ()
    token_limit: int | None = None  # The tokenizer's size, where the head has spare rows that must not be drawn.

    embedding_scale: float = 1.0
    positions: Literal["learned", "sinusoidal"] | None = None  # Added to the embedding.
    tied_head: bool = False
    logit_cap: float | None = None
    biases: tuple[Biased, ...] = ()

    norm: NormKind = "rms"
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0  # Added to every norm's scale.
    sandwich_norms: bool = False

    rope: Rope | None = None
    window_rope: Rope | None = None  # Takes the place of `rope` in layers with a window.
    windows: tuple[int | None, ...] = ()  # One per layer, or none at all.
    qk_norm: bool = False
    query_scale: float | None = None  # head_dim ** -0.5 by default.
    per_dim_query_scale: bool = False
    score_cap: float | None = None
    prefix_lm: bool = False

    activation: Activation = "silu"
    gated: bool = True
    experts: Experts | None = None

    @property
    def drawable(self) -> int:
        """Ids below this can be drawn."""
        return min(self.vocab, self.token_limit or self.vocab)

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def layer_rope(self, layer: int) -> Rope | None:
        return self.window_rope if self.window_rope and self.window(layer) else self.rope
