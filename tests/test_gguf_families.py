"""The later families open from GGUF as from safetensors. tests/fixtures/make_gguf_families.py made the fixtures."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from conftest import KERNELS
from test_gguf import IDS, LOGPROBS
from test_gguf_files import ODD_VALUES, opens, rewrite

import jaxllm
from jaxllm.formats.config_json import config_to_json
from jaxllm.formats.export import write_hf
from jaxllm.formats.gguf import open_gguf
from jaxllm.formats.gguf.architectures import ARCHITECTURES
from jaxllm.formats.gguf.header import read_header
from jaxllm.formats.hf import open_hf
from jaxllm.model.params import specs
from jaxllm.weights.quantized import Quantized
from jaxllm.weights.table import Table

FIXTURES = Path(__file__).parent / "fixtures/gguf/families"
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
EXACT = [name for name in NAMES if "-" not in name]
TILED = ["qwen35", "qwen35moe", "qwen4exp"]  # The converter reorders their value heads.
QUICK = [("qwen35", "xla"), ("lfm2", "xla"), ("gemma4-Q4_0", "xla")]
RUNS = [(name, "xla") for name in NAMES] + [(name, KERNELS) for name in ("qwen35-Q8_0", "gemma4-Q4_0", "gpt_oss")]
RUNS += [("qwen35", KERNELS)]


def path(name):
    return FIXTURES / name / "model.gguf"


def edited(folder, name, changes=None, tensors=None):
    return rewrite(folder, f"families/{name}/model", changes, tensors)


def values(tensor):
    if isinstance(tensor, Table):
        tensor = tensor.rows(np.arange(tensor.shape[0]))
    if isinstance(tensor, Quantized):
        return np.concatenate([part.ravel() for part in jax.tree.leaves(tensor)])
    return np.asarray(tensor, np.float32)


def described(config):
    """What the decoder runs, without the sizes that only stand for the usual layer."""
    layers = config.with_layers(config.layer_configs)
    return config_to_json(replace(layers, hidden=1, family="", dtype="float32", eos_ids=(), token_limit=None))


def with_grouped_heads(name, tensor, mixer):
    """A tensor of Gated DeltaNet, with its value heads put back in transformers' order."""
    heads = np.arange(mixer.value_heads).reshape(-1, mixer.key_heads).T.ravel()
    rows = (heads[:, None] * mixer.value_dim + np.arange(mixer.value_dim)).ravel()
    channels = np.concatenate([np.arange(mixer.channels - len(rows)), mixer.channels - len(rows) + rows])
    if name == "convolution":
        return tensor.reshape(mixer.taps, -1)[:, channels].ravel()
    if name == "mixer_out":
        return tensor[:, rows]
    by_head = dict.fromkeys(["strength", "time_step", "log_rate", "time_step_offset"], heads)
    return tensor[(by_head | {"mixer_in": channels, "mixer_gate": rows}).get(name, ...)]


def test_every_architecture_has_a_fixture():
    files = FIXTURES.parent.glob("**/*.gguf")
    assert {read_header(file).metadata["general.architecture"] for file in files} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", EXACT)
def test_the_config_and_tensors_are_those_of_the_safetensors(name):
    found, expected = open_gguf(path(name)), open_hf(FIXTURES / name)
    description = described(found.config)
    assert description["layer_overrides"][0]["mixer"].pop("tiled_heads", False) == (name in TILED)
    assert description == described(expected.config)
    for spec in specs(found.config).values():
        tensor = found.read(spec.name)
        assert (tensor.shape, isinstance(tensor, Table)) == (spec.shape, spec.is_table)
        tensor = values(tensor)
        if name in TILED and spec.name.startswith("layers.0."):
            tensor = with_grouped_heads(spec.name.split(".")[2], tensor, found.config.layer_configs[0].mixer)
        np.testing.assert_allclose(tensor, values(expected.read(spec.name)), atol=1e-6, err_msg=spec.name)


@pytest.mark.parametrize(
    ("name", "backend"), [pytest.param(*run, marks=() if run in QUICK else pytest.mark.slow) for run in RUNS]
)
def test_logits_match_transformers_and_llama_cpp(name, backend):
    model = jaxllm.load(path(name), backend=backend, dtype="float32")
    logits = jax.jit(jaxllm.forward)(model.packed, LOGPROBS["tokens"][None])
    found, reference = np.asarray(jax.nn.log_softmax(logits[0]))[:, ::8], np.load(FIXTURES / name / "reference.npz")
    if name in EXACT:
        np.testing.assert_allclose(found, reference["transformers"], atol=2e-4)
    table_gelu = name.startswith("gemma")  # llama.cpp looks GELU up in float16.
    np.testing.assert_allclose(found, reference["llama.cpp"], atol=3e-2 if table_gelu else 2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_token_ids_match_transformers(name):
    tokenizer, expected = open_gguf(path(name)).tokenizer, json.loads((FIXTURES / name / "ids.json").read_text())
    assert {text: tokenizer.encode(text) for text in expected["texts"]} == expected["texts"]
    assert tokenizer.apply_chat_template(IDS["chat"]) == expected["chat"]
    for text in IDS["texts"][:-1]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen35", {"<|im_end|>", "<|endoftext|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("gpt_oss", {"<|return|>", "<|call|>"}),
        ("glm4moe", {"<|endoftext|>", "<|user|>", "<|observation|>"}),
        ("deepseek2_glm", {"<|endoftext|>", "<|user|>", "<|observation|>"}),
    ],
)
def test_end_tokens(name, ends):
    tokens = read_header(path(name)).metadata["tokenizer.ggml.tokens"]
    assert {tokens[index] for index in open_gguf(path(name)).config.eos_ids} == {"</s>", *ends}


