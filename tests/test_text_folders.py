"""Each tokenizer class, flag and file format, against the ids that transformers' AutoTokenizer gives."""

import json
import shutil

import pytest
import tokenizers
from conftest import FIXTURES

from jaxllm.formats.tokenizer_files import load_tokenizer, save_tokenizer
from jaxllm.text.split_patterns import LLAMA3
from jaxllm.text.tokenizer_classes import split_to_bytes

FILES = FIXTURES / "text" / "files"
EXPECTED = json.loads((FIXTURES / "text" / "folders.json").read_text())


def write_folder(name, folder):
    case = EXPECTED["cases"][name]
    for file, source in case["files"].items():
        shutil.copy(FILES / source, folder / file)
    for file, content in case["json"].items():
        (folder / file).write_text(json.dumps(content))
    return case


@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_ids_match_transformers_and_survive_saving(name, tmp_path):
    case, saved = write_folder(name, tmp_path), tmp_path / "saved"
    saved.mkdir()
    save_tokenizer(load_tokenizer(tmp_path), saved)
    without_config = load_tokenizer(saved)
    shutil.copy(tmp_path / "config.json", saved)
    for tokenizer in load_tokenizer(tmp_path), without_config, load_tokenizer(saved):
        assert [tokenizer.encode(text) for text in EXPECTED["texts"]] == case["texts"]
        assert tokenizer.apply_chat_template(EXPECTED["messages"]) == case["chat"]
        assert tokenizer.decode(case["texts"][1]) == case["decoded"]
        assert tokenizer.eos_id == case["eos"]
        assert [[last, text, tokenizer.encode_after(last, text)] for last, text, _ in case["after"]] == case["after"]


def test_a_rule_for_digits_is_kept_under_gpt2s_class(tmp_path):
    """SmolLM2's files are like this, and it was trained on the ids of tokenizer.json."""
    backend, steps = tokenizers.Tokenizer.from_file(str(FILES / "bytes.json")), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    backend.model = tokenizers.models.BPE({"x": 0, "Ġ": 1, "1": 2, "ĠĠ": 3}, [("Ġ", "Ġ")])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert load_tokenizer(tmp_path).encode("x  1", add_special_tokens=False) == [0, 3, 2]


@pytest.mark.parametrize(
    ("name", "file"),
    [("llama, tokenizer.model", "tokenizer.model"), ("gpt2, vocab.json", "vocab.json"), ("tekken", "tekken.json")],
)
def test_a_cut_file_is_named(name, file, tmp_path):
    write_folder(name, tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-100])
    with pytest.raises(ValueError, match=file):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(("model_type", "ids"), [("mistral", [0, 1]), ("llama", [2])])
def test_the_flag_that_repairs_mistrals_split_rule(model_type, ids, tmp_path):
    """The right rule starts a new word at a capital letter."""
    vocab = {"a": 0, "B": 1, "aB": 2} | {str(index): index for index in range(3, 100_001)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("a", "B")]))
    backend.pre_tokenizer = split_to_bytes(LLAMA3)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"fix_mistral_regex": true}')
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.50.0"}))
    assert load_tokenizer(tmp_path).encode("aB") == ids
