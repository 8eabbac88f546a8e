"""The classes that Temporal runs: one for each workflow name, in all its versions."""

from __future__ import annotations

from collections.abc import Sequence

from temporalio import workflow
from temporalio.common import RawValue

from durable_actors.temporal import payloads
from durable_actors.temporal.hosting.host import Host, HostServices


class _Hosted:
    """Handlers are declared, not set by `run`, because the first messages come before it."""

    services: HostServices

    @workflow.init
    def __init__(self, arguments: RawValue, carried: RawValue) -> None:
        inherited = payloads.read(carried, payloads.Carried)
        self.host = Host(self.services, payloads.unwrap(arguments), inherited)

    @workflow.signal(dynamic=True)
    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        self.host.on_signal(name, args)

    @workflow.query(dynamic=True)
    def on_query(self, name: str, args: Sequence[RawValue]) -> RawValue:
        return self.host.on_query(name, args)

    @workflow.update(dynamic=True)
    async def on_update(self, name: str, args: Sequence[RawValue]) -> RawValue:
        return await self.host.updates.handle(name, args)

    @on_update.validator
    def validate(self, name: str, args: Sequence[RawValue]) -> None:
        self.host.updates.validate(name, args)


def definition_of(name: str, services: HostServices) -> type:
    # The SDK would take an annotated `self` for an argument.
    async def run(self, arguments: RawValue, carried: RawValue) -> RawValue:  # type: ignore[no-untyped-def]
        host: Host = self.host
        return await host.run()

    run.__qualname__ = "Hosted.run"  # the SDK refuses what looks like a local class
    members = {"run": workflow.run(run), "services": services}
    return workflow.defn(name=name, sandboxed=False)(type("Hosted", (_Hosted,), members))
