"""Compile the engine's step for hardware that is not here, and read what it would do.

    JAX_PLATFORMS=cpu python -m benchmarks.compiled

It needs `jax[cuda13]` 0.12.2 or later and no GPU. Every figure is computed from the program; none is measured.
"""

import argparse
import dataclasses
import functools
import importlib.util
import math
import mmap
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

import jaxllm
from jaxllm.backend import Backend, Choice
from jaxllm.cache.batch import FULL
from jaxllm.cache.state import Paged, PageFormat
from jaxllm.config import PAGE
from jaxllm.engine import step
from jaxllm.engine.placing import quantized_shapes
from jaxllm.engine.runner import TABLE_FACTOR, TABLE_WIDTH, bucket
from jaxllm.model.packing import map_linears, pack_linear
from jaxllm.model.params import build
from jaxllm.ops import gpu
from jaxllm.sharding import data_shards, page_axes, sharding, tensor_sharding
from jaxllm.weights.quantize import bits_for


def llama(width, hidden, layers, heads, head_dim, tied_head=False, vocab=128_256):
    rope = jaxllm.Rope.plain(head_dim, 500_000)
    sizes = vocab, width, hidden, layers, heads, 8, head_dim, 8192
    return jaxllm.Config(*sizes, dtype="bfloat16", rope=rope, tied_head=tied_head)


MODELS = {
    "tiny": llama(64, 128, 2, 8, 16, vocab=512),
    "llama-3.2-1b": llama(2048, 8192, 16, 32, 64, tied_head=True),
    "llama-3-8b": llama(4096, 14_336, 32, 32, 128),
    "llama-3-70b": llama(8192, 28_672, 80, 64, 128),
}
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute", "collective-broadcast")
LAUNCHES = ("fusion", "custom-call", "copy", "sort", *COLLECTIVES)


def h100s(count):
    """Cards that can be compiled for and not run on. The CUDA plugin holds XLA's description of them as text."""
    plugin = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).with_name("xla_cuda_plugin.so")
    name = b'device_description_str: "NVIDIA H100 80GB HBM3"\n'
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
        if (end := binary.find(name)) < 0:
            raise LookupError("this CUDA plugin does not describe an H100; install jax[cuda13] 0.12.2 or later")
        description = binary[binary.rfind(b"gpu_device_info {", 0, end) : end + len(name)].decode()
    cards = topologies.get_topology_desc("h100", "cuda", target_config=description, topology=f"1x1x{count}").devices
    return Mesh(np.array(cards), ("model",))


def tpu_v5e(count):
    return AbstractMesh((count,), ("model",), (AxisType.Auto,), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))


def abstract_params(config, backend, mode=None):
    """What `load` would give, as shapes and shardings."""

    def tensor(spec):
        stored = jax.ShapeDtypeStruct(spec.shape, config.dtype if len(spec.shape) > 1 else "float32")
        if mode and (bits := bits_for(spec, mode)):
            stored = quantized_shapes(spec.shape, bits)
        shards = tensor_sharding(backend.mesh, config, spec.axes, stored)
        return jax.tree.map(lambda x: x.update(sharding=shards), stored)

    params = build(config, tensor)
    if backend.mesh.size > 1:
        return params.replace(backend=backend)
    pack = functools.partial(map_linears, lambda weights: pack_linear(weights, backend, None))
    return placed(jax.eval_shape(pack, params), backend.mesh, config).replace(backend=backend)


def placed(tree, mesh, config, axes=()):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, config, axes, x.shape)), tree
    )


