"""Objects with attributes that only their class's hook can give back.

A compiled pattern cannot be stored, and a copy of an index would no longer follow the fields that
it points into. Such an object is stored *partly*. Reading it runs the hook, and then overwrites the
result with what was stored. Writing it tries that once, and refuses it if it would differ.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cached_property
from itertools import repeat
from operator import is_
from typing import Any

from msgspec.structs import replace

from durable_actors.model.values import wire
from durable_actors.model.values.equality import alike, equal, parts_of
from durable_actors.model.values.plain import BUILT_IN
from durable_actors.model.values.records import Left, Plan, Record, State
from durable_actors.model.values.shape import Misfit, Walk

_IMMUTABLE = BUILT_IN - {list, dict, set, tuple}
_FOLLOWS = Misfit("it follows from the fields, and the class's hook gives another")


class Derived:
    """Stands in a state for an attribute that only a hook can give back."""

    def __init__(self, parent: object = None) -> None:
        #: The attribute, if it holds the object itself.
        self.parent = parent


class Deriving(Record):
    """The shape of a class that may have a hook, such as `__post_init__`."""

    def _run_hook(self, plan: Plan, state: State) -> Any:
        """Make an object in the way that lets its class derive what is not stored."""
        raise NotImplementedError

    def _overwrite(self, value: Any, state: State) -> None:
        raise NotImplementedError

    def _aids(self, value: Any, left: Left) -> Iterator[Callable[[], State]]:
        """Further cells, any of which may let the hook give back the attributes in `left`."""
        yield dict

    def _is_back(self, back: Any, value: Any, name: str) -> bool:
        name = "model_extra" if name == wire.EXTRA else name
        return alike(getattr(back, name), getattr(value, name))

    def _mark_derived(self, value: Any, state: State) -> State:
        """Leave out what is cached, and put `Derived` for what only the hook can give back."""
        held: set[int] | None = None
        for name in state.keys() - self._fields.keys() - {wire.EXTRA}:
            if isinstance(getattr(self._cls, name, None), cached_property):
                del state[name]
            elif "hash" in name and name in names_used_by(self._cls.__hash__):
                state[name] = Derived()  # the hash of a str differs in the next process
            elif _holds(state[name], value):
                state[name] = Derived(state[name])
            elif ours := _identities([state[name]]):
                held = held or _identities([value])
                if not ours.isdisjoint(held):  # a copy would no longer follow the fields
                    state[name] = Derived(state[name] if id(value) in ours else None)
        return state

    def _dump_state(self, value: Any, plan: Plan, state: State, depth: int, walk: Walk) -> Any:
        cells, left = self._dump_cells(plan, state, depth, walk)
        if not left and id(value) not in walk.parents:
            return [plan.mark, *cells.values()]
        left |= {n: _FOLLOWS.within(f".{n}") for n in left if type(state[n]) is Derived}
        return self._dump_partly(value, plan, state, cells, left, walk)

    def _dump_partly(
        self, value: Any, plan: Plan, state: State, cells: State, left: Left, walk: Walk
    ) -> Any:
        wrong = list(left)
        for aid in self._aids(value, left):
            with contextlib.suppress(Exception):
                tree = partial_tree(plan.header, cells | aid(), True)
                back = self.load(wire.decode(wire.encode(tree)), 0, Walk())
                wrong = [name for name in left if not self._is_back(back, value, name)]
                if not wrong and equal(back, value):
                    return tree
        raise left[(wrong or list(left))[0]]

    def _assemble(self, plan: Plan, tree: list[Any], depth: int, walk: Walk) -> Any:
        if not plan.header.is_partial or walk.skips_hooks:
            return super()._assemble(plan, tree, depth, walk)
        # What the hook derives may refer to the fields, so those that it has not changed stay.
        value = self._run_hook(plan, self._load_state(plan, tree, depth, walk))
        stored = self._load_state(plan, tree, depth, Walk(skips_hooks=True))
        fields = {n for n in stored if n in self._fields and type(stored[n]) is not Derived}
        changed = {n for n in fields if not equal(getattr(value, n, Derived), stored[n])}
        if changed := changed | (stored.keys() - self._fields.keys() - {wire.WHOLE}):
            again = self._load_state(plan, tree, depth, Walk(), only=changed)
            self._overwrite(value, {name: again[name] for name in again if name in changed})
        return value

    def _rejected(self, error: Exception) -> Misfit:
        # The error's own text may quote the value.
        problem = f"rebuilding {self.name} raised {type(error).__name__}"
        misfit = Misfit(problem, "Make the class accept the values of its own fields")
        if type(error).__name__ == "ValidationError" and hasattr(error, "error_count"):
            first = [*error.errors()[0]["loc"], None][0]  # type: ignore[attr-defined]
            return misfit.within(f".{first}") if first in self._fields else misfit
        return misfit


def partial_tree(header: wire.Header, cells: State, is_partial: bool) -> list[Any]:
    """A field that cannot be stored keeps its place, with a mark, and the hook supplies it."""
    fields = [cells.pop(name, wire.named(wire.WHOLE, None)) for name in header.fields]
    unset = (*header.unset, *(name for name in header.hidden if name not in cells))
    header = replace(header, unset=unset, hidden=tuple(cells), is_partial=is_partial)
    return [wire.marker(wire.RECORD, header), *fields, *cells.values()]


def names_used_by(method: object) -> tuple[str, ...]:
    code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
    return () if code is None else code.co_names


def _holds(parent: Any, child: object) -> bool:
    """A quick test for the usual link to a parent, which saves walking a tree for each node."""
    fields = (
        (part for _, part in parts_of(parent)) if dataclasses.is_dataclass(type(parent)) else ()
    )
    return any(type(part) is list and any(map(is_, part, repeat(child))) for part in fields)


def _identities(values: Iterable[Any]) -> set[int]:
    """The ids of all the mutable objects that these are or hold."""
    found, stack = set[int](), list(values)
    while stack:
        value = stack.pop()
        if type(value) in _IMMUTABLE or isinstance(value, Enum) or id(value) in found:
            continue
        if type(value) is not tuple:
            found.add(id(value))
        stack += (part for _, part in parts_of(value))
    return found
