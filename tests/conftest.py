import contextlib
import json
import os
import signal
from pathlib import Path
from unittest import mock

import jax
import pytest
from hypothesis import settings

import jaxllm
from jaxllm.engine.runner import Runner

# Most of these tests' time is XLA compiling. CI runs the core's once more with the optimiser, which can change bits.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_num_cpu_devices", 8)
# A background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FIXTURES = Path(__file__).parent / "fixtures"
TINY = FIXTURES / "families" / "llama"
KERNELS = "numba" if jax.default_backend() == "cpu" else "pallas"  # The tuned back end of this machine.


@pytest.fixture(scope="session")
def tiny():
    """A random Llama with awkward shapes, a tokenizer and a chat template, on the default back end."""
    return jaxllm.load(TINY, max_batch=4)


@pytest.fixture(scope="session")
def from_transformers():
    return json.loads((FIXTURES / "generation.json").read_text())


@contextlib.contextmanager
def watching_steps():
    """Gives a list that gains each step's work."""
    steps, launch = [], Runner.launch

    def watched(runner, plans, *rest, **options):
        steps.append([work for plan in plans for work in plan.work])
        return launch(runner, plans, *rest, **options)

    with mock.patch.object(Runner, "launch", watched):
        yield steps


def computed_tokens(steps):
    """Those of prompts, and the first of each burst."""
    return sum(len(work.tokens) for step in steps for work in step)


@contextlib.contextmanager
def no_compiling():
    compiled = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled
