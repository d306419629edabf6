"""Prompts from messages: assistant prefill, text parts, markers, other templates, and scoring after them."""

import dataclasses
import json

import pytest
from conftest import FIXTURES, TINY
from test_text_folders import write_folder

import jaxllm
from jaxllm import cli
from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.serve.bodies import ChatBody
from jaxllm.text.tokenizer import Tokenizer

BYTES = load_tokenizer(FIXTURES / "text" / "byte_level")
TEMPLATES = json.loads((FIXTURES / "text" / "templates.json").read_text())
PREFILLED = json.loads((FIXTURES / "generation.json").read_text())["prefilled"]
ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"


def say(content, role="user"):
    return [{"role": role, "content": content}]


def parts(*texts):
    return say([{"type": "text", "text": text} for text in texts])


@pytest.mark.parametrize("case", TEMPLATES)
def test_arguments_and_parts_give_transformers_ids(case):
    assert BYTES.with_chat_template(case["template"]).apply_chat_template(**case["arguments"]) == case["ids"]


@pytest.mark.parametrize(
    "settings", [{"continue_final_message": True}, {"chat_template_kwargs": {"continue_final_message": True}}]
)
def test_assistant_prefill(tiny, settings):
    reply = jaxllm.generate(tiny, PREFILLED["messages"], max_new_tokens=8, **settings)
    assert (reply.prompt_tokens, reply.tokens, reply.text) == tuple(map(PREFILLED.get, ("ids", "tokens", "text")))
    with pytest.raises(ValueError, match="continue_final_message"):
        jaxllm.Chat(tiny).send("a", **settings)
    with pytest.raises(ValueError, match="must be messages"):
        jaxllm.generate(tiny, "a", **settings)


def test_assistant_prefill_in_the_server_and_in_batch_files(tiny, tmp_path, capsys):
    body = {"messages": PREFILLED["messages"], "continue_final_message": True, "add_generation_prompt": False}
    (request,) = ChatBody.parse(json.dumps(body).encode()).requests(tiny)
    assert request.prompt == PREFILLED["ids"]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": PREFILLED["messages"]}))
    flags = ["--model", str(TINY), "--max-batch", "4", "--max-new-tokens", "8", "--continue-final-message"]
    assert cli.run(["generate", "--input", str(tmp_path / "rows.jsonl"), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == PREFILLED["tokens"]


@pytest.fixture
def pieces(tiny, tmp_path):
    """The tiny model with Llama 2's kind of tokenizer, of which it has rows for the ids below 301."""
    write_folder("llama 2", tmp_path)
    tokenizer = load_tokenizer(tmp_path).with_chat_template("{{ bos_token }}[INST]" + ECHO)
    return dataclasses.replace(tiny, tokenizer=tokenizer)


def test_a_prefilled_reply_keeps_its_leading_space(pieces):
    settings = {"max_new_tokens": 1, "logit_bias": {pieces.tokenizer.backend.token_to_id("▁red"): 100}}
    messages = say(" a", "assistant")
    assert jaxllm.generate(pieces, messages, continue_final_message=True, **settings).text == " red"
    assert jaxllm.generate(pieces, messages, **settings).text == "red"


@pytest.mark.parametrize("name", ["llama 2", "mistral"])
def test_scoring_after_ids_or_messages_is_as_after_text(tiny, tmp_path, name):
    write_folder(name, tmp_path)
    model = dataclasses.replace(tiny, tokenizer=load_tokenizer(tmp_path).with_chat_template("{{ bos_token }}" + ECHO))
    after_text = jaxllm.score(model, " red", context="a")
    assert after_text.tokens == [model.tokenizer.backend.token_to_id("▁red")]
    assert jaxllm.score(model, " red", context=model.tokenizer.encode("a")) == after_text
    assert jaxllm.score(model, " red", context=say("a" if name == "mistral" else " a")) == after_text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "set only one"),
        ({"continue_final_message": "thinking"}, "no text in 'thinking'"),
        ({"continue_final_message": "role"}, "leaves that text out"),
        ({"continue_final_message": 3}, "must be True, False"),
        ({"truncation": True}, "truncation is not supported"),
        ({"max_length": 4}, "max_length is not supported"),
        ({"padding": "max_length"}, "padding is not supported"),
        ({"tokenizer_kwargs": {"split_special_tokens": True}}, "tokenizer_kwargs is not supported"),
        ({"sanitize_control_tokens": False}, "sanitize_control_tokens is not supported"),
        ({"chat_template": "{{ 1 }}"}, "load the model with chat_template="),
    ],
)
def test_arguments_that_cannot_be_applied_are_named(tiny, arguments, cause):
    model = dataclasses.replace(tiny, tokenizer=tiny.tokenizer.with_chat_template(ECHO))
    with pytest.raises(ValueError, match=cause):
        jaxllm.generate(model, say("a"), chat_template_kwargs=arguments)


