"""A fault belongs to one request, and an interrupt to one caller."""

import dataclasses
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import TINY
from test_engine import altered, ids

from jaxllm import generate, score, stream
from jaxllm.engine.runner import Runner

LONG = {"eos_token_id": [], "max_new_tokens": 300, "temperature": 1.0, "seed": 1, "presence_penalty": 2}


def test_a_step_that_fails_for_one_request_fails_no_other(tiny, monkeypatch):
    expected, pieces, launch = generate(tiny, ids(700), **LONG), stream(tiny, ids(700), **LONG), Runner.launch
    next(pieces)

    def failing(runner, plans, *rest, **options):
        started = launch(runner, plans, *rest, **options)
        if any(work.sequence.tokens[0] == 2 and work.start for work in plans[0].work):
            raise MemoryError
        return started

    monkeypatch.setattr(Runner, "launch", failing)
    with pytest.raises(MemoryError):
        generate(tiny, [2, 5])
    assert list(pieces)[-1].generation == expected and tiny.engine.idle


def test_a_step_that_fails_once_fails_nobody_and_scores_each_token_once(tiny, monkeypatch):
    texts = [ids(700, 4), ids(90, 5)]
    expected, collect, calls = score(dataclasses.replace(tiny), texts), Runner.collect, []

    def failing(runner, launch):
        calls.append(launch)
        if len(calls) == 1:
            raise MemoryError
        return collect(runner, launch)

    monkeypatch.setattr(Runner, "collect", failing)
    for result, one in zip(score(dataclasses.replace(tiny), texts), expected, strict=True):
        np.testing.assert_allclose(result.logprobs, one.logprobs, atol=1e-4)


def test_a_broken_draft_model_fails_only_the_call_that_uses_it(tiny):
    expected, pieces = generate(tiny, ids(700), **LONG), stream(tiny, ids(700), **LONG)
    next(pieces)
    with pytest.raises(ValueError, match="NaN"):
        generate(tiny, [1, 5], draft=altered(lambda name, tensor: tensor * np.nan))
    assert list(pieces)[-1].generation == expected


@pytest.mark.parametrize("interrupts", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_interrupts_at_random_moments_harm_no_other_request(tiny, interrupts):
    chat, rng = [{"role": "user", "content": "Hello"}], random.Random(0)
    expected, stop, answers = generate(tiny, chat, **LONG), threading.Event(), []
    calls = [
        lambda: generate(tiny, [ids(200, 1), ids(5)], **LONG),
        lambda: list(stream(tiny, chat, **LONG, draft="ngram")),
        lambda: generate(tiny, ids(9), num_beams=3, max_new_tokens=9),
        lambda: score(tiny, ids(300, 2)),
    ]
    for call in calls:
        call()

    def bystander():
        while not stop.is_set():
            answers.append(generate(tiny, chat, **LONG))

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise rng.choice([KeyboardInterrupt, TimeoutError])

    armed, earlier, thread = False, signal.signal(signal.SIGALRM, interrupt), threading.Thread(target=bystander)
    thread.start()
    try:
        pieces, heard = stream(tiny, chat, **LONG), []
        for _ in range(interrupts):
            with pytest.raises((KeyboardInterrupt, TimeoutError)):
                armed = True
                # It repeats, since Python drops an exception that arrives in a finaliser.
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.02), 0.5)
                while True:
                    armed = True
                    rng.choice(calls)()
            signal.setitimer(signal.ITIMER_REAL, 0)
            heard.append(next(pieces))
            if heard[-1].finish_reason:
                assert "".join(piece.text for piece in heard) == expected.text
                pieces, heard = stream(tiny, chat, **LONG), []
        assert "".join(piece.text for piece in [*heard, *pieces]) == expected.text
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        stop.set()
        thread.join()
    assert answers and all(answer == expected for answer in answers)


FORK_AND_EXIT = """
import multiprocessing, sys, threading, warnings
import jaxllm

warnings.simplefilter("ignore")
model = jaxllm.load(sys.argv[1])
jaxllm.generate(model, "a", max_new_tokens=2)

def work(call):
    try:
        jaxllm.generate(model, "a") if call == "generate" else jaxllm.load(sys.argv[1])
    except RuntimeError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map(work, ["generate", "load"]), sep="\\n")

def forever(started):
    while True:
        jaxllm.generate(model, "a", max_new_tokens=900, eos_token_id=[])
        started.set()

started = threading.Event()
threading.Thread(target=forever, args=[started], daemon=True).start()
started.wait()
"""


@pytest.mark.slow
def test_a_fork_is_told_to_spawn_and_a_daemon_thread_lets_python_exit():
    result = subprocess.run([sys.executable, "-c", FORK_AND_EXIT, TINY], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert ['"spawn"' in line for line in result.stdout.splitlines()] == [True, True]
