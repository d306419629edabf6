"""The part of a layer that transforms each token on its own: one dense network, or a mixture of experts."""

from typing import Any

from jax.sharding import Mesh
from jaxtyping import Array, Bool

from jaxllm.config import Config, Dense, Experts
from jaxllm.layers import Hidden
from jaxllm.model.weights import Axis, Declare, Layer
from jaxllm.ops.experts import experts
from jaxllm.ops.linear import feed_forward
from jaxllm.weights.experts import ExpertWeights
from jaxllm.weights.nodes import Linear


def parameters(ffn: Dense | Experts, declare: Declare) -> dict[str, Any]:
    """The feed-forward's fields of `Layer`."""
    config = declare.config
    norms = {
        "ffn_norm": declare.norm_before("ffn_norm"),
        "ffn_out_norm": declare.norm("ffn_out_norm") if config.sandwich_norms else None,
    }
    if isinstance(ffn, Dense):
        ffn_in, ffn_out = _network(declare, "", ("hidden", ffn.hidden), biased="ffn" in config.biases)
        return norms | {"ffn_in": ffn_in, "ffn_out": ffn_out}

    if "ffn" in config.biases and not ffn.biased:
        raise ValueError("these experts cannot have biases; set their `biased`, or leave 'ffn' out of the config's")
    stack = "experts", ffn.count
    ffn_in, ffn_out = _network(declare, "", ("expert_hidden", ffn.hidden), stack)
    if ffn.biased or ffn.clamp:
        if not config.gated:
            raise ValueError("experts with biases or a clamp need a gate; set the config's `gated`")
        ffn_in = ffn_in.replace(activation=None)  # `experts` activates the two results itself.
    routers = [declare.tensor("router", stack, declare.width)]
    if ffn.shared_router:
        routers.append(declare.tensor("shared_router", ("experts", 1), declare.width))
    router = declare.linear(*routers, biased=ffn.biased)
    return norms | {"ffn_in": ffn_in, "ffn_out": ffn_out, "router": router, "experts": _expert_weights(ffn, declare)}


def apply(
    ffn: Dense | Experts,
    layer: Layer,
    x: Hidden,
    live: Bool[Array, " tokens"],
    config: Config,
    mesh: Mesh | None,
    *,
    residual: bool = True,
    scale: float = 1.0,
) -> Hidden:
    """`x + scale * ffn(norm(x))` at the live tokens. Without `residual`, `x` is not added."""
    assert layer.ffn_in and layer.ffn_out
    around: dict[str, Any] = {
        "norm": layer.ffn_norm,
        "out_norm": layer.ffn_out_norm,
        "residual": x if residual else None,
        "scale": scale,
        "live": live,
    }
    if isinstance(ffn, Dense):
        return feed_forward(x, layer.ffn_in, layer.ffn_out, **around)
    assert layer.router
    weights = layer.experts or ExpertWeights()
    return experts(x, layer.router, layer.ffn_in, layer.ffn_out, weights, ffn, config, mesh, **around)


def _network(declare: Declare, prefix: str, hidden: Axis, *stack: Axis, biased: bool = False) -> tuple[Linear, Linear]:
    """The matrices before the activation, and the one after it."""
    config, width = declare.config, declare.width
    names = ["gate", "up"] if config.gated else ["up"]
    inward = [declare.tensor(prefix + name, *stack, hidden, width) for name in names]
    outward = declare.tensor(prefix + "down", *stack, width, hidden)
    return declare.linear(*inward, biased=biased, activation=config.activation), declare.linear(outward, biased=biased)


def _expert_weights(ffn: Experts, declare: Declare) -> ExpertWeights | None:
    fields: dict[str, Any] = {}
    if ffn.selection_bias:
        fields["selection_bias"] = declare.tensor("selection_bias", ("experts", ffn.count))
    if ffn.biased:
        for name, size in {"gate_bias": ffn.hidden, "up_bias": ffn.hidden, "down_bias": declare.config.width}.items():
            fields[name] = declare.tensor(name, ("expert_biases", ffn.count * size))
    if ffn.shared_hidden:
        fields["shared_in"], fields["shared_out"] = _network(declare, "shared_", ("hidden", ffn.shared_hidden))
    if ffn.own_norms:
        norms = ["router_norm", "expert_norm", "expert_out_norm", *(["shared_out_norm"] if ffn.shared_hidden else [])]
        fields |= {name: declare.norm(name) for name in norms}
        fields["expert_scales"] = declare.tensor("expert_scales", ("experts", ffn.count))
    return ExpertWeights(**fields) if fields else None