@pytest.mark.parametrize(("name", "count"), [("smollm3", 1), ("gpt_oss", 1), ("glm4moe", 1), ("granite", 3)])
def test_some_families_take_a_word_that_no_merges_reach(tmp_path, name, count):
    merges = [merge for merge in read_header(path(name)).metadata["tokenizer.ggml.merges"] if "h" not in merge]
    assert len(open_gguf(edited(tmp_path, name, {"tokenizer.ggml.merges": merges})).tokenizer.encode("the")) == count


def test_gemma_4_starts_with_bos_whatever_the_file_says(tmp_path):
    assert open_gguf(edited(tmp_path, "gemma4", {"tokenizer.ggml.add_bos_token": False})).tokenizer.encode("") == [1]


def test_gemma_4s_markers_stay_special():
    tokenizer = open_gguf(path("gemma4")).tokenizer
    assert tokenizer.decode(tokenizer.encode("<|tool_call>the")) == "the"


def test_a_quantised_table_gives_the_rows_that_are_asked_for(tmp_path):
    copy = Path(shutil.copy(path("gemma4-Q4_0"), tmp_path))
    stored, table = read_header(copy).tensors["per_layer_token_embd.weight"], open_gguf(copy).read("inputs_table")
    expected, ids = gguf.dequantize(stored.map(), stored.kind).reshape(stored.shape), np.array([343, 0, 7, 7])
    rows = table.rows(ids)
    assert isinstance(rows, Quantized) and all(type(part) is np.ndarray for part in jax.tree.leaves(rows))
    np.testing.assert_array_equal(rows.dequantize(), expected[ids])
    with copy.open("ab") as file:
        file.write(b"more")
    with pytest.raises(ValueError, match="changed in place"):
        table.rows(ids)


def test_mxfp4_stays_packed():
    checkpoint = open_gguf(path("gpt_oss"))
    experts = checkpoint.read("layers.0.gate")
    assert experts.nbytes == read_header(path("gpt_oss")).tensors["blk.0.ffn_gate_exps.weight"].nbytes
    assert checkpoint.config.dtype == "float32"


@pytest.mark.parametrize("name", EXACT)
def test_saving_for_transformers_gives_the_same_model_or_is_refused(name, tmp_path):
    checkpoint = open_gguf(path(name))
    if name in TILED:
        with pytest.raises(ValueError, match="differs from the transformers config"):
            write_hf(checkpoint, tmp_path / "saved")
    else:
        write_hf(checkpoint, tmp_path / "saved")
        assert open_hf(tmp_path / "saved").config == checkpoint.config


def test_gpt_oss_does_not_truncate_unless_the_file_says_so(tmp_path):
    old = open_gguf(edited(tmp_path, "gpt_oss", {"gpt-oss.rope.scaling.yarn_truncate": None}))
    assert old.hf_config["rope_parameters"]["truncate"] is False
    assert open_gguf(path("gpt_oss")).hf_config["rope_parameters"]["truncate"] is True


@pytest.mark.parametrize(
    ("name", "changes", "tensors", "message"),
    [
        ("qwen35", {"qwen35.nextn_predict_layers": 3}, {}, "nextn_predict_layers' is 3"),
        ("qwen35", {"qwen35.attention.recurrent_layers": [True]}, {}, "recurrent_layers"),
        ("qwen35", {}, {"blk.3.attn_norm.weight": np.ones(16, np.float32)}, "left-over"),
        ("qwen35", {}, {"blk.0.ssm_conv1d.weight": np.ones((4, 40), np.float32)}, r"\(4, 40\), not \(40, 4\)"),
        ("qwen4exp", {"qwen4exp.attention.compress_ratios": [0, 0]}, {}, "compress_ratios"),
        ("qwen4exp", {"qwen4exp.ple.head_offsets": [0, 1, 2, 3]}, {}, "head_offsets"),
        ("qwen4exp", {}, {"per_layer_token_embd.weight": None}, "its table of n-grams"),
        ("gemma4", {}, {"rope_freqs.weight": np.full(4, 2, np.float32)}, "proportional RoPE"),
        ("gemma4", {"gemma4.rope.scaling.factor": 2.0}, {}, "rope.scaling.factor"),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, {}, "sliding_window' is 8"),
        ("lfm2moe", {"lfm2moe.expert_gating_func": 1}, {}, "expert_gating_func' is 1"),
        ("deepseek2", {"deepseek2.expert_gating_func": None}, {}, "routed by a softmax"),
        ("deepseek2", {"deepseek2.attention.temperature_scale": 0.1}, {}, "temperature_scale"),
        ("granite", {"granite.rope.scaling.finetuned": False}, {}, "finetuned' is False"),
        ("mixtral", {"llama.attention.head_count_kv": [2, 0]}, {}, "head_count_kv"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, name, changes, tensors, message):
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        open_gguf(edited(tmp_path, name, changes, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen4exp", "gemma4", "lfm3", "granitehybrid_moe", "deepseek2", "mistral3"])
def test_fuzzed_metadata(tmp_path, name):
    keys = [key for key in read_header(path(name)).metadata if not key.startswith(("general", "tokenizer"))]
    changes = [{key: value} for index, key in enumerate(keys) for value in ODD_VALUES[index % 3 :: 3]]
    assert {opens(edited(tmp_path, name, change)) for change in changes} == {True, False}
