"""`norm_groups` on the CPU."""

from jaxtyping import Array, Bool, Float

from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.linear import norm_scalars
from jaxllm.ops.cpu.structs import NORM_GROUPS
from jaxllm.weights.nodes import Norm


def norm_groups(
    x: Float[Array, "tokens width"], norm: Norm, size: int, live: Bool[Array, " tokens"]
) -> Float[Array, "tokens width"]:
    (tokens, width), scales = x.shape, len(norm.scale)
    if width % size or scales not in (size, width):
        raise ValueError(f"a norm of {scales} weights does not fit groups of {size} in rows of {width}")
    scalars = {"tokens": tokens, "width": width, "size": size, "scales": scales, **norm_scalars(norm)}
    operands = {"x": (x, (tokens, width)), "scale": (norm.scale, (scales,)), "live": (live, (tokens,))}
    main = native.link("groups.main", parallel=bridge.parallel(), task=native.link("groups.norm_rows"))
    return bridge.call("norm_groups", main, NORM_GROUPS, scalars, operands, {"out": x.shape})["out"]
