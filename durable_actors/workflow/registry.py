"""The workflows and activities that a process knows, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from types import ModuleType
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.workflow.definitions import Activity, Definition, Workflow


class Registry:
    def __init__(self, code: Iterable[object] = ()) -> None:
        #: The latest version of each.
        self.workflows: dict[str, Workflow[..., Any]] = {}
        self._versions: dict[tuple[str, int], Workflow[..., Any]] = {}
        self.activities: dict[str, Activity[..., Any]] = {}
        for thing in code if isinstance(code, Iterable) and not isinstance(code, str) else [code]:
            for definition in _definitions(thing):
                self._add(definition)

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
        if known.fn != definition.fn:
            other = "name= or version=" if definition.version else "name="
            raise BadValue(f"{definition} is registered twice; give one of them another {other}")

    def workflow(self, name: str, version: int) -> Workflow[..., Any] | None:
        """Version 0 is the latest."""
        return self._versions.get((name, version)) if version else self.workflows.get(name)

    def missing_workflow(self, name: str, version: int = 0) -> str:
        """Say that a workflow is unknown, and what to do."""
        if name in self.workflows:
            return f"workflow {name!r} is not registered in version {version}; add that to the code"
        close = get_close_matches(name, self.workflows, 1)
        hint = f"did you mean {close[0]!r}?" if close else "add it to the engine's code"
        return f"workflow {name!r} is not registered; {hint}"


def _definitions(thing: object) -> Iterator[Definition]:
    if isinstance(thing, Definition):
        yield thing
    elif isinstance(thing, ModuleType):
        for value in vars(thing).values():
            if isinstance(value, Definition) and not value.is_named:
                yield value
    elif isinstance(thing, type):
        raise BadValue(f"{thing.__name__} is a class; register an object of it")
    elif methods := list(_methods(thing)):
        yield from methods
    else:
        what = getattr(thing, "__name__", None) or f"an object of type {type(thing).__name__}"
        raise BadValue(
            f"{what} cannot be registered: code lists functions decorated with @workflow or "
            "@activity, objects with @activity methods, and modules"
        )


def _methods(target: object) -> Iterator[Definition]:
    names = {
        name: None
        for base in type(target).__mro__
        for name, value in vars(base).items()
        if isinstance(value.__func__ if isinstance(value, staticmethod) else value, Definition)
    }
    for name in names:
        found = getattr(target, name)
        if not isinstance(found, Definition):
            where = f"{type(target).__name__}.{name}"
            raise BadValue(f"{where} overrides an activity, so it needs @activity too")
        if not found.is_named:
            yield found
