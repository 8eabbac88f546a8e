"""What every shape has in common, and how a value is refused.

A shape is an annotation made executable. `dump` turns a value into a tree (see `wire`)
and `load` turns a tree into a value; both check as they go and share no mutable part
with their input. A shape that finds something wrong raises `Misfit`, each enclosing shape
adds its step of the path, and `pack` or `unpack` turns the result into a `BadValue`.

Values may be secrets and messages end up in logs, so a `Misfit` is made only of what is
in the code: type names, field names and positions.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

from durable_actors.model.errors import BadValue
from durable_actors.model.values.wire import MALFORMED, decode, encode

MAX_DEPTH = 100

#: What the unions have worked out so far in one `pack` or `unpack`.
Memo: TypeAlias = dict[object, Any]


class Misfit(Exception):
    """Part of a value does not fit its shape."""

    def __init__(
        self,
        problem: str,
        advice: str = "Change the value or the annotation",
        path: tuple[str, ...] = (),
    ) -> None:
        self.problem = problem
        self.advice = advice
        self.path = path

    def within(self, step: str) -> Misfit:
        return Misfit(self.problem, self.advice, (step, *self.path))


class WrongType(Misfit):
    """The value is not even the right kind of thing, so a union looks elsewhere."""

    def __init__(self, found: type, expected: str) -> None:
        super().__init__(f"found {type_name(found)}, expected {expected}")
        self.found = found


def damaged() -> Misfit:
    return Misfit("the bytes are not a stored value", "Check where they came from")


def type_name(kind: type) -> str:
    return "None" if kind is type(None) else kind.__name__


def deeper(depth: int) -> int:
    """The depth of the items in a container that is at `depth`."""
    if depth >= MAX_DEPTH:
        # Not a Misfit: no other member of a union would do better.
        raise RecursionError
    return depth + 1


def convert(step: Callable[[Any, int, Memo], Any], source: Any, what: str) -> Any:
    """Run a shape's `dump` or `load` on a whole value."""
    try:
        return step(source, 0, {})
    except Misfit as misfit:
        raise refusal(misfit, what) from None
    except RecursionError:
        raise BadValue(
            f"{what}: it is over {MAX_DEPTH} levels deep, or contains itself. Flatten it."
        ) from None


def refusal(misfit: Misfit, what: str) -> BadValue:
    return BadValue(f"{what}{''.join(misfit.path)}: {misfit.problem}. {misfit.advice}.")


class Shape:
    """Packs and unpacks the values of one annotation. Safe to share between threads."""

    #: The annotation, as messages spell it.
    name: str
    #: Types whose values all fit and are their own trees, so that they need no walk.
    direct: frozenset[type] = frozenset()
    #: False if `load` might turn an atom into something else, as an enum does.
    keeps_atoms = True

    def pack(self, value: object, what: str = "value") -> bytes:
        """Encode `value`, or raise a `BadValue` that calls it `what`."""
        if type(value) in self.direct:
            return encode(value)
        return encode(convert(self.dump, value, what))

    def unpack(self, data: bytes, what: str = "value") -> Any:
        """Decode `data`, or raise a `BadValue` that calls it `what`."""
        try:
            tree = decode(data)
        except MALFORMED:
            raise refusal(damaged(), what) from None
        if type(tree) in self.direct:
            return tree
        return convert(self.load, tree, what)

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        raise NotImplementedError

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<Shape {self.name}>"


class Deferred(Shape):
    """A shape that is built on first use, when the names that it needs exist.

    It is also the knot in a recursive alias.
    """

    keeps_atoms = False

    def __init__(self, name: str, build: Callable[[], Shape]) -> None:
        self.name = name
        self._build = build

    @cached_property
    def target(self) -> Shape:
        target = self._build()
        self.direct = target.direct
        return target

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        return self.target.dump(value, depth, memo)

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        return self.target.load(tree, depth, memo)
