"""The decode step compiled for an H100 and lowered for a TPU without either, and run wherever there is one."""

import dataclasses
import importlib.util

import jax
import numpy as np
import pytest
import small

import jaxllm
from benchmarks import accelerator, compiled
from jaxllm.config import Experts

LLAMA_8B, LLAMA_70B = (dataclasses.replace(compiled.MODELS[name], layers=2) for name in ("llama-3-8b", "llama-3-70b"))
WIDE = dataclasses.replace(small.DENSE, width=256, head_dim=64, rope=jaxllm.Rope.plain(64))  # For every GPU kernel.
ONE_STORE = 8 * 2048 * 128 * 2  # The bytes of one row's keys in one layer. The smallest matrix has more.
HAS_PLUGIN = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec("jax_plugins.xla_cuda13")

needs_plugin = pytest.mark.skipif(
    not HAS_PLUGIN or jax.__version_info__ < (0, 12, 2), reason="needs jax[cuda13] 0.12.2 or later"
)
needs_accelerator = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or a TPU")


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize("mode, batch", [(None, 1), ("int8", 1), ("int4", 1), (None, 32)])
def test_an_h100_copies_no_cache_and_expands_no_weights(mode, batch):
    step = compiled.h100_step(LLAMA_8B, mode=mode, batch=batch)
    memory = step.memory_analysis()
    assert memory.alias_size_in_bytes >= 4 * batch * ONE_STORE
    assert memory.temp_size_in_bytes < batch * ONE_STORE
    assert compiled.largest_new_array(step) < batch * ONE_STORE / 4
    assert len(compiled.launches(step)) <= 2 * (7 if (mode, batch) == (None, 1) else 15) + 30


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize(
    "changes, mode, batch",
    [
        ({"vocab": 301, "width": 328, "head_dim": 96, "norm": "layer", "activation": "gelu", "rope": None}, None, 2),
        (
            {"head_dim": 256, "rope": jaxllm.Rope.plain(256), "qk_norm": True, "windows": (9,), "score_cap": 5},
            "int4",
            80,
        ),
        ({"experts": Experts(4, 2, 256, True), "dtype": "float16"}, None, 1),
    ],
)
def test_the_kernels_compile_for_an_h100_in_awkward_shapes(changes, mode, batch):
    config = dataclasses.replace(WIDE, **{"layers": 1, "dtype": "bfloat16"} | changes)
    step = compiled.h100_step(config, mode=mode, batch=batch, capacity=192)
    assert step.as_text().count('custom_call_target="mosaic_gpu') >= 8


@pytest.mark.slow
@needs_plugin
def test_eight_h100s_exchange_only_activations():
    step = compiled.h100_step(LLAMA_70B, cards=8)
    exchanges = sorted((one.op, one.size) for one in compiled.collectives(step))
    assert exchanges == [("all-gather", LLAMA_70B.vocab), *[("all-reduce", LLAMA_70B.width)] * 5]
    assert step.memory_analysis().temp_size_in_bytes < ONE_STORE


def test_the_step_lowers_for_eight_tpus():
    lowered, size = compiled.tpu_step(LLAMA_70B)
    assert "tpu_custom_call" in lowered.as_text()  # The Pallas sampler.
    weights = 2 * 8192 * (2 * 128_256 + 2 * (2 * 8192 + 2 * 1024 + 3 * 28_672))
    assert size == pytest.approx(weights / 8, rel=0.01)


@pytest.mark.slow
def test_the_benchmark_prints_its_table(capsys):
    accelerator.main(
        ["--models", "tiny", "--engines", "xla", "--batch", "2", "--context", "32", "--prompt", "32", "--rounds", "1"]
    )
    _, _, row = capsys.readouterr().out.splitlines()
    model, engine, *rates, share = (cell.strip() for cell in row.strip("|").split("|"))
    assert (model, engine, len(rates), share[-1]) == ("tiny", "xla", 4, "%")
    assert all(int(rate.replace(",", "")) > 0 for rate in rates)


@needs_accelerator
@pytest.mark.parametrize("mesh", [None, "auto"][: jax.device_count()])
@pytest.mark.parametrize(
    "config, options, tolerance",
    [
        (small.DENSE, {}, 1e-3),
        (small.SPARSE, {}, 1e-3),
        (small.DENSE, {"quantize": "int4", "dtype": "float32", "kv_cache": "int8"}, 0.05),
        (small.DENSE, {"dtype": "bfloat16"}, 0.1),
        (WIDE, {"dtype": "bfloat16"}, 0.1),
        (WIDE, {"dtype": "float16", "quantize": "int4"}, 0.02),
        (dataclasses.replace(WIDE, experts=Experts(4, 4, 256, True), qk_norm=True), {"dtype": "float16"}, 0.02),
    ],
)
def test_an_accelerator_agrees_with_the_cpu(config, options, tolerance, mesh):
    model = small.load(config, backend="auto", mesh=mesh, **options)
    on_cpu = small.load(config, mesh=small.mesh(1, 1), **options).params
    prompts = [list(range(90)), [7]]
    for row in jaxllm.generate(model, prompts, max_new_tokens=40, temperature=[0, 1], top_p=0.9, seed=1, logprobs=True):
        expected = jaxllm.token_logprobs(on_cpu, [row.prompt_tokens + row.tokens])[0, -40:]
        np.testing.assert_allclose(row.logprobs, expected, atol=tolerance)
