"""The Pallas samplers compile and shard. test_sampling_backends.py checks what they draw."""

import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from benchmarks.compiled import h100s as described_h100s
from jaxllm.backend import Backend, Choice
from jaxllm.ops.sample import pallas_draw, sample, self_check
from jaxllm.sampling import SamplerState, Sampling, reference
from kernels_pallas import search
from kernels_pallas.tpu import sample as tpu

needs_mosaic_gpu = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernel needs jax 0.11.2")
slow = partial(pytest.param, marks=pytest.mark.slow)
SIZES = [
    (1, 128_256, "float32"),
    slow(256, 128_256, "bfloat16"),
    slow(3, 8, "float16"),
    slow(12, 50_257, "bfloat16"),
    slow(32, 262_144, "float32"),
]


def fresh_state(sampling, vocab):
    batch = len(sampling.seed)
    return SamplerState.create(sampling, np.zeros((batch, 1), np.int32), np.ones(batch, np.int32), vocab)


def abstract_arguments(batch, vocab, dtype):
    sampling = Sampling.create(batch)
    return jax.eval_shape(lambda: (jnp.zeros((batch, vocab), dtype), sampling, fresh_state(sampling, vocab)))


def lower_for_tpu(batch, vocab, dtype):
    device = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    draw = jax.jit(partial(pallas_draw, tpu.draw, None, allowed=None, limit=vocab))
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return draw.trace(*abstract_arguments(batch, vocab, dtype)).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize(("batch", "vocab", "dtype"), SIZES)
def test_pallas_tpu_lowers(batch, vocab, dtype):
    assert lower_for_tpu(batch, vocab, dtype).as_text().count("tpu_custom_call") == 1


def test_pallas_tpu_refuses_a_vocabulary_that_overflows_vmem():
    with pytest.raises(ValueError, match=r"vocabulary of 524288 needs \d+ bytes of VMEM"):
        lower_for_tpu(8, 2**19, "float32")


def h100s(count):
    if not (importlib.util.find_spec("jax_plugins") and importlib.util.find_spec("jax_plugins.xla_cuda13")):
        pytest.skip("needs the CUDA 13 plugin")
    try:
        return described_h100s(count).devices
    except LookupError as error:
        pytest.skip(str(error))


def compile_for_h100(cards, batch, vocab, dtype):
    mesh = Mesh(np.array(h100s(cards)), ("data",))
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), abstract_arguments(batch, vocab, dtype)
    )
    step = jax.jit(partial(sample, backend=Backend(sample=Choice("pallas"), mesh=mesh)), donate_argnums=2)
    return step.trace(*arguments).lower().compile()


@needs_mosaic_gpu
@pytest.mark.parametrize(("batch", "vocab", "dtype"), SIZES)
def test_pallas_gpu_compiles_for_an_h100(batch, vocab, dtype):
    compiled = compile_for_h100(1, batch, vocab, dtype)
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 2
    assert " sort(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < batch * 160_000  # The shortlists, and no copy of an input.


@needs_mosaic_gpu
@pytest.mark.slow
def test_pallas_gpu_rows_stay_on_their_cards():
    text = compile_for_h100(4, 8, 32_000, "float32").as_text()
    assert "all-gather" not in text
    assert "all-reduce" not in text


@needs_mosaic_gpu
@pytest.mark.slow
def test_pallas_gpu_settles_usual_rows_without_a_second_pass(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from kernels_pallas.gpu import sample as gpu

    monkeypatch.setattr(search, "search", lambda *_: jnp.float32(0))  # The way out now gives a wrong token.
    sampling = Sampling.create(4, temperature=[0, 0.8, 1, 1], top_k=[0, 50, 0, 0], top_p=[1, 0.9, 0.9, 1], seed=0)
    logits = 3 * np.random.default_rng(0).standard_normal((4, 16_000), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        arguments = logits, sampling, fresh_state(sampling, 16_000), None, 16_000
        token, _ = pallas_draw(partial(gpu.draw, interpret=plgpu.InterpretGPUParams()), None, *arguments)
        assert token.tolist() == reference.draw(*arguments)[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("batch", [4, 3])
def test_pallas_on_a_mesh_whether_or_not_it_divides_the_batch(batch):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    sampling = Sampling.create(batch, temperature=1, top_k=list(range(batch)), top_p=0.9, seed=0)
    arguments = np.random.default_rng(0).standard_normal((batch, 100), np.float32), sampling, fresh_state(sampling, 100)
    draw = partial(pallas_draw, partial(tpu.draw, interpret=pltpu.InterpretParams()), mesh, allowed=None, limit=100)
    token, _ = jax.jit(draw)(*jax.device_get(arguments))
    assert token.tolist() == reference.draw(*arguments, None, 100)[0].tolist()


def test_pallas_passes_its_self_check_or_says_what_it_needs():
    if jax.default_backend() == "tpu" or (jax.default_backend() == "gpu" and jax.__version_info__ >= (0, 11, 2)):
        self_check("pallas", 128_256)
    else:
        with pytest.raises(ValueError, match="needs a TPU, or a GPU"):
            self_check("pallas", 128_256)
