"""The signals that a closed instance did not take. They come from its history, with no worker."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from temporalio.api.common.v1 import Payloads
from temporalio.client import Client
from temporalio.common import RawValue

from durable_actors.model.events import SignalReceived
from durable_actors.temporal import mail, parcels, payloads
from durable_actors.temporal.client.chains import Run
from durable_actors.temporal.payloads import Carried, InstanceView


class Told(NamedTuple):
    #: What the last run inherited and then was sent, in order. None stands for a repeated key.
    signals: list[SignalReceived | None]
    keys: set[str]

    def left(self, view: InstanceView) -> list[SignalReceived]:
        """Those that were never taken, given the view that the run stored as it closed."""
        if view.left:
            found: list[SignalReceived | None] = []
            place = 0
            for each in view.left:
                if not isinstance(each, int):
                    found.append(each)
                elif each < 0:
                    found += self.signals[place + 1 : place + 1 - each]
                else:
                    found.append(self.signals[place := each])
            return [signal for signal in found if signal is not None]
        # Version 1 only counted them. Those of one name are taken oldest first.
        counts, left = Counter(view.unread), []
        for signal in reversed(self.signals):
            if signal is not None and counts[signal.name] > 0:
                counts[signal.name] -= 1
                left.append(signal)
        return left[::-1]


async def told(client: Client, run: Run) -> Told:
    async def decoded(given: Payloads) -> list[RawValue]:
        return await client.data_converter.decode(given.payloads, [RawValue] * len(given.payloads))

    carried, contents, sent = Carried(), dict[str, bytes](), []
    async for event in client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history_events():
        if event.HasField("workflow_execution_started_event_attributes"):
            for raw in (await decoded(event.workflow_execution_started_event_attributes.input))[1:]:
                carried = payloads.read(raw, Carried)
        elif event.HasField("workflow_execution_signaled_event_attributes"):
            signal = event.workflow_execution_signaled_event_attributes
            if signal.signal_name not in (payloads.ARGUMENTS, mail.SIGNAL):
                sent.append((signal.signal_name, await decoded(signal.input)))
        elif len(contents) < len(parcels.listed(carried)):
            for raw in await decoded(event.marker_recorded_event_attributes.details["result"]):
                if parcel_id := parcels.id_of(raw):
                    contents[parcel_id] = raw.payload.data
    for parcel in parcels.listed(carried):
        if parcel.id not in contents:  # the run has not collected it
            contents[parcel.id] = (await parcels.fetch(client, parcel)).payload.data
    if carried.parcels:
        parcels.refill(carried, contents)
    found = Told([*carried.signals], carried.keys.signals)
    for name, args in sent:
        found.signals.extend(payloads.new_signals(name, args, found.keys))
    return found
