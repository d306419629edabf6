"""Runs the GPU kernels beside their references, for each of a model's layer configurations and matrix sizes.

It compiles two programs, whatever the model: one makes the matrices, and one runs every case.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm.backend import Backend, Choice
from jaxllm.cache.batch import FULL, Batch
from jaxllm.cache.state import KVPages
from jaxllm.cache.store import Store
from jaxllm.config import PAGE, Activation, Attention, Config
from jaxllm.ops.attend import attend
from jaxllm.ops.heads import Projections
from jaxllm.ops.linear import linear
from jaxllm.weights.banded import Banded
from jaxllm.weights.nodes import Heads, Linear, Norm
from jaxllm.weights.quantize import bits_for
from jaxllm.weights.quantized import CHUNK, Quantized

TOLERANCE = 0.03  # Of a row's error, relative to its length. Rounding to bfloat16 gives a tenth of that.
PERIOD = 61  # A matrix repeats after so many rows, which keeps its reference cheap. No block's size divides a prime.
EXPERTS = 3  # In a stack.
PAST_PAGES = 5  # All sequences read these, in an order of their own.

Comparison = tuple[Array, Array]  # What the kernels give, and what the reference gives.
Case = jax.tree_util.Partial  # Calling it gives a list of comparisons.


class Product(NamedTuple):
    """A call of `linear` that the model makes."""

    name: str  # Of its first tensor.
    outputs: int
    inputs: int
    normed: bool = False
    biased: bool = False
    activation: Activation | None = None
    gated: bool = False
    residual: bool = False
    stacked: bool = False  # Each row picks its expert.
    bits: int | None = None  # Under `quantize="int4"`.


def self_check(config: Config, linears: Sequence[Linear]) -> None:
    """Raises unless each kernel compiles and gives what its reference gives. `linears` hold each tensor's `Spec`."""
    for name, error in jax.device_get(errors(cases(config, linears))).items():
        if not error < TOLERANCE:
            raise RuntimeError(f"for {name}, their results are {error:.1%} from the reference's")


@jax.jit
def errors(cases: dict[str, Case]) -> dict[str, Array]:
    def error(result: Array, expected: Array) -> Array:
        length = functools.partial(jnp.linalg.norm, axis=-1)
        relative = length(result - expected) / (length(expected) + 0.1)
        return jnp.where(jnp.isnan(relative), jnp.inf, relative).max()

    return {name: jnp.stack([error(*pair) for pair in case()]).max() for name, case in cases.items()}


def cases(config: Config, linears: Sequence[Linear]) -> dict[str, Case]:
    from jaxllm.ops.gpu.attend import FEW_TOKENS  # Pallas is slow to import.
    from jaxllm.ops.gpu.linear import DECODED_ROWS

    random = _Random(config)
    found = {}
    # Layers that read another's cache are alike, whichever it is.
    mixers = [dataclasses.replace(mixer, kv_layer=mixer.kv_layer and 0) for mixer in config.attentions]
    for mixer in dict.fromkeys(mixers):
        name = f"attention in layer {mixers.index(mixer)}"
        found[f"{name}, decoding"] = _attention_case(random, mixer, [1, 1])
        found[f"{name}, prefill"] = _attention_case(random, mixer, [FEW_TOKENS, 1, 3])

    forms = []
    for index, product in enumerate(_products(config, linears)):
        forms.append((product, None, [1]))
        if not product.stacked and (bits := product.bits):
            # The kernels of prefill are slow to compile, and their blocks are the same for every matrix.
            forms.append((product, bits, [1, DECODED_ROWS, DECODED_ROWS + 1] if index == 0 else [1]))
    periods = [random.weights(product, bits) for product, bits, _ in forms]
    # The kernels read weights early, so these are made by a program of their own.
    packed = _repeated_and_packed(periods, tuple(product.outputs for product, _, _ in forms))
    for (product, bits, row_counts), period, weights in zip(forms, periods, packed, strict=True):
        tensor = f"an expert's {product.name}" if product.stacked else product.name
        name = f"{tensor} of {product.outputs} × {product.inputs} in {f'int{bits}' if bits else config.dtype}"
        if f"{name}, batch 1" in found:  # The same tensor in another kind of layer.
            name += f" (form {len(found)})"
        for rows in row_counts:
            found[f"{name}, batch {rows}"] = _linear_case(random, product, rows, period, weights)
    return found


