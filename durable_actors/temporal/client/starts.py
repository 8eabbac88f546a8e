"""Starting instances, and replacing closed ones."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta

from temporalio import client as sdk
from temporalio import exceptions
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.service import RPCError

from durable_actors.model import errors, requests
from durable_actors.model.errors import AlreadyExists, Refused
from durable_actors.model.events import SignalReceived
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.limits import check_size
from durable_actors.model.requests import NewInstance, Outcome, Ref, Start
from durable_actors.model.values import UNTYPED, Walk
from durable_actors.temporal import parcels, payloads
from durable_actors.temporal.client import leftovers
from durable_actors.temporal.client.chains import CLOSED, POLL, Chains, Run, ref_of, stored_view
from durable_actors.temporal.client.messages import Messages
from durable_actors.temporal.payloads import Carried, InstanceView
from durable_actors.workflow.registry import Registry

#: The type, the task queue and the start of the id of a workflow that only stands for a lock.
_LOCK = "durable_actors.lock"
#: How long the lock of a client that died holds the others up. A live one gives up well before.
_LOCK_SECONDS = 30
_CHECKS_AT_ONCE = 20

log = logging.getLogger("durable_actors.engine")


class Starts:
    def __init__(
        self,
        client: sdk.Client,
        task_queue: str,
        registry: Registry,
        size: int,
        messages: Messages,
        outcome: Callable[[Run], Awaitable[Outcome]],
    ) -> None:
        self._client, self._task_queue, self._registry = client, task_queue, registry
        self._size, self._messages, self.outcome = size, messages, outcome
        self._chains = Chains(client)

    def check(self, workflow: str, version: int, arguments: bytes) -> int:
        """Raise if a call cannot be run, as far as this process knows. Returns its version."""
        check_size(arguments, self._size, f"the call of workflow {workflow!r}")
        if (known := self._registry.workflow(workflow, version)) is not None:
            known.parameters.unpack(arguments, walk=Walk(is_first=True))
            return known.version
        if self._registry.workflows:
            raise errors.NotFound(self._registry.missing_workflow(workflow, version))
        return version

    async def start(self, request: Start) -> list[Ref]:
        """Temporal starts one at a time, so every refusal is looked for before the first."""
        if request.paused:
            raise Refused("an instance on Temporal cannot be paused, so it cannot start paused")
        if request.signal is not None:
            what = f"the value of signal {request.signal.name!r}"
            check_size(request.signal.value, self._size, what)
        batch = request.instances
        versions = [self.check(new.workflow, new.version, new.arguments) for new in batch]
        if len(batch) > 1 and request.if_exists in ("same", "fail"):
            for first in range(0, len(batch), _CHECKS_AT_ONCE):
                some = batch[first : first + _CHECKS_AT_ONCE]
                await asyncio.gather(*(self.check_id(request, new) for new in some))
        refs: list[Ref] = []
        homes = {new.workflow: new.home for new in batch if new.home}
        for new, version in zip(batch, versions, strict=True):
            new.home = homes.get(new.workflow, "")
            try:
                refs.append(await self._start_one(request, new, version))
            except asyncio.CancelledError:  # only a close of the engine does that
                if len(batch) == 1:
                    raise
                raise _partly_started(
                    errors.Unreachable("the engine was closed"), batch, len(refs)
                ) from None
            except Exception as error:
                if len(batch) == 1:
                    raise
                raise _partly_started(error, batch, len(refs)) from None
        return refs

    async def check_id(self, request: Start, new: NewInstance) -> None:
        with contextlib.suppress(errors.NotFound):
            await self._check_existing(request, new, await self._chains.run(new.id))

    async def _check_existing(self, request: Start, new: NewInstance, run: Run) -> None:
        if request.if_exists == "fail":
            raise AlreadyExists(f"instance {new.id!r} exists already")
        if request.if_exists != "same":
            return
        first = await self._chains.first_event(run.id, run.raw_info.first_run_id)
        began = first.workflow_execution_started_event_attributes
        known = self._registry.workflow(new.workflow, new.version)
        given = await self._client.data_converter.decode(began.input.payloads[:1], [RawValue])
        parameters = known.parameters if known else UNTYPED
        if began.workflow_type.name != new.workflow:
            difference = f"workflow {began.workflow_type.name!r}"
        elif not (given and parameters.same(payloads.unwrap(given[0]), new.arguments)):
            difference = "other arguments"
        else:
            return
        raise AlreadyExists(
            f"instance {new.id!r} exists already, with {difference}; choose another id"
        )

    async def _start_one(self, request: Start, new: NewInstance, version: int) -> Ref:
        while True:
            carried = _carried(request, version)
            carried.home = new.home
            if ref := await self._create(new, carried, WorkflowIDReusePolicy.REJECT_DUPLICATE):
                return ref
            with contextlib.suppress(errors.NotFound):  # it has been deleted or replaced since
                if ref := await self._meet(request, new, carried):
                    return ref
            await asyncio.sleep(POLL)

    async def _create(
        self, new: NewInstance, carried: Carried, reuse: WorkflowIDReusePolicy
    ) -> Ref | None:
        arguments, view = payloads.wrap(new.arguments), payloads.write(carried.view)
        if not parcels.fits(arguments, carried):
            whole = payloads.pack(carried).payload.data
            bundle = await parcels.store(self._client, str(uuid.uuid4()), whole)
            carried = parcels.emptied(carried)
            carried.parcels = [bundle]
        try:
            handle = await self._client.start_workflow(
                new.workflow,
                args=[arguments, payloads.write(carried)],
                id=new.id,
                task_queue=self._task_queue,
                memo={payloads.MEMO: view},
                id_reuse_policy=reuse,
            )
        except exceptions.WorkflowAlreadyStartedError:
            await parcels.release(self._client, parcels.listed(carried))
            return None
        return ref_of(new.id, handle.first_execution_run_id or "")

    async def _meet(self, request: Start, new: NewInstance, carried: Carried) -> Ref | None:
        """Deal with the instance that has the id. None if another client got in between."""
        run = await self._chains.run(new.id)
        await self._check_existing(request, new, run)
        ref = ref_of(run.id, run.raw_info.first_run_id)
        try:
            if request.signal is not None:
                # This also succeeds for a key that a closed instance has, so that replaces nothing.
                await self._messages.send(requests.Send(ref, request.signal, request.signal_key))
                return ref
        except errors.InstanceClosed:
            if request.if_exists != "replace":
                raise
            run = await self._chains.current(ref.number)
        if request.if_exists == "replace" and run.status in CLOSED:
            return await self._replace(run, new, carried)
        return ref

    async def _replace(self, old: Run, new: NewInstance, carried: Carried) -> Ref | None:
        status, view = (await self.outcome(old)).status, await stored_view(old)
        left: list[SignalReceived] = []
        if carried.signals and await self._hands_over(old, status, new):
            told = await leftovers.told(self._client, old)
            left = told.left(view)
            carried.signals[:0] = left
            carried.keys.signals |= told.keys
        dropped = await self._dropped(old, status, view, left)
        ref = None
        async with self._lock(old, is_needed=bool(carried.signals)) as is_ours:
            if is_ours and (await self._chains.run(old.id)).run_id == old.run_id:
                ref = await self._create(new, carried, WorkflowIDReusePolicy.ALLOW_DUPLICATE)
        if ref and dropped:
            news = "instance %r was %s and is replaced, which drops %s"
            log.warning(news, old.id, status, ", ".join(dropped[:20]))
        return ref

    async def _hands_over(self, old: Run, status: Status, new: NewInstance) -> bool:
        """Whoever cancels or terminates an instance wants its unread signals dropped too."""
        if status in (Status.CANCELLED, Status.TERMINATED):
            return False
        if old.workflow_type == new.workflow:
            return True
        try:
            first = await self._chains.run(old.id, old.raw_info.first_run_id)
        except errors.NotFound:  # it is past the retention
            return False
        return first.workflow_type == new.workflow

    async def _dropped(
        self, old: Run, status: Status, view: InstanceView, kept: list[SignalReceived]
    ) -> list[str]:
        if status is Status.TERMINATED:  # it had no chance to count them
            told = await leftovers.told(self._client, old)
            counts = Counter(signal.name for signal in told.signals if signal is not None)
            return [f"up to {count:,} unread of signal {name!r}" for name, count in counts.items()]
        counts = Counter(view.unread) + Counter(view.set_aside)
        counts -= Counter(signal.name for signal in kept)
        dropped = [f"{count:,} unread of signal {name!r}" for name, count in counts.items()]
        return dropped + ["the undos that failed"] * (UNDO_TAG in view.tags)

    @contextlib.asynccontextmanager
    async def _lock(self, old: Run, is_needed: bool) -> AsyncIterator[bool]:
        """Let one client at a time replace `old`, and tell whether that is this one.

        A start cannot say which closed run it replaces. So a slow client could replace the
        successor of `old` instead, drop its signals, and hand over those of `old` a second time.
        """
        if not is_needed:
            yield True
            return
        try:
            lock = await self._client.start_workflow(
                _LOCK,
                id=f"{_LOCK}.{old.run_id}",
                task_queue=_LOCK,
                execution_timeout=timedelta(seconds=_LOCK_SECONDS),
            )
        except exceptions.WorkflowAlreadyStartedError:
            yield False
            return
        try:
            async with asyncio.timeout(_LOCK_SECONDS / 2):
                yield True
        finally:
            with contextlib.suppress(RPCError):  # it runs out by itself
                await lock.terminate(reason="released")


def _carried(request: Start, version: int) -> Carried:
    tags = {name: value for name, value in request.tags.items() if value is not None}
    carried = Carried(
        InstanceView(version=version, tags=tags, memo=request.memo), delay=request.delay
    )
    if request.signal is not None:
        carried.signals = [request.signal]
        if request.signal_key is not None:
            carried.keys.signals = {payloads.key_text(payloads.write(request.signal_key))}
    return carried


def _partly_started(error: Exception, batch: list[NewInstance], count: int) -> Exception:
    """It names each that has started, since the caller gets no handles and may know no ids."""
    news = f"{error}. None of the {len(batch):,} instances has started"
    if count:
        news = (
            f"{error}. Temporal cannot take a start back, so the first {count:,} of the "
            f"{len(batch):,} instances have started, up to {batch[count - 1].id!r}"
        )
    if isinstance(error, errors.Unreachable) or not isinstance(error, errors.DurableError):
        news += f", and perhaps {batch[count].id!r}" if count else f", or only {batch[0].id!r}"
    if count > 1:
        news += f". Their ids are {', '.join(repr(new.id) for new in batch[:count])}"
    if isinstance(error, RPCError):
        return RPCError(news, error.status, error.raw_grpc_status)
    return errors.BY_NAME.get(type(error).__name__, errors.Unreachable)(news)
