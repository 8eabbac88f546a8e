"""What every shape has in common, and how a value is refused.

A shape is an annotation made executable. `dump` turns a value into a tree and `load` a tree into a
value; both check as they go and share no mutable part with their input. One that finds something
wrong raises `Misfit`, and each enclosing shape adds its step of the path. Values may be secrets, so
a `Misfit` is made only of type names, field names and positions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.msgpack import Ext
from msgspec.structs import replace

from durable_actors.model.errors import BadValue
from durable_actors.model.limits import printable
from durable_actors.model.values import wire

MAX_DEPTH = 100
_SHORTEST_TABLE = 3
_COMPACT = (wire.TABLE, wire.DECIMALS)
#: How the names of pydantic's errors end that are about fields, types and choices.
_PYDANTIC_FORM = (
    *("missing", "_argument", "extra_forbidden", "_type", "enum", "literal_error"),
    *("union_tag_invalid", "union_tag_not_found"),
)
_PYDANTIC_RAISED = ("value_error", "assertion_error")
_CHECKED, _RAW = _LABELS = tuple(wire.named(name, None)[0] for name in (wire.CHECKED, wire.RAW))


class Walk(msgspec.Struct):
    """The state of one `pack` or `unpack`. Hot paths give the first four by position."""

    #: The value arrives for the first time, and its validated form will be kept.
    is_first: bool = False
    #: It was packed for this annotation as that once was, so a class of another name was renamed.
    is_own: bool = False
    #: It may be of format 1, where plain data was all that an object had.
    may_be_old: bool = False
    #: The value was accepted under an annotation already, so its plain data must not be altered.
    is_typed: bool = False
    #: The workflow has had this value before, so it must be rebuilt without its class's code.
    is_replay: bool = False
    #: A person wrote it, so it is not the data of an object on which hooks have run already.
    is_raw: bool = False
    #: It is input under an annotation with checks, so those of a typed dict's keys apply.
    is_checked: bool = False
    #: What JSON lacks, such as a `datetime` or a set, may be spelled as in JSON.
    reads_json: bool = False
    #: An object was made from plain data, which may have run its class's code.
    has_validated: bool = False
    #: Arguments were refused for their number, names or types, which other code might take.
    has_other_form: bool = False
    #: Plain data was made from an object of this class, if `may_strip`.
    stripped: str = ""
    may_strip: bool = True
    #: Nothing is validated or stripped, while a union looks for the member that was packed.
    is_exact: bool = False
    #: No hook is to run, since the result is only compared.
    skips_hooks: bool = False
    #: Off once compiled code has met a misfit. The general way then shows where it is.
    is_quick: bool = True
    #: The whole value that is being packed, and its `links.Graph` once that is needed.
    root: Any = None
    graph: Any = None
    #: Inside an attribute with links: their paths by the ids of their objects, or what follows one.
    links: Any = None
    #: The `equality.Grown` objects so far, which the hook of one further out may still complete.
    grown: Any = None
    #: While an object is tried out: by the id of its tree, each part that has been rebuilt already.
    rebuilt: dict[int, tuple[Any, Any]] | None = None
    #: `copies.check` has seen the whole value.
    is_measured: bool = False
    #: What the unions have worked out so far.
    choices: dict[object, Any] | None = None


DumpOrLoad = Callable[[Any, int, Walk], Any]


class Misfit(Exception):
    """Part of a value does not fit its shape."""

    def __init__(self, problem: str, advice: str = "Change the value or the annotation") -> None:
        self.problem, self.advice = problem, advice
        self.path: tuple[str, ...] = ()
        #: It is in an object of the class that is expected, perhaps renamed, so that has changed.
        self.is_outdated = False

    def within(self, step: str) -> Misfit:
        misfit = (Misfit if type(self) is WrongType else type(self))(self.problem, self.advice)
        misfit.path, misfit.is_outdated = (step, *self.path), self.is_outdated
        return misfit

    def as_unreadable(self) -> Misfit:
        misfit = Unreadable(self.problem, self.advice)
        misfit.path, misfit.is_outdated = self.path, self.is_outdated
        return misfit


class WrongType(Misfit):
    """The value is not even the right kind of thing, so a union looks elsewhere."""

    def __init__(self, found: str, expected: str) -> None:
        super().__init__(f"found {found}, expected {expected}")
        self.found = found


class Unreadable(Misfit):
    """The reader's code is at fault and not the value, as if an annotation cannot be resolved."""


class Invalid(Misfit):
    """The value has the right form, and yet it does not parse or fails a check."""


class TurnedDown(Invalid):
    """A function of the user's has turned it down."""


class TooManyCopies(RecursionError):
    """Not a `Misfit`, since no other member of a union would do better."""


def findings(error: Any) -> list[dict[str, Any]]:
    """What pydantic has found, if the error is one of its own."""
    is_pydantics = type(error).__name__ == "ValidationError" and hasattr(error, "error_count")
    return error.errors() if is_pydantics else []


