"""A signal whose handler's activity never reached a worker is not lost to a failure."""

import threading

import pytest

from durable_actors import WorkflowFailed, activity, workflow
from tests.waiting import until, waiting_on


class Desk:
    def __init__(self):
        self.booked, self.gate = [], threading.Event()

    @activity
    def book(self, seat):
        self.booked.append(seat)
        assert self.gate.wait(20)

    @activity
    def tidy(self):
        pass


@workflow
async def office(ctx, has_undo=False, on_close=None):
    async def serve(seat):
        if seat == "bad":
            raise ValueError(seat)
        await ctx.call(Desk.book(seat), on_parent_close=on_close)

    if has_undo:
        ctx.undo(Desk.tidy())
    ctx.on_signal("seat", serve)
    await ctx.receive("end")


@pytest.fixture
def desk():
    desk = Desk()
    yield desk
    desk.gate.set()


def fail_at_once(handle, *seats):
    """They pile up during a pause, and so are handled in one commit."""
    handle.pause()
    for seat in (*seats, "bad"):
        handle.send("seat", seat)
    handle.resume()


def failed(handle):
    with pytest.raises(WorkflowFailed):
        handle.result(20)
    return handle.info()


@pytest.mark.parametrize("has_undo", [False, True])
def test_the_replacement_books_what_was_withdrawn(open_engine, desk, has_undo):
    desk.gate.set()
    engine = open_engine(office, desk)
    handle = engine.start(office(has_undo), "a")
    waiting_on(handle, "signal")
    fail_at_once(handle, 2, 3)
    info = failed(handle)
    assert (info.unread_signals, desk.booked) == ({"seat": 2}, [])
    assert not any("cut short" in note for note in info.notes)
    handle = engine.start(office(), "a", "replace", signal=("seat", 4))
    handle.send("end")
    handle.result(20)
    assert sorted(desk.booked) == [2, 3, 4]


def test_a_signal_whose_activity_was_sent_stays_taken(open_engine, desk):
    handle = open_engine(office, desk).start(office(), signal=("seat", 1))
    until(lambda: desk.booked)
    fail_at_once(handle, 2)
    info = failed(handle)
    assert (info.unread_signals, desk.booked) == ({"seat": 1}, [1])
    assert info.notes[0] == "the failure cut short the handling of 1 of signal 'seat'"


def test_so_does_one_whose_activity_outlives_the_run(open_engine, desk):
    handle = open_engine(office, desk).start(office(on_close="abandon"))
    waiting_on(handle, "signal")
    fail_at_once(handle, 2)
    assert failed(handle).unread_signals == {}
    until(lambda: desk.booked == [2])
