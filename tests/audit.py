"""Checks, after each commit, that replaying an instance from the store gives its live state."""

import traceback

from durable_actors.model import coding
from durable_actors.runtime import views
from durable_actors.runtime.ledger import Ledger
from durable_actors.runtime.loop import Loop
from durable_actors.workflow.machine import Machine
from durable_actors.workflow.replay import replay

#: Every commit up to this one is checked, and after it those whose count is a power of two.
EVERY_UNTIL = 40


def machine_state(machine):
    run, mailbox = machine.run, machine._starter.mailbox
    return {
        "position": (run.calls, run.tick, run.now, machine.where()),
        "pending": {call: (repr(task), task._at) for call, task in run.pending.items()},
        "live": [repr(task) for task in run.live],
        "unseen": [repr(task) for task in run.unseen],
        "conditions": [repr(task) for task in run.conditions],
        "undos": [(undo._call.name, undo._call.line) for undo in run.undos],
        "patches": run.patches,
        "ending": (run.cancelled, run.is_failing, machine.is_closing),
        "random": run.random and run.random.getstate(),
        "letters": mailbox._letters,
        "listeners": {name: list(map(repr, who)) for name, who in mailbox._listeners.items()},
    }


def ledger_state(ledger, codec=None):
    state = {name: getattr(ledger, name) for name in Ledger.__slots__}
    state |= {"held": list(ledger.held)}
    return coding.unsealed(codec, state) if codec else state


def check(instance):
    turn, number, record = instance.turn, instance.number, instance.record
    codec = turn.settings.codec
    # What was loaded while its key was missing is still sealed in memory.
    assert turn.catalog.record(number) == (coding.unsealed(codec, record) if codec else record)
    ledger = None
    if instance.ledger is not None:
        history = list(turn.catalog.history(number, record.run))
        ledger = Ledger.of(history)
        assert ledger_state(ledger, codec) == ledger_state(instance.ledger, codec)
        # A machine whose commands are being offloaded is one step ahead of its history.
        if instance.machine is not None and getattr(instance, "_stepped_at", None) is None:
            history = coding.fetched(codec, history) if codec else history
            machine = Machine(turn.registry, record.id, history[0].events[0], turn.max_plain_size)
            try:
                replay(machine, history)
                assert machine_state(machine) == machine_state(instance.machine)
            finally:
                machine.dispose()
    stored = views.jobs_of(turn.catalog, number, record, ledger)
    assert [(job.run, job.command, job.attempt, job.checkpoint) for job in stored] == [
        (job.run, job.command, job.attempt, job.checkpoint)
        for _, job in sorted(instance.jobs.items())
    ]


def audited(report):
    """A `Loop.act` that checks first, and passes the text of any mismatch to `report`."""
    act = Loop.act

    def checked_act(loop):
        for instance in loop.directory.touched.values():
            entries = instance.ledger.entries if instance.ledger else 0
            if not instance.is_purged and (entries <= EVERY_UNTIL or entries.bit_count() == 1):
                try:
                    check(instance)
                except Exception:
                    report(f"{instance}: {traceback.format_exc()}")
        act(loop)

    return checked_act
