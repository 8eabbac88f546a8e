"""What clients, runs and actors send each other, and what they ask of an actor.

An actor is an *entity workflow*: one that has the actor's name as its id, and continues as new for
as long as it keeps anything. All that is sent to one, or that one sends, is an item in a
`MailBatch`, which travels as one signal.
"""

from __future__ import annotations

from typing import Literal

import msgspec

from durable_actors.model import errors
from durable_actors.model.actors.changes import Address, Changes, MethodCall, actor_label
from durable_actors.model.failures.failure import Failure
from durable_actors.model.requests import Rejection
from durable_actors.temporal.payloads import Parcel

#: The type of an entity workflow, and the start of its id.
ENTITY = "durable_actors.actor"
#: The name of the signal, and those of an entity's queries.
SIGNAL = "durable_actors.mail"
PROGRESS, READ, DESCRIBE, MESSAGES, ROWS, STREAM = (
    f"durable_actors.{name}" for name in ("progress", "read", "info", "messages", "rows", "stream")
)
#: The activities that do what a workflow cannot; see `couriers.py`.
COURIERS = [f"durable_actors.{name}" for name in ("open", "start", "reserve", "watch", "trace")]
OPEN, START, RESERVE, WATCH, TRACE = COURIERS
#: The limit on the arguments of a method, and on its result. Beside an actor's contents, they must
#: fit in the input of an async method's run.
MAX_MESSAGE_BYTES = 500_000
#: About what an item takes besides its values.
ITEM_BYTES = 200


class _Record(msgspec.Struct, omit_defaults=True):
    pass


class _Item(_Record, tag=True):
    pass


class Asker(_Record):
    """The call of a run that waits for a message's outcome."""

    instance_id: str
    run_id: str
    call: int


class Message(_Item):
    """With no `call.actor`, it starts the workflow `call.method` as the instance `call.id`."""

    call: MethodCall
    #: No other message has it.
    id: str
    is_ask: bool = False
    key: str | None = None
    caller: Asker | None = None
    delay: float = 0.0
    #: The module and digest of the method that a client called, if that is known.
    home: str = ""
    is_readonly: bool = False
    is_undo: bool = False
    #: The name of the alarm that it is.
    alarm: str | None = None
    #: That of the workflow which it starts.
    version: int = 0

    @property
    def address(self) -> Address:
        return self.call.actor, self.call.id

    @property
    def target(self) -> str:
        return entity_id(self.address) if self.call.actor else self.call.id


class MethodOutcome(_Record):
    value: bytes = b""
    failure: Failure | None = None
    attempts: int = 1
    #: The method has not run, and `failure.type` names one of our errors.
    is_refusal: bool = False
    #: The instance that ran it, if it is async.
    instance_id: str | None = None


class Answer(_Item):
    """To a run."""

    call: int
    message_id: str
    outcome: MethodOutcome
    #: One that has failed, for its actor to keep if the run has closed. It is not sent.
    message: Message | None = None


class Unheard(_Item):
    """An ask has failed, and its run has ended, so its actor is to keep it."""

    message: Message
    outcome: MethodOutcome


class Undelivered(_Item):
    """From an entity to itself: what it sent was refused."""

    item: Message | Answer
    failure: Failure


class MethodReport(_Item):
    instance_id: str
    changes: Changes | None = None
    failure: Failure | None = None
    attempts: int = 1
    #: An operator has ended it, and so knows of it.
    is_stopped: bool = False
    has_undos_left: bool = False


class Publication(_Item):
    """What an async method has published."""

    stream: str
    value: bytes


class CycleProbe(_Item):
    """It follows waits from run to run. One that comes back to its first run has found a cycle."""

    #: The id and the name of each run that it has passed.
    path: list[tuple[str, str]]
    #: The ask that the last of them awaits, unless that awaits a child.
    message_id: str = ""
    #: Of the messages on its way that wait in an inbox, the least id, and that of its entity. So
    #: all probes of one cycle agree on which call is to fail.
    victim: tuple[str, str] | None = None


class Withdrawal(_Item):
    """Refuse this message, unless its turn has come."""

    message_id: str
    failure: Failure


class Order(_Item):
    """From an operator. Its outcome is kept under its `id`, as that of an ask is."""

    id: str
    kind: Literal["redrive", "discard", "resume", "delete"]
    number: int | None = None


Item = (
    Message
    | Answer
    | Unheard
    | Undelivered
    | MethodReport
    | Publication
    | CycleProbe
    | Withdrawal
    | Order
)


class MailBatch(_Record):
    #: Temporal drops a repeated signal only within one run, so an entity does that by this id.
    id: str
    items: list[Item]


class EntityInput(_Record):
    """The input of an entity's run. The first has only the address."""

    actor: str
    id: str
    parcels: list[list[Parcel]] = []
    #: What it inherits, after all that is in the parcels.
    rest: bytes = b""


class MessageProgress(_Record):
    """How far a message has come. With nothing, the actor does not know of it."""

    outcome: MethodOutcome | None = None
    is_pending: bool = False
    #: Why the actor is blocked, and the instance that holds it.
    reason: str = ""
    running: str | None = None


class QueryReply(_Record):
    """The answer to a query. With nothing, the entity is to be asked again."""

    value: bytes = b""
    rejected: Rejection | None = None
    #: The answer did not fit its workflow task. Asked with this, it will.
    ticket: str = ""


def entity_id(address: Address) -> str:
    name = address[0].replace("%", "%25").replace("/", "%2F")
    return f"{ENTITY}/{name}/{address[1]}"


def courier_queue(task_queue: str) -> str:
    return f"durable_actors.couriers/{task_queue}"


def size_of(record: object) -> int:
    return len(msgspec.msgpack.encode(record))


def refusal(error: errors.DurableError) -> MethodOutcome:
    return MethodOutcome(failure=Failure.of(error), is_refusal=True)


def check_value(data: bytes, what: str) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise errors.BadValue(
            f"{what} takes {len(data):,} bytes, and on Temporal a message, result or stream item "
            f"has at most {MAX_MESSAGE_BYTES:,}; keep the data elsewhere and pass a reference"
        )


def missing(address: Address) -> errors.NotFound:
    return errors.NotFound(
        f"there is no {actor_label(address)}; one exists once a message changes it"
    )


def full(address: Address, excess: str = "") -> errors.Refused:
    """Without an `excess` of history, it has had too many signals."""
    problem = excess or "more signals than Temporal allows, by default 10,000"
    return errors.Refused(
        f"the message would take the run of {actor_label(address)} to {problem}; send again "
        "once a worker has taken some of those that wait"
    )


def terminated(instance_id: str, reason: str) -> MethodReport:
    error = errors.WorkflowTerminated(f"the method was terminated{reason and ': '}{reason}")
    return MethodReport(instance_id, failure=Failure.of(error), is_stopped=True)
