"""Meshes with explicit axes, which `jax.make_mesh` gives. The decoder is written for automatic ones."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.cache.kv import KVCache
from jaxllm.model.packing import settled
from jaxllm.model.params import Params, as_configured
from jaxllm.sharding import Axes, automatic, page_axes, sharding


def jit(function: Callable[..., Any], axes: Axes = ()) -> Callable[..., Any]:
    """Compile `function(params, ...)`, whose keyword arguments are static, for either kind of mesh.

    On an explicit one, `axes` are the leading logical axes of every result but a cache.
    """

    @functools.wraps(function)
    def either(params: Params, *arguments: Any, **static: Any) -> Any:
        params, arguments = settled(as_configured(params), arguments)
        return _call(functools.partial(function, **static), axes, params, *arguments)

    parameters = inspect.signature(function).parameters.values()
    return jax.jit(either, static_argnames=[one.name for one in parameters if one.kind == one.KEYWORD_ONLY])


def _call(function: Callable[..., Any], axes: Axes, params: Params, *arguments: Any) -> Any:
    mesh: Any = params.backend.mesh
    context = jax.sharding.get_abstract_mesh()
    mesh = context if context.explicit_axes else mesh
    if mesh is None or not mesh.explicit_axes:
        return function(params, *arguments)

    def shardings(result: Any, axes: Axes = axes) -> Any:
        if not isinstance(result, KVCache):
            return sharding(mesh, params.config, axes, result.shape)
        layers = jax.tree.map(lambda array: shardings(array, page_axes(result.shards)), result.layers)
        return jax.tree.map(lambda _: shardings(result.lengths, ()), result).replace(layers=layers)

    inputs = _with_automatic_backend(params), *arguments
    traced = jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, PartitionSpec()))
    results = jax.tree.map(shardings, jax.eval_shape(traced, *inputs), is_leaf=lambda node: isinstance(node, KVCache))
    return jax.sharding.auto_axes(function, out_sharding=results)(*inputs)


def with_automatic_axes(params: Params) -> Params:
    """The same buffers, labelled anew."""
    if params.backend.mesh is None or not params.backend.mesh.explicit_axes:
        return params
    params = _with_automatic_backend(params)
    return jax.device_put(params, jax.tree.map(lambda x: x.sharding.update(mesh=params.backend.mesh), params))


def _with_automatic_backend(params: Params) -> Params:
    return params.replace(backend=dataclasses.replace(params.backend, mesh=automatic(params.backend.mesh)))
