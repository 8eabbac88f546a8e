"""`VirtualEngine`: an engine's client API on top of a director."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from random import Random
from typing import Any, Self, TypeVar, Unpack

from durable_actors.client import arguments
from durable_actors.client.arguments import SignalAndValue, Tags
from durable_actors.client.channels import Channel
from durable_actors.client.handles import Handle
from durable_actors.client.instances import Instances
from durable_actors.model import ids
from durable_actors.model.errors import BadValue, NotFound
from durable_actors.model.limits import Duration, check_count, seconds
from durable_actors.model.requests import IfExists, Request
from durable_actors.model.settings import GivenSettings, Settings
from durable_actors.testing.attempts import Called
from durable_actors.testing.clock import VirtualClock
from durable_actors.testing.director import Director
from durable_actors.testing.faults import NO_FAULTS, Faults, Injector
from durable_actors.testing.mocks import MockedRegistry, Mocks, name_of
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition

T = TypeVar("T")

START = datetime(2030, 1, 1, tzinfo=UTC)
MAX_TURNS = 20_000


class _VirtualAsker(Channel):
    connection: Director

    def ticks(self) -> float:
        return self.connection.clock.ticks()

    def ask_within(self, request: Request[T], timeout: float | None) -> T | None:
        answers: list[Any] = []
        with self._around(request):
            self.connection.submit(self._outgoing(request), answers.append, timeout)
            answer: T | None = (
                self._incoming(request, arguments.accepted(answers[0])) if answers else None
            )
        return answer


class VirtualEngine(Instances):
    """The real runtime on virtual time, in the caller's thread, with a temporary store.

    `mocks` maps activities and workflows, or their names, to functions. `seed` decides generated
    ids, keys, jitter and `ctx.random`. A wait raises `Stuck` if it can never end, or after
    `max_turns`. A workflow that does not replay raises `Nondeterministic`.

    >>> with VirtualEngine([rollout], mocks={flash: lambda device: None}) as engine:
    ...     handle = engine.start(rollout("pump-7"))
    ...     engine.advance(timedelta(hours=1))
    ...     handle.send(approved, "ops")
    ...     handle.result()
    """

    #: It listens nowhere.
    address: str | None = None

    def __init__(
        self,
        code: Iterable[object] = (),
        mocks: Mocks | None = None,
        *,
        start: datetime = START,
        seed: int = 0,
        faults: Faults | None = None,
        max_turns: int = MAX_TURNS,
        **settings: Unpack[GivenSettings],
    ) -> None:
        checked = Settings.checked(settings)
        if checked.listen is not None:
            raise BadValue("a VirtualEngine has no sockets, so it cannot listen")
        self._mocks = dict(mocks or {})
        self._clock = VirtualClock(arguments.wall(start, "start"))
        self._random = Random(check_count(seed, "the seed", 0))
        registry = MockedRegistry(code, self._mocks, {})
        injector = Injector(faults or NO_FAULTS, seed)
        max_turns = check_count(max_turns, "max_turns", 1)
        self._director = Director(registry, checked, self._clock, self._random, injector, max_turns)
        self._channel = _VirtualAsker(self._director, registry, checked.interceptors, checked.codec)

    @property
    def now(self) -> datetime:
        """The virtual time, in UTC."""
        return self._clock.now

    def advance(self, duration: Duration) -> None:
        """Let time pass. All that falls due happens in order, each at its own time."""
        self._director.advance(seconds(duration, "the duration"))

    def restart(self, code: Iterable[object] | None = None, *, downtime: Duration = 0) -> None:
        """Crash, and open the store again, with other `code` if given. Handles stay usable."""
        length, registry = seconds(downtime, "the downtime"), self._director.registry
        if code is not None:
            registry = self._channel.registry = MockedRegistry(code, self._mocks, registry.raised)
        self._director.restart(registry, length)

    def calls(self, target: Definition | str) -> list[Called]:
        """Each attempt so far of an activity or a mocked workflow, oldest first."""
        name, registry, calls = name_of(target), self._director.registry, self._director.calls
        kinds = [target.kind] if isinstance(target, Definition) else ["activity", "workflow"]
        found = [called for kind in kinds for called in calls.get((kind, name), ())]
        is_known = ("activity" in kinds and name in registry.activities) or (
            "workflow" in kinds and name in registry.stands_for.values()
        )
        if not found and not is_known:  # or a misspelt name would pass for one never called
            raise NotFound(
                f"no calls of {target!r} are recorded, because it is neither a mock nor an "
                "activity in the code; for a real workflow, use instances(workflow=...)"
            )
        return found

    def start(
        self,
        call: Call[T],
        id: str | None = None,
        if_exists: IfExists = "same",
        delay: Duration | None = None,
        tags: Tags | None = None,
        memo: Mapping[str, object] | None = None,
        signal: SignalAndValue | None = None,
        paused: bool = False,
        signal_key: str | None = None,
    ) -> Handle[T]:
        """Start a workflow, and run it until it waits for time to pass or for input."""
        id = self._new_id() if id is None else id
        return super().start(call, id, if_exists, delay, tags, memo, signal, paused, signal_key)

    def start_many(self, calls: Iterable[Call[T]] | Mapping[str, Call[T]]) -> list[Handle[T]]:
        if not isinstance(calls, Mapping | Call):
            calls = {self._new_id(): call for call in calls}
        return super().start_many(calls)

    def _new_id(self) -> str:
        return ids.new_id(self._clock.wall(), self._random.getrandbits(80))

    def close(self, grace: Duration = 0) -> None:
        """Delete the store. Nothing runs in the background, so `grace` changes nothing."""
        self._director.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
