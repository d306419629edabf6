"""Prefixes on disk."""

import dataclasses
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import small
from conftest import TINY
from test_engine import FREE, ids
from test_engine_memory import CONFIG, PAGE_BYTES, WINDOWED

import jaxllm
from jaxllm import generate
from jaxllm.engine.settings import prepare

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"


def ask(folder, prompt, config=CONFIG, seed=0, backend="auto", **options):
    model = small.load(config, seed, backend, prompt_cache=folder, **options)
    return generate(model, prompt, **FREE, logprobs=True)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (CONFIG, {}),
        (WINDOWED, {"kv_cache": "int8"}),
        pytest.param(WINDOWED, {"backend": "xla", "mesh": small.mesh(2, 2)}, marks=pytest.mark.slow),
    ],
)
def test_a_prefix_outlives_its_model_in_files_that_only_their_owner_reads(tmp_path, config, options):
    folder = tmp_path / "new" / "cache"
    cold, warm = (ask(folder, ids(1300), config, **options) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 1280)
    assert warm.tokens == cold.tokens and warm.logprobs == pytest.approx(cold.logprobs, abs=1e-5)
    assert ask(folder, ids(1300)[:1200] + ids(9), config, **options).cached_tokens == 1152
    assert {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]} == {0o700, 0o600}


def test_an_entry_of_another_model_is_never_used(tmp_path):
    model = small.load(CONFIG, backend="auto", prompt_cache=tmp_path)
    generate(model, ids(200), **FREE)
    nudged = model.params.replace(
        layers=(model.params.layers[0].replace(attention_norm=model.params.final_norm), model.params.layers[1])
    )
    assert generate(model.replace(params=nudged), ids(200), **FREE).cached_tokens == 0
    assert generate(model.replace(params=model.params), ids(200), **FREE).cached_tokens == 192
    other_rope = dataclasses.replace(CONFIG, rope=jaxllm.Rope.plain(32, 500.0))
    for other in {"seed": 1}, {"config": other_rope}, {"kv_cache": "int8"}:
        assert ask(tmp_path, ids(200), **other).cached_tokens == 0


@pytest.mark.parametrize("damage", ["a bit", "cut", "empty", "swapped", "a later version"])
def test_a_damaged_entry_is_computed_and_written_again(tmp_path, damage):
    expected = ask(tmp_path, ids(200))
    _, second, first = sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    whole = second.read_bytes()
    second.write_bytes(
        {
            "a bit": whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:],
            "cut": whole[:-100],
            "empty": b"",
            "swapped": first.read_bytes(),
            "a later version": whole[:8] + b"\2" + whole[9:],
        }[damage]
    )
    result = ask(tmp_path, ids(200))
    assert (result.cached_tokens, result.tokens) == (64, expected.tokens)
    assert second.read_bytes() == whole


def test_the_least_recently_used_entries_make_room_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    os.utime(tmp_path / "notes.txt", (0, 0))
    cap = int(8.5 * PAGE_BYTES)
    cached = [ask(tmp_path, ids(200, seed), max_prompt_cache_bytes=cap).cached_tokens for seed in (1, 2, 1, 3, 1, 2)]
    assert cached == [0, 0, 192, 0, 192, 128]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cap
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_that_vanishes_costs_only_time(tmp_path):
    model = small.load(CONFIG, backend="auto", prompt_cache=tmp_path / "cache")
    (tmp_path / "cache").rmdir()
    assert generate(model, ids(200), **FREE).tokens == ask(None, ids(200)).tokens


def test_an_unsafe_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    tmp_path.chmod(0o777)
    for folder, message in (tmp_path / "file", "is a file"), (tmp_path, "any user"):
        with pytest.raises(ValueError, match=message):
            ask(folder, ids(5))


def test_version_1_opens(tmp_path):
    """The sample is what this call writes into an empty folder."""
    shutil.copytree(CHECKPOINTS / "v1-prompt-cache", tmp_path / "cache")
    prompt, options = [token % 7 for token in range(70)], {"backend": "xla", "dtype": "float32"}
    warm, cold = (
        generate(jaxllm.load(TINY, prompt_cache=folder, **options), prompt, **FREE)
        for folder in (tmp_path / "cache", None)
    )
    assert (warm.cached_tokens, warm.tokens) == (64, cold.tokens)


@pytest.mark.slow
def test_two_processes_share_a_folder(tmp_path):
    command = [sys.executable, "-m", "jaxllm", "generate", "-m", TINY, "--raw", "--max-new-tokens", "20", "--json"]
    prompt = "Once upon a time there was a cache. " * 20
    shared = [*command, "--prompt-cache", tmp_path, "--seed", "1", prompt]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    results = [process.communicate()[0] for process in [subprocess.Popen(shared, **options) for _ in range(2)]]
    results += [subprocess.run(one, **options).stdout for one in (shared, [*command, "--seed", "1", prompt])]
    assert len(set(results)) == 1 and b"tokens" in results[0]
    assert {path.suffix for path in tmp_path.iterdir()} == {".kv"}


def test_owners_share_no_prefix_in_memory_or_on_disk(tmp_path):
    def cached(model, owner):
        (request,) = prepare(model, ids(200), **FREE).requests
        request.owner = owner
        model.engine.submit([request])
        model.engine.run_until(lambda: request.finished)
        return request.cached_tokens

    first, second = (small.load(CONFIG, backend="auto", prompt_cache=tmp_path) for _ in range(2))
    assert [cached(first, owner) for owner in ("a", "b", None, "a")] == [0, 0, 0, 199]
    assert [cached(second, owner) for owner in ("c", "b")] == [0, 192]
