"""What outlives a call: the symbols of the process, and the caches on a disk that fills up."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from conftest import TINY

from jaxllm.ops.cpu import native

ROOT = Path(__file__).parents[1]


def python(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMPILATION_CACHE")}
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=inherited | variables, cwd=ROOT, timeout=300, **streams)
    assert done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past `room` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
def test_a_kernels_symbols_hide_nothing_from_the_users_numba_code():
    code = """
import numba, numpy
from jaxllm.ops.cpu.kernels.memory import compile_function, symbol

compile_function(lambda first, second: symbol("write"))
write = numba.types.ExternalFunction("write", numba.int64(numba.int32, numba.uintp, numba.int64))
numba.njit(lambda text: write(1, text.ctypes.data, len(text)))(numpy.frombuffer(b"hello", numpy.uint8))
"""
    assert python("-c", code).stdout == "hello"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
def test_a_kernel_that_did_not_fit_on_the_disk_leaves_nothing_and_is_written_later(tmp_path, monkeypatch):
    def compile_afresh():
        assert native.ENTRY.encode() in native.machine_code.__wrapped__("threads.number", ())
        return [path.name for path in tmp_path.glob("jaxllm/kernels/*/*")]

    native.compile_unit("threads.number", ())  # Imports may write bytecode.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with full_disk(room=100):
        left = compile_afresh()
    assert left == [] and compile_afresh() == ["threads.number"]


@pytest.mark.slow
def test_a_program_that_a_full_disk_cut_short_is_written_again(tmp_path):
    def generate(setup="pass"):
        code = f"import resource; from jaxllm.cli import main; {setup}; main()"
        arguments = "generate", "Hi", "--model", TINY, "--backend", "xla", "--max-new-tokens", 3
        return python("-Bc", code, *arguments, XDG_CACHE_HOME=str(tmp_path), JAX_PLATFORMS="cpu")

    def entries():
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in tmp_path.glob("jaxllm/xla/*")}

    cramped = generate("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))")
    cut = entries()
    assert "warning" in cramped.stderr and {size for size, _ in cut.values()} == {1000}
    mending = generate()
    mended = entries()
    assert mended.keys() == cut.keys() and min(size for size, _ in mended.values()) > 1000
    warm = generate()
    assert entries() == mended and "warning" not in mending.stderr + warm.stderr
    assert cramped.stdout == mending.stdout == warm.stdout
