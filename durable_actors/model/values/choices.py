"""Shapes that choose among alternatives: enums, literals and unions."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Sequence
from enum import Enum, Flag
from functools import cached_property, lru_cache, reduce
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from durable_actors.model.values import wire
from durable_actors.model.values.containers import wrong_type
from durable_actors.model.values.equality import equal
from durable_actors.model.values.plain import ANY, InstanceOf, Plain
from durable_actors.model.values.records import RecordShape
from durable_actors.model.values.scope import may_have_been
from durable_actors.model.values.shape import LazyShape, Misfit, Shape, Walk, WrongType, type_name

_ENUM_VALUE = Plain("Give the enum's members built-in values")


def _parts(member: Enum) -> list[Any]:
    """Flags go by their single bits, since a name for several may come to stand for others."""
    return list(member) if isinstance(member, Flag) else [member]


def _names(member: Enum) -> str:
    return "|".join(str(each.name) for each in _parts(member))


class EnumShape(Shape):
    """A member of an enum, or a combination of flags, stored as its value."""

    is_marked = True

    def __init__(self, cls: type[Enum]) -> None:
        self.name, self._cls = cls.__name__, cls
        self._trees: dict[str, list[Any]] = {}

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) is not self._cls:
            raise wrong_type(value, [self._cls], self.name)
        if known := self._trees.get(value._name_):
            return known
        [tree] = _ENUM_VALUE.each(_ENUM_VALUE.dump, [value.value], depth, walk, ".value")
        if self._find(tree, depth) != value:
            raise Misfit(f"this member of {self.name} cannot be found again by its value")
        named = wire.named(f"{self.name}[{_names(value)}[{self._after(value)}", tree)
        if value.name in self._cls.__members__ or (value.name and len(self._trees) < 256):
            self._trees[value.name] = named
        return named

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if walk.is_exact and wire.class_name(tree) != self.name:
            raise self.wrong_tree(tree)
        walk.has_validated |= wire.code_of(tree) != wire.NAMED
        names, after, rivals, *_ = f"{wire.detail(tree)}[[".split("[")
        if self.name in rivals.split() and wire.class_name(tree) != self.name:
            raise self.wrong_tree(tree)
        if (name := wire.class_name(tree)) not in ("", self.name) and not may_have_been(
            self._cls, name
        ):
            self.take_for_ours(name, walk)
        try:
            member = self._find(tree, depth, walk.is_typed)
            if names and names != _names(member) and not self._was_renamed(member, names, after):
                problem = f"a member of {self.name} is gone, or has another value now"
                raise Misfit(problem, "Put it back")
        except Misfit as misfit:
            spelled = f"{names}|{after}".split("|")
            is_akin = any(self._named(each) is not None for each in spelled)
            misfit.is_outdated = name == self.name or (is_akin and may_have_been(self._cls, name))
            raise
        return member

    def outline(self) -> tuple[object, Sequence[Shape]]:
        values = (each.value for each in self._cls)
        atoms = [each if type(each) in wire.ATOMS else None for each in values]
        return (self.name, [*self._cls.__members__], atoms), ()

    def marks(self) -> set[str]:
        return {self.name}

    def _after(self, member: Enum) -> str:
        """What shows whether `auto()` has since given this one's number to another.

        That is the next member if any, the last, and how many there are.
        """
        parts, members = _parts(member), list(self._cls)
        if not (isinstance(member.value, int) and parts and parts[-1] in members):
            return ""
        following = [each.name for each in members[members.index(parts[-1]) + 1 :]] or [""]
        return f"{following[0]}|{members[-1].name}|{len(members)}"

    def _named(self, name: str) -> Any:
        """The member of that name, in whatever case, or None."""
        known = self._cls.__members__
        loose = (known[each] for each in known if each.casefold() == name.casefold())
        return known[name] if name in known else next(loose, None)

    def _is_counted(self, member: Any) -> bool:
        """Whether it has the number that `auto()` would give it."""
        members = list(self._cls)
        if member not in members[1:]:
            return member.value in (0, 1)
        before = members[members.index(member) - 1].value
        step = before if isinstance(member, Flag) else 1
        return isinstance(before, int) and member.value in (before + step, 1)

    def _was_renamed(self, member: Enum, names: str, after: str) -> bool:
        """Whether the value still means what it did, although it has other names.

        A name that is still there decides. Failing that, the value does, if it cannot have shifted.
        """
        old, parts = [*map(self._named, names.split("|"))], _parts(member)
        if None not in old:
            return bool(reduce(operator.or_, old) == member)
        if len(old) != len(parts) or any(each not in (None, *parts) for each in old):
            return False
        if not after:
            return True
        *neighbours, count = after.rsplit("|", 2)
        following, last = map(self._named, neighbours)
        members = list(self._cls)
        if following in parts or (last in parts and neighbours[0]):
            return False
        if not any(map(self._is_counted, parts)):
            return True
        if following is not None:
            return (parts[-1], following) in pairwise(members)
        return len(members) == int(count) and last in (None, members[-1])

    def _find(self, tree: Any, depth: int, is_typed: bool = True) -> Any:
        value = tree[1] if wire.code_of(tree) == wire.NAMED else tree
        value = value if type(value) in wire.ATOMS else ANY.load(value, depth, Walk())
        with contextlib.suppress(Exception):
            # The lookup alone would take True for 1, or whatever `_missing_` gives.
            found = (member := self._cls(value)).value
            if type(found) is type(value) and (
                not (is_typed or wire.code_of(tree) == wire.NAMED) or equal(found, value)
            ):
                return member
        raise Misfit(f"found {type_name(type(value))} that is not a value of {self.name}")


class OneOf(Shape):
    """A `Literal`."""

    def __init__(self, options: Sequence[Any]) -> None:
        self.name = f"Literal[{', '.join(map(repr, options))}]"
        self._options: dict[type, list[Any]] = {}
        for option in options:
            self._options.setdefault(type(option), []).append(option)
        self._enums = {kind: EnumShape(kind) for kind in self._options if issubclass(kind, Enum)}

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if (kind := type(value)) not in self._options:
            raise WrongType(type_name(kind), self.name)
        if value not in self._options[kind]:
            raise Misfit(f"found {type_name(kind)} that is not one of {self.name}")
        return self._enums.get(kind, ANY).dump(value, depth, walk)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if tree in self._options.get(type(tree), ()):
            return tree
        for shape in (*self._enums.values(), ANY):
            with contextlib.suppress(Misfit):
                value = shape.load(tree, depth, walk)
                if value in self._options.get(type(value), ()):
                    return value
        misfit = Misfit(f"found a value that is not one of {self.name}")
        misfit.is_outdated = any(wire.class_name(tree) == e.name for e in self._enums.values())
        raise misfit

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        return kind is str and set(values).issubset(self._options.get(str, ())) and values


class Union(Shape):
    """A mark says which member was packed, so `load` first looks for one that fits *exactly*.

    If none does, the data is plain or a class was renamed. Those that fit must then agree, so their
    order never matters. Each choice is kept, or recursion would take exponential time.
    """

    def __init__(self, members: Sequence[Shape]) -> None:
        self.name = " | ".join(member.name for member in members)
        self._given = members
        self._with_rivals = lru_cache(maxsize=256)(self._mark_rivals)
        self.direct = frozenset().union(*(member.direct for member in members))
        if len(others := [member for member in members if member.name != "None"]) == 1:
            self.leaves = others[0].leaves

    @cached_property
    def _members(self) -> list[Shape]:
        """Without `None`, which never gets past `direct`."""
        built = [each.target if isinstance(each, LazyShape) else each for each in self._given]
        self.direct = frozenset().union(*(member.direct for member in built))
        return [member for member in built if member.name != "None"] or built

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        members, misfits = self._members, []
        if type(value) in self.direct:
            return value
        for member in members:
            try:
                tree = member.dump(value, depth, walk)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            if sum(other.name == member.name for other in members) > 1:
                self.load(tree, depth, Walk())  # raises unless the namesakes agree
            if len(members) > 1 and wire.code_of(tree) == wire.RECORD:
                tree[0] = self._with_rivals(tree[0].data)
            elif len(members) > 1 and self._marks:
                return wire.with_rivals(tree, self._marks - member.marks())
            return tree
        raise self._nearest(misfits)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        members = self._members
        if type(tree) in self.direct:
            return tree
        key = (id(self), id(tree), walk.is_exact) if len(members) > 1 else None
        if key is None or type(tree) in wire.ATOMS:
            return self._choose(tree, depth, walk)
        if walk.choices is None:
            walk.choices = {}
        if key not in walk.choices:
            try:  # the tree is kept with the choice, so that its id cannot be reused
                walk.choices[key] = tree, self._choose(tree, depth, walk), None
            except Misfit as misfit:
                walk.choices[key] = tree, None, misfit
        _, value, refused = walk.choices[key]
        if refused is not None:
            raise refused.with_traceback(None)
        return value

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        return len(self._members) == 1 and self._members[0].dump_table(kind, values, depth, walk)

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        return len(self._members) == 1 and self._members[0].load_table(tree, depth, walk)

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return "|", self._given

    def marks(self) -> set[str]:
        return self._marks

    @cached_property
    def _marks(self) -> set[str]:
        self._marks = set()  # an alias may lead back here
        return {name for member in self._members for name in member.marks()}

    def _mark_rivals(self, data: bytes) -> Any:
        header = wire.read_header(data)
        others = (m for m in self._members if m.name != header.name and type(m) is not InstanceOf)
        rivals = [
            m.name for m in others if not isinstance(m, RecordShape) or m.can_hold(header.fields)
        ]
        return wire.marker(wire.RECORD, replace(header, rivals=(*header.rivals, *rivals)))

    def _choose(self, tree: Any, depth: int, walk: Walk) -> Any:
        name, was_exact, had_stripped = wire.class_name(tree), walk.is_exact, walk.stripped
        # If the class is still there, no other may stand in for it.
        members = [m for m in self._members if m.name.partition("[")[0] == name]
        if not members:
            is_record = wire.code_of(tree) == wire.RECORD
            rivals = wire.read_header(tree[0].data).rivals if is_record else ()
            members = [m for m in self._members if m.name not in rivals]
            if is_record and len(self._members) > 1 and (walk.is_replay or walk.is_own):
                # With another name and other fields, a member has been replaced and not renamed.
                fields = {*wire.read_header(tree[0].data).fields}
                members = [
                    m for m in members if not (isinstance(m, RecordShape) and m.has_more(fields))
                ]
        if not members:
            raise self.wrong_tree(tree)
        for walk.is_exact in (True, was_exact) if len(members) > 1 else (was_exact,):
            fits, misfits = list[tuple[Shape, Any]](), []
            for member in members:
                try:
                    fits.append((member, member.load(tree, depth, walk)))
                except Misfit as misfit:
                    misfits.append(misfit)
                    walk.stripped = walk.stripped if fits else had_stripped
            if fits or was_exact:
                break
        walk.is_exact = was_exact
        if not fits:
            raise self._nearest(misfits)
        return fits[0][1] if len(fits) == 1 else _agreed(fits, tree)

    def _nearest(self, misfits: list[Misfit]) -> Misfit:
        """The complaint of the member that got furthest into the value."""
        best = max(misfits, key=lambda m: (m.is_outdated, len(m.path), type(m) is not WrongType))
        return WrongType(best.found, self.name) if type(best) is WrongType else best


def _agreed(fits: list[tuple[Shape, Any]], tree: Any) -> Any:
    def dropped(value: Any) -> int:
        """A model ignores the keys that it does not know, so it fits more than it should."""
        kept = getattr(value, "__pydantic_fields_set__", None)
        return 0 if kept is None or type(tree) is not dict else len(tree) - len(kept)

    fewest = min(dropped(value) for _, value in fits)
    (member, value), *rivals = [fit for fit in fits if dropped(fit[1]) == fewest]
    for rival, other in rivals:
        if not equal(value, other):
            raise Misfit(
                f"the union is ambiguous, because this fits both {member.name} and {rival.name}",
                "Make them differ, for example by a Literal field in each",
            )
    return value
