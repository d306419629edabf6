"""A chat template is the checkpoint's own program, and may do nothing but write a prompt."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from test_text_tokenizer import BYTES, user, with_settings

from jaxllm.text import template


def render(source, messages=None):
    return with_settings(BYTES, chat_template=source).apply_chat_template(messages or user("a"), tokenize=False)


def refusal(source):
    with pytest.raises(ValueError, match="chat template failed") as caught:
        render(source)
    assert str(caught.value).isprintable() and len(str(caught.value)) <= 500
    assert render("{{ messages[0].content }}") == "a"
    return str(caught.value)


def repeated(step, start):
    """Applies `step` to `s.x` 60 times, and then prints it."""
    loop = f"{{% for _ in range(60) %}}{{% set s.x = {step} %}}{{% endfor %}}"
    return f"{{% set s = namespace(x={start}) %}}{loop}{{{{ s.x }}}}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ namespace(__html__=1) }}", "unsafe"),
        ("{% set state = namespace(a=1) %}{% set state.__html__ = state.a %}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        pytest.param("{{ " + "(" * 5000 + " }}", "recursion", id="brackets"),
        ("{{ raise_exception('\x1b[2Jgone\n' * 999) }}", "gone"),
        ("{{ 'a' * 2 * 10 ** 6 }}", "wrote more than 1,00"),
        ("{{ raise_exception('a' * 2 * 10 ** 6) }}", "wrote more than 1,00"),
    ],
)
def test_what_a_template_may_not_do(source, cause):
    assert cause in refusal(source)


@pytest.mark.parametrize(
    "source",
    [
        repeated("s.x + s.x", "'a'"),
        repeated("s.x.replace('a', 'a' * 999)", "'a'"),
        repeated("s.x * 999", "[1]"),
        "{{ 'a' * 10 ** 9 }}",
        "{{ 'a'.center(10 ** 9) }}",
        "{{ 'a\nb' | indent(10 ** 9) }}",
        "{{ [1] | tojson(indent=10 ** 9) }}",
        "{{ range(10 ** 5) | join('a' * 10 ** 4) }}",
        "{{ '%1000000000s' % 'a' }}",
        "{{ '{:1000000000}'.format('a') }}",
        "{{ [1] | batch(10 ** 9, 0) | list }}",
    ],
    ids=["double", "replace", "list", "multiply", "pad", "indent", "json", "join", "percent", "format", "batch"],
)
def test_memory_is_capped(source):
    assert "more than 512 MiB" in refusal(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}",
        "{{ 10 ** (10 ** 8) }}",
        repeated("[s.x, s.x]", "[]"),
    ],
    ids=["loops", "power", "tree"],
)
def test_time_is_capped_even_inside_one_call(source, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.1)
    assert "more than 0.1 seconds" in refusal(source)


def test_a_long_conversation_is_within_the_caps():
    messages = user("é🦊 " * 2000) * 1000
    assert json.loads(render("{{ messages | tojson(indent=4) }}", messages)) == messages


def test_an_interrupted_call_leaves_no_answer_for_the_next(monkeypatch):
    def interrupted(job, pipe):
        pipe.write(pickle.dumps(job))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pickle, "dump", interrupted)
        render("first")
    assert render("second") == "second"


def test_a_fork_gets_its_own_process_and_none_outlives_the_program():
    script = """
import os
from jaxllm.text.template import sandbox
sandbox.start()
if os.fork():
    os.wait()
print(sandbox.run("{{ 1 + 1 }}", {})[1], sandbox._process.pid)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True)
    answers, processes = zip(*map(str.split, output.splitlines()), strict=True)
    assert answers == ("2", "2") and len(set(processes)) == 2
    assert not any(psutil.pid_exists(int(process)) for process in processes)


def test_neither_a_users_file_nor_a_fork_beside_a_busy_thread_stops_a_template(tmp_path):
    (tmp_path / "resource.py").write_text("")
    (script := tmp_path / "script.py").write_text("""
import multiprocessing, threading
from jaxllm.text.template import sandbox

def chat():
    assert sandbox.run("{{ 1 + 1 }}", {}) == (True, "2")

def keep_chatting():
    while not done.is_set():
        chat()

done = threading.Event()
threading.Thread(target=keep_chatting).start()
children = [multiprocessing.get_context("fork").Process(target=chat, daemon=True) for _ in range(3)]
for child in children:
    child.start()
    child.join(20)
done.set()
assert [child.exitcode for child in children] == [0, 0, 0]
""")
    subprocess.run(
        [sys.executable, script], env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}, check=True
    )
