"""Hands a run what it inherits, when that does not fit in its input.

Unread signals, keys and streams can outgrow the 2 MiB of an input. They are then cut into
*parcels*. A parcel is the input of a workflow that no worker runs: while that is open, no retention
deletes it. The run copies its parcels into its own history, and only then ends their workflows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from datetime import timedelta

import msgspec
from msgspec.structs import replace
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue, WorkflowIDConflictPolicy
from temporalio.service import RPCError

from durable_actors.temporal import payloads
from durable_actors.temporal.payloads import Carried, Keys, Parcel

#: The type, the task queue and the start of the id of a parcel's workflow.
_PARCEL = "durable_actors.parcel"
#: Two fit in one workflow task.
_PARCEL_BYTES = 1_700_000
#: One that nobody collects, as when its instance was terminated first, ends after this long.
_KEPT_FOR = timedelta(days=365)
#: The metadata that has the id of the parcel whose bytes a payload holds.
_ID = "durable-actors-parcel"


def fits(arguments: RawValue, carried: Carried) -> bool:
    return payloads.size(arguments, payloads.write(carried)) <= payloads.MAX_PAYLOAD_BYTES


def emptied(carried: Carried) -> Carried:
    """What stays in the input: all that has a small bound."""
    view = replace(carried.view, memo={}, progress=None, notes=[])
    return replace(carried, view=view, keys=Keys(), signals=[], streams={})


def refill(carried: Carried, contents: dict[str, bytes]) -> None:
    """Undo `emptied`, given the bytes of each parcel by its id."""
    bundles = [
        msgspec.msgpack.decode(b"".join(contents[each.id] for each in bundle), type=Carried)
        for bundle in carried.parcels
    ]
    view, first = carried.view, bundles[0]
    view.memo, view.progress, view.notes = first.view.memo, first.view.progress, first.view.notes
    carried.streams.update(first.streams)
    carried.keys.updates.update(first.keys.updates)
    carried.keys.signals.update(*(bundle.keys.signals for bundle in bundles))
    carried.signals[:0] = [signal for bundle in bundles for signal in bundle.signals]
    carried.parcels = []


def listed(carried: Carried) -> list[Parcel]:
    return [parcel for bundle in carried.parcels for parcel in bundle]


def id_of(raw: RawValue) -> str:
    """The id of the parcel that was fetched as `raw`, or nothing if that is something else."""
    return raw.payload.metadata.get(_ID, b"").decode()


async def store(client: Client, name: str, bundle: bytes) -> list[Parcel]:
    """It is safe to repeat: the parcels of an earlier try with this name are ended."""
    stored = []
    for number, start in enumerate(range(0, len(bundle), _PARCEL_BYTES)):
        parcel_id = f"{_PARCEL}.{name}.{number}"
        metadata = {"encoding": b"binary/plain", _ID: parcel_id.encode()}
        data = bundle[start : start + _PARCEL_BYTES]
        handle = await client.start_workflow(
            _PARCEL,
            RawValue(Payload(metadata=metadata, data=data)),
            id=parcel_id,
            task_queue=_PARCEL,
            execution_timeout=_KEPT_FOR,
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        )
        stored.append(Parcel(parcel_id, handle.first_execution_run_id or "", len(data)))
    return stored


async def fetch(client: Client, parcel: Parcel) -> RawValue:
    handle = client.get_workflow_handle(parcel.id, run_id=parcel.run_id)
    first = await anext(handle.fetch_history_events(page_size=1))
    given = first.workflow_execution_started_event_attributes.input.payloads
    raw: RawValue = (await client.data_converter.decode(given, [RawValue]))[0]
    return raw


async def release(client: Client, parcels: Iterable[Parcel]) -> None:
    for parcel in parcels:
        with contextlib.suppress(RPCError):  # it has ended already, or will by itself
            await client.get_workflow_handle(parcel.id, run_id=parcel.run_id).terminate(
                reason="released"
            )
