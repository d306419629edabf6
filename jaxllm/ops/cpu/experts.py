"""The steps of `experts` between its products, on the CPU."""

import math

from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import Activation, Experts
from jaxllm.config.feed_forwards import ClampedSwiglu
from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.linear import norm_scalars
from jaxllm.ops.cpu.structs import ACTIVATIONS, COMBINE, GATED, ROUTE
from jaxllm.weights.experts import ExpertWeights, Routing, Shared
from jaxllm.weights.nodes import Norm


def route(
    logits: Float[Array, "tokens experts"],
    live: Bool[Array, " tokens"],
    ffn: Experts,
    logit_scale: float,
    selection_bias: Float[Array, " experts"] | None,
    expert_scales: Float[Array, " experts"] | None,
) -> Routing:
    tokens = len(logits)
    scalars = {
        "rows": tokens,
        "count": ffn.count,
        "per_token": ffn.per_token,
        "groups": ffn.groups,
        "groups_per_token": ffn.groups_per_token,
        "sigmoid": ffn.scoring == "sigmoid",
        "normalize": ffn.normalize,
        "logit_scale": logit_scale,
        "normalize_epsilon": ffn.normalize_epsilon,
        "routing_scale": ffn.routing_scale,
    }
    operands = {
        "logits": (logits, (tokens, ffn.count)),
        "live": (live, (tokens,)),
        "selection_bias": (selection_bias, (ffn.count,)),
        "expert_scales": (expert_scales, (ffn.count,)),
    }
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("experts", "weights", "live_choices"), (tokens, ffn.per_token))
    results = bridge.call("route", _main("route"), ROUTE, scalars, operands, shapes)
    return Routing(results["experts"], results["weights"], results["live_choices"])


def gated(
    gate: Float[Array, "*rows hidden"],
    up: Float[Array, "*rows hidden"],
    activation: Activation | ClampedSwiglu,
    live: Bool[Array, "*rows"] | None,
    experts: Int[Array, "*rows"] | None = None,
    gate_bias: Float[Array, "experts hidden"] | None = None,
    up_bias: Float[Array, "experts hidden"] | None = None,
) -> Float[Array, "*rows hidden"]:
    """`activation(gate) * up`, after each row's expert's biases, where `linear` cannot fuse that."""
    rows, hidden = gate.shape[:-1], gate.shape[-1]
    count = 0 if gate_bias is None else len(gate_bias)
    scalars: dict[str, float] = {"rows": math.prod(rows), "hidden": hidden}
    if isinstance(activation, ClampedSwiglu):
        scalars |= {"alpha": activation.alpha, "limit": activation.limit}
    else:
        scalars["activation"] = ACTIVATIONS.index(activation)
    operands = {
        "gate": (gate, gate.shape),
        "up": (up, gate.shape),
        "live": (live, rows),
        "experts": (experts, rows),
        "gate_bias": (gate_bias, (count, hidden)),
        "up_bias": (up_bias, (count, hidden)),
    }
    return bridge.call("gated", _main("gated"), GATED, scalars, operands, {"out": gate.shape})["out"]


def combine(
    results: Float[Array, "tokens per_token width"],
    routing: Routing,
    weights: ExpertWeights,
    count: int,
    shared: Shared,
    out_norm: Norm | None,
    residual: Float[Array, "tokens width"] | None,
    scale: float,
) -> Float[Array, "tokens width"]:
    """All that follows the experts' last products."""
    tokens, per_token, width = results.shape
    norm = weights.expert_out_norm
    scalars = {"rows": tokens, "per_token": per_token, "width": width, "scale": scale}
    scalars |= norm_scalars(norm) | norm_scalars(out_norm, "out_")
    operands = {
        "results": (results, results.shape),
        **{name: (array, (tokens, per_token)) for name, array in routing._asdict().items()},
        "bias": (weights.down_bias, (count * width,)),
        "shared": (shared.result, (tokens, width)),
        "shared_logits": (shared.logit, (tokens, 1)),
        "norm_scale": (norm and norm.scale, (width,)),
        "norm_bias": (norm and norm.bias, (width,)),
        "out_norm_scale": (out_norm and out_norm.scale, (width,)),
        "out_norm_bias": (out_norm and out_norm.bias, (width,)),
        "residual": (residual, (tokens, width)),
    }
    return bridge.call("combine", _main("combine"), COMBINE, scalars, operands, {"out": (tokens, width)})["out"]


def _main(step: str) -> int:
    task = native.link("experts.task", row=native.link(f"experts.{step}"))
    return native.link("experts.main", parallel=bridge.parallel(), task=task)
