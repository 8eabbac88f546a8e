"""Checks, after each commit, that replaying an instance from the store gives its live state."""

import traceback

from durable_actors.model.payloads import encoding
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.replay import replay

#: Every commit up to this one is checked, and after it those whose count is a power of two.
EVERY_UNTIL = 40


def machine_state(machine):
    run, registered, mailbox = machine._run, machine._registered, machine._starter.mailbox
    return {
        "position": (run.calls, run.tick, run.now, machine.where()),
        "pending": {call: (repr(task), task._at) for call, task in run.pending.items()},
        "live": [repr(task) for task in run.live],
        "unseen": [repr(task) for task in run.unseen],
        "conditions": [repr(task) for task in registered.conditions],
        "undos": [(undo._call.name, undo._call.line) for undo in registered.undos],
        "patches": run.patches,
        "ending": (run.cancelled, run.is_failing, machine.is_closing),
        "random": run.random and run.random.getstate(),
        "unread": (mailbox._unread, mailbox._read_up_to, mailbox.wanted),
        "listeners": {name: list(map(repr, who)) for name, who in mailbox._listeners.items()},
    }


def run_state_state(run_state, codec=None):
    state = {name: getattr(run_state, name) for name in RunState.__slots__}
    state |= {"held": list(run_state.held), "written_at": None}
    return encoding.decoded(codec, state) if codec else state


def check(instance):
    services, number, record = instance.services, instance.number, instance.record
    codec = services.settings.codec
    # What was loaded while its key was missing is still sealed in memory.
    assert services.tables.record(number) == (encoding.decoded(codec, record) if codec else record)
    run_state = None
    assert instance.backlog is None or instance.backlog.count() > 100 or instance.backlog.is_whole()
    if instance.run_state is not None:
        history = list(services.tables.history(number, record.run))
        run_state = RunState.of(history)
        assert run_state_state(run_state, codec) == run_state_state(instance.run_state, codec)
        # A machine whose commands are being offloaded is one step ahead of its history.
        if instance.machine is not None and not (codec and instance.transfers.stepped_at):
            history = encoding.fetched(codec, history) if codec else history
            machine = services.new_machine(record, history[0].events[0])
            try:
                replay(machine, history)
                assert machine_state(machine) == machine_state(instance.machine)
            finally:
                machine.dispose()
    stored = describe.activities_of(services.tables, number, record, run_state)
    assert [
        (pending.run, pending.command, pending.attempt, pending.checkpoint) for pending in stored
    ] == [
        (pending.run, pending.command, pending.attempt, pending.checkpoint)
        for _, pending in sorted(instance.activities.items())
    ]


def audited(report):
    """A `Loop.act` that checks first, and passes the text of any mismatch to `report`."""
    act = Loop.act

    def checked_act(loop):
        for instance in loop.cache.touched(Instance):
            entries = instance.run_state.entries if instance.run_state else 0
            if instance.state is not State.PURGED and (
                entries <= EVERY_UNTIL or entries.bit_count() == 1
            ):
                try:
                    check(instance)
                except Exception:
                    report(f"{instance}: {traceback.format_exc()}")
        act(loop)

    return checked_act
