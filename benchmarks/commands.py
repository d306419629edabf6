"""The wall time and peak memory of each command in a new process, on a small input and on a large one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub.constants import HF_HOME

from benchmarks import models

TEXT = "".join(topics.values())  # The language reference that ships with Python.


def measure(arguments, stdin, **environment):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **streams)
    process.stdin.write(stdin)
    process.stdin.close()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{arguments} failed"
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def cases(model, folder):
    """What each one is, Python's arguments, and its standard input."""

    def command(name, *arguments):
        return ["-m", "jaxllm", name, "--model", model, *map(str, arguments)]

    def rows(count):
        return "".join(json.dumps({"prompt": TEXT[97 * i : 97 * i + 100]}) + "\n" for i in range(count))

    def text(size):
        (path := folder / f"{size}.txt").write_text(TEXT[:size], encoding="utf-8")
        return path

    yield "`--help`", ["-m", "jaxllm", "--help"], ""
    yield "`import jaxllm` and `load`", ["-c", f"import jaxllm; jaxllm.load({model!r})"], ""
    yield (
        "the same, and a first `generate`",
        ["-c", f"import jaxllm as j; j.generate(j.load({model!r}), 'Hi', max_new_tokens=8)"],
        "",
    )
    for size in 2000, 20_000:
        yield (
            f"`generate`, {size:,} characters in, 32 tokens out",
            command("generate", "--max-new-tokens", 32),
            TEXT[:size],
        )
    for count in 20, 200:
        yield (
            f"`generate --input`, {count} rows of 32 tokens",
            command("generate", "--input", "-", "--max-new-tokens", 32),
            rows(count),
        )
    for turns in 2, 20:
        yield f"`chat`, {turns} turns of 32 tokens", command("chat", "--max-new-tokens", 32), "Tell me more.\n" * turns
    for size in 10_000, 100_000:
        yield f"`score`, {size:,} characters", command("score", text(size)), ""
    for name, options in {"orbax": [], "hf": ["--format", "hf"], "int4": ["--quantize", "int4"]}.items():
        yield f"`convert` to {name}", ["-m", "jaxllm", "convert", model, str(folder / name), *options], ""
        yield (
            "`generate` from that, 1 token",
            ["-m", "jaxllm", "generate", "Hi", "-m", str(folder / name), "--max-new-tokens", "1"],
            "",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    print("| what | first run, s | second run, s | its peak, GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments, stdin in cases(parser.parse_args().model, Path(folder)):
            # The first run finds what the cases above it have compiled, and nothing else.
            caches = {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
            (first, _), (second, peak) = (measure(arguments, stdin, **caches) for _ in range(2))
            print(f"| {name} | {first:.1f} | {second:.1f} | {peak / 1e9:.2f} |", flush=True)
