"""Two processes on loopback, with two CPU devices each. Run as a script, this file is one of them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxllm

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "checkpoints/tiny-ulm"
PROMPTS = ["4017", "12", "905"]
HOT = {"temperature": 5.0, "max_new_tokens": 12}
HEARTBEAT, NOTICED_WITHIN = 10, 30  # Seconds, as docs/sharding.md states them.

pytestmark = pytest.mark.slow


def answers(model):
    return {
        "greedy": [row.text for row in jaxllm.generate(model, PROMPTS)],
        "seeded": [row.tokens for row in jaxllm.generate(model, PROMPTS, seed=1, **HOT)],
        "beams": jaxllm.generate(model, PROMPTS[0], num_beams=3).text,
        "scored": jaxllm.score(model, "twelve", context="12").is_greedy,
    }


def host(task, port, index, folder):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(index), coordinator_bind_address=address, heartbeat_timeout_seconds=HEARTBEAT
    )
    if task == "command":
        from jaxllm.cli import main

        sys.argv[1:] = ["generate", "4017", "--model", str(MODEL), "--mesh", "data=2,model=2"]
        return main()
    model = jaxllm.load(MODEL, mesh=jax.make_mesh((2, 2), ("data", "model")) if task == "answer" else "auto")
    while task == "forever":
        print(json.dumps(jaxllm.generate(model, PROMPTS[0]).text), flush=True)
    fresh = [[row.seed, row.tokens] for row in jaxllm.generate(model.replace(params=model.params), PROMPTS, **HOT)]
    jaxllm.save(model, folder)
    print(json.dumps([answers(model), fresh]))


@contextlib.contextmanager
def hosts(task, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}
    commands = [[sys.executable, __file__, task, str(port), str(index), folder] for index in range(2)]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def last_lines(task, folder):
    with hosts(task, folder) as processes:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
    return [output.splitlines()[-1] for output in outputs]  # Gloo prints a greeting first.


def test_hosts_agree_with_each_other_and_with_one_device(tmp_path):
    first, second = map(json.loads, last_lines("answer", tmp_path / "saved"))
    assert first == second
    single, (expected, fresh) = jaxllm.load(tmp_path / "saved", backend="xla"), first
    assert answers(single) == expected
    assert expected["greedy"][0] == "four thousand seventeen"
    replayed = jaxllm.generate(single, PROMPTS, seed=[seed for seed, _ in fresh], **HOT)
    assert [[row.seed, row.tokens] for row in replayed] == fresh


def test_the_command_line(tmp_path):
    assert last_lines("command", tmp_path) == ["four thousand seventeen"] * 2


@pytest.mark.parametrize("victim", [0, 1], ids=["coordinator", "follower"])
def test_when_one_dies_the_other_exits_with_an_error(victim, tmp_path):
    with hosts("forever", tmp_path) as processes:
        assert any("four thousand seventeen" in line for line in processes[victim].stdout)
        processes[victim].kill()
        assert processes[1 - victim].wait(NOTICED_WITHIN) != 0


if __name__ == "__main__":
    host(*sys.argv[1:])
