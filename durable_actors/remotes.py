"""Calls of workflows on other engines.

A remote call is a local child, the *relay*, so it is awaited, cancelled and timed like any child.
The relay takes three steps, each an activity that is tried until the link lets it through:

1. *Prepare* creates the remote instance, paused. It is the only step that creates anything.
2. *Release* resumes it, once the first step is in the relay's history.
3. *Fetch* waits for its end.

So whatever can be created twice has not run, and what has run is never created again: if it is
purged, the later steps fail. A terminated relay runs no code, so it has a *watch*, an abandoned
child that looks in on it now and then, and terminates the remote instance if the relay is gone.

A relay that is redriven goes round again with a new watch. If the remote instance exists by then,
the relay redrives that in place of the first two steps. One that was terminated before it began
is replaced by the first step.

The remote run's keys follow from its id. So if a restored caller makes a call again that the other
engine no longer has, it runs under the keys that it had.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar, cast

from durable_actors.client.arguments import Starting
from durable_actors.client.faces import Exchanges, ask, operation
from durable_actors.client.handles import AsyncHandle
from durable_actors.client.instances import EngineOperations
from durable_actors.client.remote import AsyncClient
from durable_actors.links import PathOrAddress
from durable_actors.model import ids, labels, requests
from durable_actors.model.errors import (
    AlreadyExists,
    Cancelled,
    InstanceClosed,
    NotFound,
    Refused,
    TimedOut,
    Unreachable,
    WorkflowCancelled,
    WorkflowTerminated,
)
from durable_actors.model.failures.failure import ActivityFailed, WorkflowFailed
from durable_actors.model.info import Info, Status
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import check_name
from durable_actors.model.options import Retry
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.requests import IfExists
from durable_actors.model.values import Shape, Walk
from durable_actors.workflow.calls import Call
from durable_actors.workflow.decorators import activity, workflow
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine import Context, run_of

T = TypeVar("T")


#: Seconds between a watch's looks. Each is a commit, so they grow rarer as a call ages.
_FIRST_LOOK, _RAREST_LOOK = 1.0, 600.0

_NOT_BEGUN = "its caller was cancelled before it began"

_ENDINGS = (NotFound, WorkflowFailed, WorkflowCancelled, WorkflowTerminated)
# Once the instance exists, a revoked key is no reason to lose its result.
_UNTIL_ENDED = Retry(attempts=None, never=_ENDINGS)
_UNTIL_ANSWERED = Retry(attempts=None, never=(NotFound, Refused, AlreadyExists))


@dataclass(frozen=True)
class _Target:
    engine: str
    id: str
    #: When the instance was created, once that is known. It tells the instance apart from one
    #: with the same id that a delayed start has made after a purge.
    created: datetime | None = None


def remote(engine: str, call: Call[T]) -> Call[T]:
    """A workflow's call, to be made on the engine that has this name in `Remotes`.

    >>> total = await remote("server", add_up(readings))
    """
    if not isinstance(call, Call):
        raise TypeError(f"remote takes a call of a workflow, not a {type(call).__name__}")
    call.used = True
    definition = call.definition
    if definition.kind != "workflow":
        raise TypeError(f"{definition} cannot be called on another engine; only a workflow can")
    name = check_name(engine, "the remote engine's name")
    relayed = _relay(name, call.name, definition.version, call.arguments)
    relayed.used = True
    typed = copy.copy(_relay)
    typed.result, typed.parameters = definition.result, cast(Any, _Arguments(definition))
    return Call(typed, relayed.arguments, call.file, call.line)


class _Arguments:
    """Compares a relay's arguments as the remote workflow would, so harmless changes stay so."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition

    def same(self, recorded: bytes, current: bytes) -> bool:
        if recorded == current:
            return True
        old, new = (_unpacked(data) for data in (recorded, current))
        return old[:2] == new[:2] and self._definition.parameters.same(old[3], new[3])

    def canonical(self, data: bytes) -> bytes:
        engine, name, _, arguments = _unpacked(data)
        parameters = self._definition.parameters
        return repr((engine, name)).encode() + parameters.canonical(arguments)

    def unpack(self, recorded: bytes) -> object:
        return self._definition.parameters.unpack(_unpacked(recorded)[3])


def _unpacked(data: bytes) -> list[Any]:
    args, kwargs = _relay.parameters.unpack(data)
    return [*args, *kwargs.values()]


