"""What travels through Temporal: our values and failures, and the records beside them.

A value is sent as JSON, which Temporal's tools can show, if that gives back the very same bytes.
Otherwise it stays msgpack. A small value that holds objects of classes is sent as both.

JSON makes the packed values inside a record a third larger, so only a small record is JSON.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import chain, count
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from durable_actors.model import ids
from durable_actors.model.events import SignalReceived
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Wait
from durable_actors.model.labels import Tag
from durable_actors.model.options import Options
from durable_actors.model.requests import HandlerResult, Rejection
from durable_actors.model.values import ANY

T = TypeVar("T")

#: Temporal refuses more than 2 MiB in one place. This leaves room for the payloads' metadata.
MAX_PAYLOAD_BYTES = 2 * 1024 * 1024 - 1024
#: Our values travel with a record beside them.
MAX_VALUE_BYTES = 2_000_000
#: The key of our entry in Temporal's memo, and the names of our own queries.
MEMO = "durable_actors"
VIEW, STREAM, KEYS = "durable_actors.view", "durable_actors.stream", "durable_actors.keys"
#: The signal that brings the large arguments of an update, which then has only their digest. The
#: task that accepts or rejects an update repeats it, so a few large ones would overflow that task.
ARGUMENTS = "durable_actors.arguments"
MAX_UPDATE_BYTES = 48 * 1024
#: The type of the error that ends an update without a result. Its detail is a `Declined`.
DECLINED = "Declined"

_JSON, _MSGPACK = b"json/plain", b"binary/msgpack"
#: The SDK itself decodes the details of heartbeats and errors, and gives these as `bytes`.
_BYTES = b"binary/plain"
#: The metadata that has the value itself, where its JSON is only for show.
_EXACT = "durable-actors-value"
#: The metadata that marks a list of values, as `send_many` sends.
_MANY = "durable-actors-many"
_SHOWN_BYTES = 16 * 1024
#: No packed value begins with this byte.
DIGEST = b"\xc1"


class InstanceView(msgspec.Struct, omit_defaults=True):
    """What is shown of an instance. The memo has it as of the last change of tags or memo."""

    run: int = 1
    version: int = 0
    created: float | None = None
    tags: dict[str, Tag] = {}
    memo: dict[str, bytes] = {}
    progress: bytes | None = None
    notes: list[str] = []
    waits: list[Wait] = []
    unread: dict[str, int] = {}
    set_aside: dict[str, int] = {}
    calls_done: int = 0
    #: Once it has closed: which undos did not succeed, and the signals that were never taken. Each
    #: of those is its place among the run's signals, or itself if the run sent it. A negative
    #: number stands for that many more places, which follow the one before it.
    reason: str = ""
    left: list[int | SignalReceived] = []


class Keys(msgspec.Struct, omit_defaults=True):
    signals: set[str] = set()
    updates: dict[str, HandlerResult] = {}


class Parcel(msgspec.Struct):
    """The workflow that holds a part of what a run inherits."""

    id: str
    run_id: str
    size: int


class Carried(msgspec.Struct, omit_defaults=True):
    """A run's second argument: all that it inherits from its starter or from the run before."""

    view: InstanceView = msgspec.field(default_factory=InstanceView)
    keys: Keys = msgspec.field(default_factory=Keys)
    #: None stands for the options of the workflow's definition.
    options: Options | None = None
    delay: float = 0.0
    attempt: int = 1
    deadline: float | None = None
    signals: list[SignalReceived] = []
    streams: dict[str, list[bytes]] = {}
    #: In a first run, the module and digest of the function that the client called.
    home: str = ""
    #: What did not fit here. Each list holds one more `Carried`, and the earliest comes first.
    parcels: list[list[Parcel]] = []
    #: For the run of an async method: its `HeldActor`, packed.
    actor: bytes = b""
    #: It descends from such a run, so an actor may be waiting for it.
    is_under_method: bool = False


class ActivityDetails(msgspec.Struct, omit_defaults=True):
    """An activity's second argument."""

    run_id: str
    call: int
    options: Options
    #: The module and digest of the function that the workflow called, if that is known.
    home: str = ""
    is_named: bool = False
    #: What its key follows from. With no `occurrence`, as under format 1's rules, that is `call`.
    occurrence: int = 0
    digest: bytes = b""


class Pulse(msgspec.Struct, omit_defaults=True):
    """The detail of a heartbeat, which Temporal hands to the next delivery."""

    attempt: int = 1
    checkpoint: bytes | None = None
    failure: Failure | None = None
    validated: bytes | None = None
    #: Since when the attempt has waited for a worker with the right code.
    unfit_since: float = 0.0


class Declined(msgspec.Struct):
    #: With neither, the run could not answer just then, and should be asked again.
    answer: HandlerResult | None = None
    rejected: Rejection | None = None
    #: The answer to a query did not fit its task. Asked with this as its second argument, it will.
    ticket: str = ""
    #: Which call of an update was rejected only after Temporal had accepted it.
    caller: str = ""


class _Fault(msgspec.Struct):
    failure: Failure
    attempts: int


def wrap(packed: bytes) -> RawValue:
    with contextlib.suppress(msgspec.MsgspecError, TypeError, ValueError, RecursionError):
        text = msgspec.json.encode(plain := ANY.unpack(packed))
        if len(text) <= _most_text(packed) and _repack(text) == packed:
            return RawValue(Payload(metadata={"encoding": _JSON}, data=text))
        if len(packed) <= _SHOWN_BYTES and _repack(text) == msgspec.msgpack.encode(plain):
            return RawValue(Payload(metadata={"encoding": _JSON, _EXACT: packed}, data=text))
    return RawValue(Payload(metadata={"encoding": _MSGPACK}, data=packed))


