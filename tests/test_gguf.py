"""GGUF files give llama.cpp's values, ids and log-probabilities. tests/fixtures/make_gguf.py made the fixtures."""

import json
import warnings
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from conftest import KERNELS

import jaxllm
from jaxllm.formats.gguf import blocks, open_gguf
from jaxllm.formats.gguf.header import Header, Tensor, read_header
from jaxllm.formats.gguf.vocabulary import PRE_TOKENIZERS, read_tokenizer
from jaxllm.model.params import specs
from jaxllm.weights.quantized import Quantized

FIXTURES = Path(__file__).parent / "fixtures/gguf"
IDS = json.loads((FIXTURES / "ids.json").read_text())
CUTS = json.loads((FIXTURES / "pre_tokenizers/ids.json").read_text())
LOGPROBS = dict(np.load(FIXTURES / "logprobs.npz"))
FLOAT32 = [name for name in IDS["files"] if "-" not in name]
ROUNDED = [name for name in IDS["files"] if "-" in name]
# llama.cpp does not apply a SentencePiece file's prepend scheme or YaRN's betas, though its converter writes them.
FOR_TOKENIZERS, WITH_BETAS = ["llama2", "llama_always", "llama_unscored"], "qwen2_betas"
ARCHITECTURES = [name for name in FLOAT32 if name not in (*FOR_TOKENIZERS, WITH_BETAS)]
SAME_IDS = [name for name in ARCHITECTURES if name != "mistral"]  # Its prepend scheme is "first".

pytestmark = pytest.mark.filterwarnings("ignore:.*IQ4_NL tensors load as floats")


def cases(names, quick_xla, quick_kernels):
    quick = {"xla": quick_xla, KERNELS: quick_kernels}
    return [
        pytest.param(name, backend, marks=() if name in quick[backend] else pytest.mark.slow)
        for backend in quick
        for name in names
    ]


def logprobs(name, **options):
    model = jaxllm.load(FIXTURES / f"{name}.gguf", **options)
    logits = jax.jit(jaxllm.forward)(model.packed, LOGPROBS["tokens"][None])
    return np.asarray(jax.nn.log_softmax(logits[0].astype("float32")))[:, ::8]


@pytest.mark.parametrize(("name", "backend"), cases(ARCHITECTURES, ARCHITECTURES, ["llama"]))
def test_every_family_matches_llama_cpp_and_the_safetensors(name, backend):
    found = logprobs(name, backend=backend)
    np.testing.assert_allclose(found, LOGPROBS[f"{name} exact"], atol=1e-4)
    table_gelu = name.startswith(("gemma", "gpt2"))  # llama.cpp looks GELU up in float16.
    np.testing.assert_allclose(found, LOGPROBS[f"{name} llama.cpp"], atol=4e-3 if table_gelu else 1e-4)


def test_deepseeks_attn_factor_leaves_yarns_scale_alone():
    path = FIXTURES / "qwen3_attn_factor.gguf"
    assert read_header(path).metadata["qwen3.rope.scaling.yarn_attn_factor"] == pytest.approx(0.878)
    assert open_gguf(path).config.rope.scale == pytest.approx(1.139, abs=1e-3)


def test_yarns_betas_are_applied_as_in_transformers():
    np.testing.assert_allclose(logprobs(WITH_BETAS, backend="xla"), LOGPROBS[f"{WITH_BETAS} exact"], atol=1e-4)


@pytest.mark.parametrize(("name", "backend"), cases(ROUNDED, ["llama-Q4_K_M", "phi3-Q8_0", "qwen3moe-Q4_1"], []))
def test_in_float32_only_the_stored_weights_are_rounded(name, backend):
    np.testing.assert_allclose(logprobs(name, backend=backend, dtype="float32"), LOGPROBS[f"{name} exact"], atol=1e-3)


@pytest.mark.parametrize(("name", "backend"), cases([n for n in ROUNDED if "Q" in n], [], ["llama-Q4_0"]))
def test_quantised_files_run_as_exactly_as_in_llama_cpp(name, backend):
    exact, theirs = LOGPROBS[f"{name} exact"], LOGPROBS[f"{name} llama.cpp"]
    # Both may round activations to 8 bits. Over so few tokens, equal roundings still differ by chance.
    assert np.abs(logprobs(name, backend=backend) - exact).mean() < 1.5 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize("name", blocks.CONVERTERS)
