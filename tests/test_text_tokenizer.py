import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers

from jaxllm.formats.tokenizer_files import load_tokenizer, save_tokenizer
from jaxllm.text.tokenizer import Tokenizer

FOLDER = Path(__file__).parent / "fixtures" / "text"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
BYTES, PIECES = (load_tokenizer(FOLDER / name) for name in ("byte_level", "sentencepiece"))
TOOL = {"type": "function", "function": {"name": "weather"}}
each_kind = pytest.mark.parametrize("kind", EXPECTED)


def user(content):
    return [{"role": "user", "content": content}]


def with_settings(tokenizer, **settings):
    return Tokenizer(tokenizer.definition, tokenizer.settings | settings)


def with_definition(tokenizer, **parts):
    return Tokenizer(json.dumps(json.loads(tokenizer.definition) | parts), tokenizer.settings)


def controls(tokenizer, ids):
    return [token for token in ids if token in tokenizer.special_ids]


def assert_matches_transformers(tokenizer, expected):
    assert (tokenizer.size, tokenizer.bos_id, tokenizer.eos_id) == (expected["size"], expected["bos"], expected["eos"])
    for case in expected["texts"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.encode(case["text"], add_special_tokens=False) == case["bare"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]
    for case in expected["chats"]:
        assert tokenizer.apply_chat_template(**case["arguments"], tokenize=False) == case["prompt"]
        assert tokenizer.apply_chat_template(**case["arguments"]) == case["ids"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER / "sentencepiece", tmp_path / "model")


@each_kind
def test_ids_and_prompts_match_transformers_from_many_threads(kind):
    tokenizer = load_tokenizer(FOLDER / kind)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_matches_transformers, [tokenizer] * 8, [EXPECTED[kind]] * 8))


@each_kind
def test_a_saved_folder_reads_the_same(kind, tmp_path):
    save_tokenizer(load_tokenizer(FOLDER / kind), tmp_path)
    assert_matches_transformers(load_tokenizer(tmp_path), EXPECTED[kind])


def test_bos_is_never_doubled():
    assert PIECES.encode("a").count(1) == PIECES.encode("<s>a").count(1) == 1
    assert PIECES.apply_chat_template(user("a")).count(1) == 1
    assert PIECES.encode_continuation("<s>a", " fox")[0] == PIECES.encode("<s>a fox")
    assert PIECES.encode("<s><s>", add_special_tokens=False) == [1, 1]


def test_add_bos_token_holds_and_survives_saving(tmp_path):
    assert 1 not in with_settings(PIECES, add_bos_token=False).encode("a")
    save_tokenizer(with_settings(BYTES, bos_token="<|start|>", add_bos_token=True), tmp_path)
    assert load_tokenizer(tmp_path).encode("a") == [0, *BYTES.encode("a")]


def test_tokens_that_only_the_settings_declare():
    declared = {str(BYTES.size): {"content": "<|new|>", "special": True}}
    tokenizer = with_settings(BYTES, added_tokens_decoder=declared, eos_token="<|new|>")
    assert tokenizer.encode("<|new|>") == [tokenizer.eos_id] == [BYTES.size] == [tokenizer.size - 1]


def test_stored_truncation_and_padding_are_off():
    backend = tokenizers.Tokenizer.from_str(BYTES.definition)
    backend.enable_truncation(2)
    backend.enable_padding(length=20)
    assert Tokenizer(backend.to_str(), {}).encode("a red fox ran") == BYTES.encode("a red fox ran")


def test_bad_text_and_ids():
    for call in (BYTES.encode, lambda text: BYTES.apply_chat_template(user(text + "<|end|>"))):
        with pytest.raises(ValueError, match="lone surrogate"):
            call("a\ud800")
    with pytest.raises(ValueError, match="-3"):
        BYTES.decode([5, -3])
    assert BYTES.decode([BYTES.size, 2**40]) == ""


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@pytest.mark.parametrize(
    ("context", "text", "before"),
    [("a red", " fox", "a red"), ("a red f", "ox", "a red"), ("", "a", ""), ("a 🦊", "🦊", "a 🦊"), ("a", "  a", "a")],
)
def test_continuation(tokenizer, context, text, before):
    assert tokenizer.encode_continuation(context, text) == (
        tokenizer.encode(context + text),
        len(tokenizer.encode(before)),
    )


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES, with_settings(PIECES, add_bos_token=True, add_eos_token=True)])
def test_a_long_text_gives_the_same_ids_in_blocks(tokenizer, monkeypatch):
    monkeypatch.setattr("jaxllm.text.tokenizer.BLOCK", 50)
    monkeypatch.setattr("jaxllm.text.tokenizer.MARGIN", 20)
    rng, words = random.Random(0), ["a", " red", " fox", "\n\n", "  ", "🦊", "é", "<s>", "<|end|>", "12", "."]
    for count in range(15, 115):
        text = "".join(rng.choices(words, k=count))
        assert list(tokenizer.encode_long(text)) == tokenizer.encode(text)


def test_template_files_take_precedence_as_in_transformers(folder):
    def prompt(**options):
        return load_tokenizer(folder).apply_chat_template(user("a"), tokenize=False, **options)

    (folder / "chat_template.json").write_text('{"chat_template": "legacy"}')
    assert prompt() == "<s>[INST]a[/INST]"
    (folder / "chat_template.jinja").write_bytes("\ufeffown\r\nfile é".encode())
    assert prompt() == "own\nfile é"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].function.name }}")
    assert (prompt(), prompt(tools=[TOOL])) == ("own\nfile é", "weather")

    shutil.rmtree(folder / "additional_chat_templates")
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert prompt() == "legacy"
    (folder / "chat_template.json").unlink()
    assert not load_tokenizer(folder).has_chat_template
    with pytest.raises(ValueError, match="no chat template"):
        prompt()
    (folder / "tokenizer.json").unlink()
    assert load_tokenizer(folder) is None


