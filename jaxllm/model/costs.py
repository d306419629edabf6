"""The arithmetic that a token takes, counted in multiplications."""

import math

import jax

from jaxllm.config import Config, Experts
from jaxllm.model.packing import is_linear
from jaxllm.model.params import layout, specs
from jaxllm.weights.nodes import Linear


def multiplied(config: Config) -> tuple[Linear, ...]:
    """The declared matrices that a token is multiplied by. The embedding is only looked up."""
    nodes = jax.tree.leaves(layout(config).replace(embedding=None), is_leaf=is_linear)
    return tuple(filter(is_linear, nodes))


def layer_products(config: Config) -> int:
    """In the layers' matrices, of which a token meets only its own experts."""
    total = 0
    for name, spec in specs(config).items():
        if name.startswith("layers.") and len(spec.shape) > 1 and not spec.is_table:
            ffn = config.layer_configs[int(name.split(".")[1])].ffn
            is_stack = isinstance(ffn, Experts) and len(spec.shape) == 3 and spec.axes[0] == "experts"
            total += math.prod(spec.shape[1:]) * ffn.per_token if is_stack else math.prod(spec.shape)  # pyright: ignore
    return total


def attention_cost(config: Config) -> float:
    """What each earlier position adds to a token's arithmetic, as a fraction of `layer_products`."""
    mixers = [mixer for mixer in config.attentions if mixer.window is None]
    return sum(mixer.heads * (mixer.head_dim + mixer.value_dim) for mixer in mixers) / layer_products(config)
