"""How a run leaves parcels for its successor, and collects its own, through local activities.

Temporal's history keeps the result of a local activity and not its argument. So leaving parcels
costs a run nothing, and collecting them is what makes them its own.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace
from temporalio import activity, exceptions, workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model.events import SignalReceived
from durable_actors.temporal import parcels, payloads
from durable_actors.temporal.hosting.budget import Budget
from durable_actors.temporal.payloads import Carried, Keys, Parcel
from durable_actors.workflow.machine import Drift

_RETRY = RetryPolicy(timedelta(seconds=0.1), 2, timedelta(seconds=10))


@activity.defn(name="durable_actors.store_parcels")
async def _store(name: str, bundle: RawValue) -> RawValue:
    return payloads.write(await parcels.store(activity.client(), name, bundle.payload.data))


@activity.defn(name="durable_actors.fetch_parcel")
async def _fetch(given: RawValue) -> RawValue:
    parcel = payloads.read(given, Parcel)
    try:
        return await parcels.fetch(activity.client(), parcel)
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        gone = f"the workflow {parcel.id!r}, which held a part of it, has been deleted"
        raise exceptions.ApplicationError(gone, non_retryable=True) from None


@activity.defn(name="durable_actors.release_parcels")
async def _release(given: RawValue) -> RawValue:
    await parcels.release(activity.client(), payloads.read(given, list[Parcel]))
    return payloads.write(None)


ACTIVITIES: list[Callable[..., Any]] = [_store, _fetch, _release]


async def _call(function: Callable[..., Any], *args: object) -> RawValue:
    try:
        result: RawValue = await workflow.execute_local_activity(
            function, args=args, start_to_close_timeout=timedelta(minutes=5), retry_policy=_RETRY
        )
    except exceptions.FailureError as error:
        # An error of the SDK's own would fail the workflow, and not only its task.
        raise Drift(f"what a run inherits cannot be passed on: {error.cause or error}") from None
    return result


async def collect(carried: Carried, budget: Budget) -> None:
    """Put back in `carried` what was left for this run in parcels."""
    parcels.refill(carried, await fetch_all(parcels.listed(carried), budget))


async def fetch_all(listed: list[Parcel], budget: Budget) -> dict[str, bytes]:
    """Copy parcels into the run's history, end their workflows, and return their bytes by id."""
    contents = {}
    for number, parcel in enumerate(listed, 1):
        contents[parcel.id] = (await _call(_fetch, payloads.write(parcel))).payload.data
        # Only a task that has ended has stored its markers, so the last one ends here too.
        if number % 2 == 0 or number == len(listed):
            await budget.next_task()
    await _call(_release, payloads.write(listed))
    return contents


async def leave(bundle: RawValue, number: int) -> list[Parcel]:
    """Cut a bundle into parcels. `number` counts those that the run has left before."""
    name = f"{workflow.info().run_id}.{number}"
    return payloads.read(await _call(_store, name, bundle), list[Parcel])


class Bequest:
    """What a run leaves to the next. Signals go on arriving while parcels are being stored."""

    def __init__(self, arguments: RawValue, carried: Carried) -> None:
        self.arguments, self.carried = arguments, carried
        #: The keys of all the run's signals, and how many signals and which keys are in parcels.
        self._keys = carried.keys.signals
        self._stored, self._stored_keys = 0, set[str]()

    def update(self, unread: list[SignalReceived]) -> None:
        keys = Keys(self._keys - self._stored_keys, self.carried.keys.updates)
        self.carried = replace(self.carried, signals=unread[self._stored :], keys=keys)

    def fits(self) -> bool:
        return parcels.fits(self.arguments, self.carried)

    def size(self) -> int:
        """What the next run's history will take to hold it all."""
        own = payloads.size(self.arguments) + len(msgspec.msgpack.encode(self.carried))
        return own + sum(parcel.size for parcel in parcels.listed(self.carried))

    async def store(self, budget: Budget) -> None:
        """Move all that it has now to parcels."""
        carried = self.carried
        bundle = await leave(payloads.pack(carried), len(carried.parcels))
        self._stored += len(carried.signals)
        self._stored_keys |= carried.keys.signals
        self.carried = replace(parcels.emptied(carried), parcels=[*carried.parcels, bundle])
        # A task that closes its run fails if an input has come, and would forget these parcels.
        await budget.next_task()

    async def withdraw(self) -> None:
        """There will be no next run after all."""
        if listed := parcels.listed(self.carried):
            await _call(_release, payloads.write(listed))
