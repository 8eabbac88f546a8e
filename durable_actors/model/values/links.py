"""Attributes that point at other parts of the same value: indexes, parents and siblings.

A copy of such an attribute would no longer follow what it points at. So each object in it that the
value's fields also hold is stored as a *link*, which is the path to that object from an *anchor*:
the nearest object that holds both ends. Links are resolved last, once everything that they may
lead to exists.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from durable_actors.model.values.equality import attributes_of, is_record
from durable_actors.model.values.plain import BUILT_IN
from durable_actors.model.values.shape import MAX_DEPTH, Misfit, Walk

#: Names of fields, and positions in containers.
Path = tuple[str | int, ...]

_IMMUTABLE = BUILT_IN - {list, dict, set, tuple, frozenset}


def is_immutable(value: object) -> bool:
    return type(value) in _IMMUTABLE or isinstance(value, Enum)


class Debt(NamedTuple):
    """An attribute that is not stored and that its own class's hook does not give back."""

    owner: Path | None
    name: str
    value: Any
    #: Why the value is refused unless the hook of an object further out gives it back.
    misfit: Misfit | None


@dataclasses.dataclass
class Reach:
    """What one attribute holds of the value's parts."""

    targets: dict[int, Path] = dataclasses.field(default_factory=dict)
    #: Links cannot say it: it leads there through an object of its own, or in a circle.
    is_tangled: bool = False
    #: In that way it leads back to its owner, as a parent outside the value does.
    leads_back: bool = False


class Graph:
    """One value as a whole, while it is packed or unpacked. Most values never need one."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._members: dict[int, dict[Any, Any]] = {}
        #: The first paths of objects that are held twice, and so come back as two.
        self._repeated: set[Path | None] = set()
        self.debts: list[Debt] = []
        self.paid: set[tuple[Path | None, str]] = set()
        #: See `Walk.rebuilt`. Only those that owe nothing are here.
        self.rebuilt: dict[int, tuple[Any, Any]] = {}
        #: Each sets an attribute that has links.
        self.waiting: list[Callable[[Graph], None]] = []

    @classmethod
    def of(cls, walk: Walk) -> Graph:
        graph: Graph = walk.graph or cls(walk.root)
        walk.graph = graph
        return graph

    def close(self, root: Any) -> None:
        for owner, name, _, misfit in self.debts:
            if misfit is not None and (owner, name) not in self.paid:
                steps = (f".{step}" if type(step) is str else f"[{step}]" for step in owner or ())
                raise misfit.within("".join(steps))
        self._root = root
        for put in self.waiting:
            put(self)

    @cached_property
    def places(self) -> dict[int, Path | None]:
        """Where each object is, by its id. No path leads into a set or to a dict's key."""
        places: dict[int, Path | None] = {}
        # What a hook has put in a field comes last, since that field may be links itself.
        queue: deque[tuple[Any, Path | None, bool]] = deque([(self._root, (), False)])
        while queue:
            value, path, is_late = queue.popleft()
            if id(value) in places and not is_late:
                self._repeated.add(places[id(value)])
            if is_immutable(value) or id(value) in places:
                continue
            if is_record(value) or not (is_late or type(value) in (tuple, frozenset)):
                places[id(value)] = path
            late = late_fields(type(value))
            for key, part in _members(value).items():
                entry = part, None if path is None else (*path, key), is_late or key in late
                queue.append(entry) if key in late else queue.appendleft(entry)
            if isinstance(value, set | frozenset | dict):
                queue += ((each, None, is_late) for each in value if not is_immutable(each))
        return places

    def anchor(self, home: Path | None, targets: Iterable[Path]) -> int | None:
        """How many steps above an object its anchor is, or None if that must be the root."""
        if home is None:
            return None
        depth = len(home)
        for path in targets:
            while path[:depth] != home[:depth]:
                depth -= 1
        below = (home[:end] for end in range(depth + 1, len(home) + 1))
        return len(home) - depth if self._repeated.isdisjoint(below) else None

    def follow(self, start: Path, path: Iterable[Any]) -> Any:
        value = self._root
        for step in (*start, *path):
            if id(value) not in self._members:
                self._members[id(value)] = _members(value)
            if step not in self._members[id(value)]:
                raise Misfit("an attribute points at a part that is gone", "Put that part back")
            value = self._members[id(value)][step]
        return value

    def reach(self, owner: object, name: str, attribute: object) -> Reach:
        reach, home = Reach(), self.places.get(id(owner))
        own = None if home is None else (*home, name)
        is_open: dict[int, bool] = {}

        def visit(value: Any, is_behind: bool, depth: int) -> None:
            path = self.places.get(id(value), own)
            if id(value) in self.places and not (own and path and path[: len(own)] == own):
                if is_behind or path is None:
                    reach.is_tangled = True
                    reach.leads_back |= value is owner or is_within(home, path)
                else:
                    reach.targets[id(value)] = path
            elif is_open.get(id(value)) or depth >= MAX_DEPTH:
                reach.is_tangled = True
            elif id(value) not in is_open:
                is_open[id(value)] = True
                for part in _contents(value):
                    if not is_immutable(part):
                        visit(part, is_behind or is_record(value), depth + 1)
                is_open[id(value)] = False

        visit(attribute, False, 0)
        return reach


def is_within(path: Path | None, outer: Path | None) -> bool:
    return path is not None and outer is not None and path[: len(outer)] == outer


def late_fields(kind: type) -> list[str]:
    """Those that no constructor takes, and that a hook therefore sets."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if not field.init]


def _members(value: Any) -> dict[Any, Any]:
    """The parts that a path can lead to, by the step that does."""
    if dataclasses.is_dataclass(kind := type(value)):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(kind)}
    if is_record(value):
        return {name: getattr(value, name, None) for name in (*kind.model_fields, "model_extra")}
    items = value.values() if isinstance(value, dict) else value
    return dict(enumerate(items)) if isinstance(value, list | tuple | deque | dict) else {}


def _contents(value: Any) -> Iterable[Any]:
    if is_record(value):
        return attributes_of(value).values()
    keys = value if isinstance(value, set | frozenset | dict) else ()
    return [*keys, *_members(value).values()]
