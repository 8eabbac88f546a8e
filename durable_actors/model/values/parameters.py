"""The arguments of a call, as bytes.

Arguments are stored as they were given: a list if all are positional, otherwise
`{"args": [...], "kwargs": {...}}`. Defaults are left out and nothing is moved between
positional and keyword. The bytes thus do not depend on the signature, and a caller that
has no signature writes the same ones. It is `same` that sees through such differences.

Most calls pass a few atoms by position. Whether those bind and fit depends on nothing but
their types, so once a list of types has passed it is remembered, and from then on such
arguments go straight to the encoder.
"""

from __future__ import annotations

import contextlib
import typing
import weakref
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property
from inspect import CO_VARARGS, CO_VARKEYWORDS, BoundArguments, Parameter, Signature
from types import FunctionType, SimpleNamespace
from typing import Any

from msgspec import Raw

from durable_actors.model.errors import BadValue
from durable_actors.model.redaction import names_secret
from durable_actors.model.values import canonical
from durable_actors.model.values.annotations import resolve, shape_of
from durable_actors.model.values.classes import BY_NAME
from durable_actors.model.values.equality import equal, same_data
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.scope import Scope, Unresolved, innermost, scope_of, signature_of
from durable_actors.model.values.shape import REFUSED, Invalid, Misfit, Shape, Walk, refusal
from durable_actors.model.values.wire import ATOMS, decode, encode

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MAX_REMEMBERED = 128
_MAX_REMEMBERED_LENGTH = 32


class _Slot(typing.NamedTuple):
    """Where one argument goes."""

    shape: Shape
    what: str


