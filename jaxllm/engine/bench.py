"""How fast a model runs through `generate`, and how much memory traffic and arithmetic that stands for."""

import dataclasses
import statistics
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxllm.config import Experts
from jaxllm.engine.calls import generate
from jaxllm.engine.model import Model
from jaxllm.model.costs import layer_products
from jaxllm.model.params import Params
from jaxllm.weights.quantized import Quantized


@dataclass(frozen=True)
class Rates:
    """Per second. Bytes and operations are those of the weights alone: attention's are left out."""

    tokens: float
    bytes: float
    operations: float


def time_decode(model: Model, batch: int, tokens: int, rounds: int) -> Rates:
    """Replies of `tokens` tokens to prompts of one, which leaves nothing to prefill."""
    steps = tokens / _seconds(model, batch, 1, tokens, rounds)
    return Rates(batch * steps, bytes_read(model.packed, batch) * steps, _operations(model, batch, batch) * steps)


def time_prefill(model: Model, tokens: int, rounds: int) -> Rates:
    """A prompt of `tokens` tokens, up to its first new one."""
    seconds = _seconds(model, 1, tokens, 1, rounds)
    return Rates(tokens / seconds, bytes_read(model.packed, tokens) / seconds, _operations(model, tokens, 1) / seconds)


def bytes_read(params: Params, tokens: int = 1) -> float:
    """The weights that a step of so many tokens reads: no table of embeddings, and only the experts likely chosen."""
    unread = _nbytes((params.embedding, params.positions))
    for layer, own in zip(params.layers, params.config.layer_configs, strict=True):
        if isinstance(own.ffn, Experts):
            unread += (1 - own.ffn.per_token / own.ffn.count) ** tokens * _nbytes((layer.ffn_in, layer.ffn_out))
    return params.nbytes - unread


def product_type(params: Params) -> str:
    """The type that most of the model's products are taken in."""
    parts = jax.tree.leaves(params.layers, is_leaf=lambda node: isinstance(node, Quantized))
    in_integers = params.backend.linear.name == "numba" and params.config.dtype != "float32"
    return "int8" if in_integers and any(isinstance(part, Quantized) for part in parts) else params.config.dtype


def _seconds(model: Model, batch: int, prompt_tokens: int, new_tokens: int, rounds: int) -> float:
    """The median of `rounds` calls, after one that compiles."""
    model = dataclasses.replace(model, max_batch=batch, defaults={})  # A cache of its own, and greedy.
    random, seconds = np.random.default_rng(0), []
    for _ in range(1 + rounds):
        # The scheduler would skip a prompt that it has seen.
        prompts = random.integers(model.config.drawable, size=(batch, prompt_tokens))
        start = time.perf_counter()
        generate(model, prompts, max_new_tokens=new_tokens, eos_token_id=[])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def _operations(model: Model, tokens: int, logits: int) -> float:
    """A multiplication and an addition for each weight that a token meets. Only `logits` tokens meet the head."""
    config = model.config
    return 2 * (tokens * layer_products(config) + logits * config.vocab * config.width)


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
