"""The part of a layer that mixes tokens. Each kind is one file with `parameters`, `state` and `apply`."""

from types import ModuleType

from jaxllm.config import Attention, GatedDelta, Mamba2, Mixer, ShortConv
from jaxllm.model.mixers import attention, gated_delta, mamba2, short_conv

MIXERS: dict[type, ModuleType] = {Attention: attention, GatedDelta: gated_delta, Mamba2: mamba2, ShortConv: short_conv}


def mixer_of(config: Mixer) -> ModuleType:
    return MIXERS[type(config)]
