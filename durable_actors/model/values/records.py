"""What the shapes of classes with named fields have in common.

An object is stored as its *state*: its fields and its other attributes, by name. It is rebuilt by
setting them. The names are in a header, and the work that they call for is planned once for each.
The fields' shapes are built on first use, which is what lets a class refer to itself.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from durable_actors.model.values import tables, wire
from durable_actors.model.values.containers import wrong_type
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.shape import Misfit, Shape, Walk, deeper

State = dict[str, Any]
#: The default factories that give the same on every replay.
EMPTY = (list, dict, set, frozenset, tuple)


class Field(NamedTuple):
    shape: Shape
    required: bool
    #: Gives its value in an object that was stored before it was added, if that is no guess.
    default: Callable[[], Any] | None = None


class Plan:
    """How to write or read the objects that have one header."""

    def __init__(self, header: wire.Header, cls: Any, shapes: list[Shape]) -> None:
        self.header, self.cls, self.shapes = header, cls, shapes
        self.names = header.fields + header.hidden
        self.cells = list(zip(self.names, shapes, strict=True))
        self.record, self.table = wire.marker(wire.RECORD, header), wire.marker(wire.TABLE, header)
        self.given = set(header.fields).difference(header.unset)
        #: If the class has changed: all attributes in today's order, and defaults for new ones.
        self.changes: dict[str, Callable[[], Any] | None] = {}


class Record(Shape):
    is_root = False

    def __init__(self, cls: Any, fields: Callable[[], dict[str, Field]]) -> None:
        self.name, self._cls, self._find_fields = cls.__name__, cls, fields
        self._writer: Callable[..., Plan] = lru_cache(maxsize=256)(self._plan_writing)
        self._reader = lru_cache(maxsize=256)(self._plan_reading)

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return self._find_fields()

    @cached_property
    def _private(self) -> dict[str, Field]:
        """Attributes that the class declares, and that are not fields."""
        return {}

    def _states(self, values: list[Any]) -> tuple[list[State], Collection[str] | None] | None:
        """Their states, and the fields that were given if the class tracks that. None if uneven."""
        raise NotImplementedError

    def _build(self, plan: Plan, states: list[State]) -> list[Any]:
        raise NotImplementedError

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        """Make an object from plain data."""
        raise NotImplementedError

    def _dump_partly(self, value: Any, header: wire.Header, cells: State, left: State) -> Any:
        """The tree of an object of which the attributes in `left` cannot be stored, and why not."""
        raise next(iter(left.values()))

    def _partial(self, header: wire.Header, cells: State, is_partial: bool) -> list[Any]:
        fields = tuple(name for name in header.fields if name in cells)
        hidden = tuple(name for name in cells if name not in fields)
        unset = (*header.unset, *(name for name in header.hidden if name not in cells))
        header = replace(header, fields=fields, unset=unset, hidden=hidden, is_partial=is_partial)
        return [wire.marker(wire.RECORD, header), *cells.values()]

    def _has_lost(self, left: State) -> bool:
        """Whether any of these attributes is more than a cache that fills again by itself."""
        return not all(isinstance(getattr(self._cls, n, None), cached_property) for n in left)

    def _rejected(self, error: Exception) -> Misfit:
        problem = (
            f"rebuilding {self.name} raised {type(error).__name__}"  # its text may quote values
        )
        return Misfit(problem, "Make the class accept the values of its own fields")

    def _class_named(self, name: str) -> Any:
        return self._cls

    def _is_ours(self, kind: type) -> bool:
        return False

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if (kind := type(value)) is not self._cls and not self._is_ours(kind):
            raise wrong_type(value, [self._cls], self.name)
        [state], given = self._states([value])  # type: ignore[misc]
        plan, inner = self._writer(kind, given, *state), deeper(depth)
        tree, left = [plan.record], {}
        for name, shape in plan.cells:
            part = state[name]
            try:
                tree.append(part if type(part) in shape.direct else shape.dump(part, inner, walk))
            except Misfit as misfit:
                left[name] = misfit.within("[<key>]" if name == wire.EXTRA else f".{name}")
            except RecursionError:
                if name in self._fields:
                    raise
                left[name] = Misfit("it contains itself").within(f".{name}")
        if not left:
            return tree
        cells = dict(zip((n for n in plan.names if n not in left), tree[1:], strict=True))
        return self._dump_partly(value, plan.header, cells, left)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if wire.code_of(tree) != wire.RECORD:
            if walk.is_exact:
                raise self.wrong_tree(tree)
            walk.has_validated = True
            return self._validate(tree, depth, walk)
        if walk.is_exact and wire.class_name(tree) != self.name.partition("[")[0]:
            raise self.wrong_tree(tree)
        plan = self._reader(tree[0].data)
        state = self._load_state(plan, tree, deeper(depth), walk)
        if plan.header.is_partial:  # the hook gets a copy, which it may change
            return self._rebuild(plan, state, self._load_state(plan, tree, depth + 1, Walk()))
        return self._build(plan, [state])[0]

    def _rebuild(self, plan: Plan, state: State, copy: State) -> Any:
        """Run the class's hook on `copy`, and then overwrite what it did with `state`."""
        return self._build(plan, [state])[0]

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        if not (kind is self._cls or self._is_ours(kind)) or not (found := self._states(values)):
            return None
        states, given = found
        plan = self._writer(kind, given, *states[0])
        names = plan.names
        if not names or len(set(map(len, states))) > 1:
            return None
        try:
            rows = list(map(itemgetter(*names), states))
            rows = rows if len(names) > 1 else list(zip(rows))
            return [plan.table, *tables.dump_columns(plan.shapes, rows, depth, walk)]
        except (KeyError, RecursionError):
            raise Misfit("they are uneven") from None

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        if tree[0].code != wire.TABLE or not (name := wire.read_header(tree[0].data).name):
            return None
        plan = self._reader(tree[0].data)
        if plan.changes or plan.header.is_partial or (walk.is_exact and name != self.name):
            return None
        states = tables.load_rows(plan.shapes, plan.names, tree, depth, walk)
        return states and self._build(plan, states)

    def _load_state(self, plan: Plan, tree: list[Any], depth: int, walk: Walk) -> State:
        state = {}
        try:
            for (name, shape), cell in zip(plan.cells, tree[1:], strict=True):
                state[name] = cell if type(cell) in shape.direct else shape.load(cell, depth, walk)
        except Misfit as misfit:
            raise misfit.within(f".{name}") from None
        if plan.changes:
            return {n: make() if make else state[n] for n, make in plan.changes.items()}
        return state

    def _shape(self, name: str) -> Shape:
        field = self._fields.get(name) or self._private.get(name)
        return ANY if field is None else field.shape

    def _plan_writing(self, kind: type, given: Collection[str] | None, *names: str) -> Plan:
        fields = tuple(name for name in self._fields if name in names)
        given = names if given is None else given
        unset = [n for n in self._fields if n not in given or n not in names]
        unset += (name for name in self._private if name not in names)
        hidden = sorted(n for n in names if n not in self._fields and not n.endswith("__"))
        header = wire.Header(
            kind.__name__, fields, tuple(unset), tuple(hidden), False, self.is_root
        )
        return Plan(header, kind, [self._shape(name) for name in (*fields, *hidden)])

    def _plan_reading(self, data: bytes) -> Plan:
        header = wire.read_header(data)
        names = header.fields + header.hidden
        plan = Plan(header, self._class_named(header.name), list(map(self._shape, names)))
        for name in names:
            if name.endswith("__") or (name in header.fields and name not in self._fields):
                problem = f"the stored field {name[:100]!r} is not one of {self.name}"
                raise Misfit(problem, "Put it back, under the same name")
        order: dict[str, Callable[[], Any] | None] = {}
        for name, field in (self._fields | self._private).items():
            if name in names:
                order[name] = None
            elif name not in header.unset and wire.WHOLE not in names:
                order[name] = self._default(name, field)
        order |= {name: None for name in names if name not in order}
        plan.changes = {} if tuple(order) == names else order
        return plan

    def _default(self, name: str, field: Field) -> Callable[[], Any]:
        if field.default is None:
            raise Misfit(
                f"the field {name!r} of {self.name} is missing",
                "Supply it, or give it a constant default or an empty built-in container",
            )
        return field.default
