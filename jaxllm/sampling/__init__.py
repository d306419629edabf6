"""The sampler's settings, its state and its definition."""

from jaxllm.sampling.seeds import row_seeds
from jaxllm.sampling.settings import Sampling
from jaxllm.sampling.state import SamplerState

__all__ = ["SamplerState", "Sampling", "row_seeds"]
