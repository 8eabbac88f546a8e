"""Checks, after each commit, that the store says what is in memory.

Replaying an instance must give its live state, and an actor's accounts must match its rows.
"""

import traceback
from itertools import islice

from durable_actors.model.payloads import encoding
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.inboxes import Inbox
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.replay import replay

#: Every commit up to this one is checked, and after it those whose count is a power of two.
EVERY_UNTIL = 40
#: An actor's rows are counted only up to this many of a kind, and so are the actors of one commit.
MOST_COUNTED = 200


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
    state |= {"held": list(run_state.held), "written_at": None, "last_input": None}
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
        run_state = RunState.of(history).correct(instance.services.loading.credits)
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


def check_actor(actor):
    services, codec = actor.services, actor.services.settings.codec
    stored = services.actors.get(actor.address)
    assert (stored is not None) == actor.exists
    if stored is not None:
        live = [actor.record, actor.state]
        assert list(stored) == (encoding.decoded(codec, live) if codec else live)
        assert services.actors.address_of(actor.number) == actor.address
    check_accounts(services.tables, actor.address, actor.record)


def check_accounts(tables, address, record):
    """What an actor's record counts is what its tables hold."""
    store, number = tables.store, record.number.to_bytes(8)
    inbox, claims = Inbox(tables, record), Claims(tables)

    def count(table):
        return sum(1 for _ in islice(store.scan(table), MOST_COUNTED))

    for name, length in (record.lengths or {}).items():
        assert 0 < count(keys.ROWS + number + keys.digest(name)[:8]) == min(length, MOST_COUNTED)
    assert count(keys.FAILED + number) == min(record.failed, MOST_COUNTED)
    assert count(keys.ALARMS + number) == min(record.alarms, MOST_COUNTED)
    assert count(keys.PARKED + number) == min(record.parked, MOST_COUNTED)
    assert record.queued == record.tail - record.head + record.held_tail - record.held_head
    assert record.holder is not None or record.held_head == record.held_tail
    if record.holder is not None:
        claim = claims.get(record.holder)
        assert claim.is_granted and address in claim.actors
    if record.messages + record.parked > MOST_COUNTED:
        return
    lanes = [(record.held_head, record.held_tail), (record.head, record.tail)]
    places = [(lane, place) for lane, span in enumerate(lanes) for place in range(*span)]
    rows = [(key[0], int.from_bytes(key[1:]) - 2**63) for key, _ in store.scan(keys.INBOX + number)]
    assert rows == places + [(2, 0)] * bool(record.running)
    waiting = [message for _, message in inbox.waiting()]
    for message in waiting[: record.held_tail - record.held_head]:
        assert inbox.is_from_holder(message.sender)
    for message in waiting:
        assert not (message.is_ask and message.sender) or claims.get(message.sender).kind == "ask"
    for place, owner in claims.parked_at(record):
        assert claims.get(owner).parked == (address, place)
    timers = [message for _, message in inbox.timers()]  # those from `next_timer` on
    assert len(timers) == count(keys.TIMERS + number)
    assert sum(message.alarm is None for message in timers) == record.delayed
    assert all(inbox.is_set(message.alarm) for message in timers if message.alarm)
    alarms = [each.alarm for each in (*timers, *waiting) if each.alarm and inbox.is_set(each.alarm)]
    assert len(alarms) == record.alarms
    assert not timers or record.due <= max(record.next_timer, 0)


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
        for actor in islice(loop.cache.touched(LiveActor), MOST_COUNTED):
            try:
                check_actor(actor)
            except Exception:
                report(f"{actor}: {traceback.format_exc()}")
        act(loop)

    return checked_act
