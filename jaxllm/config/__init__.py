"""What makes one model differ from another. Every family is a `Config` of the one decoder."""

from jaxllm.config.additions import LayerInputs, Multiplier, NGrams, Streams
from jaxllm.config.feed_forwards import ClampedSwiglu, Dense, Experts
from jaxllm.config.mixers import (
    Attention,
    GatedDelta,
    IndexedAttention,
    LatentAttention,
    Mamba2,
    Mixer,
    Rope,
    ShortConv,
)
from jaxllm.config.model import PAGE, SPARE_PAGE, Activation, Biased, Config, FloatType, LayerConfig, NormKind

__all__ = [
    "PAGE",
    "SPARE_PAGE",
    "Activation",
    "Attention",
    "Biased",
    "ClampedSwiglu",
    "Config",
    "Dense",
    "Experts",
    "FloatType",
    "GatedDelta",
    "IndexedAttention",
    "LatentAttention",
    "LayerConfig",
    "LayerInputs",
    "Mamba2",
    "Mixer",
    "Multiplier",
    "NGrams",
    "NormKind",
    "Rope",
    "ShortConv",
    "Streams",
]