def misfit_for(error: Exception) -> type[Misfit]:
    """Whether what a class raised, when it was given plain data, is a verdict on that data."""
    if found := findings(error):
        if all(each["type"].endswith(_PYDANTIC_FORM) for each in found):
            return Misfit
        # Only pydantic's own kinds of error have a page in its manual.
        is_ours = (each["type"] in _PYDANTIC_RAISED or "url" not in each for each in found)
        return TurnedDown if any(is_ours) else Invalid
    # A constructor that lacks an argument raises `TypeError`.
    return Misfit if type(error) in (TypeError, NameError, AttributeError) else TurnedDown


def type_name(kind: type) -> str:
    return "None" if kind is type(None) else kind.__name__


def deeper(depth: int) -> int:
    """The depth of the items in a container that is at `depth`."""
    if depth >= MAX_DEPTH:
        raise RecursionError  # not a Misfit: no other member of a union would do better
    return depth + 1


def refusal(error: Exception, what: str) -> BadValue:
    """For one of `REFUSED`."""
    if isinstance(error, Misfit):
        return BadValue(printable(f"{what}{''.join(error.path)}: {error.problem}. {error.advice}."))
    if isinstance(error, TooManyCopies):
        return BadValue(
            f"{what}: each place that holds a shared part stores a copy of it, and these would "
            "be far too many. Refer to such parts by their ids or names."
        )
    if isinstance(error, RecursionError):
        return BadValue(
            f"{what}: it is over {MAX_DEPTH} levels deep, or contains itself. Flatten it."
        )
    return BadValue(f"{what}: the bytes are not a stored value. Check where they came from.")


def is_outdated(error: BadValue) -> bool:
    """Whether `unpack` has refused a value because its class has changed since it was packed."""
    return isinstance(error.__context__, Misfit) and error.__context__.is_outdated


def is_unreadable(error: BadValue) -> bool:
    return isinstance(error.__context__, Unreadable)


def is_rejected(error: BadValue) -> bool:
    """Whether `unpack` has refused a value on a validator's word, and not for its type."""
    return isinstance(error.__context__, TurnedDown)


REFUSED = (Misfit, RecursionError, *wire.MALFORMED)


