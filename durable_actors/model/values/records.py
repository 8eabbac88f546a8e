"""What the shapes of classes with named fields have in common.

An object is stored as its *state*: its fields and its other attributes, by name. It is rebuilt by
setting them. The names are in a header, and the work that they call for is planned once for each.
The fields' shapes are built on first use, which is what lets a class refer to itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, get_origin

from msgspec.msgpack import Ext
from msgspec.structs import replace

from durable_actors.model.values import compiled, copies, wire
from durable_actors.model.values.containers import wrong_type
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.scope import may_have_been
from durable_actors.model.values.shape import (
    Apart,
    Misfit,
    Shape,
    Untouched,
    Walk,
    WrongType,
    deeper,
)

Attributes = dict[str, Any]
#: The attributes that cannot be stored, and why not.
Left = dict[str, Misfit]
#: The default factories that give the same on every replay.
_EMPTY = (list, dict, set, frozenset, tuple)


class Field(NamedTuple):
    shape: Shape
    required: bool
    #: Gives its value in an object that was stored before it was added, if that is no guess.
    default: Callable[[], Any] | None = None
    #: For plain data: the shape with the checks that its annotation may have.
    checked: Shape | None = None


class Default(NamedTuple):
    tree: Any
    #: Its class knows whether the field was given.
    is_tracked: bool


def is_empty_container(factory: object) -> bool:
    return (get_origin(factory) or factory) in _EMPTY


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Layout:
    """How to write or read the objects that have one header."""

    def __init__(self, header: wire.Header, cls: Any, shapes: list[Shape]) -> None:
        self.header, self.cls = header, cls
        self.mark = wire.marker(wire.RECORD, header)
        self.cells = list(zip(header.fields + header.hidden, shapes, strict=True))
        #: The attributes that have links.
        self.linked = [name[1:] for name in header.hidden if name.startswith(wire.LINKED)]
        self.given = set(header.fields).difference(header.unset).union(header.also_set)
        #: If the class has changed: all attributes in today's order, and defaults for new ones.
        self.changes: dict[str, Callable[[], Any] | None] = {}
        #: What the class has gained since.
        self.gained: list[str] = []
        #: The same, if it has a hook that may have a say in that.
        self.lacks: list[str] = []
        #: The words of `hooks.indirect` that are new, for which the hooks have to be tried too.
        self.hints: list[str] = []
        #: The header names a class that the module still has beside this one.
        self.is_other = False
        #: That, or its name differs and it lacks fields. Sent so, it is of a sender's own class.
        self.is_foreign = False
        self.quick: compiled.Compiled | None = None
        self.compile: Callable[[], compiled.Compiled] | None = None
        self._uses = 0

    def use(self, times: int = 1) -> compiled.Compiled | None:
        """Compiling pays only for a layout that comes again."""
        self._uses += times
        if self.quick is None and self.compile is not None and self._uses >= 3:
            self.quick = self.compile()
        return self.quick


_ANY_RECORD = compiled.Recipe("s, g = state_of(v)", "g != given", "v = build({})")


class RecordShape(Shape):
    is_marked, is_root = True, False
    #: For objects that have only fields, and what it uses besides `cls` and `given`.
    _recipe: compiled.Recipe | None = None
    _ingredients: Mapping[str, Any] = {}
    #: For the dict of a model's extra fields.
    _extra: Shape = ANY
    #: Attributes that are not declared, and that a hook may set.
    _derived: Collection[str] = ()
    #: See `hooks.indirect`.
    _indirect: tuple[str, ...] = ()
    #: See `hooks.see_parts`.
    _sees_parts = False

    def __init__(
        self, cls: Any, fields: Callable[[], dict[str, Field]], attribute: Shape = ANY
    ) -> None:
        self._attribute = Apart(attribute)
        self.name, self._cls, self._find_fields = cls.__name__, cls, fields
        self._bare_name = self.name.partition("[")[0]
        self._writer: Callable[..., Layout] = lru_cache(maxsize=256)(self._plan_writing)
        self._reader = lru_cache(maxsize=256)(self._plan_reading)
        #: Most objects are laid out as the one before.
        self._latest: compiled.Compiled | None = None

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return self._find_fields()

    @cached_property
    def _private(self) -> dict[str, Field]:
        """Attributes that the class declares, and that are not fields."""
        return {}

    def _state(self, value: Any) -> tuple[Attributes, set[str] | None]:
        """Also the fields that were given, if the class keeps track of that."""
        raise NotImplementedError

    def _flat_state(self, value: Any) -> tuple[Attributes, set[str] | None]:
        """For compiled code. It is empty if the object has to go the general way."""
        return self._state(value)

    def _build(self, plan: Layout, state: Attributes) -> Any:
        raise NotImplementedError

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        """Make an object from plain data."""
        raise NotImplementedError

    def _class_named(self, name: str) -> Any:
        return self._cls

    def _is_ours(self, kind: type) -> bool:
        return False

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if depth >= copies.DEEP and not walk.is_measured:
            copies.check(walk)
        inner = deeper(depth)
        if (latest := self._latest) and walk.is_quick:
            try:
                if (tree := latest.dump(value, inner, walk)) and walk.is_quick:
                    return tree
            except Misfit:
                walk.is_quick = False
        if type(value) is not self._cls and not self._is_ours(type(value)):
            raise wrong_type(value, [self._cls], self.name)
        return self._dump_object(value, inner, walk)

    def _dump_object(self, value: Any, depth: int, walk: Walk) -> Any:
        state, given = self._state(value)
        plan = self._plan(value, state, given)
        cells, left = self._dump_cells(plan, state, depth, walk)
        for misfit in left.values():
            raise misfit
        return [plan.mark, *cells.values()]

    def _dump_cells(
        self, plan: Layout, state: Attributes, depth: int, walk: Walk
    ) -> tuple[Attributes, Left]:
        cells, left = {}, {}
        for name, shape in plan.cells:
            part = state[name]
            try:
                cells[name] = part if type(part) in shape.direct else shape.dump(part, depth, walk)
            except Misfit as misfit:
                left[name] = misfit.within("[<key>]" if name == wire.EXTRA else f".{name}")
        return cells, left

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        head = tree[0] if type(tree) is list and tree else None
        is_record = type(head) is Ext and head.code == wire.RECORD
        if walk.is_exact and not (is_record and wire.class_name(tree) == self._bare_name):
            raise self.wrong_tree(tree)
        if is_record:
            plan = None
            try:
                plan = self._reader(tree[0].data)
                if plan.is_foreign and walk.is_first and not walk.is_own:
                    walk.has_validated = True
                    return self._validate(wire.unmarked(tree), depth, walk)
                depth, walk.is_typed = deeper(depth), True
                if (quick := plan.quick or plan.use()) and walk.is_quick:
                    try:
                        value = quick.load(tree, depth, walk)
                        if not (walk.grown and self._sees_parts):
                            return value
                    except Misfit:
                        pass
                    walk.is_quick = False
                if plan.is_other:
                    self.take_for_ours(wire.class_name(tree), walk)
                value = self._assemble(plan, tree, depth, walk)
                if plan.gained:
                    walk.grown = walk.grown or {}
                    walk.grown[id(value)] = value, plan.gained
                return value
            except Misfit as misfit:
                header, may_be_foreign = (
                    wire.read_header(tree[0].data),
                    walk.is_first and not walk.is_own,
                )
                if plan or not (may_be_foreign and self._extends(header)):
                    misfit.is_outdated = self._succeeds(header)
                    raise
            tree = wire.unmarked(tree)
        walk.has_validated = True
        return self._validate(tree, depth, walk)

    def _assemble(self, plan: Layout, tree: list[Any], depth: int, walk: Walk) -> Any:
        return self._build(plan, self._load_state(plan, tree, depth, walk))

    def _succeeds(self, header: wire.Header) -> bool:
        """Whether ours is that class as it is today, perhaps under another name."""
        if (name := header.name.partition("[")[0]) == self._bare_name:
            return True
        is_akin = self.name not in header.rivals and self._fields.keys() & header.fields
        return bool(is_akin) and may_have_been(self._cls, name)

    def _extends(self, header: wire.Header) -> bool:
        """Whether that is another class, such as a client's own, whose fields ours all has."""
        is_other = header.name != self.name and self.name not in header.rivals
        return is_other and self.can_hold(header.fields)

    def outline(self) -> tuple[object, Sequence[Shape]]:
        fields = sorted((self._fields | self._private).items())
        names = [(name, field.required, field.default is None) for name, field in fields]
        own = self.name, names, self._derived, self._indirect
        return own, [field.checked or field.shape for _, field in fields]

    def marks(self) -> set[str]:
        return {self.name}

    def can_hold(self, fields: Collection[str]) -> bool:
        return self._fields.keys() >= set(fields)

    def has_more(self, fields: set[str]) -> bool:
        return self._fields.keys() > fields

    def defaults(self) -> dict[str, Default | None]:
        """For each field, the default that a stored object would take if it lacked it."""
        found: dict[str, Default | None] = dict.fromkeys(self._fields)
        is_tracked = hasattr(self._cls, "__pydantic_fields_set__")
        for name, field in self._fields.items():
            if field.default is not None:
                with contextlib.suppress(Misfit):
                    data = wire.encode(field.shape.dump_whole(field.default(), 0, Walk()))
                    found[name] = Default(wire.decode(data), is_tracked)
        return found

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        if kind is not self._cls and not self._is_ours(kind):
            return None
        latest = self._latest if kind is self._cls else None
        if not (latest and (tree := latest.dump_table(values, deeper(depth), walk))):
            quick = self._plan(values[0], *self._state(values[0])).use(3)
            tree = quick and quick.dump_table(values, deeper(depth), walk)
        return tree

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        head = tree[0]
        if head.code != wire.TABLE or not (name := wire.read_header(head.data).name):
            return None
        if walk.is_exact and name != self.name:
            return None
        if not (quick := (plan := self._reader(head.data)).quick or plan.use(3)):
            return None
        walk.is_typed = True
        values = quick.load_table(tree, deeper(depth), walk)
        if walk.grown and self._sees_parts:
            walk.is_quick = False  # compiled code runs no hook
            return None
        return values

    def _plan(self, value: Any, state: Attributes, given: set[str] | None) -> Layout:
        plan = self._writer(type(value), given if given is None else frozenset(given), *state)
        if plan.cls is self._cls and not plan.header.hidden:
            self._latest = plan.use() or self._latest
        return plan

    def _compile(self, plan: Layout, given: set[str] | None) -> Layout:
        if 0 < len(plan.cells) <= compiled.MOST_COLUMNS and not plan.linked:
            is_simple = not plan.header.hidden and len(plan.cells) == len(self._fields)
            recipe = self._recipe if is_simple and self._recipe else _ANY_RECORD
            names = {
                "cls": plan.cls,
                "given": given,
                "state_of": self._flat_state,
                **self._ingredients,
            }
            shapes, build = [shape for _, shape in plan.cells], partial(self._build, plan)
            plan.compile = partial(
                compiled.functions, recipe, plan.header, shapes, build=build, **names
            )
        return plan

    def _load_state(
        self, plan: Layout, tree: list[Any], depth: int, walk: Walk, only: Collection[str] = ()
    ) -> Attributes:
        state = {}
        try:
            for (name, shape), cell in zip(plan.cells, tree[1:], strict=True):
                state[name] = (
                    cell
                    if type(cell) in shape.direct or (only and name not in only)
                    else shape.load(cell, depth, walk)
                )
        except Misfit as misfit:
            if misfit.is_outdated and plan.header.name == self.name and name in plan.header.hidden:
                raise misfit.as_unreadable().within(f".{name}") from None  # no digest has its class
            raise misfit.within(f".{name}") from None
        if plan.changes:
            return {n: make() if make else state[n] for n, make in plan.changes.items()}
        return state

    def _shape(self, name: str) -> Shape:
        if name in self._fields:
            return self._fields[name].shape
        if name in self._private:
            return Apart(self._private[name].shape)
        if name.startswith(wire.LINKED):
            return Untouched()
        return {wire.EXTRA: self._extra, wire.WHOLE: ANY}.get(name, self._attribute)

    def _plan_writing(self, kind: type, given: Collection[str] | None, *names: str) -> Layout:
        fields = tuple(name for name in self._fields if name in names)
        unset = [n for n in self._fields if n not in names or not (given is None or n in given)]
        unset += (name for name in (*self._private, *self._derived) if name not in names)
        hidden = sorted(n for n in names if n not in self._fields and not _is_dunder(n))
        also_set = tuple(n for n in sorted(given or ()) if n in hidden or wire.LINKED + n in hidden)
        own = tuple(name for name in hidden if name in self._private or name in self._derived)
        header = wire.Header(kind.__name__, fields, tuple(unset), tuple(hidden))
        header = replace(
            header, is_root=self.is_root, also_set=also_set, own=own, indirect=self._indirect
        )
        plan = Layout(header, kind, [self._shape(name) for name in (*fields, *hidden)])
        return self._compile(plan, None if given is None else set(given))

    def _plan_reading(self, data: bytes) -> Layout:
        header = wire.read_header(data)
        names = header.fields + header.hidden
        plan = Layout(header, self._class_named(header.name), list(map(self._shape, names)))
        if self.name in header.rivals and header.name != self.name:
            raise WrongType(header.name, self.name)
        for name in names:
            if name not in self._fields and (name in header.fields or _is_dunder(name)):
                problem = f"the stored field {name[:100]!r} is not one of {self.name}"
                raise Misfit(problem, "Put it back, under the same name")
        declared, known = self._fields | self._private, {*names, *header.unset}
        places = [*declared, *self._derived]
        gained = [n for n in places if n not in known and (n in declared or n not in plan.linked)]
        if gained and (lost := [name for name in header.own if name not in places]):
            problem = f"{self.name} now has {gained[0]!r}, and not the stored {lost[0][:100]!r}"
            raise Misfit(problem, "Put it back, under the same name")
        order: dict[str, Callable[[], Any] | None] = {}
        for name, field in declared.items():
            if name in names:
                order[name] = None
            elif name in gained and (field.default or not self._is_left_to_hook(name)):
                order[name] = self._default(name, field)
        order |= {name: None for name in names if name not in order}
        plan.changes = {} if tuple(order) == names else order
        plan.gained = gained
        if gained and self._has_hook_for(gained):
            plan.lacks = gained
        plan.hints = [word for word in self._indirect if word not in header.indirect]
        name = header.name.partition("[")[0]
        plan.is_other = name != self._bare_name and not may_have_been(self._cls, name)
        lacks_fields = name != self._bare_name and not self._fields.keys().isdisjoint(gained)
        plan.is_foreign = plan.is_other or lacks_fields
        is_general = plan.changes or plan.lacks or plan.hints or header.is_partial or plan.is_other
        return plan if is_general else self._compile(plan, plan.given)

    def _is_left_to_hook(self, name: str) -> bool:
        """Whether that is a declared attribute which no caller gives, and only a hook sets."""
        return False

    def _has_hook_for(self, names: Collection[str]) -> bool:
        return False

    def _default(self, name: str, field: Field) -> Callable[[], Any]:
        if field.default is None:
            raise Misfit(
                f"the field {name!r} of {self.name} is missing",
                "Supply it, or give it a constant default or an empty built-in container, as in "
                "default_factory=list",
            )
        return field.default
