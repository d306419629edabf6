"""The feed-forward part of a layer that is a mixture of experts."""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool

from jaxllm.config import Config
from jaxllm.layers import Hidden
from jaxllm.model.params import Layer
from jaxllm.ops.linear import linear
from jaxllm.sharding import sharding, tensor_sharding
from jaxllm.weights.nodes import Linear


def mixture(x: Hidden, layer: Layer, live: Bool[Array, "batch time"], config: Config, mesh: Mesh | None) -> Hidden:
    experts = config.experts
    assert experts and layer.router

    def inward(x: Hidden, live: Array, router: Linear, weights: Linear) -> tuple[Array, Array, Array, Array]:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(linear(x, router, live=live)), experts.per_token)
        if experts.normalize:
            shares /= shares.sum(-1, keepdims=True)
        x, live = (jnp.repeat(array[:, :, None], experts.per_token, axis=2) for array in (x, live))
        return linear(x, weights, live=live, experts=chosen), live, chosen, shares

    def outward(hidden: Array, live: Array, chosen: Array, shares: Array, weights: Linear) -> Hidden:
        y = (linear(hidden, weights, live=live, experts=chosen) * shares[..., None]).sum(2)
        return y if weights.matrices[0].shape[-1] == experts.hidden else jax.lax.psum(y, "model")

    if mesh:  # Left to itself, the compiler would sort rows across devices, and add up each block on its own.
        (data,) = sharding(mesh, config, ["batch"], x.shape).spec or [None]
        rows, whole = PartitionSpec(data), PartitionSpec()
        up = tensor_sharding(mesh, config, [None, "expert_hidden", None], layer.ffn_in).spec
        down = tensor_sharding(mesh, config, [None, None, "expert_hidden"], layer.ffn_out.matrices[0]).spec
        hidden_up, hidden_down = (PartitionSpec(data, None, None, *spec[-1:]) for spec in (up, down))
        local = functools.partial(jax.shard_map, mesh=mesh)
        inward = local(inward, in_specs=(rows, rows, whole, up), out_specs=(hidden_up, rows, rows, rows))
        outward = local(outward, in_specs=(hidden_down, rows, rows, rows, down), out_specs=rows)
    return outward(*inward(x, live, layer.router, layer.ffn_in), layer.ffn_out)