@workflow(name=labels.RELAY)
async def _relay(ctx: Context, engine: str, name: str, version: int, arguments: bytes) -> bytes:
    target, redrives = _Target(engine, ctx.run_id), list[None]()
    ctx.on_signal("look", lambda: None)
    ctx.on_signal(labels.RELAY_REDRIVEN, redrives.append)
    while True:
        count = len(redrives)
        watch = f"{ctx.run_id}-watch-{count}" if count else f"{ctx.run_id}-watch"
        ctx.call(_watch(ctx.instance_id, target), id=watch, on_parent_close="abandon")
        try:
            if target.created is not None:
                return await _follow(target, Remotes._redrive(target))
            created = await _prepare(target, name, version, arguments, *_particulars(ctx))
            target = replace(target, created=created)
            return await _follow(target, Remotes._release(target))
        except ActivityFailed:
            if len(redrives) == count:
                raise
        finally:
            if len(redrives) == count:  # or else the run that failed has told the watch
                with ctx.shield(), suppress(InstanceClosed, NotFound):
                    await ctx.send(watch, "over")


def _particulars(ctx: Context) -> list[Any]:
    """Whether the call is an undo, and its seed. The histories of format 1 have neither."""
    run = run_of(ctx)
    if run.salt is None:
        return [True] if run.is_undo else []
    # Neither the relay's id nor its salt is in the other engine's store.
    return [run.is_undo, ids.derive(ctx.instance_id, "seed", 0, run.salt).hex()]


async def _prepare(target: _Target, *start: Any) -> datetime:
    try:
        return await Remotes._prepare(target, *start)
    except Cancelled:
        # A start may still be on its way. It must find the id taken by a closed instance.
        with suppress(ActivityFailed):
            await Remotes._prepare(target, *start)
            await Remotes._terminate(target, _NOT_BEGUN)
        raise


async def _follow(target: _Target, set_going: Call[None]) -> bytes:
    try:
        await set_going
        return await Remotes._fetch(target)
    except Cancelled:
        try:
            await Remotes._cancel(target)
            return await Remotes._fetch(target)
        except ActivityFailed as error:
            if error.failure.type not in (WorkflowCancelled.__name__, NotFound.__name__):
                raise
        raise


@workflow(name="remote.watch")
async def _watch(ctx: Context, relay_id: str, target: _Target) -> None:
    delay = _FIRST_LOOK
    while True:
        with suppress(TimedOut):
            await ctx.receive("over", timeout=delay)
            return
        try:
            await ctx.send(relay_id, "look")
        except (InstanceClosed, NotFound):
            await Remotes._terminate(target, "its caller was terminated")
            return
        delay = min(2 * delay, _RAREST_LOOK)


class _Relaying(EngineOperations):
    @operation
    def prepare(
        self, call: Call[Any], id: str, if_exists: IfExists, is_undo: bool, seed: str
    ) -> Exchanges[Any]:
        starting = Starting([(id, call)], if_exists, paused=True)
        starting.request.is_undo, starting.request.seed = is_undo, seed
        return (yield from self._start(starting))[0]

    @operation
    def redrive(self, ref: requests.Ref) -> Exchanges[None]:
        yield from ask(requests.Redrive(ref, is_with_caller=True))

    @operation
    def cancel(self, ref: requests.Ref) -> Exchanges[None]:
        yield from ask(requests.Cancel(ref, is_from_caller=True))

    @operation
    def release(self, ref: requests.Ref) -> Exchanges[None]:
        yield from ask(requests.Resume(ref, is_release=True))


class _RelayClient(AsyncClient, _Relaying):
    """A client that can also say that it acts for a remote call."""


async def _keep_released(client: _RelayClient, handle: AsyncHandle[Any]) -> None:
    """A restore of the other engine may undo the release, and a wait does not notice that."""
    delay = _FIRST_LOOK
    while True:
        await asyncio.sleep(delay)
        with suppress(Exception):  # the wait beside this one reports what is wrong
            if (await handle.info()).is_paused:
                await client.release(handle._ref)
        delay = min(2 * delay, _RAREST_LOOK)


