"""Prometheus metrics. No label holds an id, and each takes a bounded number of values."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter as Tally
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Protocol

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.parser import text_string_to_metric_families
except ModuleNotFoundError as error:
    error.add_note("Metrics need an extra: pip install '.[prometheus]' in a clone")
    raise

from durable_actors.model.info import EngineStatus
from durable_actors.model.interceptors import (
    ActivityAttempt,
    HandledMessage,
    Interceptor,
    WorkflowRun,
)
from durable_actors.model.limits import check_count
from durable_actors.telemetry.probe import Probe

_PREFIX = "durable_actors"
_OTHER = "(other)"
_WORK_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 3600)
_COMMIT_SECONDS = (0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class _HasStatus(Protocol):
    def status(self) -> EngineStatus | Awaitable[EngineStatus]: ...


class _Names:
    """The first names seen stand for themselves, and the rest share one label."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, name: str) -> str:
        with self._lock:
            if len(self._seen) < self._most:
                self._seen.add(name)
            return name if name in self._seen else _OTHER


class Metrics(Interceptor):
    """Counts this process's runs, attempts, messages and commits. A registry takes only one.

    Beyond `max_names` workflows, activities, queues, classes or methods, the rest are "(other)".
    """

    def __init__(self, registry: CollectorRegistry = REGISTRY, max_names: int = 100) -> None:
        check_count(max_names, "max_names", 1)
        self._registry = registry
        self._workflows, self._activities, self._queues = (_Names(max_names) for _ in range(3))
        self._classes, self._methods = _Names(max_names), _Names(max_names)
        self._probe: Probe[EngineStatus] | None = None
        counter = partial(Counter, namespace=_PREFIX, registry=registry)
        histogram = partial(Histogram, namespace=_PREFIX, registry=registry, buckets=_WORK_SECONDS)
        self._opened = counter("runs_opened", "Runs that began.", ["workflow"])
        self._closed = counter("runs_closed", "Runs that ended.", ["workflow", "ending"])
        self._attempts = counter("attempts", "Attempts that ended.", ["activity", "outcome"])
        self._waits = histogram("schedule_to_start_seconds", "Waits for a worker.", ["activity"])
        self._durations = histogram("attempt_seconds", "How long attempts ran.", ["activity"])
        labels = ["actor_class", "method"]
        self._messages = counter("messages", "Messages that ended.", [*labels, "outcome"])
        self._method_times = histogram("message_seconds", "How long methods ran.", labels)
        self._commits = histogram("commit_seconds", "Synced commits.", buckets=_COMMIT_SECONDS)
        registry.register(_Collector(self._gauges))

    def watch(self, engine: _HasStatus) -> None:
        """At each scrape, ask this engine or client for its queues, instances, actors and store."""
        self._probe = Probe[EngineStatus](engine.status)

    def text(self) -> str:
        """The whole registry, in the format that Prometheus scrapes."""
        return generate_latest(self._registry).decode()

    @contextlib.contextmanager
    def activity(self, attempt: ActivityAttempt) -> Iterator[None]:
        name = self._activities(attempt.activity)
        # Another host's clock may be behind the engine's.
        self._waits.labels(name).observe(max(time.time() - attempt.queued.timestamp(), 0))
        began, outcome = time.monotonic(), "interrupted"
        try:
            yield
            outcome = "completed"
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._durations.labels(name).observe(time.monotonic() - began)
            self._attempts.labels(name, outcome).inc()

    def run_opening(self, run: WorkflowRun) -> Callable[[], object]:
        return self._opened.labels(self._workflows(run.workflow)).inc

    def run_closed(self, run: WorkflowRun) -> None:
        self._closed.labels(self._workflows(run.workflow), run.ending).inc()

    def message_handled(self, message: HandledMessage) -> None:
        is_named = self._methods(f"{message.actor}.{message.method}") != _OTHER
        labels = self._classes(message.actor), message.method if is_named else _OTHER
        self._messages.labels(*labels, message.outcome).inc()
        self._method_times.labels(*labels).observe(message.seconds)

    def committed(self, seconds: float) -> None:
        self._commits.observe(seconds)

    def _gauges(self) -> Iterator[Metric]:
        if self._probe is None:
            return
        status = self._probe.answer()
        yield _gauge("engine_up", "Whether the engine answers.", status is not None)
        if status is None:
            return
        yield _gauge("store_bytes", "The size of the store's data file.", status.store_bytes)
        yield _gauge("store_full", "Whether work rests for want of room.", status.is_full)
        yield _gauge("store_refusing", "Whether new work finds no room.", status.refuses_work)
        yield _gauge("store_damaged", "Whether damage has been found.", bool(status.damage))
        if status.max_size is not None:
            yield _gauge("store_max_bytes", "The max_size setting.", status.max_size)
        if (cache := status.cache) is not None:
            yield _gauge("cache_instances", "Instances in memory.", cache.count)
            yield _gauge("cache_bytes", "Roughly what they take.", cache.bytes)
            yield _gauge("cache_max_bytes", "The cache_memory setting.", cache.max_bytes)
            yield _gauge("cache_thrashing", "Whether the cache is too small.", cache.is_thrashing)
            meaning = "Events read again for instances that had left the cache."
            yield CounterMetricFamily(f"{_PREFIX}_reloaded_events", meaning, cache.reloaded_events)
        instances = Tally[tuple[str, ...]]({(name,): n for name, n in status.instances.items()})
        yield _gauges("instances", "Instances in the store.", ["status"], instances)
        yield from self._actor_gauges(status)
        depths = Tally[tuple[str, ...]]()
        for each in status.queues:
            depths[self._queues(each.queue), self._activities(each.activity)] += each.waiting
        yield _gauges("queue_depth", "Tasks that wait.", ["queue", "activity"], depths)
        states = Tally[tuple[str, ...]]({("ready",): 0})
        states.update((worker.state,) for worker in status.workers)
        yield _gauges("workers", "Workers that the engine knows.", ["state"], states)

    def _actor_gauges(self, status: EngineStatus) -> Iterator[Metric]:
        counts, blocked, failed = (Tally[tuple[str, ...]]() for _ in range(3))
        for name, each in status.actors.items():
            key = (self._classes(name),)
            counts[key] += each.count
            blocked[key] += each.blocked
            failed[key] += each.failed_messages
        yield _gauges("actors", "Actors in the store.", ["actor_class"], counts)
        yield _gauges("blocked_actors", "Actors that are blocked.", ["actor_class"], blocked)
        yield _gauges("failed_messages", "Failed messages that are kept.", ["actor_class"], failed)


def merge(texts: Mapping[str, str]) -> str:
    """One scrape from those of several processes, which a `process` label tells apart."""
    families: dict[str, Metric] = {}
    for process, text in texts.items():
        for family in text_string_to_metric_families(text):
            empty = Metric(family.name, family.documentation, family.type)
            families.setdefault(family.name, empty).samples += [
                sample._replace(labels={**sample.labels, "process": process})
                for sample in family.samples
            ]
    return generate_latest(_Collector(lambda: iter(families.values()))).decode()


class _Collector:
    def __init__(self, collect: Callable[[], Iterator[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterator[Metric]:
        return self._collect()


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, value)


def _gauges(
    name: str, meaning: str, labels: list[str], values: Mapping[tuple[str, ...], int]
) -> Metric:
    family = GaugeMetricFamily(f"{_PREFIX}_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