def step_arguments(params, batch, capacity, tokens=None):
    """For a pool that holds `batch` sequences of `capacity` tokens: a burst, or a ragged step of so many `tokens`."""
    config, mesh = params.config, params.backend.mesh
    windows = tuple(dict.fromkeys(state.window or FULL for state in params.layer_states if isinstance(state, Paged)))
    shards, page_format = data_shards(mesh), PageFormat.of(params)
    pages = batch * -(-capacity // PAGE) + shards
    cache = tuple(
        page_format.create(state, pages, jax.ShapeDtypeStruct) if isinstance(state, Paged) else None
        for state in params.layer_states
    )
    state = jax.eval_shape(lambda: step.blank_state(Backend(), config, batch))
    table_width = min(bucket(-(-capacity // PAGE), TABLE_WIDTH, TABLE_FACTOR), -(-config.context // PAGE))
    inputs = step.StepInputs(
        tokens=np.zeros(tokens or batch, np.int32),
        packed=step.pack([None] * batch, [[]] * batch, len(windows), table_width),
        sampling=jaxllm.Sampling.create(batch, eos_token_id=0),
    )
    return (
        step.FlatParams.of(params),
        placed(cache, mesh, config, page_axes(shards)),
        placed(state, mesh, config, ["batch"]),
        placed(inputs, mesh, config),
        step.StepKind(windows, is_burst=tokens is None),
    )


def decode_step(params, batch, capacity, tokens=None, **compiler_options):
    """The engine's program, traced."""
    return step.compiled_step(**compiler_options).trace(*step_arguments(params, batch, capacity, tokens))


@dataclasses.dataclass(frozen=True)
class Instruction:
    op: str
    arrays: tuple[tuple[str, tuple[int, ...]], ...]  # The type and shape of each result.
    line: str

    @classmethod
    def parse(cls, line):
        result, op = re.search(r" = (.*?) ([a-z][\w-]*)\(", line).groups()
        shapes = re.findall(r"(\w+)\[([\d,]*)\]", result)
        arrays = tuple((kind, tuple(map(int, filter(None, shape.split(","))))) for kind, shape in shapes)
        if op.endswith("-start") and not op.startswith("all-reduce"):  # These list their operands first.
            arrays = arrays[len(arrays) // 2 :]
        return cls(op.removesuffix("-start"), arrays, line)

    @property
    def size(self):
        return max((math.prod(shape) for _, shape in self.arrays), default=0)

    @property
    def nbytes(self):
        return sum(math.prod(shape) * int(re.sub(r"\D", "", kind) or 8) // 8 for kind, shape in self.arrays)


def one_pass(compiled, is_burst=True):
    """The instructions of one turn of a burst's loop, or of a whole ragged step.

    Each condition takes its cheapest branch, and an inner loop turns once.
    """
    text = compiled.as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def instructions(name):
        for line in bodies[name].splitlines():
            op = Instruction.parse(line).op
            called = re.findall(r"%([\w.-]+)", " ".join(re.findall(CALLED, line)))
            if op == "conditional":
                yield from min((list(instructions(branch)) for branch in called), key=len)
            elif op in ("call", "while", "async") or "fusion-start(" in line:
                yield from instructions(called[0])
            else:
                yield Instruction.parse(line)

    roots = re.findall(r"body=%([\w.-]+)" if is_burst else r"^ENTRY %(\S+)", text, re.M)
    return max((list(instructions(root)) for root in roots), key=len)


CALLED = r"(?:body|calls|to_apply|true_computation|false_computation)=%[\w.-]+|branch_computations=\{.*?\}"


def everything(compiled):
    """Every instruction, also those that the compiler has moved out of the loop."""
    return [Instruction.parse(line) for line in re.findall(r"^ +(?:ROOT )?%\S+ = .*", compiled.as_text(), re.M)]


def collectives(compiled):
    return [one for one in one_pass(compiled) if one.op in COLLECTIVES]


def launches(compiled, is_burst=True):
    return [one for one in one_pass(compiled, is_burst) if one.op in LAUNCHES]


def device_bytes(tree):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def largest_new_array(compiled, is_burst=True):
    """The bytes of the largest result that a step writes anywhere but in place."""

    def new_bytes(one):
        aliased = set(map(int, re.findall(r"\{(\d+)\}: \(\d+, \{\}\)", one.line)))
        return dataclasses.replace(one, arrays=[x for i, x in enumerate(one.arrays) if i not in aliased]).nbytes

    in_place = re.compile(r" *(ROOT )?%\S*(scatter|update.slice)")
    return max(new_bytes(one) for one in launches(compiled, is_burst) if not in_place.match(one.line))


def h100_step(config, cards=1, mode=None, batch=1, capacity=2048, kv_cache=None, tokens=None, kernels=True):
    choice = Choice("pallas" if kernels and cards == 1 else "xla")
    backend = Backend(choice, choice, Choice("pallas"), h100s(cards), kv_cache)
    with mock.patch("jax.default_backend", lambda: "gpu"):  # Packing and the sampler ask where they run.
        params = abstract_params(config, backend, mode)
        return decode_step(params, batch, capacity, tokens, **gpu.COMPILER_OPTIONS).lower().compile()


def tpu_step(config, chips=8, mode=None, batch=1, capacity=2048):
    """The lowered step, and the bytes of its inputs on one chip. Compiling for a TPU needs its own library."""
    mesh = tpu_v5e(chips)
    with mock.patch("jax.default_backend", lambda: "tpu"), jax.sharding.use_abstract_mesh(mesh):
        params = abstract_params(config, Backend(sample=Choice("pallas"), mesh=mesh), mode)
        lowered = decode_step(params, batch, capacity).lower(lowering_platforms=("tpu",))
    return lowered, device_bytes(step_arguments(params, batch, capacity)[:-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--capacity", type=int, default=2048)
    options = vars(parser.parse_args())
    print("Llama-3-70B, computed and not measured. Sizes are for one device, and counts for one token.\n")
    print("| weights | devices | weights and cache, GB | scratch, MB | launches | exchanges | exchanged, kB |")
    print("|---" * 7 + "|")
    for cards in 4, 8:
        program = h100_step(MODELS["llama-3-70b"], cards, **options)
        memory, exchanges = program.memory_analysis(), collectives(program)
        print(
            f"| bfloat16 | {cards} H100 | {memory.argument_size_in_bytes / 1e9:.2f} "
            f"| {memory.temp_size_in_bytes / 1e6:.1f} | {len(launches(program))} | {len(exchanges)} "
            f"| {sum(one.nbytes for one in exchanges) / 1e3:,.0f} |",
            flush=True,
        )
    for mode in None, "int8":
        _, size = tpu_step(MODELS["llama-3-70b"], 8, mode, **options)
        print(f"| {mode or 'bfloat16'} | 8 TPU v5e, lowered only | {size / 1e9:.2f} | | | | |")


if __name__ == "__main__":
    main()