class Remotes:
    """The engines that `remote` can reach: for each name, an address and a key file.

    List it in the calling engine's code. It keeps one connection to each, from its first use.
    `codecs` has the codec of each engine that has one.

    >>> remotes = Remotes({"server": ("tcp://server.example:7233", "gateway.key")})
    >>> with Engine("state", [report, remotes]) as engine, remotes:
    ...     engine.run()
    """

    # These are attributes so that listing a `Remotes` in an engine's code registers them too.
    _relay_workflow = _relay
    _watch_workflow = _watch

    def __init__(
        self,
        engines: Mapping[str, tuple[PathOrAddress, PathOrAddress | None]],
        *,
        codecs: Mapping[str, Codec] | None = None,
    ) -> None:
        self._codecs = dict(codecs or {})
        self._engines = dict(engines)
        self._clients: dict[str, _RelayClient] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def close(self) -> None:
        """Let go of the connections. Open calls carry on when the engine next opens."""
        with self._lock:
            self._is_closed, clients, self._clients = True, self._clients, {}
        # The caller's thread may have an event loop running already.
        with ThreadPoolExecutor(1) as thread:
            for client in clients.values():
                thread.submit(asyncio.run, client.close()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @activity(name="remote.prepare", retry=_UNTIL_ANSWERED)
    async def _prepare(
        self,
        target: _Target,
        name: str,
        version: int,
        arguments: bytes,
        is_undo: bool = False,
        seed: str = "",
    ) -> datetime:
        """Create the instance, paused."""
        definition = workflow.named(name)
        definition.version = version
        client = self._client(target)
        try:
            call: Call[Any] = Call(definition, arguments, __file__, 0)
            start = partial(client.prepare, call, target.id, is_undo=is_undo, seed=seed)
            info: Info = await (await start(if_exists="attach")).info()
            # A redrive comes upon this. With a seed, even what had begun would keep its keys.
            if info.status is Status.TERMINATED and info.reason == _NOT_BEGUN and seed:
                info = await (await start(if_exists="replace")).info()
            return info.created
        except Refused:
            self._check_open()  # a closed client refuses too, and that must not end the call
            raise

    @activity(name="remote.release", retry=_UNTIL_ENDED)
    async def _release(self, target: _Target) -> None:
        """Let the instance run."""
        await (await self._find(target)).resume()

    @activity(name="remote.redrive", retry=_UNTIL_ANSWERED)
    async def _redrive(self, target: _Target) -> None:
        """Run the instance again, unless an earlier attempt or its own operator has done that."""
        try:
            handle = await self._find(target)
            try:
                await self._client(target).redrive(handle._ref)
            except Refused:
                info = await handle.info()
                if info.status in (Status.FAILED, Status.CANCELLED):
                    raise
                if info.is_paused:  # the relay was stopped before it could release it
                    await handle.resume()
        except Refused:
            self._check_open()
            raise

    @activity(name="remote.fetch", retry=_UNTIL_ENDED)
    async def _fetch(self, target: _Target) -> bytes:
        """Wait for the result."""
        handle = await self._find(target)
        releasing = asyncio.create_task(_keep_released(self._client(target), handle))
        try:
            return await handle._packed_result()
        finally:
            releasing.cancel()

    @activity(name="remote.cancel", retry=_UNTIL_ENDED)
    async def _cancel(self, target: _Target) -> None:
        """Pass a cancel on."""
        handle = await self._find(target)
        await self._client(target).cancel(handle._ref)
        await handle.resume()  # the cancel may have overtaken the release

    @activity(name="remote.terminate", retry=_UNTIL_ENDED)
    async def _terminate(self, target: _Target, reason: str) -> None:
        """End the instance, if there is one."""
        with suppress(NotFound):
            await (await self._find(target)).terminate(reason)

    async def _find(self, target: _Target) -> AsyncHandle[Any]:
        client = self._client(target)
        with suppress(NotFound):
            handle = await client.get(target.id)
            if target.created in (None, (await handle.info()).created):
                return handle
        raise NotFound(f"engine {target.engine!r} no longer has instance {target.id!r}")

    def _client(self, target: _Target) -> _RelayClient:
        with self._lock:
            self._check_open()
            if target.engine not in self._engines:
                raise NotFound(f"there is no remote engine {target.engine!r}; add it to Remotes")
            if target.engine not in self._clients:
                place, key_file = self._engines[target.engine]
                self._clients[target.engine] = _RelayClient(
                    place, key_file, timeout=None, codec=self._codecs.get(target.engine)
                )
            return self._clients[target.engine]

    def _check_open(self) -> None:
        if self._is_closed:
            raise Unreachable("the connections to remote engines are closed")


class _Passing(Shape):
    """The result is only passed on, so it stays as the remote engine stored it."""

    name = "a packed value"

    def pack(self, value: Any, what: str = "value") -> bytes:
        return bytes(value)

    def unpack(self, data: bytes, what: str = "value", walk: Walk | None = None) -> bytes:
        return data


_relay.result = vars(Remotes)["_fetch"].result = _Passing()
