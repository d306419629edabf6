"""The public names."""

from jaxllm.cache.kv import KVCache
from jaxllm.config import Config, Rope
from jaxllm.decoding.loop import Rollout, generate_tokens
from jaxllm.decoding.steps import decode, forward, pad, prefill, token_logprobs
from jaxllm.engine.calls import generate, score, stream
from jaxllm.engine.chat import Chat
from jaxllm.engine.loading import load, save
from jaxllm.engine.model import Model
from jaxllm.engine.results import Generation, Piece, Score
from jaxllm.formats.families import register_family
from jaxllm.layers import attention, gated_ffn, rms_norm, rope
from jaxllm.model.packing import pack
from jaxllm.model.params import Params, random_params
from jaxllm.ops.sample import sample
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.text.tools import CallDelta, ToolCall

__all__ = [
    "CallDelta",
    "Chat",
    "Config",
    "Generation",
    "KVCache",
    "Model",
    "Params",
    "Piece",
    "Rollout",
    "Rope",
    "SamplerState",
    "Sampling",
    "Score",
    "ToolCall",
    "attention",
    "decode",
    "forward",
    "gated_ffn",
    "generate",
    "generate_tokens",
    "load",
    "pack",
    "pad",
    "prefill",
    "random_params",
    "register_family",
    "rms_norm",
    "rope",
    "sample",
    "save",
    "score",
    "stream",
    "token_logprobs",
]
