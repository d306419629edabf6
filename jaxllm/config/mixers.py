"""The ways in which a layer mixes tokens."""

from dataclasses import dataclass
from typing import Literal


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
    joint_qk_norm: bool = False  # Norms over all heads together, where `qk_norm` has them over each.
    v_norm: bool = False  # An RMS norm without weights, over each head's value.
    k_as_v: bool = False  # The keys' projection gives the values too.
    gate: Literal["values", "heads"] | None = None  # A sigmoid gates each number of the result, or each head.
    # Queries are multiplied by `1 + query_growth * log(1 + position // query_growth_period)`.
    query_growth: float = 0.0
    query_growth_period: int = 1

    @property
    def group(self) -> int:
        """The query heads that read one key head."""
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class IndexedAttention:
    """Attention in which a small indexer picks, for each query, the blocks of keys that it sees."""

    attention: Attention
    heads: int  # Of the indexer's queries. It has one key for each block.
    head_dim: int
    block: int  # Tokens that are picked together.
    budget: int  # The most tokens that are picked. A query also sees its own unfinished block.


@dataclass(frozen=True)
class LatentAttention:
    """A mixer whose keys and values are all projections of one small latent, which is what it caches."""

    heads: int
    latent_dim: int
    query_rank: int | None  # Queries pass through so few numbers.
    key_dim: int  # Of the part of a head's query and key that has no position.
    value_dim: int
    scale: float
    rope: Rope  # Of the other part, whose key all heads share.
    interleaved_rope: bool = True  # Dimension 2i turns with dimension 2i + 1.
    norm_epsilon: float = 1e-6

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def attention(self) -> Attention:
        """What it comes to, once the keys' and values' projections are moved to the queries and the results."""
        return Attention(self.heads, 1, self.rope_dim + self.latent_dim, self.latent_dim, self.scale, self.rope)


@dataclass(frozen=True)
class GatedDelta:
    """A mixer of Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution before the recurrence.
    gate: Literal["silu", "sigmoid"] = "silu"  # Of the result.
    # Value head i reads key head `i % key_heads`, as in GGUF files. Otherwise neighbours share a key head.
    tiled_heads: bool = False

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


Mixer = Attention | IndexedAttention | LatentAttention | GatedDelta | Mamba2 | ShortConv
