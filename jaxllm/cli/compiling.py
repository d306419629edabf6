"""Tells someone at a terminal why a first run is silent."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Generator
from typing import Any

from jaxllm.cli.console import note

SLOW_SECONDS = 0.7  # A program that is read from the cache takes less.
POLL_SECONDS = 0.1


@functools.cache
def _say_once() -> None:
    note("Compiling for this model and machine. Later runs start sooner.")


@contextlib.contextmanager
def noticing() -> Generator[None, None, None]:
    """Says so, once in a process, if a program or a kernel is compiled inside this."""
    if not sys.stderr.isatty():
        yield
        return
    from jax import monitoring

    starts: set[float] = set()  # Of the steps of compiling that are under way.
    had_numba, is_over = "numba" in sys.modules, threading.Event()

    def on_start(event: str, value: float, **_: Any) -> None:
        if "/compile/" in event:
            starts.add(value)

    def on_end(event: str, start_time: float, end_time: float, **_: Any) -> None:
        starts.discard(start_time)

    def watch() -> None:
        while not is_over.wait(POLL_SECONDS):
            # Numba is imported only for a kernel whose machine code is not in the cache.
            compiles_kernel = not had_numba and "numba" in sys.modules
            if compiles_kernel or any(time.time() - start > SLOW_SECONDS for start in list(starts)):
                _say_once()
                return

    monitoring.register_scalar_listener(on_start)
    monitoring.register_event_time_span_listener(on_end)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        monitoring.unregister_scalar_listener(on_start)
        monitoring.unregister_event_time_span_listener(on_end)
