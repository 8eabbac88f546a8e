"""`status`: a store as a whole, and what in it needs attention."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from durable_actors.cli.parsing.options import engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import documents, phrases
from durable_actors.cli.rendering.output import Output
from durable_actors.model.info import EngineStatus, QueueInfo, Status


@engine_command()
def status(output: Output, place: Place) -> None:
    """Show the engine, its queues, and how many instances and actors there are."""
    with place.reader() as reader:
        found = reader.status()
    if output.as_json:
        return output.document({"place": str(place)} | documents.fields(found))
    for label, text in _facts(found, place):
        output.line(f"{label:<11}{text}")
    if found.queues:
        output.line()
        output.table(("QUEUE", "ACTIVITY", "WAITING", ""), map(_row, found.queues))
    for why, command in _troubles(found, place):
        output.line()
        output.line(why)
        output.line(f"  {command}")


def _facts(found: EngineStatus, place: Place) -> Iterator[tuple[str, str]]:
    yield "Engine", f"{'running' if found.is_running else 'none answers'} at {place}"
    limit = "" if found.max_size is None else f" of {_size(found.max_size)}"
    yield (
        "Store",
        f"{_size(found.store_bytes)}{limit}{', FULL' * (found.is_full or found.refuses_work)}",
    )
    counts = [f"{count:,} {status}" for status, count in found.instances.items() if count]
    yield "Instances", ", ".join(counts) or "none"
    if classes := found.actors.values():
        actors = sum(each.count for each in classes)
        blocked = sum(each.blocked for each in classes)
        failed = phrases.counted(sum(each.failed_messages for each in classes), "failed message")
        yield "Actors", f"{actors:,} in all, {blocked:,} blocked, {failed}"
    if found.is_running:
        if (cache := found.cache) is not None:
            kinds = "instances and actors" if found.actors else "instances"
            used = f"{cache.count:,} {kinds} in {_size(cache.bytes)} of {_size(cache.max_bytes)}"
            yield "Cache", f"{used}{', TOO SMALL: raise cache_memory' * cache.is_thrashing}"
        states = Counter(worker.state for worker in found.workers)
        yield "Workers", ", ".join(f"{n:,} {state}" for state, n in states.items()) or "none"


def _troubles(found: EngineStatus, place: Place) -> Iterator[tuple[str, str]]:
    if not found.is_running and found.instances.get(Status.RUNNING):
        yield "Nothing moves until an engine runs:", place.command("serve", "APP")
    if found.damage:
        yield f"The store is DAMAGED: {found.damage[0]}. For more:", place.command("verify")
    if found.is_full:
        yield "Work rests until there is room:", place.command("purge --status completed")
    elif found.refuses_work:
        yield "New work is refused until there is room:", place.command("purge --status completed")
    if not all(queue.is_offered for queue in found.queues):
        yield "Some activities have no worker:", place.command("worker", "APP")
    if found.instances.get(Status.BLOCKED):
        yield "Blocked instances need you:", place.command("list --status blocked")
    for name, counts in found.actors.items():
        if counts.blocked:
            yield "Blocked actors need you:", place.command("actor list --status blocked", name)
        if counts.failed_messages:
            yield "Failed messages are kept:", place.command("actor list --failed", name)


def _row(queue: QueueInfo) -> tuple[str, ...]:
    note = "" if queue.is_offered else "no worker offers it"
    return queue.queue, queue.activity, f"{queue.waiting:,}", note


def _size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20)):
        if size >> power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size / 1024:,.0f} KiB"