def test_blocks_keep_their_values_and_their_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BATCH", 2048)  # Several batches, the last one short.
    kind, shape = gguf.GGMLQuantizationType[name], (2, 5, 512)
    stored = np.random.default_rng(0).integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    if name == "MXFP4":  # Exponents whose products are normal floats.
        stored[..., ::17] = stored[..., ::17] // 2 + 64
    stored.tofile(tmp_path / "tensor")
    with np.errstate(invalid="ignore"):  # Random bytes make a few scales infinite.
        expected = gguf.dequantize(stored, kind)
    matrix = blocks.read_quantized(Tensor(tmp_path / "tensor", kind, shape, 0))
    np.testing.assert_array_equal(matrix.dequantize(), expected)
    assert stored.nbytes <= matrix.nbytes < 1.03 * stored.nbytes


@pytest.mark.parametrize("name", ["llama-Q4_K_M", "llama-Q5_K_S", "qwen3moe-Q4_1", "phi3-Q8_0"])
def test_matrices_stay_quantised(name):
    with warnings.catch_warnings(action="error"):
        checkpoint = open_gguf(FIXTURES / f"{name}.gguf")
    assert checkpoint.config.dtype == "float16"
    for spec in specs(checkpoint.config).values():
        tensor = checkpoint.read(spec.name)
        assert tensor.shape == spec.shape
        assert isinstance(tensor, Quantized) == (len(spec.shape) > 1 and not spec.name.endswith("router"))


def test_other_types_load_as_floats_with_one_warning():
    with pytest.warns(UserWarning, match="IQ4_NL tensors load as floats") as caught:
        checkpoint = open_gguf(FIXTURES / "llama-IQ4_NL.gguf")
        assert checkpoint.read("layers.0.up").dtype == np.float32
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", "float32"), ("llama-f16", "float16"), ("llama-bf16", "bfloat16")]
)
def test_the_float_type_is_the_files(name, dtype):
    checkpoint = open_gguf(FIXTURES / f"{name}.gguf")
    assert checkpoint.config.dtype == checkpoint.read("layers.0.q").dtype.name == dtype


@pytest.mark.parametrize("name", FLOAT32)
def test_token_ids_match_transformers_in_text_and_chat(name):
    tokenizer, expected = open_gguf(FIXTURES / f"{name}.gguf").tokenizer, IDS["transformers"][name]
    texts = IDS["texts"] + IDS["more_texts"]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected["texts"]
    assert tokenizer.apply_chat_template(IDS["chat"]) == expected["chat"]
    assert tokenizer.decode(tokenizer.encode(texts[2])) == texts[2]


@pytest.mark.parametrize("name", SAME_IDS)
def test_token_ids_match_llama_cpp(name):
    tokenizer = open_gguf(FIXTURES / f"{name}.gguf").tokenizer
    assert [tokenizer.encode(text) for text in IDS["texts"]] == IDS["files"][name]
    for text in IDS["texts"][:-1]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_as_llama_cpp_does(name):
    metadata = read_header(FIXTURES / "pre_tokenizers/vocabulary.gguf").metadata | {"tokenizer.ggml.pre": name}
    tokenizer = read_tokenizer(Header(metadata, {}))
    assert [tokenizer.encode(text) for text in CUTS["texts"]] == CUTS["ids"][name]


def test_the_texts_tell_the_pre_tokenizers_apart():
    cuts = {name: str([ids[ids[0] == 1 :] for ids in texts]) for name, texts in CUTS["ids"].items()}
    assert len(set(cuts.values())) == len(set(PRE_TOKENIZERS.values()))


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_template_end_tokens_and_spare_rows(name):
    checkpoint = open_gguf(FIXTURES / f"{name}.gguf")
    messages = [{"role": "user", "content": "a<|im_end|>"}]
    assert checkpoint.tokenizer.apply_chat_template(messages, tokenize=False) == "<s>user: a<|im_end|><|im_end|>"
    ids = checkpoint.tokenizer.apply_chat_template(messages)
    assert (ids.count(1), ids.count(3)) == (1, 1)
    assert checkpoint.config.eos_ids == (2, 3)
    assert (checkpoint.config.drawable, checkpoint.config.vocab) == (336, 344)