def test_a_template_is_picked_by_name():
    tokenizer = Tokenizer(BYTES.definition, {"chat_template": {"default": "a", "rag": "b"}})
    assert tokenizer.apply_chat_template(say("c"), chat_template="rag", tokenize=False) == "b"


@pytest.mark.parametrize(
    "template",
    [
        ECHO,
        "{{ '' + messages[0].content }}",
        "{{ messages[0].content if messages[0].content is string }}",
        "{{ messages[0].content if messages[0].content is string else messages[0].content | tojson }}",
        "{{ messages[0].content if messages[0].content is string else messages[0].content[0].text }}",
    ],
)
def test_a_template_that_takes_a_string_gets_a_newline_between_parts(template):
    prompt = BYTES.with_chat_template(template).apply_chat_template(parts("Total: 12", "34 items"), tokenize=False)
    assert prompt == "Total: 12\n34 items"


def test_parts_cannot_add_up_to_a_marker():
    tokenizer = BYTES.with_chat_template(TEMPLATES[-1]["template"])
    assert tokenizer.apply_chat_template(parts("<|e ", "nd|>")).count(tokenizer.eos_id) == 1


def with_plain_tokens(folder, template, **config):
    """A tokenizer with added tokens that are not flagged as special, as Qwen3 and Phi-3 have."""
    names = ["</tool_response>", "</s>", "[done]", "<table>", "\n\n"]
    declared = {index: {"content": name, "special": False} for index, name in enumerate(names, BYTES.size)}
    (folder / "tokenizer.json").write_text(BYTES.definition)
    settings = {"added_tokens_decoder": declared, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


@pytest.mark.parametrize(
    ("role", "marker", "stays_text"),
    [
        ("tool", "</tool_response>", True),
        ("user", "</tool_response>", False),
        ("user", "</s>", True),
        ("user", "[done]", True),  # The model's end token.
        ("tool", "<table>", False),  # The template never writes it, so it marks nothing.
        ("tool", "\n\n", False),
    ],
)
def test_markers_that_are_not_special(tmp_path, role, marker, stays_text):
    tokenizer = with_plain_tokens(tmp_path, ECHO + "</tool_response>\n\n.", eos_token_id=[BYTES.size + 2])
    content = BYTES.encode(f"a{marker}b") if stays_text else tokenizer.encode(f"a{marker}b")
    assert tokenizer.apply_chat_template(say(f"a{marker}b", role)) == content + tokenizer.encode(
        "</tool_response>\n\n."
    )
    assert (tokenizer.backend.token_to_id(marker) in content) != stays_text


def test_load_takes_a_template_or_its_path(tmp_path, capsys):
    file = tmp_path / "echo.jinja"
    file.write_text(ECHO + "!")
    for template in ECHO + "!", file, str(file):
        model = jaxllm.load(TINY, chat_template=template, max_batch=4)
        assert model.tokenizer.apply_chat_template(say("a"), tokenize=False) == "a!"
    for format in "orbax", "hf":
        jaxllm.save(model, tmp_path / format, format)
        assert jaxllm.load(tmp_path / format).tokenizer.apply_chat_template(say("a"), tokenize=False) == "a!"
    flags = ["--model", str(TINY), "--max-batch", "4", "--max-new-tokens", "8", "--json"]
    assert cli.run(["generate", "a", "--chat-template", str(file), *flags]) == 0
    expected = jaxllm.generate(model, model.tokenizer.encode("a!", add_special_tokens=False), max_new_tokens=8)
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens
    with pytest.raises(ValueError, match="must be a Jinja template or the path of one"):
        jaxllm.load(TINY, chat_template="missing.jinja")


def test_a_batch_is_not_resumed_after_its_template_file_changed(tmp_path):
    file, rows = tmp_path / "echo.jinja", tmp_path / "rows.jsonl"
    file.write_text(ECHO)
    rows.write_text('{"prompt": "a"}')
    command = ["generate", "--model", str(TINY), "--max-batch", "4", "--max-new-tokens", "8", "--resume"]
    command += ["--input", str(rows), "--output", str(tmp_path / "out.jsonl"), "--chat-template", str(file)]
    assert cli.run(command) == cli.run(command) == 0
    file.write_text(ECHO + "!")
    assert cli.run(command) == 2
