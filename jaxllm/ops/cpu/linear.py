"""`linear` on the CPU: picks the kernels for a matrix's form and calls them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxllm.config import Activation
from jaxllm.ops.cpu import bridge, host, native
from jaxllm.ops.cpu.structs import ACTIVATIONS, CHUNK_WORDS, FORMS, LINEAR, NORMS
from jaxllm.weights.nodes import Norm
from jaxllm.weights.quantized import CHUNK, Quantized
from jaxllm.weights.tiled import LANES, Tiled, tile_count

WIDE = host.has("avx512f")
FLOAT_ROWS, INTEGER_ROWS = (8, 4) if WIDE else (2, 2)  # As many rows' sums as the registers hold.
PARTS = ("scales", "group_scales", "mins", "group_mins")


def linear(
    x: Float[Array, "*rows inputs"],
    matrix: Tiled,
    dtype: str,
    norm: Norm | None,
    bias: Float[Array, " outputs"] | Any,
    live: Bool[Array, "*rows"] | None,
    experts: Int[Array, "*rows"] | None,
    activation: Activation | None = None,
    gated: bool = False,
    residual: Float[Array, "*rows outputs"] | None = None,
    out_norm: Norm | None = None,
    scale: float = 1.0,
) -> Float[Array, "*rows outputs"]:
    *stack, joined, inputs = matrix.shape
    batch = x.shape[:-1] if experts is None else experts.shape
    x_rows = batch if x.shape[:-1] == batch else (*batch[:-1], 1)
    rows, outputs = math.prod(batch), joined // (1 + gated)
    tiles = tile_count(outputs) * (1 + gated)
    form, product, facts = _product(matrix, dtype)
    block_rows = min(INTEGER_ROWS if form == "int8" else FLOAT_ROWS, 1 << (rows - 1).bit_length())
    # A line of padding keeps rows whose length is a power of two from competing for one set of the cache.
    stride = tile_count(inputs) * {"float32": CHUNK, "bfloat16": CHUNK // 2, "int8": CHUNK_WORDS}[form] + 16
    words: Any = matrix.words
    parts = (
        {"weights": words.codes, **{p: getattr(words, p) for p in PARTS}}
        if isinstance(words, Quantized)
        else {"weights": words}
    )
    parts = {name: part for name, part in parts.items() if part is not None}
    scalars = {
        "rows": rows,
        "inputs": inputs,
        "outputs": outputs,
        "tiles": tiles,
        "expert_count": math.prod(stack),
        "form": FORMS.index(form),
        "stride": stride,
        "block_rows": block_rows,
        "activation": ACTIVATIONS.index(activation),
        "gated": gated,
        "copies": rows // math.prod(x_rows),
        "scale": scale,
        **facts,
        **{f"{name}_bytes": part.shape[-2] * LANES * part.dtype.itemsize for name, part in parts.items()},
        **norm_scalars(norm),
        **norm_scalars(out_norm, "out_"),
    }
    operands = {
        "x": (x.astype(jnp.float32), (*x_rows, inputs)),
        "norm_scale": (norm and norm.scale, (inputs,)),
        "norm_bias": (norm and norm.bias, (inputs,)),
        "out_norm_scale": (out_norm and out_norm.scale, (outputs,)),
        "out_norm_bias": (out_norm and out_norm.bias, (outputs,)),
        "bias": (bias, (joined,)),
        "residual": (residual, (*batch, outputs)),
        "live": (live, batch),
        "experts": (experts, batch),
        **{name: (part, (*stack, tiles, part.shape[-2], LANES)) for name, part in parts.items()},
    }
    # Scratch space is one output, since XLA spends time on each.
    scratch = (rows + block_rows) * stride + 4 * rows
    results = {"out": (*batch, outputs), "prepared": (scratch,)}
    name = "_".join(map(str, ("linear", *product, block_rows))).replace(".", "_")
    return bridge.call(name, _main(product, block_rows), LINEAR, scalars, operands, results)["out"]


def norm_scalars(norm: Norm | None, prefix: str = "") -> dict[str, float]:
    if norm is None:
        return {}
    fields = {"norm": NORMS.index(norm.kind), "epsilon": norm.epsilon, "norm_offset": norm.offset}
    return {prefix + name: value for name, value in fields.items()}


def _product(matrix: Tiled, dtype: str) -> tuple[str, tuple[Any, ...], dict[str, int]]:
    """The form that activations take, the unit that multiplies them with this matrix, and what that unit is told."""
    words, (stored, *others), inputs = matrix.words, matrix.types, matrix.shape[-1]
    if isinstance(words, Quantized):
        chunks = tile_count(inputs)
        block = chunks // words.scales.shape[-2]
        groups = 0 if words.group_scales is None else words.group_scales.shape[-2] // chunks
        mins = (words.mins is not None) + (words.group_mins is not None)
        counts = [chunks * words.bits, chunks / block, chunks * groups, chunks / block, chunks]
        parts = [words.codes, *(getattr(words, part) for part in PARTS)]
        parts_fit = all(p is None or p.shape[-2] == n for p, n in zip(parts, counts, strict=True))
        codebook = bytes(words.codebook or ())
        if groups < 2 + (not mins) and parts_fit and len(codebook) in (0, 16 if words.bits == 4 else 0):
            exact = dtype == "float32"
            product = ("products.quantized", words.bits, others[0], block, groups, mins, exact, codebook.hex())
            return "float32" if exact else "int8", product, {"depth": chunks, "zero": words.zero, "group": groups}
    elif stored == "bfloat16" and words.shape[-2] == -(-inputs // 2):
        return stored, ("products.pairs",), {"depth": words.shape[-2]}
    elif stored in ("float32", "float16") and words.shape[-2] == inputs:
        return "float32", ("products.plain", stored), {"depth": inputs}
    raise ValueError(f"no kernel reads a {list(matrix.shape)} matrix stored as {jax.tree.map(jax.typeof, words)}")


def _main(product: tuple[Any, ...], block_rows: int) -> int:
    products = {f"product_{rows}": native.link(*product, min(rows, block_rows)) for rows in (1, 2, 4, 8)}
    multiply = native.link("linear.multiply", **products)
    stages = {"prepare": native.link("activations.prepare"), "norm_results": native.link("linear.norm_results")}
    return native.link("linear.main", parallel=bridge.parallel(), multiply=multiply, **stages)