class Parameters:
    """Packs and unpacks the arguments of `fn`, which messages call `name`.

    The first `skip` parameters (`self`, or a workflow's context) are left out.
    """

    def __init__(self, fn: Callable[..., Any], name: str, skip: int = 0) -> None:
        self._fn = fn
        self._name = name
        self._skip = skip
        self._direct: set[tuple[type, ...]] = set()
        this = weakref.proxy(self)  # a cycle would keep all that a handler closes over in memory
        self._canonical = canonical.Canonical(lambda: [s.shape for s in this._slots.values()])
        self._layouts: dict[tuple[object, ...], list[_Slot]] = {}

    @classmethod
    def of_types(cls, types: Sequence[object], name: str) -> Parameters:
        parameters, kind = cls(lambda: None, name), Parameter.POSITIONAL_ONLY
        given = [Parameter(f"arg{n}", kind, annotation=each) for n, each in enumerate(types, 1)]
        parameters.signature = Signature(given)
        return parameters

    @cached_property
    def signature(self) -> Signature:
        """The signature of `fn` without the skipped parameters."""
        signature = signature_of(self._fn)
        parameters = list(signature.parameters.values())
        # A leading *args takes the skipped arguments and is still there for the rest.
        skipped = sum(p.kind in _POSITIONAL for p in parameters[: self._skip])
        return signature.replace(parameters=parameters[skipped:])

    @cached_property
    def _binder(self) -> Callable[..., BoundArguments]:
        """A wrapper that passes its arguments on may add some, so none has to be given."""
        fn = getattr(self._fn, "__func__", self._fn)
        code = fn.__code__ if type(fn) is FunctionType and hasattr(fn, "__wrapped__") else None
        is_wrapper = code is not None and code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
        return self.signature.bind_partial if is_wrapper else self.signature.bind

    def annotation(self, parameter_name: str) -> Any:
        """The parameter's annotation, or `Any` if it has none that can be resolved."""
        written = self.signature.parameters[parameter_name].annotation
        if written is Parameter.empty:
            return Any
        scope = self._scope
        try:
            annotation = scope.evaluate(written)
        except Unresolved:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            # Resolves the names that are quoted further in, as in list["Order"].
            return typing.get_type_hints(holder, scope.module, scope.local, True)["it"]
        except Exception:
            return Any

    def pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """Encode a call's arguments. `TypeError` if they do not bind, else `BadValue`."""
        if not kwargs and self._direct and (*map(type, args),) in self._direct:
            return encode(args)
        try:
            slots = self._layouts.get((len(args), *kwargs)) or self._layout(len(args), kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        trees, walk = [*args, *kwargs.values()], None
        try:
            for index, (shape, what) in enumerate(slots):  # noqa: B007
                if type(trees[index]) not in shape.direct:
                    trees[index] = shape.dump_whole(trees[index], 0, walk := walk or Walk())
        except (Misfit, RecursionError) as error:
            raise refusal(error, what) from None
        if not kwargs:
            if walk is None:
                self._remember(args)
            return encode(trees)
        keywords = dict(zip(kwargs, trees[len(args) :], strict=True))
        return encode({"args": trees[: len(args)], "kwargs": keywords})

    def canonical(self, data: bytes) -> bytes:
        """What tells a call with these arguments from other calls of the same name."""
        tree = decode(data)
        if type(tree) is list and ATOMS.issuperset(map(type, tree)):
            return data
        if type(tree) is list:  # not as one value, which could be spelled by column
            return canonical.encode([*map(self._canonical.of, tree)])
        return canonical.encode(self._canonical.of(tree))

    def repack(self, arguments: tuple[Sequence[Any], dict[str, Any]]) -> bytes:
        return self.pack(tuple(arguments[0]), arguments[1])

    def unpack(
        self, data: bytes, what: str = "", walk: Walk | None = None
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The `args` and `kwargs` to call `fn` with. Raises only `BadValue`."""
        try:
            tree = decode(data)
            if self._direct and type(tree) is list and (*map(type, tree),) in self._direct:
                return tree, {}
            args, kwargs = (tree, {}) if type(tree) is list else _split(**tree)
        except REFUSED:
            raise refusal(ValueError(), f"the arguments of {self._name}") from None
        values, walk, is_direct = [*args, *kwargs.values()], walk or Walk(), True
        try:
            slots = self._layouts.get((len(args), *kwargs)) or self._layout(len(args), kwargs)
        except TypeError:
            walk.has_other_form = True
            raise self._unbound(len(args), kwargs) from None
        try:
            for index, (shape, what) in enumerate(slots):  # noqa: B007
                if type(values[index]) not in shape.direct:
                    values[index], is_direct = shape.load_whole(values[index], 0, walk), False
        except REFUSED as error:
            walk.has_other_form = isinstance(error, Misfit) and not isinstance(error, Invalid)
            raise refusal(error, what) from None
        if not kwargs:
            if is_direct:
                self._remember(args)
            return values, {}
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    def same(self, a: bytes, b: bytes) -> bool:
        """Whether `fn`, as it is today, would get the same arguments from both."""
        try:
            return a == b or same_data(a, b) or equal(self._by_parameter(a), self._by_parameter(b))
        except (BadValue, RecursionError):
            return False

    @cached_property
    def defaults(self) -> dict[str, bytes]:
        """Those that can be stored, packed. A secret is not, and so may be rotated."""
        found = {}
        for name, each in self.signature.parameters.items():
            if each.default is not Parameter.empty and not self._may_be_secret(each):
                for key in (name, f"{name}?", f"{name}!"):
                    with contextlib.suppress(BadValue):
                        found[key] = self._shape_of_default(key).pack(each.default)
                        break
        return found

    def _shape_of_default(self, key: str) -> Shape:
        """The default of `cents: int = None` does not fit, and an object may lack an annotation."""
        if key.endswith("!"):
            return shape_of(type(self.signature.parameters[key[:-1]].default))
        return ANY if key.endswith("?") else self.shape(key)

    def _may_be_secret(self, parameter: Parameter) -> bool:
        """A limit, a flag or a choice is none, whatever its name, unless that is a password's."""
        name, default = parameter.name, parameter.default
        is_choice = typing.get_origin(self.annotation(name)) is typing.Literal
        is_harmless = is_choice or isinstance(default, int | float | Enum)
        return names_secret(name, default) and ("passw" in name.lower() or not is_harmless)

    @cached_property
    def digest(self) -> bytes:
        """It changes with the classes in the annotations, and is empty if those have none."""
        shapes = (shape for shape, _ in self._slots.values() if shape.has_classes)
        return bytes.fromhex("".join(shape.digest for shape in shapes))

    def with_defaults(
        self, args: Sequence[Any], kwargs: dict[str, Any], stored: dict[str, bytes]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments, and those of the `defaults` of their time that have changed since."""
        bound = self._binder(*args, **kwargs)
        for key, data in stored.items():
            name = key.rstrip("?!")
            if (
                name in self._slots
                and name not in bound.arguments
                and data != self.defaults.get(key)
            ):
                reader, what = self._shape_of_default(key), self._slots[name].what
                walk = Walk(is_replay=True, is_typed=True, may_strip=False)
                bound.arguments[name] = reader.unpack(data, what, walk)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def shape(self, parameter_name: str) -> Shape:
        return self._slots[parameter_name].shape

    def _by_parameter(self, data: bytes) -> dict[str, Any]:
        args, kwargs = self.unpack(data, walk=Walk(may_be_old=True))
        bound = self._binder(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    @cached_property
    def _scope(self) -> Scope:
        owner: Any = innermost(self._fn)
        if isinstance(owner, type):
            constructor = innermost(owner.__init__)  # type: ignore[misc]
            if isinstance(constructor, FunctionType):
                return scope_of(constructor)
        return scope_of(owner)

    @cached_property
    def _slots(self) -> dict[str, _Slot]:
        slots = {}
        for name, parameter in self.signature.parameters.items():
            written = parameter.annotation
            shape = (
                ANY if written is Parameter.empty else resolve(written, self._scope, is_whole=True)
            )
            slots[name] = _Slot(shape, f"{self._name}() argument {name}")
        return slots

    def _layout(self, count: int, kwargs: dict[str, Any]) -> list[_Slot]:
        """The slot of each argument, positional ones first. `TypeError` if they do not bind."""
        key = (count, *kwargs)
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._bind(count, list(kwargs))
            # Undeclared keywords are data, of any size, and must not be kept.
            if (
                len(self._layouts) < _MAX_REMEMBERED
                and count <= _MAX_REMEMBERED_LENGTH
                and kwargs.keys() <= self._slots.keys()
            ):
                self._layouts[key] = layout
        return layout

    def _bind(self, count: int, keywords: list[str]) -> list[_Slot]:
        # Each argument's index stands in for it, to see where it ends up.
        numbered = {keyword: count + index for index, keyword in enumerate(keywords)}
        slots: dict[int, _Slot] = {}
        for name, taken in self._binder(*range(count), **numbered).arguments.items():
            shape, what = slot = self._slots[name]
            if isinstance(taken, tuple):
                slots |= {index: _Slot(shape, f"{what}[{n}]") for n, index in enumerate(taken)}
            elif isinstance(taken, dict):
                slots |= dict.fromkeys(taken.values(), _Slot(shape, f"{what}[<key>]"))
            else:
                slots[taken] = slot
        return [slots[index] for index in range(count + len(keywords))]

    def _remember(self, args: Sequence[Any]) -> None:
        if len(self._direct) < _MAX_REMEMBERED and len(args) <= _MAX_REMEMBERED_LENGTH:
            self._direct.add(tuple(map(type, args)))

    def _unbound(self, count: int, kwargs: dict[str, Any]) -> BadValue:
        known = self.signature.parameters
        given = [f"{count} positional", *(f"{k}=" for k in kwargs if k in known)]
        if unknown := len(kwargs.keys() - known.keys()):
            given.append(f"{unknown} by another keyword")
        return BadValue(
            f"the arguments of {self._name} ({', '.join(given)}) do not match its parameters "
            f"({', '.join(known)}). Change the call, restore the parameter that was removed, "
            "or give a new one a default."
        )


def joined(args: Sequence[bytes], kwargs: dict[str, bytes]) -> bytes:
    """The arguments of a call, each of which is packed already."""
    trees, keywords = [*map(Raw, args)], {name: Raw(data) for name, data in kwargs.items()}
    return encode({"args": trees, "kwargs": keywords} if kwargs else trees)


def _split(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    return list.copy(args), BY_NAME.load(kwargs, 0, Walk())


#: For calls by name: any arguments, with no annotations.
UNTYPED = Parameters(lambda *args, **kwargs: None, "call")
