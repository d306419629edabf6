"""How busy an engine is and how full its cache, for monitoring."""

from dataclasses import dataclass

from jaxllm.engine.engine import Engine


@dataclass(frozen=True)
class EngineStats:
    running: int  # Sequences with a place in the batch.
    waiting: int
    active_pages: int  # Running sequences hold these.
    idle_pages: int  # These keep prefixes for reuse, and are evicted first.
    active_bytes: int
    idle_bytes: int
    budget_bytes: int


def engine_stats(engine: Engine) -> EngineStats:
    """Safe from any thread: each collection is copied in one call, and only the copy is walked."""
    unfinished = {sequence for sequence, request in engine.requests.copy().items() if not request.finished}
    arrivals = sum(not request.finished for request in engine.arrivals.copy())
    running = sum(sequence in unfinished for scheduler in engine.schedulers for sequence in scheduler.running.copy())
    active = [page for scheduler in engine.schedulers for page in list(scheduler.pages.holders)]
    idle = [page for scheduler in engine.schedulers for page in list(scheduler.pages.idle)]
    groups = engine.memory.groups
    return EngineStats(
        running=running,
        waiting=len(unfinished) - running + arrivals,
        active_pages=len(active),
        idle_pages=len(idle),
        active_bytes=sum(groups[page.group].page_bytes for page in active),
        idle_bytes=sum(groups[page.group].page_bytes for page in idle),
        budget_bytes=engine.memory.budget * len(engine.schedulers),
    )
