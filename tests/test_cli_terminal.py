"""No command lets a model or a checkpoint send control characters to a terminal."""

import io
import shutil
import sys
import unicodedata

import pytest
from conftest import TINY

import jaxllm
from jaxllm import cli

ROW = b'{"prompt": "Hi"}\n'


@pytest.fixture
def printed(capsys, monkeypatch):
    """Runs a command as if on a terminal, and checks all that it prints."""

    def run(*arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(ROW)))
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setattr("tqdm.tqdm.clear", lambda _: None)  # The bar's own carriage returns.
        status, text = cli.run([str(argument) for argument in arguments]), "".join(capsys.readouterr())
        assert {character for character in text if unicodedata.category(character) == "Cc"} == {"\n"}
        return status, text

    return run


@pytest.mark.parametrize(
    "command",
    [
        "generate Hi",
        "generate Hi --json",
        "generate Hi --num-beams 2",
        "generate --input -",
        "chat",
        "chat --num-beams 2",
    ],
)
def test_a_reply(printed, tiny, monkeypatch, command):
    monkeypatch.setattr(jaxllm, "load", lambda *_, **__: tiny)
    monkeypatch.setattr(tiny.tokenizer, "piece", lambda _: "\x1b]0;title\x07\x9b2J\r\x7f".encode())
    status, text = printed(*command.split(), "--model", TINY, "--max-new-tokens", 3, "--min-new-tokens", 3)
    assert status == 0 and "title" in text


@pytest.mark.parametrize("command", ["generate Hi", "generate --input -", "chat"])
def test_a_templates_complaint(printed, tmp_path, command):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b]0;title\x07\x9b2J') }}")
    status, text = printed(*command.split(), "--model", folder, "--backend", "xla")
    assert status and "title" in text
