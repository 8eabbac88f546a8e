"""Runs `def` methods. Each is one step that is never replayed, so it needs no machine.

A `Transaction` runs one, or all those of an `atomic`. It has no effect of its own: its host stores
what it has gathered, or else forgets it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context as Variables
from random import Random
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from durable_actors.model import ids
from durable_actors.model.actors.changes import ActorSnapshot, Address, Changes, MethodCall
from durable_actors.model.errors import Refused
from durable_actors.model.events import VERSION, Published, WorkflowTold
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Duration, check_name, check_size
from durable_actors.model.values import ANY, Walk
from durable_actors.workflow import lines
from durable_actors.workflow.actors.drafts import Draft
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.actors.tables import Rows
from durable_actors.workflow.calls import Call
from durable_actors.workflow.machine.actor_calls import method_call, registered
from durable_actors.workflow.machine.combinators import discard
from durable_actors.workflow.machine.context import Context
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import CURRENT, BaseRun, Halt

#: The tells and stream items of one transaction.
MAX_EFFECTS = 100_000


class MethodTold(NamedTuple):
    call: MethodCall
    delay: float


class Unfit(NamedTuple):
    """What is stored of an actor cannot be read by this code, so the actor is to be blocked."""

    address: Address
    reason: str


class Transaction:
    __slots__ = ("_drafts", "_registry", "_seed", "changes", "published", "results", "run", "told")

    def __init__(
        self, registry: Registry, wall: float, max_value_size: int, seed: Callable[[], bytes]
    ) -> None:
        """`seed` gives the same bytes each time. Random numbers and UUIDs follow from them."""
        self._registry, self._seed = registry, seed
        self.run = BaseRun("", "", VERSION, False, (), max_value_size, now=wall, dropped=[])
        self._drafts: dict[Address, Draft] = {}
        self.results: list[bytes] = []
        self.changes: dict[Address, Changes] = {}
        self.told: list[MethodTold | WorkflowTold] = []
        self.published: list[tuple[Address, Published]] = []

    def carry_out(
        self, calls: list[tuple[Method[..., Any], bytes, ActorSnapshot, Rows]]
    ) -> Failure | Unfit | None:
        """Run each method, with its packed arguments. Nothing counts unless this returns None."""
        try:
            return Variables().run(self._confine, calls)
        finally:
            self.run.disabled = True
            for draft in self._drafts.values():
                draft.close()

    def _confine(
        self, calls: list[tuple[Method[..., Any], bytes, ActorSnapshot, Rows]]
    ) -> Failure | Unfit | None:
        run, drafts = self.run, self._drafts
        CURRENT.set(run)  # type: ignore[arg-type, unused-ignore]
        context = DirectContext(self)
        try:
            for method, arguments, snapshot, rows in calls:
                address = snapshot.actor, snapshot.id
                if (draft := drafts.get(address)) is None:
                    known = self._registry.actors[snapshot.actor]
                    draft = drafts[address] = Draft(known, snapshot, rows, run)
                before = draft.changes() if method.is_readonly and len(calls) > 1 else None
                context.begin(address, method, draft)
                args, kwargs = method.parameters.unpack(arguments, walk=Walk(is_typed=True))
                value = method.fn(draft.actor, context, *args, **kwargs)
                if run.disabled:
                    break
                discard(value, 0)
                what = method.result_label
                self.results.append(
                    check_size(method.result.pack(value, what), run.max_value_size, what)
                )
                if run.dropped:
                    raise run.dropped_call()  # type: ignore[misc]
                if before is not None and draft.changes() != before:
                    raise Refused(f"{method} is read-only, and has changed its actor")
                draft.end_method()
            else:
                if len(calls) > 1 or not method.is_readonly:
                    self.changes = {address: each.changes() for address, each in drafts.items()}
        except BaseException as error:
            if not run.disabled:
                return Failure.of(error)
            if run.fault is None:  # the watchdog has given it up
                raise Halt from None
        return None if run.fault is None else Unfit(address, run.fault)


class DirectContext(Context):
    """The `Context` of a `def` method. It has all that needs no waiting and no history."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._run = transaction.run  # type: ignore[assignment]
        self._uuids = 0

    def begin(self, address: Address, method: Method[..., Any], draft: Draft) -> None:
        self._address, self._method, self._own = address, method, draft
        self._run.instance_id = address[1]
        self.__dict__.pop("log", None)

    @property
    def run_id(self) -> str:
        run = self._run
        run.run_id = run.run_id or ids.seeded_run(self._transaction._seed())
        return run.run_id

    @property
    def random(self) -> Random:
        self._run.check()
        self._run.random = self._run.random or Random(ids.derive(self.run_id, "random", 0))
        return self._run.random

    def uuid(self) -> UUID:
        self._run.check()
        self._uuids += 1
        return UUID(bytes=ids.derive(self.run_id, "uuid", self._uuids), version=4)

    def tell(self, call: Call[Any], delay: Duration | None = None, *, id: str | None = None) -> Any:
        length = self._check_told(call, delay, id)
        transaction, definition = self._transaction, call.definition
        self._check_effect("ctx.tell")
        check_size(call.arguments, self._run.max_value_size, f"the call of {definition}")
        if definition.kind == "method":
            self._vet(call)
            return transaction.told.append(MethodTold(method_call(call), length))
        known = transaction._registry.workflow(definition.name, definition.version)
        if clash := transaction._registry.clash(definition, known):
            raise Refused(clash)
        line, version = lines.of_caller(), definition.version
        transaction.told.append(
            WorkflowTold(0, line, call.name, call.arguments, version, length, id)
        )

    def publish(self, stream: str, value: object) -> None:
        self._check_effect("ctx.publish")
        what = f"the value for stream {check_name(stream, 'the name of a stream')!r}"
        data = check_size(ANY.pack(value, what), self._run.max_value_size, what)
        self._transaction.published.append((self._address, Published(stream, data)))

    def _draft(self, owner: str) -> Draft:
        self._check_effect(owner)
        return self._own

    def _vet(self, call: Call[Any]) -> None:
        registered(self._transaction._registry, call)

    def _check_effect(self, owner: str) -> None:
        self._run.check()
        if self._method.is_readonly:
            raise Refused(f"{self._method} is read-only, so it cannot use {owner}")
        if len(self._transaction.told) + len(self._transaction.published) >= MAX_EFFECTS:
            raise Refused(f"{self._method} has told or published {MAX_EFFECTS:,} times, the limit")


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(self: DirectContext, *args: object, **kwargs: object) -> NoReturn:
        discard(args)
        raise Refused(f"{self._method} is one step, so it has no ctx.{name}; make it an async def")

    return refuse


_DIRECT = "instance_id run_id replaying log now set_alarm clear_alarm delete_actor"
for _name in vars(Context).keys() - vars(DirectContext).keys() - set(_DIRECT.split()):
    if not _name.startswith("_"):
        setattr(DirectContext, _name, _refusing(_name))
