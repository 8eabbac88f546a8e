"""All that an entity keeps, and what each item of mail or turn does to that.

Nothing here looks at the user's code or a clock, so replay comes to the same state.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from durable_actors.model import errors
from durable_actors.model.actor_requests import FailedPage
from durable_actors.model.actors.changes import Address, Changes, actor_label
from durable_actors.model.failures.failure import Failure
from durable_actors.temporal import limits, mail
from durable_actors.temporal.contents import Contents, PackedFields, Timed
from durable_actors.temporal.entities import outcomes
from durable_actors.temporal.entities.outcomes import Kept, Outcomes
from durable_actors.temporal.entities.turns import Turn
from durable_actors.temporal.hosting.post import Outgoing
from durable_actors.temporal.mail import Item, Message, MethodOutcome, Publication

#: Beyond this, the oldest items of its longest stream go.
STREAM_BYTES = 1024 * 1024
#: Beyond this, it takes no message until some failed ones have been dealt with.
FAILED_BYTES = 4 * 1024 * 1024
#: Each probe is a signal, and a run can take only so many.
_MOST_PROBES = 1_000
_ITEM_BYTES = 5


class KeptFailure(msgspec.Struct, omit_defaults=True):
    message: Message
    outcome: MethodOutcome
    wall: float
    #: It was never taken: its receiver has refused it, or there was no room for its key.
    is_untaken: bool = False
    has_undos_left: bool = False


class Running(msgspec.Struct):
    message: Message
    instance_id: str
    #: The state that it began with.
    state: PackedFields
    probes: int = 0


class KeptStream(msgspec.Struct):
    #: The offset of the first value.
    first: int = 0
    values: list[bytes] = []
    size: int = 0


class Stored(msgspec.Struct, omit_defaults=True):
    """It goes from each run to the next. Add fields only with a default."""

    contents: Contents = msgspec.field(default_factory=Contents)
    streams: dict[str, KeptStream] = {}
    #: By their ids, in order. The read-only calls of runs wait for nothing else.
    inbox: dict[str, Message] = {}
    reads: dict[str, Message] = {}
    #: A heap.
    delayed: list[Timed] = []
    failed: dict[int, KeptFailure] = {}
    #: The last number that a delayed or failed message was given.
    serial: int = 0
    running: Running | None = None
    #: Why its last turn could not be taken.
    reason: str = ""
    keys: dict[str, Kept] = {}
    answers: dict[str, Kept] = {}
    #: When each recent batch came.
    batches: dict[str, float] = {}
    outbox: list[Outgoing] = []
    active_at: float = 0.0


class CarriedActor:
    def __init__(
        self,
        address: Address,
        stored: Stored,
        send: Callable[[Outgoing], None],
        warn: Callable[[str], None],
    ) -> None:
        self.address, self.stored, self._send, self._warn = address, stored, send, warn
        self.outcomes = Outcomes(stored.keys, stored.answers)
        self._failed_bytes = sum(map(mail.size_of, stored.failed.values()))
        #: The recorded time.
        self.now = stored.active_at

    def __str__(self) -> str:
        return actor_label(self.address)

    @property
    def has_messages(self) -> bool:
        stored = self.stored
        waiting = stored.inbox or stored.reads or stored.delayed or stored.contents.alarms
        return bool(waiting or stored.failed or stored.running)

    @property
    def exists(self) -> bool:
        return self.stored.contents.state is not None or self.has_messages

    @property
    def clog(self) -> str:
        """Why it takes no message, whatever the code."""
        if self._failed_bytes <= FAILED_BYTES:
            return ""
        return f"its failed messages take over {FAILED_BYTES:,} bytes; redrive or discard them"

    def next_message(self) -> Message | None:
        stored = self.stored
        may_run = stored.running is None and not self.clog
        return next(iter((stored.reads or (stored.inbox if may_run else {})).values()), None)

    # Mail.

    def take(self, batch: mail.MailBatch) -> None:
        """What it has sent itself has no id."""
        if batch.id in self.stored.batches:
            return
        if batch.id:
            self.stored.batches[batch.id] = self.now
        for item in batch.items:
            self._take(item)

    def _take(self, item: Item) -> None:
        stored = self.stored
        match item:
            case Message():
                self._accept(item)
            case mail.MethodReport():
                self._end_method(item)
            case Publication() if stored.running is not None:
                self._publish(item, stored.running.state)
            case mail.Unheard() if not self._has_failed(item.message, item.outcome):
                self._keep(KeptFailure(item.message, item.outcome, self.now))
            case mail.Undelivered(item=Message() as message):
                self._keep(
                    KeptFailure(message, MethodOutcome(failure=item.failure), self.now, True)
                )
            case mail.Undelivered(item=mail.Answer() as answer):  # its run will look for it
                self.outcomes.put_answer(answer.message_id, Kept(self.now, answer.outcome))
            case mail.CycleProbe():
                self._pass_on(item)
            case mail.Withdrawal() if item.message_id in stored.inbox:
                refusal = MethodOutcome(failure=item.failure, is_refusal=True)
                self.conclude(stored.inbox.pop(item.message_id), refusal)
            case mail.Order():
                self._obey(item)

    def _has_failed(self, message: Message, outcome: MethodOutcome) -> bool:
        """Only a method that owes undos is kept before its caller is known to have gone."""
        kept = self.stored.failed.values() if outcome.instance_id else ()
        return any(each.message.id == message.id for each in kept)

    def _accept(self, message: Message) -> None:
        stored = self.stored
        if (key := message.key) is not None:
            if key in stored.keys:
                return
            if not self.outcomes.has_room(self.now):
                return self._refuse_key(message)
            self.outcomes.put_key(key, Kept(self.now))
        if message.delay:
            stored.serial += 1
            due = Timed(self.now + message.delay, stored.serial, replace(message, delay=0.0))
            heapq.heappush(stored.delayed, due)
        else:
            (stored.reads if message.is_readonly else stored.inbox)[message.id] = message

    def _refuse_key(self, message: Message) -> None:
        error = errors.Refused(
            f"the keys that {self} was given in the last {outcomes.KEY_AGE / 3600:g} hours take "
            f"{outcomes.KEY_BYTES:,} bytes with their outcomes, which is the limit on Temporal"
        )
        if message.is_ask:
            self.conclude(message, mail.refusal(error))
        else:
            self._keep(KeptFailure(message, mail.refusal(error), self.now, is_untaken=True))

    def _pass_on(self, probe: mail.CycleProbe) -> None:
        """The message waits for the running method, if that is its own or if it is in the inbox."""
        running = self.stored.running
        if running is None or running.probes >= _MOST_PROBES:
            return
        if probe.message_id in self.stored.inbox:
            own = probe.message_id, mail.entity_id(self.address)
            probe = replace(probe, victim=min(own, probe.victim or own))
        elif probe.message_id != running.message.id:
            return
        running.probes += 1
        self._send(Outgoing(running.instance_id, probe))

    # Time.

    def next_due(self) -> float:
        stored = self.stored
        alarms = [a for a in stored.contents.alarms.values() if a.message.id not in stored.inbox]
        return min((each.due for each in (*stored.delayed[:1], *alarms)), default=math.inf)

    def fire_timers(self) -> None:
        stored, alarms = self.stored, self.stored.contents.alarms
        due = [a for a in alarms.values() if a.due <= self.now and a.message.id not in stored.inbox]
        while stored.delayed and stored.delayed[0].due <= self.now:
            due.append(heapq.heappop(stored.delayed))
        for timed in sorted(due, key=lambda each: (each.due, each.number)):
            if (message := timed.message).address == self.address:
                stored.inbox[message.id] = message
            else:
                del alarms[message.alarm or ""]
                self._send(Outgoing(message.target, replace(message, alarm=None)))

    def expires_at(self, idle_ttl: float | None) -> float:
        if idle_ttl is None or self.has_messages or not self.exists:
            return math.inf
        return self.stored.active_at + idle_ttl

    def prune(self) -> None:
        """Forget what is kept only for a while."""
        self.outcomes.prune(self.now)
        recent = self.now - outcomes.LINGER
        self.stored.batches = {id: at for id, at in self.stored.batches.items() if at >= recent}

    # Turns.

    def begin_turn(self, message: Message, turn: Turn) -> PackedFields:
        """Take a message out, and return the state that its method has found."""
        stored, contents = self.stored, self.stored.contents
        del (stored.reads if message.is_readonly else stored.inbox)[message.id]
        if message.alarm is not None:
            contents.alarms.pop(message.alarm, None)
        state = (contents.state or {}) if turn.fitted is None else turn.fitted
        if turn.version:
            stored.active_at = self.now
            contents.version, contents.retired = turn.version, turn.retired
            contents.state = None if contents.state is None else state
        return state

    def end_turn(self, message: Message, turn: Turn, state: PackedFields) -> None:
        """That of a `def` method."""
        assert turn.outcome is not None
        if turn.changes is not None:
            self._apply(turn.changes, state, message.id)
        for each in () if turn.changes and turn.changes.is_deleted else turn.published:
            self._publish(each, state)
        for told in turn.told:
            self._send(Outgoing(told.target, told))
        self.conclude(message, turn.outcome)

    def _end_method(self, ended: mail.MethodReport) -> None:
        stored, running = self.stored, self.stored.running
        if running is None or running.instance_id != ended.instance_id:
            return
        stored.running, stored.active_at, message = None, self.now, running.message
        outcome = MethodOutcome(b"", ended.failure, ended.attempts, instance_id=ended.instance_id)
        if ended.changes is not None:
            self._apply(ended.changes, running.state, message.id)
            outcome = MethodOutcome(ended.changes.result)
        self._answer(message, outcome)
        is_unheard = ended.failure is not None and not (message.is_ask or ended.is_stopped)
        if is_unheard or ended.has_undos_left:
            self._keep(KeptFailure(message, outcome, self.now, has_undos_left=ended.has_undos_left))

    def _apply(self, changes: Changes, state: PackedFields, cause: str) -> None:
        stored = self.stored
        for name, alarm in stored.contents.alarms.items():
            if changes.is_deleted or name in (changes.alarms or ()):
                stored.inbox.pop(alarm.message.id, None)
        stored.contents.apply(changes, state, cause, self.now)
        if changes.is_deleted:
            stored.streams, stored.reason = {}, ""

    def wipe(self) -> None:
        """Delete its state, rows, alarms and streams. Its messages stay, and meet fresh state."""
        self._apply(Changes({}, is_deleted=True), {}, "")

    def _publish(self, item: Publication, state: PackedFields) -> None:
        contents, streams = self.stored.contents, self.stored.streams
        contents.state = state if contents.state is None else contents.state
        stream = streams.setdefault(item.stream, KeptStream())
        stream.values.append(item.value)
        stream.size += len(item.value) + _ITEM_BYTES
        while sum(each.size for each in streams.values()) > STREAM_BYTES:
            longest = max(streams.values(), key=lambda each: each.size)
            longest.size -= len(longest.values.pop(0)) + _ITEM_BYTES
            longest.first += 1

    def conclude(self, message: Message, outcome: MethodOutcome) -> None:
        self._answer(message, outcome)
        if outcome.failure is not None and not message.is_ask:
            self._keep(KeptFailure(message, outcome, self.now))

    def _answer(self, message: Message, outcome: MethodOutcome) -> None:
        kept, key = Kept(self.now, outcome), message.key
        if key is not None and message.is_ask and outcome.is_refusal:
            self.outcomes.free_key(key)
            self.outcomes.put_answer(outcomes.token_of(key), kept)
        elif key is not None:
            self.outcomes.put_key(key, kept)
        elif (caller := message.caller) is not None:
            answer = mail.Answer(caller.call, message.id, outcome)
            if outcome.failure is not None and not message.is_readonly:
                answer.message = message
            self._send(Outgoing(caller.instance_id, answer, caller.run_id))
        elif message.is_ask:
            self.outcomes.put_answer(message.id, kept)

    def _keep(self, failed: KeptFailure) -> None:
        failed.message = replace(failed.message, is_ask=False, caller=None)
        self.stored.serial += 1
        self.stored.failed[self.stored.serial] = failed
        self._failed_bytes += mail.size_of(failed)
        what = f"method {failed.message.call.method!r} of {self} failed"
        if failed.is_untaken:
            what = f"a message for {failed.message.target!r} was refused at {self}"
        self._warn(f"{what}, and its message is kept: {failed.outcome.failure}")

    # What an operator does.

    def _obey(self, order: mail.Order) -> None:
        try:
            if not self.exists and order.kind != "discard":
                raise mail.missing(self.address)
            if order.kind == "delete":
                self._delete()
                discarded = self._each_failed(replace(order, kind="discard"))
                if discarded.refusal and not discarded.count:
                    raise errors.Refused(discarded.refusal)
            is_about_failed = order.kind in ("redrive", "discard")
            page = self._each_failed(order) if is_about_failed else None
            outcome = MethodOutcome(msgspec.msgpack.encode(page))
        except errors.DurableError as error:
            outcome = MethodOutcome(failure=Failure(type(error).__name__, str(error), ""))
        self.outcomes.put_answer(order.id, Kept(self.now, outcome))

    def _delete(self) -> None:
        if (running := self.stored.running) is not None:
            method = running.message.call.method
            raise errors.Refused(
                f"{self} is running {method!r}; wait for that, or terminate it first"
            )
        self.wipe()

    def _each_failed(self, order: mail.Order) -> FailedPage:
        failed, page = self.stored.failed, FailedPage(0, None, self.stored.serial)
        if order.number is not None and order.number not in failed:
            raise errors.NotFound(f"{self} has no failed message with the number {order.number}")
        for number in list(failed) if order.number is None else [order.number]:
            if refusal := _objection(order, failed[number]):
                page.refusal = page.refusal or refusal
                continue
            each = failed.pop(number)
            self._failed_bytes -= mail.size_of(each)
            page.count += 1
            if order.kind == "redrive":
                self._redrive(each)
        return page

    def _redrive(self, failed: KeptFailure) -> None:
        message = replace(failed.message, alarm=None)
        if failed.is_untaken:
            return self._send(Outgoing(message.target, message))
        if message.key is not None:
            self.outcomes.put_key(message.key, Kept(self.now))
        self.stored.inbox[message.id] = message


def _objection(order: mail.Order, failed: KeptFailure) -> str:
    instance = f"instance {failed.outcome.instance_id!r}"
    if order.kind == "redrive" and failed.outcome.instance_id is not None:
        return str(limits.unsupported(f"redrive() of an async method, which {instance} ran,"))
    if order.kind == "discard" and failed.has_undos_left and order.number is None:
        return f"{instance} still owes undos; discard its message by its number"
    return ""
