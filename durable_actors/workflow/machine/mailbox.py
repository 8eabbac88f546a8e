"""Signals, and the receives that take them.

A receive takes a signal only while some branch is blocked on it, yet it must act as if
everything had happened in the order of the history, however late it is awaited. So a
signal keeps the tick at which it arrived, and a *decision* (that a receive has timed out, or
that a race is won) is deferred while an older unread signal could still overturn it.
When a branch blocks, `Mailbox.flush` plays signals and decisions in the order of their ticks.

Some signals are in the host's backlog. Of one that arrived in this run, the mailbox lacks only the
value. Of those from earlier runs it knows nothing, so a name is *unknown* until it has asked. When
it needs either, it sets `wanted` and decides nothing more until the host has answered.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict, deque
from collections.abc import Container, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

from durable_actors.model.errors import BadValue, TimedOut
from durable_actors.model.events import (
    Listening,
    ReceiveStarted,
    SignalRead,
    SignalReturned,
    SignalSetAside,
    SignalTaken,
    SignalWanted,
)
from durable_actors.model.limits import printable
from durable_actors.model.values import Shape, is_outdated, is_rejected, is_unreadable
from durable_actors.workflow import bugs
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.expectations import has_changed, has_class
from durable_actors.workflow.machine.delivery import deliver
from durable_actors.workflow.machine.lineage import mark_of
from durable_actors.workflow.machine.tasks import Operation, Run, SettlingInput, Task
from durable_actors.workflow.names import Signal


class _Unread(NamedTuple):
    tick: int
    number: int
    #: None while it is in the backlog.
    value: bytes | None
    expected: bytes
    key: int


class _Handler(Protocol):
    @property
    def line(self) -> str: ...


class Undecided(Protocol):
    _signals: frozenset[str]
    _watchers: int

    def _decide(self) -> None: ...


class Mailbox:
    def __init__(self, run: Run, workflow: Definition, last_signal: int) -> None:
        self._run, self._workflow = run, workflow
        # The tick of a signal from an earlier run is its number.
        self._count = self._inherited = run.tick = last_signal
        #: By name, the number up to which those of earlier runs have been read.
        self._read_up_to: dict[str, int] = {}
        #: Names that were unknown when they had a listener.
        self._to_ask: OrderedDict[str, None] | None = OrderedDict() if last_signal else None
        self.wanted: SignalWanted | None = None
        #: The run may be about to close, so a signal that was taken now would be lost.
        self.is_sealed = False
        #: The run has ended but for these handlers. What another branch took would go with it.
        self.only_for: Container[Task[Any]] | None = None
        #: What changed code would have asked for during its replay, and the history did not.
        self.put_off: SignalWanted | None = None
        #: The handlers of signals, for as long as the run starts any.
        self.handlers: Mapping[str, _Handler] = {}
        #: A receive waits until older signals have gone to their handlers.
        self.gives_way = False
        self._unread: dict[str, deque[_Unread]] = {}
        self._listeners: dict[str, dict[Receive, None]] = {}
        #: A heap of the names that had a listener and an unread signal, by that signal's tick.
        self._takeable: list[tuple[int, str]] = []
        #: Tasks whose decisions are deferred, with the ticks of those.
        self._deferred: dict[Undecided, int] = {}
        #: Receives that a branch began or ceased to be blocked on in this step.
        self._changed: dict[Receive, None] = {}

    def add(self, name: str, value: bytes | None, expected: bytes = b"", key: int = 0) -> None:
        self._count += 1
        queue = self._unread.setdefault(name, deque())
        queue.append(_Unread(self._run.next_tick(), self._count, value, expected, key))
        if len(queue) == 1:
            self._note_if_wanted(name)
        self.flush()

    def load(self, read: SignalRead) -> None:
        name, number = read.name, read.signal
        self.wanted = None
        if self.put_off is not None and self.put_off.name == name:
            self.put_off = None
        if number > self._inherited:
            queue = self._unread[name]
            queue[0] = queue[0]._replace(value=read.value, expected=read.expected, key=read.key)
        else:
            self._read_up_to[name] = number or self._inherited
            if number:
                queue = self._unread.setdefault(name, deque())
                queue.appendleft(_Unread(number, number, read.value, read.expected, read.key))
                self._note_if_wanted(name)
        self.flush()

    def forget(self) -> None:
        for held in (self._unread, self._listeners, self._deferred, self._changed):
            held.clear()

    def listen(self, receive: Receive, active: bool) -> None:
        name = receive._signal.name
        if active:
            self._listeners.setdefault(name, {})[receive] = None
            self._note_if_wanted(name)
        elif (listeners := self._listeners.get(name)) is not None:
            listeners.pop(receive, None)
            if not listeners:
                del self._listeners[name]
        self._changed[receive] = None

    def decide_at(self, task: Undecided, tick: int) -> None:
        """Let `task` decide as of `tick`: now, or once no older signal can change that."""
        if self._has_older(task._signals, tick):
            self._deferred[task] = tick
        else:
            task._decide()

    def withdraw(self, task: Undecided) -> None:
        self._deferred.pop(task, None)

    def flush(self) -> None:
        self.gives_way = False
        while self._listeners or self._deferred:
            if self.wanted or self.is_sealed or (self._inherited and self._asks_for_waiting()):
                return
            name = self._oldest_takeable()
            ripe = (
                task
                for task, tick in self._deferred.items()
                if task._watchers or not self._has_older(task._signals, tick)
            )
            task = min(ripe, key=self._deferred.__getitem__, default=None)
            if task is not None and (
                name is None or self._deferred[task] < self._unread[name][0].tick
            ):
                task._decide()
            elif name is None:
                return
            elif self.handlers and self._has_older_to_handle(self.tick_of(name)):
                self.gives_way = True
                return
            elif self._has_value(name, (receive := next(self._takers(name)))._line):
                receive._take()

    def _takers(self, name: str) -> Iterator[Receive]:
        handlers, listeners = self.only_for, self._listeners[name]
        if handlers is None or self._run.cancelled:
            return iter(listeners)
        return (each for each in listeners if each._serves(handlers))

    def _has_older_to_handle(self, tick: int) -> bool:
        """Signals that have piled up are taken in the order in which they would have been live."""
        if self._run.step_rules == 1:
            return False
        others = [name for name in self.handlers if name not in self._listeners]
        if self._inherited and any(self._asks(name, self.handlers[name].line) for name in others):
            return True
        return any(name in self._unread and self.tick_of(name) < tick for name in others)

    def _note_if_wanted(self, name: str) -> None:
        if name in self._listeners:
            if name in self._unread:
                heapq.heappush(self._takeable, (self.tick_of(name), name))
            if self._to_ask is not None and self._is_unknown(name):
                self._to_ask[name] = None

    def _oldest_takeable(self) -> str | None:
        if self.only_for is not None:
            names = self._listeners.keys() & self._unread.keys()
            taken = (name for name in names if next(self._takers(name), None) is not None)
            return min(taken, key=self.tick_of, default=None)
        while self._takeable:
            tick, name = self._takeable[0]
            if name in self._listeners and name in self._unread and self.tick_of(name) == tick:
                return name
            heapq.heappop(self._takeable)
        return None

    def oldest(self, handlers: Mapping[str, _Handler]) -> str | None:
        """Which of these names has the oldest unread signal, if that can be taken now."""
        if self._inherited and any(self._asks(name, each.line) for name, each in handlers.items()):
            return None
        name = min(handlers.keys() & self._unread.keys(), key=self.tick_of, default=None)
        return name if name is not None and self._has_value(name, handlers[name].line) else None

    def _is_unknown(self, name: str) -> bool:
        return self._read_up_to.get(name, 0) < self._inherited and not (
            name in self._unread and self._unread[name][0].number <= self._inherited
        )

    def _asks_for_waiting(self) -> bool:
        """Ask about one of the unknown names that a receive or a decision waits for."""
        assert self._to_ask is not None
        while self._to_ask:
            name = next(iter(self._to_ask))
            listeners = self._listeners.get(name)
            if listeners and self._asks(name, next(iter(listeners))._line):
                return True
            del self._to_ask[name]
        return any(
            self._asks(name, "") for task in self._deferred for name in sorted(task._signals)
        )

    def _asks(self, name: str, line: str) -> bool:
        """Ask about a name if it is unknown. A replay asks only where the history did."""
        if not self._is_unknown(name):
            return False
        wanted = SignalWanted(name, line, self._read_up_to.get(name, 0) + 1, self._inherited)
        if not self._want(wanted):
            self.put_off = wanted
        return self.wanted is not None

    def _has_value(self, name: str, line: str) -> bool:
        """If the oldest signal of a name is in the backlog, this asks for it."""
        _, number, value, *_ = self._unread[name][0]
        if value is None and not self._want(SignalWanted(name, line, number, number)):
            news = f"the code now takes signal {name!r} at {line}, and the history does not"
            self._run.halt(printable(news))
        return value is not None

    def _want(self, wanted: SignalWanted) -> bool:
        past = self._run.past
        if past is not None and (past.wanted is None or past.wanted.name != wanted.name):
            return False
        self.wanted = wanted
        self._run.outputs.append(wanted)
        return True

    def tick_of(self, name: str) -> int:
        return self._unread[name][0].tick

    def return_of(self, name: str) -> SignalReturned:
        """What would undo taking the oldest signal of a name."""
        return SignalReturned(self._unread[name][0].number, name)

    def take(
        self, signal: Signal[Any], shape: Shape, call: int, line: str
    ) -> list[tuple[Any, int]]:
        """The value and the mark of the oldest such signal, or nothing if that is set aside."""
        name = signal.name
        run, unread = self._run, self._unread[name].popleft()
        if not self._unread[name]:
            del self._unread[name]
        self._note_if_wanted(name)
        if run.past and unread.number in run.past.set_aside:
            run.outputs.append(run.past.set_aside[unread.number])
            return []
        assert unread.value is not None
        what = f"the value of signal {name!r}"
        is_changed = has_changed(unread.expected, self._workflow, signal, shape)
        was_expected = partial(has_class, unread.expected) if is_changed else None
        try:
            value = deliver(
                run, unread.number, shape, unread.value, what, bool(is_changed), was_expected
            )
        except BadValue as error:
            if run.past:
                run.misses_decision = True
                run.halt(f"a signal that was accepted at {line} no longer fits: {error}")
            # It may have fitted when it came. Set aside, it would be lost even to a rollback.
            # If nothing says what was expected then, only its class can show that.
            is_spoilt = is_outdated(error) if is_changed is None else is_changed
            if is_unreadable(error) or (is_spoilt and not is_rejected(error)):
                run.halt(f"a signal that is to be taken at {line} no longer fits: {error}")
            if (slip := bugs.slip_behind(error)) is not None:
                run.check_for_bug(slip, line)
            run.outputs.append(SignalSetAside(call, line, name, unread.number, str(error)))
            return []
        run.outputs.append(SignalTaken(call, line, name, unread.number))
        return [(value, mark_of(name, unread.value, unread.key, run.occurrences))]

    def report(self) -> None:
        """Mark in the history which receives are now waited for."""
        for receive in self._changed:
            active = receive._watchers > 0
            if not receive.done() and active != receive._shown:
                receive._shown = active
                self._run.outputs.append(Listening(receive._call, active))
        self._changed.clear()

    def _has_older(self, names: frozenset[str], tick: int) -> bool:
        return any(
            (name in self._unread and self._unread[name][0].tick < tick) or self._is_unknown(name)
            for name in names
        )


class Receive(Operation):
    _reports_failure = False

    def __init__(
        self, run: Run, line: str, mailbox: Mailbox, signal: Signal[Any], timeout: float | None
    ) -> None:
        super().__init__(run, line)
        self._mailbox = mailbox
        self._signal = signal
        self._signals = frozenset([signal.name])
        self._watchers = 0
        self._shown = True  # as most are awaited at once, the history assumes so
        self._expired_at = 0
        run.outputs.append(ReceiveStarted(self._call, line, signal.name, timeout))
        mailbox.listen(self, False)

    def _label(self) -> str:
        return f"the wait for {self._signal}"

    def _serves(self, handlers: Container[Task[Any]]) -> bool:
        """Whether one of these waits for it, or has started what does."""
        for waiter in self._and_waiters():
            task: Task[Any] | None = waiter
            while task is not None and task not in handlers and task._origin is not task:
                task = task._origin
            if task in handlers:
                return True
        return False

    def _watch(self, change: int) -> None:
        if not self._at:
            self._watchers += change
            self._mailbox.listen(self, self._watchers > 0)

    def _on_input(self, event: SettlingInput) -> None:
        self._expired_at = self._run.next_tick()
        self._mailbox.decide_at(self, self._expired_at)

    def _decide(self) -> None:
        self._settle(error=self._blamed(TimedOut(f"{self!r} timed out")), at=self._expired_at)

    def _take(self) -> None:
        tick = self._mailbox.tick_of(self._signal.name)
        signal = self._signal
        for value, mark in self._mailbox.take(signal, signal.shape, self._call, self._line):
            if self._origin is not None:
                self._origin._lineage.taken += mark
            self._run.pending.pop(self._call, None)
            self._settle(value, at=tick)

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        self._mailbox.listen(self, False)
        self._mailbox.withdraw(self)
        super()._settle(value, error, at)
