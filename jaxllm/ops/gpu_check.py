"""Runs the GPU kernels at a model's sizes, beside the references."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm.backend import Backend, Choice
from jaxllm.cache.span import Span
from jaxllm.cache.store import Store
from jaxllm.config import Config, Rope
from jaxllm.ops.attend import attend
from jaxllm.ops.linear import linear
from jaxllm.weights.banded import Banded
from jaxllm.weights.nodes import Heads, Linear, Norm
from jaxllm.weights.quantize import quantize

PALLAS = Choice("pallas")


def self_check(config: Config) -> None:
    """Raises unless each kernel compiles and gives what its reference gives."""
    random, dim, past = np.random.default_rng(0), config.head_dim, 128

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32)

    matrix = (normal(64, config.width) * config.width**-0.5).astype(jnp.bfloat16)
    coded, norm = quantize(matrix, 4), Norm(normal(config.width))
    heads = Heads(None, None, None, dim, dim**-0.5, Rope.plain(dim))
    store = Store(normal(1, config.kv_heads, past, dim).astype(jnp.bfloat16).view(np.uint16), None, "bfloat16", dim)
    qkv = [normal(1, 1, count * dim) for count in (config.heads, config.kv_heads, config.kv_heads)]

    def results(backend: Backend, x: Array, matrices: list[Any], qkv: list[Array], store: Store) -> Array:
        for_gpu, span = backend.linear.name == "pallas", Span.create(jnp.full(1, past - 9), jnp.full(1, 1), 1)
        products = [linear(x, Linear((one,), dtype="bfloat16", for_gpu=for_gpu), norm=norm) for one in matrices]
        return jnp.concatenate([*products, attend(qkv, heads, span, (store, store), backend)[0][0]], axis=1)

    run, x, kernels = jax.jit(results, static_argnums=0), normal(1, config.width), Backend(PALLAS, PALLAS)
    expected = run(Backend(), x, [matrix, coded], qkv, store)
    error = np.abs(np.asarray(run(kernels, x, [matrix, Banded.create(coded)], qkv, store)) - expected).max()
    if not error < 0.05:
        raise RuntimeError(f"their results are up to {error:.3g} from the reference's")
