"""The figures behind `/metrics`, in Prometheus's format."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from jaxllm.engine.engine import Engine
from jaxllm.engine.stats import engine_stats
from jaxllm.serve.records import Record

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
RATES = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)


class Metrics:
    """Each server has a registry of its own, and leaves the process's to the user."""

    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineGauges(engine))
        counter = partial(Counter, namespace="jaxllm", registry=self.registry)
        histogram = partial(Histogram, namespace="jaxllm", registry=self.registry)
        self._requests = counter("requests", "Requests that have ended.", ["route", "status"])
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self._cached_tokens = counter("cached_prompt_tokens", "Tokens of prompts that were found in the cache.")
        self._generated_tokens = counter("generated_tokens", "Tokens of replies, with their reasoning.")
        self._duration = histogram("request_seconds", "From a request's arrival to its end.", buckets=SECONDS)
        self._first_token = histogram("time_to_first_token_seconds", "From a request's arrival.", buckets=SECONDS)
        self._speed = histogram("tokens_per_second", "Of one reply, after its first token.", buckets=RATES)

    def observe(self, record: Record) -> None:
        self._requests.labels(record.route, record.status).inc()
        if record.usage is None or record.seconds_to_first_token is None:
            return
        self._prompt_tokens.inc(record.usage.prompt)
        self._cached_tokens.inc(record.usage.cached)
        self._generated_tokens.inc(record.usage.generated)
        self._duration.observe(record.seconds)
        self._first_token.observe(record.seconds_to_first_token)
        if record.tokens_per_second is not None:
            self._speed.observe(record.tokens_per_second)


class _EngineGauges(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stats = engine_stats(self._engine)
        yield _by_state("sequences", "In the batch, and in the queue.", running=stats.running, waiting=stats.waiting)
        meaning = "Held by running sequences, and kept for reuse."
        yield _by_state("cache_pages", meaning, active=stats.active_pages, idle=stats.idle_pages)
        yield _by_state("cache_bytes", meaning, active=stats.active_bytes, idle=stats.idle_bytes)
        yield GaugeMetricFamily("jaxllm_cache_budget_bytes", "The most that the cache may take.", stats.budget_bytes)


def _by_state(name: str, meaning: str, **values: int) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"jaxllm_{name}", meaning, labels=["state"])
    for state, value in values.items():
        gauge.add_metric([state], value)
    return gauge
