"""What the command line does to start sooner never changes a result."""

import threading

import numpy as np
import pytest
from conftest import TINY

import jaxllm
from jaxllm.cli import startup
from jaxllm.ops.cpu import pages


@pytest.mark.parametrize("size", [0, 1000, 3 * pages.STRIDE + 1, -1, 2**80])
def test_prepared_pages_are_zeros_keep_what_is_written_and_go_to_one_taker(size):
    threads = set(threading.enumerate())
    with pages.prepared(size):
        first, second = (pages.HugePages().zeros((pages.STRIDE + 1,), np.uint8) for _ in range(2))
        assert set(threading.enumerate()) <= threads  # Nothing else writes to them any more.
        first += 1
    assert (first == 1).all() and not second.any()


def test_pages_that_nobody_took_are_dropped():
    with pytest.raises(FileNotFoundError), pages.prepared(pages.STRIDE):
        jaxllm.load("./absent")
    assert not pages._offers


def test_the_noted_size_is_used_and_mended_and_is_optional(tiny, tmp_path, monkeypatch):
    if tiny.backend.linear.name != "numba":
        pytest.skip("only the CPU kernels' weights are in these pages")
    sizes, prepared = [], pages.prepared
    monkeypatch.setattr(pages, "prepared", lambda size: sizes.append(size) or prepared(size))
    expected = jaxllm.generate(tiny, [1, 9], max_new_tokens=4).tokens

    def check(folder):
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        model = startup.load(str(TINY), max_batch=4)
        assert jaxllm.generate(model, [1, 9], max_new_tokens=4).tokens == expected

    check(tmp_path)
    check(tmp_path)
    (note,) = tmp_path.glob("jaxllm/sizes/*")
    for damage in b"", b"\xff", b"7":
        note.write_bytes(damage)
        check(tmp_path)
        assert note.read_text() == str(tiny.packed.nbytes)
    check(note)  # A file, so no folder can be made in it.
    assert sizes == [0, tiny.packed.nbytes, 0, 0, 7, 0]
