"""What a request may do, and which fields a codec encodes, follow from their declarations."""

import typing

import msgspec
import pytest

from durable_actors.model import requests
from durable_actors.model.events import Entry
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.payloads.fields import EngineBytes, Payload, Secrecy, UserText, secrecy_of
from durable_actors.runtime.tables import messages, rows
from durable_actors.runtime.tables.actors.claims import ActorClaim
from durable_actors.runtime.tables.actors.inboxes import FailedMessage
from durable_actors.runtime.tables.actors.records import ActorRow


def kinds(base):
    return [k for kind in base.__subclasses__() for k in kinds(kind) or [kind]]


def granted(role):
    return {kind.__name__ for kind in kinds(requests.Request) if role in kind.traits.roles}


def test_a_request_that_declares_nothing_is_for_operators_alone():
    assert requests.Addressed.traits == requests.Traits(roles=(), is_read=False, is_offline=False)


def test_each_role_has_just_these_requests():
    reads = {kind.__name__ for kind in kinds(requests.Request) if kind.traits.is_read}
    assert granted("reader") == reads
    assert granted("caller") & reads == {
        *("Lookup", "Describe", "ListInstances", "ListRuns", "AskQuery", "AwaitUpdate"),
        *("AwaitOutcome", "PeekOutcome", "ReadResults", "ReadStream"),
        *("BrowseHistory", "ReadHistory", "ReadEntries"),
        *("AwaitAnswer", "ReadActor", "ReadActorStream"),
    }
    assert granted("caller") - reads == {
        *("Start", "Send", "SendMany", "AskUpdate", "Cancel", "Terminate", "Purge"),
        *("Pause", "Resume", "Redrive", "RetryNow", "AskActor", "TellActors"),
    }


class Reversing(Codec):
    name, threshold = "reversing", 4

    def encode(self, data):
        return data[::-1]

    def put(self, data):
        return "somewhere"


class Novel(msgspec.Struct):
    anything: bytes
    nested: dict[str, list[bytes]] | None
    text: UserText
    large: Payload
    name: str
    value: EngineBytes


def test_a_field_is_encoded_by_its_type_and_not_by_its_name():
    row = Novel(b"secret", {"key": [b"secret"]}, "secret", b"secret", "public", b"public")
    stored = msgspec.msgpack.encode(encoding.encoded(Reversing(), row))
    assert (stored.count(b"secret"), stored.count(b"public")) == (0, 2)
    offloaded = encoding.offloaded(Reversing(), row)
    assert (encoding.references(offloaded.large), offloaded.anything) == ({"somewhere"}, b"secret")


#: Text that is stored in the clear under any codec: the names and lines of code, ids and keys,
#: tags, headers, settings, and the keys of dicts. A new field belongs here only if no user's value
#: can get into it. Otherwise, make it a `UserText`.
CLEAR = {
    "ActivityScheduled": "line name headers home",
    "ActorClaim": "actors parked",
    "ActorMessage": "method key headers alarm target",
    "ActorRecord": "lengths retired",
    "ActorSnapshot": "actor id lengths",
    "ActorsCalled": "line name",
    "CallActors": "headers",
    "CancelCall": "line",
    "Changes": "tables alarms",
    "ChildScheduled": "line name id headers run_id",
    "Closed": "name",
    "Created": "workflow run_id headers",
    "Deliver": "target",
    "Delivered": "key",
    "FailedMessage": "instance_id",
    "Failure": "type bases homes",
    "Firing": "instance_id",
    "Matched": "stored",
    "Member": "bases homes",
    "MethodCall": "actor id method",
    "MethodEnded": "id",
    "MethodRef": "actor id",
    "Options": "id queue",
    "Origin": "workflow",
    "PatchMarked": "name line",
    "PendingActivity": "run_id",
    "Policy": "never never_homes",
    "Recalled": "key",
    "ReceiveStarted": "line name",
    "Record": "id workflow run_id parent_id unread set_aside tags",
    "Rejoin": "parent_id",
    "Schedule": "id workflow",
    "SignalQueued": "name",
    "SignalRead": "name headers",
    "SignalReceived": "name headers",
    "SignalReturned": "name",
    "SignalSent": "line name target headers",
    "SignalSetAside": "line name",
    "SignalTaken": "line name",
    "SignalWanted": "name line",
    "StartChild": "parent_id run_id",
    "StartTold": "headers",
    "StopChild": "id",
    "TimerStarted": "line",
    "Timetable": "cron zone",
    "UpdateAccepted": "key name headers",
    "UpdateCompleted": "key name line",
    "ValueRecorded": "line",
    "WaitEnded": "line",
    "WaitStarted": "line",
    "WorkflowTold": "line name id",
}


def clear_texts(annotation, seen):
    for part in typing.get_args(annotation):
        yield from clear_texts(part, seen)
    if isinstance(annotation, msgspec.StructMeta) and annotation not in seen:
        seen.add(annotation)
        for name, hint in typing.get_type_hints(annotation).items():
            if name in annotation.__struct_fields__:
                if secrecy_of(annotation)[name] is Secrecy.CLEAR and holds_text(hint):
                    yield f"{annotation.__name__}.{name}"
                yield from clear_texts(hint, seen)


def holds_text(hint):
    return hint is str or any(map(holds_text, typing.get_args(hint)))


@pytest.mark.parametrize(
    "row",
    [
        *(Entry, messages.Message, requests.HandlerResult),
        *(rows.Record, rows.Origin, rows.PendingActivity, rows.Schedule),
        *(ActorRow, FailedMessage, ActorClaim),
    ],
)
def test_no_text_is_stored_in_the_clear_but_what_is_listed(row):
    listed = {f"{kind}.{name}" for kind, names in CLEAR.items() for name in names.split()}
    found = list(clear_texts(row, set()))
    assert found
    assert [each for each in found if each not in listed] == []
