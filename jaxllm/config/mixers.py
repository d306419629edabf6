"""The ways in which a layer mixes tokens."""

from dataclasses import dataclass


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
class GatedDelta:
    """A mixer of Gated DeltaNet. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution before the recurrence.

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Mamba2:
    """A mixer of Mamba-2. The heads of a group share their B and C."""

    heads: int
    head_dim: int
    state_dim: int
    groups: int
    taps: int
    convolution_bias: bool = True
    projection_bias: bool = False
    min_time_step: float = 0.0
    max_time_step: float | None = None

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.state_dim


@dataclass(frozen=True)
class ShortConv:
    """A mixer that is a gated convolution over the last few tokens."""

    channels: int
    taps: int
    bias: bool = False


Mixer = Attention | GatedDelta | Mamba2 | ShortConv
