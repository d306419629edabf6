"""A whole model, and one layer of it."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal

from jaxllm.config.additions import LayerInputs, NGrams, Streams
from jaxllm.config.feed_forwards import Dense, Experts
from jaxllm.config.mixers import Attention, Mixer, Rope

FloatType = Literal["float32", "bfloat16", "float16"]
Activation = Literal["silu", "gelu", "gelu_tanh"]
# "rms" adds epsilon under the root, "rms_clamped" bounds the root by it, and "layer" removes the mean first.
NormKind = Literal["rms", "rms_clamped", "layer"]
Biased = Literal["qkv", "attention_out", "ffn", "head", "norm"]

PAGE = 64  # The tokens in a page of the cache: two tiles of the CPU kernel, or one of the GPU's.
SPARE_PAGE = 0  # Padding is written here, and no sequence owns it.
_OF_THE_USUAL_LAYER = (
    "rope",
    "window_rope",
    "windows",
    "qk_norm",
    "query_scale",
    "per_dim_query_scale",
    "score_cap",
    "experts",
)


@dataclass(frozen=True)
class LayerConfig:
    """All that one layer does: it mixes tokens, and then transforms each on its own."""

    mixer: Mixer
    ffn: Dense | Experts | None
    ngrams: NGrams | None = None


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
    logit_scale: float = 1.0
    logit_cap: float | None = None
    biases: tuple[Biased, ...] = ()

    norm: NormKind = "rms"
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0  # Added to every norm's scale.
    pre_norms: bool = True  # Before each mixer and feed-forward.
    sandwich_norms: bool = False  # After each.

    residual_scale: float = 1.0  # Multiplies what each mixer and feed-forward adds.
    layer_scales: bool = False  # Each layer's whole output has a learned factor.
    layer_inputs: LayerInputs | None = None
    streams: Streams | None = None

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
    has_usual_layer: bool = True  # False after `with_layers`.

    def with_layers(self, layers: Iterable[LayerConfig]) -> "Config":
        """A config of just these layers. An edit to a field of the usual layer would do nothing, so it is refused."""
        blank = {field.name: field.default for field in fields(self) if field.name in _OF_THE_USUAL_LAYER}
        return replace(self, **blank, layer_overrides=tuple(layers), has_usual_layer=False)  # pyright: ignore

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
        for field in () if self.has_usual_layer else fields(self):
            if field.name in _OF_THE_USUAL_LAYER and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} has no effect on this model; edit its layer_overrides instead")
        overrides = self.layer_overrides or (None,) * self.layers
        return tuple(override or self._usual_layer(index) for index, override in enumerate(overrides))

    @property
    def attentions(self) -> list[Attention]:
        """Each call of attention, be it a mixer or a mixer's `attention`."""
        mixers = (getattr(layer.mixer, "attention", layer.mixer) for layer in self.layer_configs)
        return [mixer for mixer in mixers if isinstance(mixer, Attention)]

    @cached_property
    def long_rope_after(self) -> int | None:
        """Past this length LongRoPE changes frequencies, so keys that were cached before are stale."""
        ropes = (mixer.rope for mixer in self.attentions)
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
