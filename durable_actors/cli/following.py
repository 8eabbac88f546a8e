"""An instance's events as they come, across its runs and across restarts of its engine."""

from __future__ import annotations

import time
from collections.abc import Generator
from itertools import islice

from durable_actors.cli.lookup import find
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.output import say
from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import NotFound, Unreachable
from durable_actors.model.info import HistoryEvent

_INTERVAL = 0.2
#: Each look reads the run from its start. The engine gets this many times as long for its own work.
_RESTRAINT = 5


def follow(place: Place, instance_id: str, run: int | None) -> Generator[HistoryEvent, None, None]:
    with place.reader() as source:
        handle = find(source, instance_id)
        first = handle.info()
        next(handle.history(run), None)  # a run that does not exist is an error
        if isinstance(source, Reader) and first.status.is_open:
            say("No engine is running. Waiting for one.")
    run, seen = run or first.run, 0
    while True:
        try:
            with place.reader() as source:
                handle = source.get(instance_id)
                while True:
                    began = time.monotonic()
                    # Asked first, so that the events of a run that it calls over are all there.
                    info = handle.info()
                    if info.created != first.created:
                        raise NotFound(f"instance {instance_id!r} has been replaced")
                    try:
                        events = list(islice(handle.history(run), seen, None))
                    except NotFound:
                        if run >= info.run:
                            raise
                        say(f"Run {run} is no longer kept.")
                        events = []
                    cost, seen = time.monotonic() - began, seen + len(events)
                    yield from events
                    if run < info.run:
                        run, seen = run + 1, 0
                        continue
                    if not info.status.is_open:
                        return
                    time.sleep(max(_INTERVAL, cost * _RESTRAINT))
                    if isinstance(source, Reader):  # it shows one moment only
                        break
        except Unreachable:
            if place.address:
                raise
