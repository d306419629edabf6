"""The thread that takes an engine's steps.

Ctrl-C and timeouts arrive in a caller's thread, which only waits, so they cannot leave a step half done. Steps are
taken only while someone waits for a result. So a stream that nobody reads costs nothing, and hosts that make the same
calls take the same steps.
"""

import atexit
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from weakref import WeakSet

LINGER_SECONDS = 0.01  # The thread ends after so long without a caller, and no longer keeps the model alive.


@dataclass(eq=False)
class Waiter:
    step: Callable[[], bool]  # Gives whether there was anything to do.
    ready: Callable[[], bool]
    # A SimpleQueue's calls are atomic, where an Event's can be interrupted halfway.
    outcome: SimpleQueue[BaseException | None] = field(default_factory=SimpleQueue)
    has_left: bool = False


class Worker:
    def __init__(self) -> None:
        self._arrivals: SimpleQueue[Waiter] = SimpleQueue()
        self._working = threading.Lock()
        self._stopped = False
        _workers.add(self)

    def run_until(self, step: Callable[[], bool], ready: Callable[[], bool]) -> None:
        check_not_forked()
        if ready():
            return
        if self._stopped and not threading.current_thread().daemon:
            raise RuntimeError("jaxllm cannot generate while Python exits")
        waiter = Waiter(step, ready)
        try:
            self._arrivals.put(waiter)
            if not self._working.locked():
                self._start()
            if error := waiter.outcome.get():
                raise error
        finally:
            waiter.has_left = True

    def stop(self) -> None:
        """End after the present step, for good. A thread that is inside JAX when Python exits aborts the process."""
        self._stopped = True
        self._working.acquire()

    def _start(self) -> None:
        try:
            threading.Thread(target=self._work, name="jaxllm-engine", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread once the main one has ended.
            self._work()

    def _work(self) -> None:
        # A caller who came just as the lock was released has started no thread.
        while not self._arrivals.empty() and not self._stopped and self._working.acquire(blocking=False):
            try:
                self._serve()
            finally:
                self._working.release()

    def _serve(self) -> None:
        waiters: list[Waiter] = []
        is_busy = False
        while not self._stopped:
            try:
                waiters.append(self._arrivals.get(block=not is_busy, timeout=LINGER_SECONDS))
            except Empty:
                if not waiters and not is_busy:
                    return
            while not self._arrivals.empty():
                waiters.append(self._arrivals.get())
            try:
                waiters = _not_ready(waiters)
                is_busy = bool(waiters) and waiters[0].step()
                waiters = _not_ready(waiters)
            except BaseException as error:  # Nobody may be left waiting.
                for waiter in waiters:
                    waiter.outcome.put(error)
                waiters = []


def _not_ready(waiters: list[Waiter]) -> list[Waiter]:
    """Wake those who have what they wait for, and give the rest."""
    rest = []
    for waiter in waiters:
        if waiter.has_left or waiter.ready():
            waiter.outcome.put(None)
        else:
            rest.append(waiter)
    return rest


def check_not_forked() -> None:
    if _first_process() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had loaded a model, and JAX's threads do not survive a fork; "
            'start workers with "spawn", as in multiprocessing.get_context("spawn")'
        )


_first_process = functools.cache(os.getpid)
_workers: WeakSet[Worker] = WeakSet()


@atexit.register
def _stop_workers() -> None:
    if _workers and _first_process() == os.getpid():
        for worker in list(_workers):
            worker.stop()
