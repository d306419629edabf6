"""The two forms of the weights: plain arrays, and the back end's own layout, which nothing ever saves."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.experimental.layout import Layout, with_layout_constraint

from jaxllm.backend import Backend
from jaxllm.model.params import Params
from jaxllm.ops.cpu.pages import HugePages
from jaxllm.weights.banded import Banded
from jaxllm.weights.nodes import Linear
from jaxllm.weights.quantized import Quantized
from jaxllm.weights.tiled import LANES, Tiled


def pack(params: Params) -> Params:
    """Derive the layout that the back end is fastest with. The pure functions take either form."""
    if params.backend.linear.name == "numba" and any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(params)):
        raise ValueError("packing runs on the host; call pack outside jit, or leave the parameters plain")
    pages = HugePages()
    return map_linears(lambda weights: pack_linear(weights, params.backend, pages), params)


def unpack(params: Params) -> Params:
    return map_linears(unpack_linear, params)


def settled(params: Params, inputs: Any) -> tuple[Params, Any]:
    """The GPU kernels read weights early, so whatever computes or transposes them must end before `inputs` are used."""
    if not params.head.for_gpu:
        return params, inputs
    in_order = jax.tree.map(lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))), params)
    return jax.lax.optimization_barrier((in_order, inputs))


def map_linears(function: Any, params: Params) -> Params:
    return jax.tree.map(lambda node: function(node) if is_linear(node) else node, params, is_leaf=is_linear)


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def joins_matrices(backend: Backend) -> bool:
    """Joining saves calls, but it would mix up a mesh's shards, and XLA on a CPU gains nothing from it."""
    return backend.linear.name != "xla" or (backend.mesh is None and jax.default_backend() != "cpu")


def pack_linear(weights: Linear, backend: Backend, pages: HugePages) -> Linear:
    if weights.joined or not joins_matrices(backend):
        return weights
    for_gpu = backend.linear.name == "pallas" and weights.dtype != "float32"
    runs = [list(run) for _, run in itertools.groupby(weights.matrices, _form)]

    def join(run: list[Any]) -> Any:
        if backend.linear.name == "numba":
            return Tiled.create(run, gated=bool(weights.activation) and len(run) == 2, allocate=pages.zeros)
        matrix = run[0] if len(run) == 1 else jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-2), *run)
        return Banded.create(matrix) if for_gpu and isinstance(matrix, Quantized) and len(matrix.shape) == 2 else matrix

    biases = iter(weights.biases or ())
    concatenate = np.concatenate if backend.linear.name == "numba" else jnp.concatenate
    packed = weights.replace(
        matrices=tuple(map(join, runs)),
        biases=weights.biases and tuple(concatenate([next(biases) for _ in run]) for run in runs),
        joined=tuple(tuple(matrix.shape[-2] for matrix in run) for run in runs),
        for_gpu=for_gpu,
    )
    return jax.device_put(packed, may_alias=True)


def _form(matrix: Any) -> Any:
    parts, structure = jax.tree.flatten(matrix)
    return structure, [(part.dtype, part.shape[-1]) for part in parts]


@jax.jit
def _split(weights: Linear) -> Linear:
    matrices, biases = [], []
    for index, (matrix, outputs) in enumerate(zip(weights.matrices, weights.outputs, strict=True)):
        for member, size in enumerate(outputs):
            rows, first = jnp.arange(size), sum(outputs[:member])
            if not isinstance(matrix, Tiled | Banded):
                matrices.append(matrix[..., first : first + size, :])
            elif isinstance(matrix, Tiled) and weights.activation and len(outputs) == 2:
                matrices.append(matrix[rows + (rows // LANES + member) * LANES])
            else:
                matrices.append(matrix[first + rows])
            if weights.biases:
                biases.append(weights.biases[index][first : first + size])
    return weights.replace(matrices=tuple(matrices), biases=tuple(biases) or None, joined=None, for_gpu=False)


def unpack_linear(weights: Linear) -> Linear:
    if len(weights.matrices) == 1 == len(weights.outputs[0]) and not isinstance(weights.matrices[0], Tiled | Banded):
        return weights.replace(joined=None, for_gpu=False)
    return _split(weights) if weights.joined else weights
