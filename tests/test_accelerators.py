"""The engine's step compiled for an H100 and lowered for a TPU without either, and run wherever there is one."""

import dataclasses
import importlib.util

import jax
import numpy as np
import pytest
import small

import jaxllm
from benchmarks import accelerator, compiled
from jaxllm.cache.store import Store
from jaxllm.config import PAGE, Attention, Dense, Experts, LayerConfig
from jaxllm.model.costs import multiplied
from jaxllm.ops import gpu_check

LLAMA_8B, LLAMA_70B = (dataclasses.replace(compiled.MODELS[name], layers=2) for name in ("llama-3-8b", "llama-3-70b"))
WIDE = dataclasses.replace(small.DENSE, width=256, head_dim=64, rope=jaxllm.Rope.plain(64))  # For every GPU kernel.
ONE_STORE = 8 * 2048 * 128 * 2  # The bytes of one row's keys in one layer. The smallest matrix has more.
HAS_PLUGIN = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec("jax_plugins.xla_cuda13")

needs_plugin = pytest.mark.skipif(
    not HAS_PLUGIN or jax.__version_info__ < (0, 12, 2), reason="needs jax[cuda13] 0.12.2 or later"
)
needs_accelerator = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or a TPU")


def kernels(program, name):
    """How many times the Pallas kernel of this name is called."""
    calls = [one.line for one in compiled.everything(program) if 'custom_call_target="mosaic_gpu' in one.line]
    return sum(f"/{name}/" in line for line in calls)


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
    assert kernels(step, "attention") == 2


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize("tokens, by_kernels", [(128, True), (512, True), (None, False), (512, False)])
def test_no_ragged_step_on_an_h100_copies_the_pool_and_nor_does_xla(tokens, by_kernels):
    step = compiled.h100_step(LLAMA_8B, batch=32, capacity=8192, tokens=tokens, kernels=by_kernels)
    memory, pool_array = step.memory_analysis(), 32 * 4 * ONE_STORE
    assert memory.alias_size_in_bytes >= 4 * pool_array
    assert memory.temp_size_in_bytes < pool_array / 2
    assert compiled.largest_new_array(step, is_burst=tokens is None) < pool_array / 4
    assert kernels(step, "attention") == 2 * by_kernels
    assert kernels(step, "write_heads") == 2 * (tokens == 128)


@needs_plugin
@pytest.mark.parametrize("tokens", [1, 32])
def test_an_h100_writes_a_store_in_one_launch(tokens):
    store = Store(jax.ShapeDtypeStruct((65, 8, PAGE, 128), "uint16"), None, "bfloat16", 128)
    inputs = store, np.zeros((tokens, 8, 128), np.float32), np.zeros(tokens, np.int32)
    traced = jax.jit(Store.write, donate_argnums=0).trace(*compiled.placed(inputs, compiled.h100s(1), LLAMA_8B))
    write = traced.lower().compile()
    assert len(compiled.launches(write, is_burst=False)) == 1
    assert write.memory_analysis().temp_size_in_bytes == 0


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
@pytest.mark.parametrize("tokens", [None, 32, 512], ids=["burst", "drafts", "prompts"])
def test_attention_compiles_for_an_h100_in_every_kind_of_layer(tokens):
    plain = jaxllm.Rope.plain
    wide = Attention(4, 2, 512, 512, 0.05, plain(128), qk_norm=True)
    mixers = [
        wide,
        dataclasses.replace(wide, kv_layer=0),
        Attention(7, 1, 192, 128, 0.1, plain(32), window=128, sinks=True),
        Attention(6, 2, 128, 128, 0.1, plain(96), qk_norm=True, cap=30),
        Attention(64, 1, 96, 320, 0.1, plain(48), sinks=True),
    ]
    layers = tuple(LayerConfig(mixer, None) for mixer in mixers)
    config = dataclasses.replace(WIDE, layers=len(layers), layer_overrides=layers, dtype="bfloat16")
    step = compiled.h100_step(config, batch=2, capacity=192, tokens=tokens)
    assert kernels(step, "attention") == len(layers)
    assert kernels(step, "write_heads") == len(layers) * (tokens != 512)


@pytest.mark.slow
@needs_plugin
def test_the_check_at_load_compiles_for_an_h100(monkeypatch):
    monkeypatch.setattr(gpu_check, "_repeated_and_packed", gpu_check._repeated_and_packed.eval_shape)  # Gigabytes.
    windowed = LayerConfig(dataclasses.replace(LLAMA_8B.layer_configs[0].mixer, window=4096), Dense(LLAMA_8B.hidden))
    config = dataclasses.replace(LLAMA_8B, layers=3, layer_overrides=(None, windowed, None))
    cases = compiled.placed(gpu_check.cases(config, multiplied(config)), compiled.h100s(1), config)
    check = gpu_check.errors.trace(cases).lower().compile()
    # Two kinds of layer in decoding and in prefill, and five sizes of matrix.
    assert (kernels(check, "attention"), kernels(check, "matvec")) == (4, 5)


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