def _most_text(packed: bytes) -> int:
    is_small = len(packed) <= _SHOWN_BYTES
    return MAX_VALUE_BYTES if is_small else min(len(packed) * 5 // 4, MAX_VALUE_BYTES)


def most_bytes(packed: bytes) -> int:
    """The most that `wrap` makes of a value. A large one is not converted to find that out."""
    return size(wrap(packed)) if len(packed) <= _SHOWN_BYTES else _most_text(packed)


def unwrap(raw: RawValue) -> bytes:
    payload = raw.payload
    encoding = payload.metadata.get("encoding")
    if encoding == _MSGPACK:
        return payload.data
    if _EXACT in payload.metadata:
        return payload.metadata[_EXACT]
    if encoding == _JSON:
        with contextlib.suppress(msgspec.MsgspecError, OverflowError):
            return _repack(payload.data)
    return msgspec.msgpack.encode(payload.data or None)


def digest(value: bytes) -> bytes:
    return DIGEST + blake2b(value, digest_size=16).digest()


def _repack(text: bytes) -> bytes:
    return msgspec.msgpack.encode(msgspec.json.decode(text))


def write(record: object) -> RawValue:
    if len(packed := msgspec.msgpack.encode(record)) > _SHOWN_BYTES:
        return RawValue(Payload(metadata={"encoding": _BYTES}, data=packed))
    return RawValue(Payload(metadata={"encoding": _JSON}, data=msgspec.json.encode(record)))


def read(raw: RawValue, kind: type[T]) -> T:
    if raw.payload.metadata.get("encoding") == _BYTES:
        return unpack(raw, kind)
    return msgspec.json.decode(raw.payload.data, type=kind)


def size(*given: RawValue) -> int:
    return sum(raw.payload.ByteSize() for raw in given)


def heartbeat(pulse: Pulse) -> RawValue:
    """The pulse, without what does not fit beside its checkpoint.

    The server would refuse a larger one, and deliver the task again without end.
    """
    brief = pulse.failure and Failure(pulse.failure.type, pulse.failure.message, "")
    for kept in (pulse, replace(pulse, failure=brief)):
        if size(raw := write(kept)) <= MAX_PAYLOAD_BYTES:
            return raw
    return write(replace(pulse, failure=brief, validated=None))


def pack(record: object) -> RawValue:
    """For a record that nobody is to look at."""
    return RawValue(Payload(metadata={"encoding": _MSGPACK}, data=msgspec.msgpack.encode(record)))


def unpack(raw: RawValue, kind: type[T]) -> T:
    return msgspec.msgpack.decode(raw.payload.data, type=kind)


def key_text(raw: RawValue) -> str:
    """A signal's key as it is kept."""
    return raw.payload.data.decode(errors="replace")


def update_ids(key: str) -> Iterator[str]:
    """The ids that the update with this key tries, in order.

    Temporal answers an accepted id with its first outcome for the rest of the run. If that is a
    rejection, the key is still free, so the next call takes the next id. No key has a tab.
    """
    return chain([key], (f"{key}\t{number}" for number in count(1)))


def update_key(update_id: str) -> str:
    return update_id.partition("\t")[0]


def wrap_many(values: list[bytes]) -> RawValue:
    """The argument of one of Temporal's signals that stands for a signal of ours for each value."""
    metadata = {"encoding": _MSGPACK, _MANY: b""}
    return RawValue(Payload(metadata=metadata, data=msgspec.msgpack.encode(values)))


def unwrap_many(raw: RawValue) -> list[bytes]:
    return unpack(raw, list[bytes]) if _MANY in raw.payload.metadata else [unwrap(raw)]


def new_signals(name: str, args: Sequence[RawValue], keys: set[str]) -> list[SignalReceived | None]:
    """The signals that were sent with `args`, or None for each if their key is in `keys`."""
    values = unwrap_many(args[0]) if args else [ANY.pack(None)]
    if (key := key_text(args[1]) if len(args) > 1 else None) is not None:
        if key in keys:
            return [None] * len(values)
        keys.add(key)
    return [SignalReceived(name, value, key=ids.of_key(key)) for value in values]


def detail(plain: object, kind: type[T]) -> T:
    """A record that the SDK has already decoded."""
    if isinstance(plain, bytes):
        return msgspec.msgpack.decode(plain, type=kind)
    return msgspec.json.decode(msgspec.json.encode(plain), type=kind)


def declined(answer: RawValue) -> Declined | None:
    """Why a query has no answer, or None if this is its answer."""
    try:
        return read(answer, dict[str, Declined])[DECLINED]
    except (msgspec.MsgspecError, KeyError):
        return None


def error_of(failure: Failure, attempts: int) -> ApplicationError:
    fault = write(_Fault(failure, attempts))
    return ApplicationError(failure.message, fault, type=failure.type, non_retryable=True)


def failure_of(error: BaseException) -> tuple[Failure, int]:
    """The failure in one of Temporal's errors, and after how many attempts it came."""
    if isinstance(error, ApplicationError) and error.details:
        with contextlib.suppress(msgspec.MsgspecError, TypeError):
            fault = detail(error.details[0], _Fault)
            return fault.failure, fault.attempts
    return Failure.of(error), 1
