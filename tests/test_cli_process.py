"""What only a real process shows: imports, signals, pipes, terminals and the compile cache."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
MODEL = ["--model", "tests/fixtures/families/llama", "--backend", "xla"]
ENDLESS = ["--min-new-tokens", "1000", "--max-new-tokens", "1000"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def start(cache):
    started = []

    def start(*arguments, env=(), **streams):
        own = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION_CACHE")}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [sys.executable, "-m", "jaxllm", *map(str, arguments)]
        env = own | {"XDG_CACHE_HOME": str(cache), "JAX_PLATFORMS": "cpu"} | dict(env)
        started.append(subprocess.Popen(command, cwd=ROOT, env=env, **streams))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def imports(err):
    return {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}


def test_help_does_not_import_jax(start):
    out, err = start("generate", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).communicate(timeout=60)
    assert b"Usage" in out and "typer" in imports(err) and not imports(err) & {"jax", "numpy", "tokenizers"}


def test_generate_keeps_its_programs_and_imports_only_what_it_needs(start, cache):
    process = start("generate", "Hi", *MODEL, *ENDLESS, env={"PYTHONPROFILEIMPORTTIME": "1"})
    _, err = process.communicate(timeout=120)
    assert process.returncode == 0 and any((cache / "jaxllm" / "xla").iterdir())
    assert not imports(err) & {"orbax", "gguf", "llguidance", "fastapi", "typer.rich_utils", "jax.experimental.pallas"}


def test_a_mesh_gives_the_same_text_and_a_cache_folder_is_optional(start):
    arguments = "generate", "Hi", *MODEL, "--max-new-tokens", 8
    env = {"JAX_NUM_CPU_DEVICES": "4", "XDG_CACHE_HOME": __file__}
    out, err = start(*arguments, "--mesh", "data=2,model=2", "--verbose", env=env).communicate(timeout=120)
    assert b"mesh {'data': 2, 'model': 2}" in err and b"warning" not in err
    assert out == start(*arguments).communicate(timeout=120)[0]


def test_a_closed_pipe_is_quiet(start):
    process = start("generate", "Hi", *MODEL, *ENDLESS)
    process.stdout.close()
    assert (process.stderr.read(), process.wait(120)) == (b"", 141)


def test_a_batch_survives_ctrl_c_and_a_kill(start, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "Hi", "temperature": 1, "min_new_tokens": 16, "max_new_tokens": 16}\n' * 400)
    arguments = "generate", *MODEL, "--max-batch", 1, "--input", source, "--output", output, "--resume"
    output.touch()
    for stop, status in (signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL):
        size, process = output.stat().st_size, start(*arguments)
        while output.stat().st_size <= size and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(stop)
        assert (process.communicate(timeout=120)[1], process.returncode) == (b"", status)
    assert start(*arguments).wait(120) == 0
    results = [json.loads(line) for line in output.read_text("utf-8").splitlines()]
    assert sorted(result["line"] for result in results) == list(range(1, 401))
    assert len({result["run"]["seed"] for result in results}) == 1


def test_chat_at_a_terminal(start, tmp_path):
    ours, theirs = pty.openpty()
    flags = "--max-new-tokens", 2, "--max-context", 64
    env = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = start("chat", *MODEL, *flags, stdin=theirs, stdout=theirs, stderr=theirs, env=env)

    def typing(keys, expected):
        """Waits for the next prompt after the expected text."""
        os.write(ours, keys)
        screen = b""
        while b">>>" not in screen.partition(expected)[2]:
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 4096)
        return screen

    typing(b"", b"/help")
    typing(b"\x1b[200~one\r/two\x1b[201~\r", b"length limit")  # A paste.
    typing(b"half\x03", b"conversation is kept")
    typing(b"#" * 70 + b"\r", b"context holds 64")
    typing(b"/nonsense\r", b"there is no command")
    typing(f"/save {tmp_path}/chat.json\r".encode(), b"Saved 1 turn")
    assert json.loads((tmp_path / "chat.json").read_text())["messages"][0]["content"] == "one\n/two"
    typing(b"undo\x01/\r", b"Dropped the last turn")  # Ctrl-A goes to the start of the line.
    typing(b"\x10\r", b"nothing to undo")  # Ctrl-P recalls it.
    os.write(ours, b"\x04")
    assert process.wait(120) == 0
    os.close(ours)
    os.close(theirs)
