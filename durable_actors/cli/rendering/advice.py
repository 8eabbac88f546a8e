"""Why an instance is not getting on, and the command that would change that."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from typing import NamedTuple

from durable_actors.cli.place import Place
from durable_actors.model.info import Info, Status, Wait
from durable_actors.model.labels import ACTOR_TAG

_MAX_STEPS = 5
_QUOTED = r"('(?:[^'\\]|\\.)*'|\"[^\"]*\")"
_QUEUE = re.compile(f" on the queue {_QUOTED}")
_ACTOR = re.compile(f"actor (.+?) {_QUOTED}")


class Remedy(NamedTuple):
    why: str
    commands: tuple[str, ...]


def near_miss(signal: str, info: Info) -> str | None:
    """The awaited signal for which this name was probably meant."""
    awaited = [wait.name for wait in info.waiting_on if wait.kind == "signal"]
    if signal in awaited:
        return None
    names = {name.casefold(): name for name in awaited}
    close = get_close_matches(signal.casefold(), names, 1, cutoff=0.7)
    return names[close[0]] if close else None


def steps(info: Info, place: Place, has_engine: bool) -> list[Remedy]:
    """The most pressing first."""
    return list(dict.fromkeys(_steps(info, place, has_engine)))[:_MAX_STEPS]


def _steps(info: Info, place: Place, has_engine: bool) -> Iterator[Remedy]:
    if not info.status.is_open and not info.parent_id and (actor := _actor_of(info)):
        why = "This ran a method. If its message is kept, it is redriven by way of its actor:"
        yield Remedy(why, (place.command("actor show", *actor),))
        return
    # The tag stays on a redriven instance until its undos have succeeded.
    if info.has_undos_left and not info.status.is_open:
        why = "Once the cause is fixed, run the undos that did not succeed again:"
        yield Remedy(why, (place.command("redrive", info.id),))
    elif info.status is Status.FAILED:
        why = "Once the cause is fixed, run it on from the failed call:"
        if info.parent_id:
            why = "If this failed its parent too, fix the cause and run both on from the failure:"
        yield Remedy(why, (place.command("redrive", info.parent_id or info.id),))
    if not info.status.is_open:
        return
    if not has_engine:
        yield no_engine(place)
    if info.status is Status.BLOCKED:
        yield from _blocked(info, place)
    if info.is_paused:
        yield Remedy("It is paused. To let it go on:", (place.command("resume", info.id),))
    if info.status is Status.RUNNING:
        for wait in sorted(info.waiting_on, key=lambda wait: wait.last_failure is None):
            yield from _waiting(info, wait, place)


def no_engine(place: Place) -> Remedy:
    why = "No engine answers at this store, so nothing moves until one runs:"
    return Remedy(why, (place.command("serve", "APP"),))


def fix_the_code(place: Place) -> Remedy:
    why = (
        "The engine cannot run it, for the reason above. Nothing is lost: fix the code or the "
        "setting, test the fix, and restart the engine, which tries it again:"
    )
    return Remedy(why, (_on_host(place, "check", "APP"),))


def _blocked(info: Info, place: Place) -> Iterator[Remedy]:
    if info.reason.startswith("its history cannot be read"):
        why = "The store is damaged. See how far, then restore a backup or use `salvage`:"
        yield Remedy(why, (_on_host(place, "verify"),))
    else:
        yield fix_the_code(place)
        yield Remedy("To try it again without a restart:", (place.command("resume", info.id),))
    yield Remedy("To give it up, with no cleanup:", (place.command("terminate", info.id),))


def _actor_of(info: Info) -> tuple[str, str] | None:
    """The actor whose async method an instance runs."""
    name, tag = info.workflow.rpartition(".")[0], str(info.tags.get(ACTOR_TAG, ""))
    return (name, tag.removeprefix(f"{name}/")) if tag.startswith(f"{name}/") else None


def _on_host(place: Place, name: str, *arguments: str) -> str:
    if place.address is None:
        return place.command(name, *arguments)
    return f"{Place('state').command(name, *arguments)} --store DIR  # on the engine's host"


def _waiting(info: Info, wait: Wait, place: Place) -> Iterator[Remedy]:
    if wait.detail.startswith("no worker offers"):
        why = f"{wait.name!r} cannot run: {wait.detail}. See who is there, or start one:"
        worker = place.command("worker", "APP")
        if found := _QUEUE.search(wait.detail):
            worker += f" --queue {shlex.quote(ast.literal_eval(found[1]))}"
        yield Remedy(why, (place.command("workers"), worker))
    elif wait.next_attempt or (wait.kind == "start" and (wait.attempt or 1) > 1):
        why = "It tries again by itself. Once the cause is fixed, you can skip the wait:"
        yield Remedy(why, (place.command("retry", info.id),))
    elif wait.kind == "signal" and wait.name not in info.unread_signals:
        misses = [name for name in info.unread_signals if near_miss(name, info) == wait.name]
        if misses:
            why = f"It got {misses[0]!r} but waits for {wait.name!r}. Send that"
        elif wait.name in info.set_aside_signals:
            why = f"The value of {wait.name!r} did not fit, as the note says. Send it again"
        else:
            why = f"It goes on when it gets {wait.name!r}. Send that"
        command = place.command("send", info.id, wait.name)
        yield Remedy(f"{why}, adding its value as JSON if it has one:", (command,))
    elif wait.kind == "child":
        child = ast.literal_eval(wait.detail.removeprefix("instance "))
        yield Remedy("See what its child waits for:", (place.command("show", child),))
    elif wait.kind in ("actor", "lock"):
        actors = ((name, ast.literal_eval(id)) for name, id in _ACTOR.findall(wait.detail))
        commands = tuple(place.command("actor show", *actor) for actor in actors)
        yield Remedy("See who holds what it waits for:", commands)
    elif wait.kind == "condition":
        why = "A signal or an update may make its condition true. See what it has had:"
        yield Remedy(why, (place.command("history", info.id),))
