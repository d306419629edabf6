"""A gated short convolution, as in LFM2: `out(gate * convolve(input_gate * input))`."""

from typing import Any

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch
from jaxllm.cache.state import Recurrent, RecurrentState, State
from jaxllm.config import Config, ShortConv
from jaxllm.layers import Hidden
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.attend import Mixed
from jaxllm.ops.linear import projections
from jaxllm.ops.recurrent import convolve_with_state
from jaxllm.weights.nodes import Convolution


def parameters(config: ShortConv, declare: Declare) -> dict[str, Any]:
    width, channels = declare.width, ("hidden", config.channels)
    inward = [declare.tensor(name, channels, width) for name in ("input_gate", "mixer_gate", "mixer_in")]
    return {
        "qkv": declare.linear(*inward, biased=config.bias),
        "heads": declare.convolution(config.taps, config.channels, config.bias),
        "attention_out": declare.linear(declare.tensor("mixer_out", width, channels), biased=config.bias),
    }


def state(config: ShortConv, earlier: list[State]) -> State:
    return Recurrent((config.taps - 1, config.channels), None)


def apply(
    config: ShortConv,
    layer: Layer,
    x: Hidden,
    batch: Batch,
    kept: RecurrentState | None,
    model: Config,
    backend: Backend,
) -> tuple[Mixed, RecurrentState]:
    assert isinstance(layer.heads, Convolution)
    input_gate, gate, inputs = projections(x, layer.qkv, norm=layer.attention_norm, live=batch.live)
    mixed, kept = convolve_with_state(input_gate * inputs, layer.heads, None, batch, kept, backend)
    return gate * mixed, kept
