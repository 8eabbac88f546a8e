"""What an operator does to one actor: redrive, discard, terminate, resume and delete."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import takewhile

from msgspec.structs import replace

from durable_actors.model import actor_requests as asked
from durable_actors.model.errors import NotFound, Refused
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request, Resume, Terminate
from durable_actors.runtime.actors import changes, runs, turns
from durable_actors.runtime.actors.line import ANSWERED, ActorLine
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.hosting.protocol import Ask
from durable_actors.runtime.instances import purging, starts
from durable_actors.runtime.instances.actors import commands
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.actors.inboxes import FailedMessage
from durable_actors.runtime.visibility import actors
from durable_actors.runtime.visibility.describe import moment

#: Failed messages dealt with in one commit. It must fit in the room that is kept for purges.
_PAGE, _PAGE_BYTES = 100, 256 * 1024


def _find(line: ActorLine, request: asked.AboutActor[object]) -> LiveActor:
    if (actor := line.actor((request.actor, request.id))).damage is not None:
        raise actor.damage
    if not actor.exists:
        raise actors.missing(actor.address)
    _check_same(actor, getattr(request, "seen", None))
    return actor


def _check_same(actor: LiveActor, seen: int | None) -> None:
    if seen not in (None, actor.number):
        raise NotFound(f"{actor} has been deleted since it was shown; look at it again")


def on_redrive(line: ActorLine, request: asked.RedriveMessages, reply: Reply) -> asked.FailedPage:
    actor = _find(line, request)

    def redrive(failed: FailedMessage) -> None:
        if failed.instance_id is not None:
            runs.plan_redrive(line, actor, failed.instance_id)
        turns.enqueue(line, actor, replace(failed.message, alarm=None), None)

    return _each_failed(actor, request, redrive)


def on_discard(line: ActorLine, request: asked.DiscardMessages, reply: Reply) -> asked.FailedPage:
    def discard(failed: FailedMessage) -> None:
        instance = starts.find(line.cache, failed.instance_id) if failed.instance_id else None
        if instance is None or instance.record.method is None:
            return
        if UNDO_TAG in instance.record.tags and not request.is_by_number:
            raise Refused(f"{instance} still owes undos; redrive it, or discard it by its number")
        if instance.run_state is None and not instance.activities:
            return purging.on_purge(instance)
        runs.let_go(instance)

    actor = line.actor((request.actor, request.id))
    return _each_failed(actor, request, discard)


def _page_of(
    failed: Iterable[tuple[int, FailedMessage]],
) -> tuple[list[tuple[int, FailedMessage]], int | None]:
    """The first few, and the number of the next if there is one."""
    page, size = list[tuple[int, FailedMessage]](), 0
    for number, each in failed:
        if len(page) == _PAGE or size >= _PAGE_BYTES:
            return page, number
        page.append((number, each))
        size += len(each.message.arguments)
    return page, None


def _each_failed(
    actor: LiveActor, request: asked.AboutFailed, deal_with: Callable[[FailedMessage], None]
) -> asked.FailedPage:
    """One that fails again gets a new number, so it is not met a second time."""
    if actor.exists:  # which it may have ceased to do with the page before
        _check_same(actor, request.seen)
    last = actor.record.serial if request.last is None else request.last
    failed = takewhile(lambda each: each[0] <= last, actor.messages.failed(request.first))
    page, rest = _page_of(failed)
    if request.failed_at is not None:
        page = [each for each in page if moment(each[1].wall) == request.failed_at]
    if not page and request.is_by_number:
        raise NotFound(f"{actor} has no failed message with the number {request.first}")
    progress = asked.FailedPage(0, rest, last)
    for number, each in page:
        try:
            deal_with(each)
        except Refused as refusal:
            progress.refusal = progress.refusal or str(refusal)
        else:
            actor.messages.remove_failed(number)
            progress.count += 1
    return progress


def _pass_on(
    line: ActorLine, actor: LiveActor, reply: Reply, make: Callable[[Instance], Request[None]]
) -> bool:
    """Have the instance of its running method take a request, if there is one."""
    running = actor.record.running
    if (instance := None if running is None else line.cache.get(Instance, running)) is not None:
        instance.tell(Ask(make(instance), reply))
    return instance is not None


def on_terminate(line: ActorLine, request: asked.TerminateMethod, reply: Reply) -> object:
    actor = _find(line, request)
    if actor.record.running is not None:
        line.services.outbox.fail_ending(actor.record.running, commands.terminated(request.reason))
    is_passed_on = _pass_on(line, actor, reply, lambda each: Terminate(each.ref, request.reason))
    return ANSWERED if is_passed_on else None


def on_resume(line: ActorLine, request: asked.ResumeActor, reply: Reply) -> object:
    actor = _find(line, request)
    actor.record.is_in_doubt = False
    actor.try_again()
    line.give_turn(actor, is_first=True)
    return ANSWERED if _pass_on(line, actor, reply, lambda each: Resume(each.ref)) else None


def on_delete(line: ActorLine, request: asked.DeleteActor, reply: Reply) -> asked.Deleted:
    actor = _find(line, request)
    advice = "wait for that, or terminate it first"
    if line.services.is_offline:
        advice += ". Either needs an engine to run"
    if actor.record.running is not None:
        method = actor.messages.running().method
        raise Refused(f"{actor} is running {method!r}; {advice}")
    if (holder := actor.record.holder) is not None:
        by = line.cache.get(Instance, holder.number) or "a run that has just ended"
        raise Refused(f"{actor} is locked by {by}; {advice}")
    changes.wipe(actor)
    line.give_turn(actor)
    return asked.Deleted(actor.record.serial if actor.record.failed else 0)
