"""Unusual GGUF files load, and damaged ones get one clear line."""

import random
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from jaxllm.formats.families import parse_config
from jaxllm.formats.gguf import open_gguf
from jaxllm.formats.gguf.blocks import read_floats
from jaxllm.formats.gguf.header import read_header
from jaxllm.model.params import specs

FIXTURES = Path(__file__).parent / "fixtures/gguf"


def rewrite(folder, name, changes=None, tensors=None, **options):
    """A float32 copy of a fixture, written by the gguf package. None removes a key or a tensor."""
    header = read_header(FIXTURES / f"{name}.gguf")
    metadata = header.metadata | (changes or {})
    arrays = {key: read_floats(tensor) for key, tensor in header.tensors.items()}
    writer = gguf.GGUFWriter(folder / "model.gguf", metadata.pop("general.architecture"), **options)
    if "general.alignment" in metadata:
        writer.add_custom_alignment(metadata.pop("general.alignment"))
    for key, value in metadata.items():
        if key.endswith("layer_multipliers") and isinstance(value, list) and type(value[0]) is int:
            writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, array in (arrays | (tensors or {})).items():
        if array is not None:
            writer.add_tensor(key, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf"))


def assert_same_model(path, name):
    found, expected = open_gguf(path), open_gguf(FIXTURES / f"{name}.gguf")
    assert found.config == expected.config
    for tensor in specs(found.config):
        np.testing.assert_array_equal(found.read(tensor), expected.read(tensor))


def test_the_header_agrees_with_the_gguf_package():
    path = FIXTURES / "phi3-Q8_0.gguf"
    header, reader = read_header(path), gguf.GGUFReader(path)
    assert header.metadata == {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert {name: (t.offset, t.nbytes) for name, t in header.tensors.items()} == {
        tensor.name: (tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors
    }


def test_another_alignment(tmp_path):
    assert_same_model(rewrite(tmp_path, "llama", {"general.alignment": 256}), "llama")


def test_a_split_model_opens_by_any_part(tmp_path):
    rewrite(tmp_path, "llama", split_max_tensors=15)
    first, second, third = sorted(tmp_path.iterdir())
    assert_same_model(first, "llama")
    assert_same_model(third, "llama")
    with pytest.raises(ValueError, match="one of 3 parts"):
        open_gguf(shutil.copy(first, tmp_path / "renamed.gguf"))
    second.write_bytes(second.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{second.name}, it is cut short"):
        open_gguf(first)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        open_gguf(first)


def test_a_file_without_a_tokenizer(tmp_path):
    changes = {"tokenizer.ggml.model": "no_vocab", "tokenizer.ggml.tokens": None}
    assert open_gguf(rewrite(tmp_path, "llama", changes)).tokenizer is None


def test_optional_metadata(tmp_path):
    changes = {
        "tokenizer.ggml.eot_token_id": 77,
        "tokenizer.ggml.padding_token_id": -1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template.tool_use": "{{ tools | length }} tool",
        "general.name": "Phi 3 Mini",
        "phi3.attention.sliding_window": 7,
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
    }
    checkpoint = open_gguf(rewrite(tmp_path, "phi3", changes))
    tokenizer, messages = checkpoint.tokenizer, [{"role": "user", "content": "a"}]
    assert checkpoint.config.eos_ids == (2, 77, 3)
    assert checkpoint.config.windows == (7, 7)
    assert checkpoint.defaults == {"temperature": 0.7, "top_k": 20, "top_p": 1.0, "min_p": 0.0}
    assert tokenizer.encode("<|im_end|>\n") == [3]
    assert tokenizer.apply_chat_template(messages, tokenize=False).startswith("<s>user")
    assert tokenizer.apply_chat_template(messages, tokenize=False, tools=[{"name": "f"}]) == "1 tool"


def test_gemma_window_patterns(tmp_path):
    for pattern in (3, [True, True, False] * 2):
        path = rewrite(tmp_path, "gemma3", {"gemma3.attention.sliding_window_pattern": pattern})
        assert open_gguf(path).config.windows == (5, 5, None) * 2
    for pattern, windows in (0, (5, 5)), (1, ()), ([False, True], (None, 5)):
        path = rewrite(tmp_path, "gemma2", {"gemma2.attention.sliding_window_pattern": pattern})
        assert open_gguf(path).config.windows == windows


def test_keys_that_change_nothing_are_accepted(tmp_path):
    changes = {
        "llama.expert_count": 0,
        "llama.expert_used_count": 0,
        "llama.attention.causal": True,
        "llama.rope.scaling.finetuned": True,
        "tokenizer.ggml.fim_pre_token_id": 9,
        "tokenizer.ggml.remove_extra_whitespaces": False,
        "general.sampling.mirostat": 0,
        "general.license": "mit",
        "quantize.imatrix.file": "imatrix.dat",
    }
    assert_same_model(rewrite(tmp_path, "llama", changes), "llama")


def test_the_file_can_ask_for_nfc(tmp_path):
    tokenizer = open_gguf(rewrite(tmp_path, "llama", {"tokenizer.ggml.normalizer.nfc": True})).tokenizer
    assert tokenizer.decode(tokenizer.encode("i\u0308")) == "\u00ef"


@pytest.mark.parametrize(("last_n", "expected"), [(-1, {"repetition_penalty": 1.5}), (0, {})])
def test_the_penalty_covers_all_tokens_or_none(tmp_path, last_n, expected):
    changes = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": last_n}
    assert open_gguf(rewrite(tmp_path, "llama", changes)).defaults == expected


def test_suppressed_tokens_are_a_default_setting(tmp_path):
    path = rewrite(tmp_path, "llama", {"tokenizer.ggml.suppress_tokens": [5, 9]})
    assert open_gguf(path).defaults == {"suppress_tokens": [5, 9]}


def test_an_adapter_is_refused():
    with pytest.raises(ValueError, match=r"lora\.gguf: it is a LoRA adapter"):
        open_gguf(FIXTURES / "adapter/lora.gguf")


def test_llama_3_scaling_survives_in_the_config_for_transformers():
    checkpoint = open_gguf(FIXTURES / "llama3.gguf")
    rope, settings = parse_config(checkpoint.hf_config).rope, checkpoint.hf_config["rope_parameters"]
    assert rope == checkpoint.config.rope and rope.long_frequencies is None
    assert settings["long_factor"] == settings["short_factor"] and max(settings["short_factor"]) > 1


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba'"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "pre-tokenizer, 'novel', is not supported"),
        ({"tokenizer.ggml.pre": None}, {}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer, 'bert', is not supported"),
        ({"tokenizer.ggml.tokens": ["a", "a"]}, {}, "one token twice"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.attention.head_count": [8, 4]}, {}, "head_count should be one int"),
        ({"llama.expert_used_count": 8}, {}, "expert_used_count' is 8, which is not supported"),
        ({"llama.attention.causal": False}, {}, "causal' is False"),
        ({"llama.attention.scale": 0.5}, {}, "attention.scale' is 0.5"),
        ({"llama.a_key_from_the_future": 1}, {}, "a_key_from_the_future"),
        ({"llama.nextn_predict_layers": 1}, {}, "nextn_predict_layers"),
        ({"llama.rope.scaling.attn_factor": 1.5}, {}, "attn_factor is 1.5 without YaRN"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "lowercase"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, {}, "prepend_scheme is 'first' in a byte-level"),
        ({"general.sampling.mirostat": 2}, {}, "mirostat"),
        ({"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64}, {}, "penalty_last_n is 64"),
        ({"llama.rope.scaling.type": "novel"}, {}, "RoPE scaling, 'novel'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "needs the tensor rope_factors_short"),
        ({"llama.feed_forward_length": 21}, {}, r"has shape \(20, 16\), not \(21, 16\)"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({}, {"blk.1.attn_k.weight": None}, "lacks the tensor blk.1.attn_k.weight"),
        ({}, {"blk.2.attn_k.weight": np.ones(4, np.float32)}, "left-over .* 'blk.2.attn_k.weight'"),
        ({}, {"output.weight": np.ones((344, 16), np.int32)}, "I32 tensors cannot be decoded"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, changes, tensors, message):
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        open_gguf(rewrite(tmp_path, "llama", changes, tensors))


@pytest.mark.parametrize("kept", [0, 3, 4, 20, 1000, 9000, -100, -1])
def test_a_cut_file_is_named(tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes((FIXTURES / "llama-Q4_0.gguf").read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.gguf: .*(cut short|not a GGUF file)"):
        open_gguf(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (struct.pack("<IQQ", 3, 2**60, 0), "count of.*65,536"),
        (struct.pack("<IQQ", 3, 0, 2**16 + 1), "count of.*65,536"),
        (struct.pack("<IQQQ", 3, 0, 1, 2**64 - 1), "damaged"),
        (struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 0, 2**40), "count of"),
        (
            struct.pack("<IQQ", 3, 0, 2) + struct.pack("<QIIQB", 0, 9, 0, 1, 7) + struct.pack("<QIIQ", 0, 9, 0, 2**22),
            "count of",
        ),
        (struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 5000, "unsupported type"),
    ],
    ids=["big-endian", "tensors", "keys", "string", "array", "arrays", "nesting"],
)
def test_absurd_headers(tmp_path, header, message):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + header)
    with pytest.raises(ValueError, match=message):
        open_gguf(tmp_path / "model.gguf")


def test_a_header_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**28))
        file.truncate(2**29)
    with pytest.raises(ValueError, match="over 256 MiB"):
        open_gguf(tmp_path / "model.gguf")


def opens(path):
    """Whether the file gives a whole model. The only other outcome is one line that names the file."""
    try:
        checkpoint = open_gguf(path)
    except ValueError as error:
        assert str(error).startswith(str(path)) and str(error).isprintable()
        return False
    assert all(checkpoint.read(name).shape == spec.shape for name, spec in specs(checkpoint.config).items())
    return True


ODD_VALUES = [None, 0, -1, 1, 3, 2**31 - 1, 0.0, -2.5, 1e38, float("nan"), True, "", "x\n", [1], [0.5], ["a b"]]


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3moe", "gemma3", "phi3", "gpt2"])
def test_fuzzed_metadata(tmp_path, name):
    keys = [key for key in read_header(FIXTURES / f"{name}.gguf").metadata if key != "general.architecture"]
    chance = random.Random(name)
    changes = [{key: value} for key in keys for value in chance.sample(ODD_VALUES, 3)]
    assert {opens(rewrite(tmp_path, name, change)) for change in changes} == {True, False}


@pytest.mark.filterwarnings("ignore:.*load as floats")
@pytest.mark.parametrize("name", ["llama-Q4_0", "phi3"])
def test_fuzzed_bytes(tmp_path, name):
    path, chance, outcomes = FIXTURES / f"{name}.gguf", random.Random(name), set()
    end = min(tensor.offset for tensor in read_header(path).tensors.values())
    for _ in range(300):
        data = bytearray(path.read_bytes())
        data[chance.randrange(-1500, 1500) % end if chance.random() < 0.8 else chance.randrange(end)] = chance.choice(
            [0, 1, 2, 10, 27, 32, 128, 255]
        )
        (tmp_path / "model.gguf").write_bytes(data)
        outcomes.add(opens(tmp_path / "model.gguf"))
    assert outcomes == {True, False}
