"""What an operator does to an open instance: pause, resume and retry now."""

from __future__ import annotations

from itertools import islice

from durable_actors.model.errors import InstanceClosed
from durable_actors.model.info import Status
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Pause, Resume, RetryAll, RetryNow, Tally
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import activities, lifecycle, reports, states
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import Hasten, Unblocked

_PAGE = 500


def on_pause(instance: Instance, request: Pause) -> None:
    record = instance.record
    if instance.run_state is None:
        raise InstanceClosed(f"{instance} is {record.status}, so it cannot be paused")
    if record.is_unreleased:
        instance.amend(is_unreleased=False)
    if not record.is_paused:
        instance.transition(states.SetPause(True))
        activities.suspend(instance)


def on_resume(instance: Instance, request: Resume) -> None:
    was = instance.record
    if was.is_unreleased:
        instance.amend(is_unreleased=False)
    elif request.is_release:
        return
    if was.is_paused:
        instance.transition(states.SetPause(False))
        activities.proceed(instance)
    if was.status is Status.PAUSED:
        instance.on_receive(Unblocked())
    elif was.status is Status.BLOCKED:
        instance.transition(states.TryAgain())
    activities.hasten(instance, lambda pending: reports.is_codec_failure(pending.failure))


def on_retry_now(instance: Instance, request: RetryNow | Hasten) -> int:
    count = activities.hasten(instance) + lifecycle.hasten(instance)
    if isinstance(request, Hasten):
        request.tally.count += count
    return count


def on_retry_all(cache: Cache, request: RetryAll, reply: Reply) -> None:
    numbers = list(islice(cache.services.tables.busy(request.start), _PAGE))
    # The actors add to it before the turn ends and it is sent.
    tally = Tally(0, numbers[-1] + 1 if len(numbers) == _PAGE else None)
    for number in numbers:
        if (instance := cache.get(Instance, number)) is not None:
            instance.tell(Hasten(tally))
    cache.services.batch.answer(request, reply, tally)