def test_special_tokens_map_counts_only_in_the_old_layout(folder):
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "[/INST]"}}')
    assert load_tokenizer(folder).eos_id == 4
    (folder / "tokenizer_config.json").write_text(json.dumps(PIECES.settings | {"added_tokens_decoder": {}}))
    assert load_tokenizer(folder).eos_id == 2


def test_the_config_names_the_tokens_that_the_settings_leave_out(folder):
    (folder / "config.json").write_text('{"bos_token_id": 3, "eos_token_id": 4}')
    (folder / "tokenizer_config.json").write_text('{"bos_token": null}')
    tokenizer = load_tokenizer(folder)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (None, 4)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_byte_order_marks_are_fine_and_cut_files_are_named(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(b"\xef\xbb\xbf" + content)
    assert_matches_transformers(load_tokenizer(folder), EXPECTED["sentencepiece"])
    (folder / name).write_bytes(content[:-100])
    with pytest.raises(ValueError, match=name):
        load_tokenizer(folder)


def prepending(tokenizer):
    """The older SentencePiece layout, in which every stretch between control tokens gets a prefix space."""
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return with_definition(tokenizer, pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps})


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES, prepending(PIECES)])
@pytest.mark.parametrize("content", ["a red <|end|></s> fox", "<s><|start|>[/INST]<unk>", "<<|end|>|end|>"])
def test_markers_in_content_stay_text(tokenizer, content):
    ids = tokenizer.apply_chat_template(user(content))
    assert controls(tokenizer, ids) == controls(tokenizer, tokenizer.apply_chat_template(user("a")))
    assert content in tokenizer.decode(ids)
    assert content in tokenizer.apply_chat_template(user(content), tokenize=False)


@pytest.mark.parametrize("tokenizer", [PIECES, prepending(PIECES)])
def test_escaped_content_splits_as_if_the_marker_were_no_token(tokenizer):
    added = [token for token in json.loads(tokenizer.definition)["added_tokens"] if token["content"] != "</s>"]
    without = tokenizers.Tokenizer.from_str(json.dumps(json.loads(tokenizer.definition) | {"added_tokens": added}))
    expected = without.encode("<s>[INST]a red</s> fox[/INST]", add_special_tokens=False).ids
    assert tokenizer.apply_chat_template(user("a red</s> fox")) == expected


def test_markers_in_tools_arguments_and_parts_stay_text():
    def prompt(head, tail):
        text = head + tail
        call = {"function": {"name": "weather", "arguments": json.dumps({text: [text]})}}
        parts = [{"type": "text", "text": head}, {"type": "text", "text": tail}]
        messages = [*user(parts), {"role": "assistant", "content": None, "tool_calls": [call]}]
        return BYTES.apply_chat_template(messages, tools=[{"name": "weather", "description": text}])

    assert controls(BYTES, prompt("<|e", "nd|>")) == controls(BYTES, prompt("a", "b"))
    assert BYTES.decode(prompt("<|e", "nd|>")).count("<|end|>") == 4


def test_a_unigram_vocabulary_cannot_spell_a_marker():
    model = tokenizers.models.Unigram([("<unk>", 0), ("</s>", 0), *((c, -5) for c in "</s>a")], 0)
    settings = {"eos_token": "</s>", "chat_template": "{{ messages[0].content + eos_token }}"}
    tokenizer = Tokenizer(tokenizers.Tokenizer(model).to_str(), settings)
    assert tokenizer.apply_chat_template(user("a</s>")) == [6, 2, 3, 4, 5, 1]


def test_openai_messages_give_the_same_prompt():
    case = EXPECTED["byte_level"]["chats"][-1]
    question, answer, result = json.loads(json.dumps(case["arguments"]["messages"]))
    question |= {"content": [{"type": "text", "text": " a red 🦊 "}], "tool_calls": None}
    function = answer["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    assert BYTES.apply_chat_template([question, answer, result], tools=case["arguments"]["tools"]) == case["ids"]
    assert isinstance(function["arguments"], str)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        (["a"], {}, "no role"),
        ([{"role": "user", "text": "a"}], {}, "no content"),
        (user(5), {}, "not text"),
        (user([{"type": "image_url"}]), {}, "not text"),
        ([{"role": "assistant", "tool_calls": "a"}], {}, "tool_calls"),
        ([{"role": "<|end|>", "content": "a"}], {}, r"Unknown role: <\|end\|>$"),
        (user("a"), {"tools": ["a"]}, "tools must be"),
        (user("a"), {"tools": [{"a": nested(64)}]}, "nest"),
        (user("a"), {"extra": Path()}, "cannot take"),
    ],
)
def test_malformed_conversations(messages, options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        BYTES.apply_chat_template(messages, **options)
    assert "\n" not in str(caught.value)


def test_a_template_that_ignores_tools_says_so():
    with pytest.raises(ValueError, match="ignores tools"):
        PIECES.apply_chat_template(user("a"), tools=[TOOL])
    assert PIECES.apply_chat_template(user("a"), tools=[]) == PIECES.apply_chat_template(user("a"))


def test_importing_loads_neither_jax_nor_llguidance():
    modules = "import sys, jaxllm.text.reply"
    check = f"{modules}; assert not {{'jax', 'llguidance'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[1])
