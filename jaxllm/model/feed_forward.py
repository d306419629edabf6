"""The part of a layer that transforms each token on its own: one dense network, or a mixture of experts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import Config, Dense, Experts
from jaxllm.layers import Hidden, normalize
from jaxllm.model.weights import Declare, Layer
from jaxllm.ops.linear import feed_forward, linear
from jaxllm.sharding import sharding, tensor_sharding
from jaxllm.weights.nodes import Linear, Norm


class Routing(NamedTuple):
    experts: Int[Array, "tokens per_token"]
    weights: Float[Array, "tokens per_token"]
    live: Bool[Array, "tokens per_token"]


def parameters(ffn: Dense | Experts, declare: Declare) -> dict[str, Any]:
    """The feed-forward's fields of `Layer`."""
    config, width = declare.config, declare.width
    biased = "ffn" in config.biases
    fields = {}
    if isinstance(ffn, Experts):
        if biased:
            raise ValueError("experts cannot have biases; leave 'ffn' out of the config's biases")
        stack, hidden = [("experts", ffn.count)], ("expert_hidden", ffn.hidden)
        fields["router"] = declare.linear(declare.tensor("router", *stack, width))
    else:
        stack, hidden = [], ("hidden", ffn.hidden)
    inward = [declare.tensor(name, *stack, hidden, width) for name in (["gate", "up"] if config.gated else ["up"])]
    return fields | {
        "ffn_norm": declare.norm("ffn_norm"),
        "ffn_in": declare.linear(*inward, biased=biased, activation=config.activation),
        "ffn_out": declare.linear(declare.tensor("down", *stack, width, hidden), biased=biased),
        "ffn_out_norm": declare.norm("ffn_out_norm") if config.sandwich_norms else None,
    }


def apply(
    ffn: Dense | Experts, layer: Layer, x: Hidden, live: Bool[Array, " tokens"], config: Config, mesh: Mesh | None
) -> Hidden:
    """`x + ffn(norm(x))` at the live tokens."""
    assert layer.ffn_in and layer.ffn_out
    if isinstance(ffn, Dense):
        return feed_forward(x, layer.ffn_in, layer.ffn_out, norm=layer.ffn_norm, out_norm=layer.ffn_out_norm, live=live)

    def inward(x: Hidden, live: Array, norm: Norm, router: Linear, weights: Linear) -> tuple[Array, Routing]:
        routing = _route(ffn, linear(x, router, norm=norm, live=live), live)
        copies = jnp.repeat(x[:, None], ffn.per_token, axis=1)
        return linear(copies, weights, norm=norm, live=routing.live, experts=routing.experts), routing

    def outward(hidden: Array, routing: Routing, weights: Linear) -> Hidden:
        results = linear(hidden, weights, live=routing.live, experts=routing.experts)
        y = _ordered_sum(results * routing.weights[..., None])[:, 0]
        is_split = weights.matrices[0].shape[-1] != ffn.hidden
        return jax.lax.psum(y, "model") if is_split else y

    if mesh:  # Left to itself, the compiler would sort rows across devices, and add up each block on its own.
        (data,) = sharding(mesh, config, ["batch"], x.shape).spec or [None]
        rows, whole = PartitionSpec(data), PartitionSpec()
        up = tensor_sharding(mesh, config, [None, "expert_hidden", None], layer.ffn_in).spec
        down = tensor_sharding(mesh, config, [None, None, "expert_hidden"], layer.ffn_out.matrices[0]).spec
        hidden_up, hidden_down = (PartitionSpec(data, None, *spec[-1:]) for spec in (up, down))
        local = functools.partial(jax.shard_map, mesh=mesh)
        inward = local(inward, in_specs=(rows, rows, whole, whole, up), out_specs=(hidden_up, rows))
        outward = local(outward, in_specs=(hidden_down, rows, down), out_specs=rows)
    assert layer.ffn_norm and layer.router
    hidden, routing = inward(x, live, layer.ffn_norm, layer.router, layer.ffn_in)
    return x + normalize(outward(hidden, routing, layer.ffn_out), layer.ffn_out_norm)


def _route(ffn: Experts, logits: Float[Array, "tokens experts"], live: Bool[Array, " tokens"]) -> Routing:
    """The best experts, weighted by a softmax over them alone if `ffn.normalize`, and otherwise over all."""
    best, experts = jax.lax.top_k(logits, ffn.per_token)
    peak = jax.lax.stop_gradient(best[:, :1])
    weights = jnp.exp(best - peak)
    weights /= _ordered_sum(weights if ffn.normalize else jnp.exp(logits - peak))
    return Routing(experts, weights, jnp.repeat(live[:, None], ffn.per_token, axis=1))


def _ordered_sum(x: Float[Array, "tokens terms ..."]) -> Float[Array, "tokens 1 ..."]:
    """XLA's own sum picks its order by the array's shape, which would let a token's bits depend on its batch."""
    while x.shape[1] > 1:
        half = x.shape[1] // 2
        x = jnp.concatenate([x[:, :half] + x[:, half : 2 * half], x[:, 2 * half :]], axis=1)
    return x