def _products(config: Config, linears: Sequence[Linear]) -> list[Product]:
    """One for each size and kind. What reads the residual stream has a norm, and what writes it adds to it."""
    products = []
    for weights in linears:
        specs: Any = weights.matrices
        first, gated = specs[0], bool(weights.activation) and len(specs) == 2
        stacked = len(first.shape) == 3
        product = Product(
            name=first.name.rpartition(".")[2],
            outputs=first.shape[-2] if gated else sum(spec.shape[-2] for spec in specs),
            inputs=first.shape[-1],
            normed=first.axes[-1] == "width",
            biased=bool(weights.biases),
            activation=weights.activation,
            gated=gated,
            residual=first.axes[-2] == "width" and not stacked and not config.sandwich_norms,
            stacked=stacked,
            bits=bits_for(first, "int4"),
        )
        products.append(product)
    return list(dict.fromkeys(products))


class _Random:
    """Seeded inputs and weights, on the host."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.generator = np.random.default_rng(0)

    def normal(self, *shape: int) -> Any:
        return self.generator.standard_normal(shape, np.float32)

    def norm(self, size: int) -> Norm:
        config = self.config
        scale = 1 - config.norm_offset + self.normal(size) / 4
        bias = self.normal(size) / 4 if "norm" in config.biases else None
        return Norm(scale, bias, config.norm, config.norm_epsilon, config.norm_offset)

    def store(self, pages: int, heads: int, dim: int) -> Store:
        dtype = self.config.dtype
        return Store(self.normal(pages, heads, PAGE, dim).astype(jnp.dtype(dtype)).view(np.uint16), None, dtype, dim)

    def floats(self, shape: tuple[int, ...]) -> Any:
        return (self.normal(*shape) * shape[-1] ** -0.5).astype(jnp.dtype(self.config.dtype))

    def coded(self, inputs: int, bits: int) -> Quantized:
        """In the form that `quantize` gives, which would take a compile of its own."""
        chunks = -(-inputs // CHUNK)
        codes: Any = self.generator.integers(256, size=(PERIOD, chunks * CHUNK * bits // 8), dtype=np.uint8)
        scales = (self.normal(PERIOD, chunks) * 3 / 2**bits * inputs**-0.5).astype(np.float16)
        return Quantized(codes, scales, bits=bits, zero=2 ** (bits - 1), padding=-inputs % CHUNK)

    def weights(self, product: Product, bits: int | None) -> Linear:
        """One period of each matrix."""
        count = 2 if product.gated else 1
        shape = (EXPERTS, PERIOD, product.inputs) if product.stacked else (PERIOD, product.inputs)
        matrices = tuple(self.coded(shape[-1], bits) if bits else self.floats(shape) for _ in range(count))
        biases = tuple(self.normal(PERIOD) for _ in matrices) if product.biased else None
        return Linear(matrices, biases, product.activation, self.config.dtype)


def _repeated(period: Array, size: int, axis: int = -1) -> Array:
    return jnp.take(period, jnp.arange(size, dtype=jnp.int32) % PERIOD, axis=axis, mode="clip")


@functools.partial(jax.jit, static_argnums=1)
def _repeated_and_packed(periods: list[Linear], sizes: tuple[int, ...]) -> list[Linear]:
    def packed(period: Linear, size: int) -> Linear:
        def join(axis: int, *parts: Array) -> Array:
            return jnp.concatenate([_repeated(part, size, axis) for part in parts], axis)

        matrix = jax.tree.map(functools.partial(join, -2), *period.matrices)
        return period.replace(
            matrices=(Banded.create(matrix) if isinstance(matrix, Quantized) else matrix,),
            biases=period.biases and (join(-1, *period.biases),),
            joined=((size,) * len(period.matrices),),
            for_gpu=True,
        )

    return [packed(period, size) for period, size in zip(periods, sizes, strict=True)]


def _linear_case(random: _Random, product: Product, rows: int, period: Linear, weights: Linear) -> Case:
    def compare(x: Array, period: Linear, weights: Linear, residual: Array | None, **rest: Any) -> list[Comparison]:
        whole_residual = None if residual is None else _repeated(residual, product.outputs)
        expected = linear(x, period, residual=residual, **rest)
        return [(linear(x, weights, residual=whole_residual, **rest), _repeated(expected, product.outputs))]

    leading = (rows, EXPERTS) if product.stacked else (rows,)
    return Case(
        compare,
        random.normal(*leading, product.inputs),
        period,
        weights,
        residual=random.normal(*leading, PERIOD) if product.residual else None,
        norm=random.norm(product.inputs) if product.normed else None,
        experts=random.generator.integers(EXPERTS, size=leading, dtype=np.int32) if product.stacked else None,
    )


def _attention_case(random: _Random, mixer: Attention, counts: list[int]) -> Case:
    """Sequences that add so many tokens. Their pasts grow longer, and pass the window if there is one."""
    past_columns = [row * (3 + (mixer.window or 0) // PAGE) for row in range(len(counts))]
    new_columns = 2 + max(counts) // PAGE
    past_lengths = np.array(past_columns, np.int32) * PAGE + PAGE - 2
    table = 1 + random.generator.integers(
        PAST_PAGES, size=(len(counts), past_columns[-1] + new_columns), dtype=np.int32
    )
    for row, first in enumerate(past_columns):
        table[row, first : first + new_columns] = 1 + PAST_PAGES + row * new_columns + np.arange(new_columns)

    def compare(qkv: Projections, heads: Heads, pages: KVPages, table: Array, past: Array, counts: Array) -> Any:
        tokens = jnp.zeros(len(qkv[0]), jnp.int32)
        sequences: Any = {"query_lengths": counts, "past_lengths": past, "page_tables": {mixer.window or FULL: table}}
        is_decoding = len(tokens) == len(counts)
        batch = Batch.padded(tokens[:, None], **sequences) if is_decoding else Batch.ragged(tokens, **sequences)

        def results(backend: Backend) -> list[Array]:
            mixed, written = attend(qkv, heads, mixer, batch, pages, random.config.dtype, backend)
            by_head = mixed.reshape(len(mixed), mixer.heads, -1)
            return [by_head, *(store.data.view(store.dtype).astype(jnp.float32) for store in written)]

        return list(zip(results(Backend(attend=Choice("pallas"))), results(Backend()), strict=True))

    dim, writes = mixer.head_dim, mixer.kv_layer is None
    widths = [mixer.heads * dim, *([mixer.kv_heads * dim, mixer.kv_heads * mixer.value_dim] if writes else [])]
    heads = Heads(
        q_norm=random.norm(dim) if mixer.qk_norm else None,
        k_norm=random.norm(dim) if mixer.qk_norm and writes else None,
        query_scale=random.normal(dim) if mixer.per_dim_query_scale else None,
        sinks=4 + random.normal(mixer.heads) if mixer.sinks else None,
    )
    page_count = 1 + PAST_PAGES + len(counts) * new_columns
    pages = KVPages(*(random.store(page_count, mixer.kv_heads, size) for size in (dim, mixer.value_dim)))
    qkv = [random.normal(sum(counts), width) for width in widths]
    return Case(compare, qkv, heads, pages, table, past_lengths, np.array(counts, np.int32))
