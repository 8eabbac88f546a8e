"""`cancel`, `terminate` and `purge`, of one instance or of all that match a filter."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import click

from durable_actors.cli.lookup import find, info_after
from durable_actors.cli.parsing.filters import Filter, filter_options
from durable_actors.cli.parsing.options import engine_command, optional_id_argument
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.changes import announce
from durable_actors.cli.rendering.output import Output, say
from durable_actors.cli.rendering.phrases import counted
from durable_actors.cli.rendering.progress import working
from durable_actors.client.handles import Handle
from durable_actors.model.errors import NotFound, Refused, StoreDamaged
from durable_actors.model.info import Info, Status
from durable_actors.model.labels import UNDO_TAG

_PURGE_STEP = 1_000
_EXAMPLES = 3

_all = click.option("--all", "is_all", is_flag=True, help="Every instance, with no filter.")
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


class _Times(NamedTuple):
    created: datetime
    closed: datetime | None


@engine_command()
@optional_id_argument
@filter_options
@_all
@_yes
def cancel(
    output: Output, place: Place, instance_id: str | None, matching: Filter, is_all: bool, yes: bool
) -> None:
    """Ask instances to clean up and stop."""
    _check_choice(instance_id, matching, is_all)
    if instance_id is not None:
        return _stop_one(output, place, instance_id, Handle.cancel, "Asked {} to cancel.")
    chosen = _choose(output, place, _narrowed(matching, is_open=True), "cancel", yes)
    _stop_many(output, place, chosen, Handle.cancel, "Asked {} to cancel.")


@engine_command()
@optional_id_argument
@click.option("--reason", default="", metavar="TEXT", help="Kept with the instance.")
@filter_options
@_all
@_yes
def terminate(
    output: Output,
    place: Place,
    instance_id: str | None,
    reason: str,
    matching: Filter,
    is_all: bool,
    yes: bool,
) -> None:
    """End instances at once, with no cleanup."""

    def end(handle: Handle[Any]) -> None:
        handle.terminate(reason)

    _check_choice(instance_id, matching, is_all)
    if instance_id is not None:
        return _stop_one(output, place, instance_id, end, "Terminated {}.")
    chosen = _choose(output, place, _narrowed(matching, is_open=True), "terminate", yes)
    _stop_many(output, place, chosen, end, "Terminated {}.")


@engine_command()
@optional_id_argument
@filter_options
@_all
@_yes
def purge(
    output: Output, place: Place, instance_id: str | None, matching: Filter, is_all: bool, yes: bool
) -> None:
    """Delete closed instances, and free their ids.

    An age, as in --until 30d, counts from an instance's close. Instances that still owe undos are
    left, unless you give their id or --tag durable.undo=failed.
    """
    _check_choice(instance_id, matching, is_all)
    if instance_id is not None:
        with place.writer() as source:
            find(source, instance_id).purge()
        return output.report(f"Purged {instance_id!r}.", id=instance_id, count=1)
    matching = _narrowed(matching, is_open=False).with_ages_from_close()
    owing: list[str] = []

    def is_spared(info: Info) -> bool:
        is_owing = info.has_undos_left and info.status is not Status.TERMINATED
        if is_left := is_owing and UNDO_TAG not in matching.tags:
            owing.append(info.id)
        return is_left

    chosen = _choose(output, place, matching, "purge", yes, is_spared)
    if owing:
        found = place.command(f"list --tag {UNDO_TAG}=failed")
        say(
            f"Leaving {counted(len(owing), 'instance')} with undos still owed. Redrive them, or "
            f"purge them by id or by this tag: {found}"
        )
    if not chosen:
        return
    # Spans of creation time move the bar, and keep out whatever was started after the count.
    times = sorted((each.created for each in chosen.values()), reverse=True)
    closes = [each.closed for each in chosen.values() if each.closed]
    first_close, last_close = min(closes), max(closes)
    end = times[0] + timedelta(microseconds=1)
    edges = [min(end, matching.until or end), *times[_PURGE_STEP::_PURGE_STEP], matching.since]
    count = 0
    with place.writer() as source, working("Purging", len(chosen)) as advance:
        for until, since in pairwise(edges):
            done = source.purge(
                matching.statuses,
                matching.workflow,
                matching.tags,
                since,
                until,
                last_close,
                closed_since=first_close,
            )
            count += done
            advance(done)
    news = f"Purged {counted(count, 'instance')}."
    if count < len(chosen):
        news += " Children of instances that are open or owe undos are left, as are those whose "
        news += "activities still run."
    output.report(news, matched=len(chosen), count=count)


def _check_choice(instance_id: str | None, matching: Filter, is_all: bool) -> None:
    if [instance_id is not None, bool(matching), is_all].count(True) != 1:
        raise click.UsageError("give one of: an ID, filters such as --workflow, or --all")


def _narrowed(matching: Filter, is_open: bool) -> Filter:
    fitting = tuple(status for status in Status if status.is_open == is_open)
    for status in matching.statuses:
        if status not in fitting:
            raise click.UsageError(f"--status must be one of {', '.join(fitting)}, not {status}")
    return replace(matching, statuses=matching.statuses or fitting)


def _choose(
    output: Output,
    place: Place,
    matching: Filter,
    verb: str,
    yes: bool,
    is_spared: Callable[[Info], bool] | None = None,
) -> dict[str, _Times]:
    """The ids that the user agrees to, each with its times. It holds no lock."""
    with place.reader() as reader:
        with working("Counting"):
            infos = (info for info in matching.infos(reader) if not (is_spared and is_spared(info)))
            chosen = {info.id: _Times(info.created, info.closed) for info in infos}
        if not chosen:
            nothing = f"Nothing to {verb}{matching.hint(reader)}"
            output.report(nothing, matched=0, count=0)
            return chosen
    output.subject = {"matched": len(chosen)}
    examples = [repr(each) for each, _ in zip(chosen, range(_EXAMPLES), strict=False)]
    more = ", ..." if len(chosen) > _EXAMPLES else ""
    plan = f"{verb} {counted(len(chosen), 'instance')} ({', '.join(examples)}{more})"
    if not yes:
        if sys.stdin is None or not sys.stdin.isatty():
            raise Refused(f"this would {plan}; with no terminal to ask on, add --yes")
        say(f"This will {plan} at {place}.")
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refused("you did not agree, so nothing was changed")
    return chosen


def _stop_one(
    output: Output, place: Place, instance_id: str, stop: Callable[[Handle[Any]], None], news: str
) -> None:
    output.subject = {"id": instance_id}
    with place.writer() as source:
        handle = find(source, instance_id)
        if not (status := handle.info().status).is_open:
            ended = f"Instance {instance_id!r} has already ended ({status})."
            return output.report(ended, count=0, deferred=False)
        stop(handle)
        after = info_after(handle.info)
    announce(output, source, news.format(repr(instance_id)), count=1)
    if after is not None and (status := after.status) in (Status.PAUSED, Status.BLOCKED):
        say(
            f"It is {status}, and cleans up only once it runs: {place.command('show', instance_id)}"
        )


def _stop_many(
    output: Output,
    place: Place,
    chosen: dict[str, _Times],
    stop: Callable[[Handle[Any]], None],
    news: str,
) -> None:
    if not chosen:
        return
    count, damaged = 0, []
    with place.writer() as source, working("Stopping", len(chosen)) as advance:
        # Oldest first: a parent that outlived its child would act on the child's end.
        for instance_id, (created, _) in reversed(chosen.items()):
            try:
                handle = source.get(instance_id)
                info = handle.info()
                if info.created == created and info.status.is_open:
                    stop(handle)
                    count += 1
            except NotFound:
                pass
            except StoreDamaged:
                damaged.append(repr(instance_id))
            advance(1)
    done = news.format(counted(count, "instance"))
    if damaged:
        output.subject["count"] = count
        left = f"{counted(len(damaged), 'instance')} ({', '.join(damaged[:_EXAMPLES])})"
        raise StoreDamaged(f"{done} Damage has kept this from {left}; `show` says what it is")
    announce(output, source, done, count=count)
