"""Shapes that choose among alternatives: enums, literals and unions.

The bytes do not say which member of a union was meant. So `load` tries them all and
insists that those which fit agree, and `dump` refuses a value for which they would not.
The order of the members therefore never matters.

Trying every member at every level of a recursive union would take exponential time. The
memo keeps each union's verdict on each node, so that it is reached only once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from durable_actors.model.values.equality import equal
from durable_actors.model.values.plain import ANY, Plain
from durable_actors.model.values.shape import Memo, Misfit, Shape, WrongType, type_name
from durable_actors.model.values.wire import ATOMS


class Member(Shape):
    """A member of an enum, or a combination of flags, stored as its value."""

    keeps_atoms = False

    def __init__(self, cls: type[Enum]) -> None:
        self.name = cls.__name__
        self._cls = cls

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        if type(value) is not self._cls:
            raise WrongType(type(value), self.name)
        try:
            tree = _ENUM_VALUE.dump(value.value, depth, memo)
        except Misfit as misfit:
            raise misfit.within(".value") from None
        if self.load(tree, depth, memo) != value:
            raise Misfit(f"this member of {self.name} cannot be found again by its value")
        return tree

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        value = ANY.load(tree, depth, memo)
        try:
            member = self._cls(value)
        except Exception:
            member = None
        # The lookup alone would take True for 1.
        if member is None or type(member.value) is not type(value):
            raise Misfit(f"found {type_name(type(value))} that is not a value of {self.name}")
        return member


_ENUM_VALUE = Plain("Give the enum's members built-in values")


class OneOf(Shape):
    """A `Literal`."""

    def __init__(self, options: Sequence[Any]) -> None:
        self.name = f"Literal[{', '.join(map(repr, options))}]"
        self._options = options
        self.keeps_atoms = not any(isinstance(option, Enum) for option in options)

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        if not any(type(option) is type(value) for option in self._options):
            raise WrongType(type(value), self.name)
        if not any(equal(option, value) for option in self._options):
            raise self._not_listed(value)
        tree = ANY.dump(_stored(value), depth, memo)
        self.load(tree, depth, memo)
        return tree

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        value = ANY.load(tree, depth, memo)
        found = [option for option in self._options if equal(_stored(option), value)]
        if not found:
            raise self._not_listed(value)
        if len(found) > 1:
            raise _ambiguous(type(found[0]).__name__, type(found[1]).__name__)
        return found[0]

    def _not_listed(self, value: object) -> Misfit:
        return Misfit(f"found {type_name(type(value))} that is not one of {self.name}")


def _stored(option: object) -> object:
    return option.value if isinstance(option, Enum) else option


def _ambiguous(one: str, other: str) -> Misfit:
    return Misfit(
        f"the union is ambiguous, because once stored this fits both {one} and {other}",
        "Make them differ, for example by a Literal field in each",
    )


class Union(Shape):
    def __init__(self, members: Sequence[Shape]) -> None:
        self.name = " | ".join(member.name for member in members)
        self._members = members
        # An enum could claim an atom that another member takes as it is, and a member that
        # is not built yet could be an enum.
        if all(member.keeps_atoms for member in members):
            self.direct = frozenset().union(*(member.direct for member in members))
        else:
            self.keeps_atoms = False

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        return self._once(self._dump, value, depth, memo)

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        return self._once(self._load, tree, depth, memo)

    def _once(
        self, step: Callable[[Any, int, Memo], Any], node: Any, depth: int, memo: Memo
    ) -> Any:
        if type(node) in ATOMS:
            return node if type(node) in self.direct else step(node, depth, memo)
        key = (step, id(node), depth)
        if key not in memo:
            # The node is kept with the verdict so that its id cannot be reused.
            try:
                memo[key] = node, step(node, depth, memo), None
            except Misfit as misfit:
                memo[key] = node, None, misfit
        _, result, refused = memo[key]
        if refused is not None:
            raise refused.with_traceback(None)
        return result

    def _dump(self, value: Any, depth: int, memo: Memo) -> Any:
        misfits = []
        for member in self._members:
            try:
                tree = member.dump(value, depth, memo)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            if self._fitting(tree, depth, memo, [], leave_out=member):
                self.load(tree, depth, memo)  # raises unless they agree
            return tree
        raise self._nearest(misfits)

    def _load(self, tree: Any, depth: int, memo: Memo) -> Any:
        misfits: list[Misfit] = []
        fits = self._fitting(tree, depth, memo, misfits)
        if not fits:
            raise self._nearest(misfits)
        member, value = fits[0]
        for rival, other in fits[1:]:
            if not equal(value, other):
                raise _ambiguous(member.name, rival.name)
        return value

    def _fitting(
        self,
        tree: Any,
        depth: int,
        memo: Memo,
        misfits: list[Misfit],
        leave_out: Shape | None = None,
    ) -> list[tuple[Shape, Any]]:
        fits = []
        for member in self._members:
            if member is not leave_out:
                try:
                    fits.append((member, member.load(tree, depth, memo)))
                except Misfit as misfit:
                    misfits.append(misfit)
        return fits

    def _nearest(self, misfits: list[Misfit]) -> Misfit:
        """The complaint of the member that got furthest into the value."""
        best = max(misfits, key=lambda misfit: (len(misfit.path), type(misfit) is not WrongType))
        return WrongType(best.found, self.name) if type(best) is WrongType else best
