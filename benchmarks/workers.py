"""One engine in a process of its own, which is stopped between measurements so that none of its threads can spin."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.engines import ENGINES

PROMPT_IDS = (256, 30_000)  # Within every real vocabulary.


class Task(NamedTuple):
    name: str
    rows: int
    prompt: int
    steps: int  # Of decoding. With none, the prompt is what is measured.


class EngineFailed(Exception):
    pass


class Worker:
    """`module` calls `serve` when it is run. A task is a named tuple that travels as JSON."""

    def __init__(self, module, engine, path, tasks, settings):
        command = [sys.executable, "-m", module, json.dumps([engine, str(path), tasks, settings])]
        if engine == "openvino":  # No network, because it comes with telemetry.
            command = ["unshare", "-rn" if os.getuid() else "-n", *command]
        self.log, self.warm, self.peak_bytes = tempfile.TemporaryFile("w+"), set(), 0  # noqa: SIM115
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True, bufsize=1)
        # In a group of its own, a stopped worker is hung up on when this process dies.
        self.process = subprocess.Popen(command, **pipes, process_group=0, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        self._answer()

    def speed(self, task):
        """Tokens per second."""
        if task not in self.warm:
            self.warm.add(task)
            self.speed(task)  # Compiles.
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(task), file=self.process.stdin)
        return self._answer()

    def close(self):
        self.process.kill()
        self.process.wait()

    def _answer(self):
        if not (line := self.process.stdout.readline()):
            status = self.process.wait()
            self.log.seek(0)
            raise EngineFailed(self.log.read().strip().rpartition("\n")[2] or f"exit status {status}")
        self.process.send_signal(signal.SIGSTOP)
        answer, self.peak_bytes = json.loads(line)
        return answer


def measure(generate, task, random):
    def seconds(count):
        prompts = random.integers(*PROMPT_IDS, (task.rows, task.prompt)).tolist()  # Fresh: prefixes get reused.
        start = time.perf_counter()
        rows = generate(prompts, count)
        elapsed = time.perf_counter() - start
        assert [len(row) for row in rows] == [count] * task.rows, "the engine stopped early"
        return elapsed

    seconds(1)  # An engine may resize its cache when the task changes.
    if not task.steps:
        return task.rows * task.prompt / seconds(1)
    while (decoding := -seconds(1) + seconds(task.steps + 1)) <= 0:
        pass  # Something else held up the shorter run.
    return task.rows * task.steps / decoding


def start(engine, path, tasks, settings):
    tasks = [Task(*task) for task in tasks]
    rows, length = max(task.rows for task in tasks), max(task.prompt + task.steps + 1 for task in tasks)
    generate, random = ENGINES[engine](path, rows, length, **settings), np.random.default_rng(0)
    return lambda task: measure(generate, Task(*task), random)


def serve(start):
    """A worker's own side. `start` loads the engine, and gives the function that measures a task."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Engines print.

    def answer(value):
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        print(json.dumps([value, int(peak[1]) * 1024]), file=answers)

    speed = start(*json.loads(sys.argv[1]))
    answer(None)
    for line in sys.stdin:
        answer(speed(json.loads(line)))


if __name__ == "__main__":
    serve(start)
