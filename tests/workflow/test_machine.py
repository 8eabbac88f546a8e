"""Random programs under random inputs: replay must agree with what happened live."""

from itertools import count
from random import Random

import pytest

from durable_actors import Cancelled, DurableError, Failure, workflow
from durable_actors.model import events
from durable_actors.model.values import ANY, UNTYPED
from durable_actors.workflow.machine import Machine
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.replay import replay
from tests.audit import machine_state
from tests.workflow.scene import echo

NOTHING = UNTYPED.pack((), {})
LEAVES = ["call", "sleep", "receive", "deadline", "record", "condition", "undo", "patch"]
FORKS = ["gather", "limited", "race", "branch", "shield", "cleanup", "late", "cancel", "listen"]


def program(random, depth):
    if not depth or random.random() < 0.2:
        return random.choice(LEAVES), random.choice("ab")
    return random.choice(FORKS), [program(random, depth - 1) for _ in range(random.randint(1, 3))]


def begin(ctx, node, trace):
    kind, parts = node
    match kind:
        case "call":
            return ctx.call(echo(ctx.random.random()))
        case "sleep":
            return ctx.sleep(1)
        case "receive" | "deadline":
            return ctx.receive(parts, timeout=1 if kind == "deadline" else None)
        case "record":
            return ctx.record(lambda: Random().random())
        case "condition":
            goal = len(trace) + 2
            return ctx.wait_until(lambda: len(trace) >= goal, timeout=1)
        case "undo":
            ctx.undo(echo(parts))
            return ctx.call(echo(parts))
        case "patch":
            ctx.publish(parts, ctx.patched(parts))
            return ctx.sleep(1)
        case "gather" | "race":
            return getattr(ctx, kind)(*(begin(ctx, part, trace) for part in parts))
        case "limited":
            return ctx.gather(*(follow(ctx, [part], trace) for part in parts), limit=1)
    return ctx.spawn(branch(ctx, kind, parts, trace))


async def branch(ctx, kind, parts, trace):
    if kind == "shield":
        with ctx.shield():
            await follow(ctx, parts, trace)
    elif kind == "listen":
        ctx.on_signal("c", lambda: follow(ctx, parts[:1], trace))
        await follow(ctx, parts[1:], trace)
    elif kind in ("late", "cancel"):
        task = begin(ctx, parts[0], trace)
        await follow(ctx, parts[1:], trace)
        if kind == "cancel":
            task.cancel()
        await observe(ctx, task, trace)
    else:
        try:
            await follow(ctx, parts, trace)
        except Cancelled:
            if kind == "cleanup":
                await follow(ctx, parts[:1], trace)
            raise


async def follow(ctx, parts, trace):
    for part in parts:
        await observe(ctx, begin(ctx, part, trace), trace)


async def observe(ctx, task, trace):
    try:
        trace.append((repr(await task), ctx.now()))
    except DurableError as error:
        trace.append(repr(error))


async def main(ctx, tree, trace):
    chance = ctx.random
    ctx.on_query("peek", chance.random)
    ctx.on_update("poke", lambda: follow(ctx, [("call", "")], trace), validate=chance.random)
    await follow(ctx, [tree], trace)
    if chance.random() < 0.3:
        raise ValueError


def new_machine(tree, trace):
    flow = workflow(lambda ctx: main(ctx, tree, trace), name="flow")
    created = events.Created("flow", NOTHING, "run")
    return Machine(Registry([flow]), "it", created, 1000)


def answer(random, command):
    if not isinstance(command, events.ActivityScheduled):
        return events.TimerFired(command.call)
    if random.random() < 0.2:
        return events.CallFailed(command.call, Failure.of(ValueError()))
    return events.CallCompleted(command.call, ANY.pack(command.call))


def play(random, machine):
    """Give random inputs until the run closes, and yield the history after each."""
    history, due, event = [], [], events.Started()
    for step in count():
        assert step < 2000, "the run is stuck"
        outputs = machine.step(event, step)
        history.append(events.Entry(events.VERSION, step, step, [event, *outputs]))
        yield history
        for command in outputs:
            if isinstance(command, events.Closed):
                return
            timed = getattr(command, "timeout", None)
            if timed or isinstance(command, events.ActivityScheduled | events.TimerStarted):
                due.append(command)
        chance = random.random()
        if chance < 0.03:
            event = events.CancelRequested(random.choice(["cancel", "timeout"]))
        elif chance < 0.1 and not machine.is_closing:
            assert isinstance(machine.query("peek", NOTHING), bytes)
            assert machine.validate("poke", NOTHING) is None
            event = events.UpdateAccepted(str(step), "poke", NOTHING)
        elif chance < 0.13:
            event = events.SignalReceived("c", ANY.pack(step))
        elif chance < 0.5 or not due:
            event = events.SignalReceived(random.choice("ab"), ANY.pack(step))
        else:
            event = answer(random, due.pop(random.randrange(len(due))))


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_replay_agrees_with_the_live_run(first_seed):
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed)
        random, trace = Random(seed), []
        tree = program(random, 4)
        live = new_machine(tree, trace)
        for history in play(random, live):
            assert not any(task._watchers for task in live._starter.mailbox._deferred)
            if random.random() < 0.1 or isinstance(history[-1].events[-1], events.Closed):
                retraced = []
                again = new_machine(tree, retraced)
                replay(again, history)
                assert (retraced, machine_state(again)) == (trace, machine_state(live))
                again.dispose()
        live.dispose()
        every = [event for entry in history for event in entry.events]
        taken = [event for event in every if isinstance(event, events.SignalTaken)]
        for name in "abc":
            sent = (e for e in every if isinstance(e, events.SignalReceived))
            numbers = [number for number, e in enumerate(sent, 1) if e.name == name]
            got = [event.signal for event in taken if event.name == name]
            assert got == numbers[: len(got)]
