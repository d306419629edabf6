"""`experts`: a mixture of experts, from the router's logits to the weighted sum.

The products are calls of `linear`, which groups rows by expert. The steps between them each have a CPU kernel too,
because XLA's sums and elementwise functions can round differently for each size of batch.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float

from jaxllm.config import Activation, Config, Experts
from jaxllm.config.feed_forwards import ClampedSwiglu
from jaxllm.layers import Hidden, activate, add_bias, normalize
from jaxllm.ops.cpu import experts as cpu
from jaxllm.ops.linear import add_branch, feed_forward, linear, projections
from jaxllm.sharding import sharding, tensor_sharding
from jaxllm.weights.experts import ExpertWeights, Routing, Shared
from jaxllm.weights.nodes import Linear, Norm
from jaxllm.weights.tiled import Tiled

ByChoice = Float[Array, "tokens per_token _"]
Biases = tuple[Float[Array, "experts hidden"], ...]  # The gate's and the up projection's, or none.


def experts(
    x: Hidden,
    router: Linear,
    ffn_in: Linear,
    ffn_out: Linear,
    weights: ExpertWeights,
    ffn: Experts,
    config: Config,
    mesh: Mesh | None,
    *,
    norm: Norm | None,
    out_norm: Norm | None,
    residual: Hidden | None,
    scale: float,
    live: Bool[Array, " tokens"],
) -> Hidden:
    """`residual + scale * out_norm(sum(weight * expert(norm(x))) + shared(norm(x)))`, over each token's experts.

    Tokens that are not `live` may be skipped, and their results are then undefined.
    """
    by_kernels = isinstance(router.matrices[0], Tiled)

    def choose(logits: Array, live: Array, selection_bias: Array | None, scales: Array | None) -> Routing:
        logit_scale = config.width**-0.5 if ffn.own_norms else 1.0
        return (cpu.route if by_kernels else _route)(logits, live, ffn, logit_scale, selection_bias, scales)

    def inward(x: Hidden, routing: Routing, norm: Norm | None, ffn_in: Linear, biases: Biases) -> ByChoice:
        if ffn_in.activation:
            return linear(x[:, None], ffn_in, norm=norm, live=routing.live, experts=routing.experts)
        gate, up = projections(x[:, None], ffn_in, norm=norm, live=routing.live, experts=routing.experts)
        activation = ffn.clamp or config.activation
        if by_kernels:
            return cpu.gated(gate, up, activation, routing.live, routing.experts, *biases)
        return _gated(gate, up, activation, routing, biases)

    def outward(hidden: ByChoice, routing: Routing, ffn_out: Linear) -> Hidden:
        results = linear(hidden, ffn_out, live=routing.live, experts=routing.experts)
        y = (results * routing.weights[..., None]).sum(1)
        is_split = ffn_out.matrices[0].shape[-1] != ffn.hidden
        return jax.lax.psum(y, "model") if is_split else y

    if mesh:  # Left to itself, the compiler would sort rows across devices, and add up each block on its own.
        (data,) = sharding(mesh, config, ["batch"], x.shape).spec or [None]
        rows, whole = PartitionSpec(data), PartitionSpec()
        up = tensor_sharding(mesh, config, [None, "expert_hidden", None], ffn_in).spec
        down = tensor_sharding(mesh, config, [None, None, "expert_hidden"], ffn_out.matrices[0]).spec
        hidden_up, hidden_down = (PartitionSpec(data, None, *spec[-1:]) for spec in (up, down))
        local = functools.partial(jax.shard_map, mesh=mesh)
        choose = local(choose, in_specs=(rows, rows, whole, whole), out_specs=rows)
        inward = local(inward, in_specs=(rows, rows, whole, up, up), out_specs=hidden_up)
        outward = local(outward, in_specs=(hidden_down, rows, down), out_specs=rows)

    logits, *shared_logit = projections(x, router, norm=weights.router_norm or norm, live=live)
    routing = choose(logits, live, weights.selection_bias, weights.expert_scales)
    biases = tuple(bias.reshape(ffn.count, -1) for bias in (weights.gate_bias, weights.up_bias) if bias is not None)
    hidden = inward(x, routing, weights.expert_norm or norm, ffn_in, biases)

    shared = Shared()
    if weights.shared_in and weights.shared_out:
        y = feed_forward(
            x, weights.shared_in, weights.shared_out, norm=norm, out_norm=weights.shared_out_norm, live=live
        )
        shared = Shared(y, *shared_logit)

    if by_kernels:
        results = linear(hidden, ffn_out, live=routing.live, experts=routing.experts)
        return cpu.combine(results, routing, weights, ffn.count, shared, out_norm, residual, scale)
    y = _with_shared(outward(hidden, routing, ffn_out), routing, weights, shared)
    return add_branch(residual, normalize(y, out_norm), scale)


def _route(
    logits: Float[Array, "tokens experts"],
    live: Bool[Array, " tokens"],
    ffn: Experts,
    logit_scale: float,
    selection_bias: Float[Array, " experts"] | None,
    expert_scales: Float[Array, " experts"] | None,
) -> Routing:
    scores = (jax.nn.sigmoid if ffn.scoring == "sigmoid" else jax.nn.softmax)(logits * logit_scale)
    ranked = add_bias(jax.lax.stop_gradient(scores), selection_bias)
    if ffn.groups > 1:
        grouped = ranked.reshape(len(ranked), ffn.groups, -1)
        two_best, _ = jax.lax.top_k(grouped, 2)
        _, best_groups = jax.lax.top_k(two_best.sum(-1), ffn.groups_per_token)
        is_open = jax.nn.one_hot(best_groups, ffn.groups, dtype=bool).any(1)
        ranked = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(ranked.shape)
    _, chosen = jax.lax.top_k(ranked, ffn.per_token)
    weights = jnp.take_along_axis(scores, chosen, axis=-1)
    if ffn.normalize:
        weights /= weights.sum(-1, keepdims=True) + ffn.normalize_epsilon
    if expert_scales is not None:
        weights *= jnp.take(expert_scales, chosen)
    return Routing(chosen, weights * ffn.routing_scale, jnp.broadcast_to(live[:, None], chosen.shape))


def _gated(
    gate: ByChoice, up: ByChoice, activation: Activation | ClampedSwiglu, routing: Routing, biases: Biases
) -> ByChoice:
    if biases:
        gate_bias, up_bias = (jnp.take(bias, routing.experts, axis=0) for bias in biases)
        gate, up = gate + gate_bias, up + up_bias
    if not isinstance(activation, ClampedSwiglu):
        return activate(activation, gate, up)
    gate = jnp.minimum(gate, activation.limit)
    up = jnp.clip(up, -activation.limit, activation.limit)
    return gate * jax.nn.sigmoid(activation.alpha * gate) * (up + 1)


def _with_shared(y: Hidden, routing: Routing, weights: ExpertWeights, shared: Shared) -> Hidden:
    """Completes the routed experts' weighted sum, and adds the shared expert's result."""
    if weights.down_bias is not None:  # After the sum over a mesh's shards, so that it is added once.
        biases = jnp.take(weights.down_bias.reshape(-1, y.shape[-1]), routing.experts, axis=0)
        y += (biases * routing.weights[..., None]).sum(1)
    y = normalize(y, weights.expert_out_norm)
    if shared.result is None:
        return y
    return y + (shared.result if shared.logit is None else jax.nn.sigmoid(shared.logit) * shared.result)
