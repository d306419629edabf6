"""What makes one model differ from another. Every family is a `Config` of the one decoder."""

from jaxllm.config.feed_forwards import Dense, Experts
from jaxllm.config.mixers import Attention, GatedDelta, Mamba2, Mixer, Rope, ShortConv
from jaxllm.config.model import PAGE, SPARE_PAGE, Activation, Biased, Config, FloatType, LayerConfig, NormKind

__all__ = [
    "PAGE",
    "SPARE_PAGE",
    "Activation",
    "Attention",
    "Biased",
    "Config",
    "Dense",
    "Experts",
    "FloatType",
    "GatedDelta",
    "LayerConfig",
    "Mamba2",
    "Mixer",
    "NormKind",
    "Rope",
    "ShortConv",
]
