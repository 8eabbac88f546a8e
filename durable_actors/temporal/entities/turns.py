"""Gives a message its turn, in a local activity.

Temporal's history keeps the result of a local activity, and replay does not run it again. All that
depends on today's classes is decided here: whether the state fits, whether the method is async, and
what a `def` method does. So no change of code changes an actor's past.

A turn has no effect of its own. If its workflow task is lost, the next one takes it again.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context
from typing import Any

import msgspec
from msgspec.structs import replace
from temporalio import activity
from temporalio.common import RawValue

from durable_actors.model import errors, ids
from durable_actors.model.actors.changes import Changes, MethodCall
from durable_actors.model.failures.failure import Failure
from durable_actors.model.options import Options
from durable_actors.model.settings import Settings
from durable_actors.temporal import limits, mail, payloads
from durable_actors.temporal.contents import (
    CarriedRows,
    Contents,
    PackedFields,
    check_effects,
    checked,
)
from durable_actors.temporal.headroom import Addition, Headroom
from durable_actors.temporal.mail import Message, MethodOutcome, Publication
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.machine import MethodTold, Transaction, Unfit
from durable_actors.workflow.registry import Registry

TURN = "durable_actors.turn"
#: How long a turn waits to learn whether the ids of the instances that it tells are free.
_PATIENCE = 5.0


class TurnInput(msgspec.Struct):
    message: Message
    contents: Contents
    wall: float


class Launch(msgspec.Struct, omit_defaults=True):
    """How to start the run of an async method."""

    #: The validated form of its arguments, if that is another.
    arguments: bytes = b""
    options: Options | None = None


class Turn(msgspec.Struct, omit_defaults=True):
    """It has an `outcome`, a `launch`, or the `reason` why the actor is blocked."""

    outcome: MethodOutcome | None = None
    launch: Launch | None = None
    reason: str = ""
    #: The class's version, and the state as that has it if it is not the stored one.
    version: int = 0
    fitted: PackedFields | None = None
    retired: tuple[str, ...] = ()
    changes: Changes | None = None
    told: list[Message] = []
    published: list[Publication] = []


class Turns:
    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        headroom: Headroom,
        check_start: Callable[[Message], Awaitable[None]],
    ) -> None:
        self._registry, self._settings = registry, settings
        self._headroom, self._check_start = headroom, check_start

    @activity.defn(name=TURN)
    async def take(self, given: RawValue) -> RawValue:
        asked = payloads.unpack(given, TurnInput)
        turn = await self._on_thread(asked)
        try:
            await self._check_told(turn.told)
        except errors.DurableError as error:
            turn = _failed(turn, Failure.of(error))
        return payloads.pack(turn)

    async def _on_thread(self, asked: TurnInput) -> Turn:
        """A method that is stuck holds up neither the event loop nor the program's exit."""
        future: Future[Turn] = Future()
        begun: list[Transaction] = []

        def run() -> None:
            try:
                future.set_result(self.decide(asked, begun.append))
            except BaseException as error:
                future.set_result(Turn(reason=f"its method could not be run: {Failure.of(error)}"))

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, name="actor-method", daemon=True).start()
        limit = self._settings.step_limit
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), limit)
        except TimeoutError:
            if not begun:
                return Turn(reason=f"its migration or validation ran for over {limit:g} s")
            begun[0].run.disabled = True
            late = errors.TimedOut(f"the method ran for {limit:g} s; move that into an activity")
            return Turn(MethodOutcome(failure=Failure.of(late)))

    def decide(
        self, asked: TurnInput, on_begin: Callable[[Transaction], None] = lambda _: None
    ) -> Turn:
        """It runs the user's code."""
        message, contents = asked.message, asked.contents
        try:
            known = self._registry.actor(message.call.actor)
            fitted = known.defaults
            if contents.state is not None:
                stored = contents.state, contents.version, contents.lengths, contents.retired
                fitted = Context().run(known.fit, *stored)
                known.check_keys(contents.lengths, CarriedRows(contents, 0))
        except errors.DurableError as error:
            # A client that asks for an unknown class has likely misspelt it.
            if contents.state is None and message.is_ask and message.caller is None:
                return Turn(mail.refusal(error))
            return Turn(reason=str(error))
        try:
            method, arguments = checked(self._registry, message)
            if message.is_readonly and not method.is_readonly:
                raise errors.BadValue(f"{method} is not read-only in the worker's code")
        except errors.DurableError as error:
            return Turn(mail.refusal(error))
        turn = Turn()
        if not method.is_readonly:  # which must not bring a migration about
            turn.version, turn.fitted = known.version, None if fitted is contents.state else fitted
            turn.retired = known.lacks(contents.tables)
        try:
            if turn.fitted is not None:
                contents.check_room(message.address, Changes(turn.fitted), {})
        except errors.DurableError as error:
            return Turn(reason=str(error))
        if not method.is_async:
            return self._run(asked, turn, method, arguments, fitted, on_begin)
        turn.launch = Launch(b"" if arguments == message.call.arguments else arguments)
        if message.is_undo:
            turn.launch.options = replace(method.options, is_undo=True)
        return turn

    def _run(
        self,
        asked: TurnInput,
        turn: Turn,
        method: Method[..., Any],
        arguments: bytes,
        fitted: PackedFields,
        on_begin: Callable[[Transaction], None],
    ) -> Turn:
        message, contents, size = asked.message, asked.contents, self._settings.max_value_size
        done = Transaction(self._registry, asked.wall, size, message.id.encode)
        on_begin(done)
        version = self._registry.actors[message.call.actor].version
        snapshot = contents.snapshot(message.address, fitted, version)
        rows = CarriedRows(contents, size)
        problem = done.carry_out([(method, arguments, snapshot, rows)])
        if isinstance(problem, Unfit):
            return Turn(reason=problem.reason)
        if problem is not None:
            return _failed(turn, problem)
        turn.outcome, turn.changes = (
            MethodOutcome(done.results[0]),
            done.changes.get(message.address),
        )
        turn.published = [Publication(each.stream, each.value) for _, each in done.published]
        try:
            turn.told = _messages_of(done, message.id)
            mail.check_value(done.results[0], method.result_label)
            for told in turn.told:
                mail.check_value(told.call.arguments, f"the call of {told.call.method!r}")
            for item in turn.published:
                mail.check_value(item.value, f"the value for stream {item.stream!r}")
            if turn.changes is not None:
                contents.check_room(message.address, turn.changes, fitted)
            check_effects(turn, str(method))
        except errors.DurableError as error:
            return _failed(turn, Failure.of(error))
        return turn

    async def _check_told(self, told: list[Message]) -> None:
        """Raise unless all of them can be taken, as far as that can be known beforehand."""
        sizes = Counter[tuple[str, str]]()
        for message in told:
            if message.call.actor:
                sizes[message.address] += len(message.call.arguments) + mail.ITEM_BYTES
        for address, size in sizes.items():
            addition = Addition(mail.entity_id(address), size, limits.FOR_MESSAGES)
            if excess := await self._headroom.reserve(addition):
                raise mail.full(address, excess)
        with contextlib.suppress(TimeoutError):  # a clash is then found when it is sent
            async with asyncio.timeout(_PATIENCE):
                for message in told:
                    if not message.call.actor:
                        await self._check_start(message)


def _failed(turn: Turn, failure: Failure) -> Turn:
    return Turn(
        MethodOutcome(failure=failure),
        version=turn.version,
        fitted=turn.fitted,
        retired=turn.retired,
    )


def _messages_of(done: Transaction, cause: str) -> list[Message]:
    messages, started = list[Message](), dict[str, MethodCall]()
    for number, told in enumerate(done.told):
        seed = ids.derive(cause, "message", number)
        if isinstance(told, MethodTold):
            messages.append(Message(told.call, seed.hex(), delay=told.delay))
            continue
        call = MethodCall("", told.id or ids.seeded_run(seed), told.name, told.arguments)
        if started.setdefault(call.id, call) != call:
            raise errors.AlreadyExists(f"the id {call.id!r} was told with two different calls")
        messages.append(Message(call, seed.hex(), delay=told.delay, version=told.version))
    return messages