class Shape:
    """Packs and unpacks the values of one annotation. Safe to share between threads."""

    #: The annotation, as messages spell it.
    name: str
    #: Types whose values all fit and are their own trees, so that they need no walk.
    direct: frozenset[type] = frozenset()
    #: Types whose values all fit and are one extension each, which compiled code makes by itself.
    leaves: frozenset[type] = frozenset()

    #: It writes its name into its trees.
    is_marked = False
    #: It reads any object as plain data.
    takes_objects = False
    #: A validator may make its value out of input of any other type.
    converts = False

    def pack(self, value: object, what: str = "value") -> bytes:
        """Encode `value`, or raise a `BadValue` that calls it `what`."""
        try:
            return wire.encode(
                value if type(value) in self.direct else self.dump_whole(value, 0, Walk())
            )
        except (Misfit, RecursionError) as error:
            raise refusal(error, what) from None

    def unpack(self, data: bytes, what: str = "value", walk: Walk | None = None) -> Any:
        """Decode `data`, or raise a `BadValue` that calls it `what`."""
        try:
            tree = wire.decode(data)
            return tree if type(tree) in self.direct else self.load_whole(tree, 0, walk or Walk())
        except REFUSED as error:
            raise refusal(error, what) from None

    repack = pack

    @property
    def unchecked(self) -> Shape:
        """Without the checks that its annotation has beyond its type."""
        return self

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        raise NotImplementedError

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        raise NotImplementedError

    def outline(self) -> tuple[object, Sequence[Shape]]:
        """What it asks of a value itself, and the shapes of that value's parts."""
        return self.name, ()

    def marks(self) -> set[str]:
        """The names of the outermost classes in its values, by which a union tells them apart."""
        return {name for part in self.outline()[1] for name in part.marks()}

    @cached_property
    def all_names(self) -> frozenset[str]:
        """Those of its classes and other types, at any depth."""
        _digest(self, known := dict[Shape, str]())
        return frozenset(shape.name.partition("[")[0] for shape in known if shape.is_marked)

    @cached_property
    def has_classes(self) -> bool:
        return bool(self.marks())

    @cached_property
    def digest(self) -> str:
        """It changes with the types, fields and members in its annotation, at any depth."""
        return _digest(self, {})

    def dump_whole(self, value: Any, depth: int, walk: Walk) -> Any:
        """`dump` for a value of its own, outside of which no link leads."""
        walk.root, walk.graph, walk.is_measured = value, None, False
        tree = self.dump(value, depth, walk)
        if walk.graph is not None:
            walk.graph.close(value)
        return tree

    def load_whole(self, tree: Any, depth: int, walk: Walk) -> Any:
        if (
            type(tree) is list
            and tree
            and type(tree[0]) is Ext
            and tree[0].code == wire.NAMED
            and tree[0] in _LABELS
        ):
            walk.has_validated |= (is_raw := tree[0] == _RAW)
            return self.load_apart(tree[1], depth, walk, is_raw=is_raw, is_typed=not is_raw)
        walk.graph = None
        try:
            value = self.load(tree, depth, walk)
        except Misfit:
            if walk.is_typed or walk.is_replay or walk.reads_json:
                raise
            # Only now, so that what fits as it is never has a rival in a union.
            walk.has_validated = True
            return self.load_apart(tree, depth, walk, reads_json=True)
        if walk.graph is not None:
            walk.graph.close(value)
        return value

    def load_apart(self, tree: Any, depth: int, walk: Walk, **changes: bool) -> Any:
        """`load_whole` on a walk of its own."""
        value = self.load_whole(tree, depth, inner := replace(walk, choices=None, **changes))
        walk.has_validated, walk.stripped = inner.has_validated, inner.stripped
        walk.grown = inner.grown
        return value

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        """A compact tree for a list whose items all have the type `kind`, or None."""

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        """The items of a compact tree, or None if they must be loaded one by one."""

    def dump_list(self, values: list[Any], depth: int, walk: Walk) -> Any:
        """The tree of a new list, whose items are at `depth`."""
        kinds = {*map(type, values)}
        if kinds <= self.direct:
            return values
        if len(kinds) == 1 and len(values) >= _SHORTEST_TABLE and walk.is_quick:
            try:
                if (tree := self.dump_table(kinds.pop(), values, depth, walk)) and walk.is_quick:
                    return tree
            except Misfit:
                walk.is_quick = False
        return self.each(self.dump, values, depth, walk)

    def load_list(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        if not tree or (type(tree[0]) is not Ext and self.direct.issuperset(map(type, tree))):
            return list(tree)
        if walk.is_quick and type(tree[0]) is Ext and tree[0].code in _COMPACT:
            try:
                if values := self.load_table(tree, depth, walk):
                    return values
            except Misfit:
                walk.is_quick = False
        return self.each(self.load, wire.rows(tree), depth, walk)

    def each(
        self, step: DumpOrLoad, items: Collection[Any], depth: int, walk: Walk, label: str = ""
    ) -> list[Any]:
        """Apply `step`, which is `dump` or `load`, to items at `depth`."""
        direct, done = self.direct, list[Any]()
        try:
            for item in items:
                done.append(item if type(item) in direct else step(item, depth, walk))
        except Misfit as misfit:
            raise misfit.within(label or f"[{len(done)}]") from None
        return done

    def load_other(self, tree: Any, depth: int, walk: Walk) -> Any:
        """For a tree of a kind that this shape does not write. An object's plain data may fit."""
        if wire.kind_of(tree) is not wire.Marked or walk.is_exact:
            raise self.wrong_tree(tree)
        if not walk.may_strip:
            try:
                self.load(wire.unmarked(tree), depth, Walk(skips_hooks=True))
            except WrongType:
                raise self.wrong_tree(tree) from None
            problem = f"found {wire.class_name(tree)}, which would now arrive as plain data"
            raise Misfit(problem, "Put its annotation back")
        walk.stripped = wire.class_name(tree) or self.name
        return self.load(wire.unmarked(tree), depth, walk)

    def take_for_ours(self, name: str, walk: Walk) -> None:
        """For an object of another class that is still there, and so was not renamed to ours.

        A sender may have a class of its own. What was stored under an earlier annotation would be
        a guess.
        """
        if walk.is_replay or walk.is_own:
            problem = f"found {name}, which is another class than {self.name}"
            raise Misfit(problem, f"Put its type back, or if it was renamed, delete {name}")
        walk.has_validated = True

    def wrong_tree(self, tree: Any) -> Misfit:
        found = wire.LEAF_NAMES[tree.code] if type(tree) is Ext else type_name(wire.kind_of(tree))
        return WrongType(wire.class_name(tree) or found, self.name)


def _digest(shape: Shape, known: dict[Shape, str]) -> str:
    if shape not in known:
        own, parts = shape.outline()
        known[shape] = ascii(own)  # for a part that leads back here
        text = known[shape] + " ".join(_digest(part, known) for part in parts)
        known[shape] = blake2b(text.encode(), digest_size=4).hexdigest()
    return known[shape]


class Untouched(Shape):
    """Leaves a tree as it is."""

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        return value

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        return tree


class Apart(Shape):
    """A value of its own inside another, as an attribute that is no field is."""

    def __init__(self, shape: Shape) -> None:
        self.name, self.direct, self._shape = shape.name, shape.direct, shape

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        return self._shape.dump_whole(value, depth, replace(walk))

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        return self._shape.load_apart(tree, depth, walk)


class LazyShape(Shape):
    """It is built on first use, when the names that it needs exist, and so can be recursive."""

    def __init__(self, name: str, build: Callable[[], Shape]) -> None:
        self.name, self._build = name, build

    @cached_property
    def target(self) -> Shape:
        target = self._build()
        self.name, self.direct, self.leaves = target.name, target.direct, target.leaves
        return target

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        return self.target.dump(value, depth, walk)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        return self.target.load(tree, depth, walk)

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return "", [self.target]

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        return self.target.dump_table(kind, values, depth, walk)

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        return self.target.load_table(tree, depth, walk)
