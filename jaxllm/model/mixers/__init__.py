"""The part of a layer that mixes tokens. Each kind is one file with three functions.

`parameters` gives the mixer's fields of `Layer`. `state` says what it keeps between calls: one state or a tuple of
them. `apply` gives what the layer's `attention_out` then projects, and the state after the batch's live tokens.
"""

from typing import Any

from jaxllm.config import Attention, GatedDelta, IndexedAttention, LatentAttention, Mamba2, Mixer, ShortConv
from jaxllm.model.mixers import attention, gated_delta, indexed_attention, latent_attention, mamba2, short_conv

MIXERS: dict[type, Any] = {
    Attention: attention,
    IndexedAttention: indexed_attention,
    LatentAttention: latent_attention,
    GatedDelta: gated_delta,
    Mamba2: mamba2,
    ShortConv: short_conv,
}


def mixer_of(config: Mixer) -> Any:
    return MIXERS[type(config)]
