"""What makes one model differ from another. Every family is a `Config` of the one decoder."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

FloatType = Literal["float32", "bfloat16", "float16"]
Activation = Literal["silu", "gelu", "gelu_tanh"]
# "rms" adds epsilon under the root, "rms_clamped" bounds the root by it, and "layer" removes the mean first.
NormKind = Literal["rms", "rms_clamped", "layer"]
Biased = Literal["qkv", "attention_out", "ffn", "head", "norm"]

PAGE = 64  # The tokens in a page of the cache: two tiles of the CPU kernel, or one of the GPU's.
SPARE_PAGE = 0  # Padding is written here, and no sequence owns it.


@dataclass(frozen=True)
class Rope:
    """Rotary positions, with any scaling already folded into the frequencies.

    Dimension i turns with dimension i + len(frequencies); a head's remaining dimensions do not turn.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0  # Multiplies the sines and cosines.
    long_frequencies: tuple[float, ...] | None = None  # LongRoPE: for a sequence longer than `long_after`.
    long_after: int = 0
    max_length: int | None = None  # A longer sequence would need other frequencies, so it is refused.

    def __post_init__(self) -> None:
        if self.long_frequencies == self.frequencies:  # Nothing changes at that length, whichever file said so.
            object.__setattr__(self, "long_frequencies", None)
            object.__setattr__(self, "long_after", 0)

    @classmethod
    def plain(cls, dims: int, base: float = 10_000.0) -> "Rope":
        return cls(tuple(base ** (-i / dims) for i in range(0, dims, 2)))


@dataclass(frozen=True)
class Attention:
    """A mixer of grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int  # Of queries and keys.
    value_dim: int
    scale: float  # Multiplies the attention logits.
    rope: Rope | None = None
    window: int | None = None  # A token sees so many, itself included.
    cap: float | None = None  # A soft cap on the attention logits.
    qk_norm: bool = False
    per_dim_query_scale: bool = False
    sinks: bool = False  # Each head has a learned logit that takes part in its softmax and has no value.
    kv_layer: int | None = None  # An earlier layer whose keys and values this one reads, having none of its own.

    @property
    def group(self) -> int:
        """The query heads that read one key head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class Dense:
    """A feed-forward that every token passes whole."""

    hidden: int


@dataclass(frozen=True)
class Experts:
    """A feed-forward that routes each token to a few of its experts."""

    count: int
    per_token: int
    hidden: int
    normalize: bool  # Whether the chosen experts' routing weights are scaled to sum to 1.
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class LayerConfig:
    """All that one layer does: it mixes tokens, and then transforms each on its own."""

    mixer: Attention
    ffn: Dense | Experts | None


@dataclass(frozen=True)
class Config:
    """A model. Its fields describe the usual layer, and `layer_overrides` any that differ."""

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

    layer_overrides: tuple[LayerConfig | None, ...] = ()  # One per layer, or none at all.

    @property
    def drawable(self) -> int:
        """Ids below this can be drawn."""
        return min(self.vocab, self.token_limit or self.vocab)

    @cached_property
    def layer_configs(self) -> tuple[LayerConfig, ...]:
        """What the decoder runs."""
        for name in "windows", "layer_overrides":
            if len(getattr(self, name)) not in (0, self.layers):
                raise ValueError(f"{name} must have one entry for each of the {self.layers} layers, or none")
        overrides = self.layer_overrides or (None,) * self.layers
        return tuple(override or self._usual_layer(index) for index, override in enumerate(overrides))

    @cached_property
    def long_rope_after(self) -> int | None:
        """Past this length LongRoPE changes frequencies, so keys that were cached before are stale."""
        ropes = (layer.mixer.rope for layer in self.layer_configs)
        lengths = {rope.long_after for rope in ropes if rope and rope.long_frequencies}
        if len(lengths) > 1:
            raise ValueError(f"LongRoPE must change at one length in every layer, not at {sorted(lengths)}")
        return lengths.pop() if lengths else None

    def _usual_layer(self, index: int) -> LayerConfig:
        window = self.windows[index] if self.windows else None
        mixer = Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            value_dim=self.head_dim,
            scale=self.query_scale or self.head_dim**-0.5,
            rope=self.window_rope if self.window_rope and window else self.rope,
            window=window,
            cap=self.score_cap,
            qk_norm=self.qk_norm,
            per_dim_query_scale=self.per_dim_query_scale,
        )
        is_sparse = self.experts is not None and index not in self.experts.dense_layers
        return LayerConfig(mixer, self.experts if is_sparse else Dense(self.hidden))
