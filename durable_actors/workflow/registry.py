"""The workflows, activities and classes of actors that a process knows, by name."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from durable_actors.model.actors.changes import MethodCall
from durable_actors.model.errors import BadValue, NotFound
from durable_actors.workflow import discovery, namesakes
from durable_actors.workflow.actors.classes import ActorType
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.decorators import Activity, Workflow
from durable_actors.workflow.definitions import Definition

_MOST_VETTED = 10_000

log = logging.getLogger("durable_actors.workflow")


class Registry:
    def __init__(self, code: Iterable[object] = ()) -> None:
        #: The latest version of each.
        self.workflows: dict[str, Workflow[..., Any]] = {}
        self._versions: dict[tuple[str, int], Workflow[..., Any]] = {}
        self.activities: dict[str, Activity[..., Any]] = {}
        #: The home of each activity, for a worker to compare with its own.
        self.homes: dict[str, str] = {}
        #: Functions that were found to be what is registered under a name and version.
        self._vetted: dict[tuple[int, int, str, int], object] = {}
        self._moved: set[tuple[str, str]] = set()
        is_list = isinstance(code, Iterable) and not isinstance(code, str)
        things: list[object] = list(code) if is_list else [code]
        for definition in discovery.definitions_in(things):
            self._add(definition)
        self.actors: dict[str, ActorType] = {}
        self.methods: dict[str, Method[..., Any]] = {}
        for known in discovery.actors_in(things):
            self._add_actor(known)

    @property
    def definitions(self) -> list[Definition]:
        """All of them, in every version."""
        return [*self._versions.values(), *self.activities.values()]

    def _add(self, definition: Definition) -> None:
        if definition.is_named:
            raise BadValue(f"{definition} was made by name; register the function itself")
        if isinstance(definition, Activity) and definition.is_unbound:
            raise BadValue(f"{definition} is a method; register an object of its class")
        name = definition.name
        if isinstance(definition, Workflow):
            known: Definition = self._versions.setdefault((name, definition.version), definition)
            if definition.version >= self.workflows.get(name, definition).version:
                self.workflows[name] = definition
        else:
            assert isinstance(definition, Activity)
            known = self.activities.setdefault(name, definition)
            self.homes[name] = namesakes.home_of(definition)
        if known.fn != definition.fn:
            other = "name= or version=" if definition.version else "name="
            raise BadValue(f"{definition} is registered twice; give one of them another {other}")

    def _add_actor(self, known: ActorType) -> None:
        if self.actors.setdefault(known.name, known) is not known:
            raise BadValue(f"{known} is registered twice; give one of them another name=")
        known.defaults, known.tables  # noqa: B018 (a mistake in them is to show now)
        self.methods |= {each.name: each for each in known.methods.values()}

    def actor(self, name: str) -> ActorType:
        if (known := self.actors.get(name)) is None:
            has = ", ".join(sorted(self.actors)) or "none"
            raise NotFound(
                f"actor class {name!r} is not registered (there are {has}); "
                "add it to the engine's code"
            )
        return known

    def method(self, call: MethodCall) -> Method[..., Any]:
        methods = self.actor(call.actor).methods
        if (found := methods.get(call.method)) is None:
            has = ", ".join(methods) or "none"
            raise NotFound(
                f"actor class {call.actor!r} has no method {call.method!r} (it has {has})"
            )
        return found

    def workflow(
        self, name: str, version: int, is_method: bool = False
    ) -> Workflow[..., Any] | None:
        """Version 0 is the latest. An async method is run as a workflow, and has no versions."""
        if is_method:
            return self.methods.get(name)
        return self._versions.get((name, version)) if version else self.workflows.get(name)

    def clash(self, called: Definition, known: Definition | None) -> str | None:
        """Why `known`, which is registered under its name, must not run for a call of `called`."""
        # A method is bound anew for each call.
        identity = getattr(called._fn, "__self__", called.source)
        key = id(called.source), id(identity), called.name, called.version
        if called.is_named or key in self._vetted:
            return None
        if known is not None and (problem := namesakes.clash(called, known)):
            return problem
        if len(self._vetted) > _MOST_VETTED:
            self._vetted.clear()
        self._vetted[key] = called  # kept alive, so that the ids stay its own
        return None

    def clash_with_home(self, known: Definition, home: str) -> str | None:
        """Why `known` must not run for a call that another process has made of `home`."""
        if (kind := namesakes.compare_homes(home, known)) == "same":
            return None
        theirs, ours = (
            each.rpartition(" ")[0].lstrip(".")[:255] for each in (home, namesakes.home_of(known))
        )
        news = (
            f"{known} was called from the module {theirs!r}, and this process has one in {ours!r}"
        )
        if kind == "other":
            return (
                f"{news} with other code, or other helpers or settings. If it has moved, give it "
                f"name={known.name!r} here; if not, give one of the two another name="
            )
        if (known.name, home) not in self._moved and len(self._moved) < _MOST_VETTED:
            self._moved.add((known.name, home))
            log.warning("%s with the same code, so it is taken to have moved", news)
        return None

    def missing_workflow(self, name: str, version: int = 0) -> str:
        """Say that a workflow is unknown, and what to do."""
        if name in self.workflows:
            return f"workflow {name!r} is not registered in version {version}; add that to the code"
        close = get_close_matches(name, self.workflows, 1)
        hint = f"did you mean {close[0]!r}?" if close else "add it to the engine's code"
        return f"workflow {name!r} is not registered; {hint}"
