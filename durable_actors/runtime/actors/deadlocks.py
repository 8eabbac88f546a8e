"""Finds cycles of waits among runs and actors, and breaks each with a `Deadlock`.

A *goal* is the end of a run, or the release of one of its locks. It waits for a child's end, and
for the method and the lock that hold an actor which it has called. A new cycle must have a new wait
in it, so the search begins at each call that has to wait.

At first, every open call of a run counts as a wait. If that gives a cycle, the runs in it are asked
which calls they really await, and the search is made again. So a run that is never near a deadlock
pays nothing, and one is raised only when it is certain.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.model.errors import Deadlock
from durable_actors.model.events import ActorsCalled, ChildScheduled
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.instances import signals
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.actors.claims import ActorClaim
from durable_actors.runtime.tables.messages import FindDeadlock, ReportWaits
from durable_actors.runtime.tables.rows import CallRef

_MOST_NAMED = 12

#: An instance's number, and the position of its lock or else 0.
_Goal = tuple[int, int]


class _Edge(NamedTuple):
    waiter: Instance
    #: These two are None if it waits for a child.
    claim: ActorClaim | None
    actor: Address | None
    goal: _Goal
    #: The goal is the very method that runs for this call, so it is too late to withdraw that.
    is_running: bool = False


def on_search(line: ActorLine, search: FindDeadlock) -> None:
    instance = line.cache.get(Instance, search.number)
    if instance is None or instance.run_state is None or not _may_be_waited_for(line, instance):
        return
    for call in search.calls:
        while (cycle := _cycle_from(line, instance, call)) is not None:
            unasked = {edge.waiter.number for edge in cycle if edge.waiter.record.awaited is None}
            for number in unasked:
                line.services.outbox.post(ReportWaits(number, FindDeadlock(search.number, [call])))
            if unasked:
                break
            _break(line, cycle)


def _may_be_waited_for(line: ActorLine, instance: Instance | None) -> bool:
    """Whether it, or a run whose descendant it is, holds an actor."""
    while instance is not None and instance.run_state is not None:
        if instance.record.method is not None or instance.run_state.locks:
            return True
        parent = instance.record.parent
        instance = None if parent is None else line.cache.get(Instance, parent.number)
    return False


def _cycle_from(line: ActorLine, start: Instance, call: int) -> list[_Edge] | None:
    came_by: dict[_Goal, tuple[_Edge, _Goal | None]] = {}
    pending: list[tuple[_Edge, _Goal | None]] = [(each, None) for each in _edges(line, start, call)]
    for edge, before in pending:  # which grows
        if edge.goal in came_by:
            continue
        came_by[edge.goal] = edge, before
        instance = line.cache.get(Instance, edge.goal[0])
        if instance is None or instance.run_state is None:
            continue
        awaited = instance.record.awaited
        calls = instance.run_state.open if awaited is None else awaited.get(edge.goal[1], [])
        if instance is start and call in calls:
            cycle = [edge]
            while before is not None:
                edge, before = came_by[before]
                cycle.append(edge)
            return cycle[::-1]
        pending += ((each, edge.goal) for one in calls for each in _edges(line, instance, one))
    return None


def _edges(line: ActorLine, instance: Instance, call: int) -> Iterator[_Edge]:
    assert instance.run_state is not None
    command, _ = instance.run_state.open.get(call, (None, None))
    run = instance.record.sends_in_transit.get(call, instance.record.run)  # before a redrive
    owner = CallRef(instance.number, run, call)
    if isinstance(command, ChildScheduled):
        number = line.tables.number_of(command.id)
        child = None if number is None else line.cache.get(Instance, number)
        if child is not None and child.record.parent == owner:
            yield _Edge(instance, None, None, (child.number, 0))
    elif isinstance(command, ActorsCalled):
        claim = line.claims.get(owner)
        for address in claim.actors if claim and not claim.is_granted else ():
            assert claim is not None
            actor = line.actor(address)
            running, holder = actor.record.running, actor.record.holder
            is_running = bool(running) and actor.messages.running().sender == owner
            if running is not None:
                yield _Edge(instance, claim, address, (running, 0), is_running)
            is_let_in = is_running or (
                claim.kind != "lock" and actor.messages.is_from_holder(owner)
            )
            if holder is not None and not is_let_in:
                yield _Edge(instance, claim, address, (holder.number, holder.call))


def _break(line: ActorLine, cycle: list[_Edge]) -> None:
    """The call that came last has closed it. But an undo is owed, so any other goes first."""

    def rank(n: int) -> tuple[bool, int]:
        run_state, claim = cycle[n].waiter.run_state, cycle[n].claim
        assert run_state is not None and claim is not None
        return not (run_state.is_undoing or run_state.created.options.is_undo), claim.order

    last = max((n for n, edge in enumerate(cycle) if edge.claim and not edge.is_running), key=rank)
    claim = cycle[last].claim
    assert claim is not None
    if claim.kind == "ask":
        actor = line.actor(claim.actors[0])
        actor.messages.withdraw(claim.owner)
        line.give_turn(actor)
    elif claim.parked is not None:
        line.claims.unpark(claim, line.actor(claim.parked[0]).record)
    line.claims.delete(claim.owner)
    signals.refuse(line.services, claim.owner, Deadlock(_describe(cycle[last:] + cycle[:last])))


def _describe(cycle: list[_Edge]) -> str:
    steps = []
    for edge, after in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        if edge.actor is None:
            steps.append(f"waits for its child, {_name(after.waiter)}")
        else:
            held = "locked" if edge.goal[1] else "held"
            steps.append(
                f"waits for {actor_label(edge.actor)}, which is {held} by {_name(after.waiter)}"
            )
    if len(steps) > _MOST_NAMED:
        steps[_MOST_NAMED - 1 : -1] = [f"leads by {len(steps) - _MOST_NAMED:,} more waits to one"]
    return f"this would be a deadlock: {_name(cycle[0].waiter)} {', which '.join(steps)}"


def _name(instance: Instance) -> str:
    if (method := instance.record.method) is None:
        return str(instance)
    return f"method {instance.record.workflow} of {method.id!r}"
