"""From an annotation to its shape.

`typing.get_type_hints` is not used, because it is all or nothing: one name imported under
`TYPE_CHECKING` would cost a function all of its annotations. Here each is evaluated by
itself, in a `Scope`, and one that fails takes only built-in values.

Recursion ends because nothing that can be recursive is built at once. A class builds its
fields on first use, and a forward reference or a `type` alias is `LazyShape`. Each is also
cached, so that the way round leads back to the same shape.

Type variables are not substituted into annotations. The scope maps them to shapes.
"""

from __future__ import annotations

import dataclasses
import sys
import typing
from collections import abc
from enum import Enum
from functools import lru_cache, partial
from types import FunctionType, NoneType, UnionType
from typing import Any, ForwardRef, NewType, TypeVar, get_args, get_origin

from durable_actors.model.values.attributes import COLLECTIONS, Attribute, Collection
from durable_actors.model.values.choices import EnumShape, OneOf, Union
from durable_actors.model.values.classes import (
    DataclassShape,
    NamedTupleShape,
    OrDefault,
    TypedDictShape,
)
from durable_actors.model.values.containers import SEQUENCES_AND_SETS, FixedTuple, Items, Pairs
from durable_actors.model.values.plain import ANY, InstanceOf, Unannotated
from durable_actors.model.values.pydantic_types.checks import checked, stands_for
from durable_actors.model.values.pydantic_types.fields import field_of
from durable_actors.model.values.pydantic_types.models import ModelShape, PydanticDataclassShape
from durable_actors.model.values.pydantic_types.validation import Parsed, is_model
from durable_actors.model.values.records import Field, is_empty_container
from durable_actors.model.values.scope import (
    Scope,
    Unresolved,
    innermost,
    own_annotations,
    scope_of,
    text_of,
)
from durable_actors.model.values.shape import LazyShape, Shape

_CACHE_SIZE = 1024

_COLLECTIONS = (
    *SEQUENCES_AND_SETS,
    abc.Sequence,
    abc.MutableSequence,
    abc.Set,
    abc.MutableSet,
    abc.Collection,
    abc.Iterable,
    abc.Container,
    abc.Reversible,
)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
# By name, since `typing_extensions` has its own copies.
_QUALIFIERS = ("Final", "Required", "NotRequired", "ReadOnly")


def shape_of(annotation: Any) -> Shape:
    """The shape of the values that `annotation` describes."""
    try:
        hash(annotation)
    except TypeError:
        return whole(annotation, Scope({}))
    return _cached_shape(annotation)


@lru_cache(maxsize=_CACHE_SIZE)
def _cached_shape(annotation: Any) -> Shape:
    return whole(annotation, Scope({}))


def whole(annotation: Any, scope: Scope) -> Shape:
    """For a value that may be input, and so is checked if its annotation says so."""
    return checked(shape := build(annotation, scope), annotation) or shape


def unresolved(error: Unresolved) -> Shape:
    return Unannotated(
        f"The annotation {error}: define or import that name at module level, outside "
        "`if TYPE_CHECKING`"
    )


def resolve(annotation: Any, scope: Scope, is_whole: bool = False) -> Shape:
    """Like `build`, for use once the names that the annotation quotes should exist."""
    try:
        return (whole if is_whole else build)(scope.evaluate(annotation), scope)
    except Unresolved as error:
        return unresolved(error)


def build(annotation: Any, scope: Scope) -> Shape:
    if isinstance(annotation, str | ForwardRef):
        text = text_of(annotation)
        return scope.references.setdefault(
            text, LazyShape(text, partial(resolve, annotation, scope))
        )
    if isinstance(annotation, TypeVar):
        return scope.variables.get(annotation) or _unbound(annotation)
    if isinstance(annotation, NewType):
        return build(annotation.__supertype__, scope)
    if isinstance(annotation, dataclasses.InitVar):
        return build(annotation.type, scope)
    if annotation is typing.Self:
        return scope.variables.get(annotation, ANY)
    if annotation is None:
        return build(NoneType, scope)
    if annotation is typing.LiteralString:
        return _named(str, ())

    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if args and (origin is typing.Annotated or _qualifier(origin)):
        return build(args[0], scope)
    if origin is typing.Literal:
        return OneOf(args)
    if args and (origin is typing.Union or origin is UnionType):
        return Union([build(arg, scope) for arg in args])
    if origin is tuple and hasattr(annotation, "__args__") and args[-1:] != (...,):
        return _tuple(args, scope)
    if isinstance(origin, type) or type(origin).__name__ == "TypeAliasType":
        return _named(stands_for(origin), tuple(build(arg, scope) for arg in args))
    return ANY


def _qualifier(origin: object) -> str | None:
    name = getattr(origin, "_name", None)
    return name if name in _QUALIFIERS else None


def _unbound(variable: TypeVar) -> Shape:
    scope = scope_of(variable)
    if variable.__constraints__:
        return Union([build(option, scope) for option in variable.__constraints__])
    return ANY if variable.__bound__ is None else build(variable.__bound__, scope)


def _tuple(args: tuple[Any, ...], scope: Scope) -> Shape:
    if any(getattr(a, "__unpacked__", False) or get_origin(a) is typing.Unpack for a in args):
        return _named(tuple, ())
    return FixedTuple([build(arg, scope) for arg in args])


@lru_cache(maxsize=_CACHE_SIZE)
def _named(origin: Any, args: tuple[Shape, ...]) -> Shape:
    """The shape of a class or alias, given the shapes of its type arguments."""
    if not isinstance(origin, type):
        scope = scope_of(origin)
        scope.variables.update(zip(origin.__type_params__, args, strict=False))
        return LazyShape(origin.__name__, partial(_alias, origin, scope))
    if origin is Any or origin is object:
        return ANY
    if origin in _COLLECTIONS:
        return _collection(origin, args[0] if args else ANY)
    if origin in _MAPPINGS:
        key, value = (*args, ANY, ANY)[:2]
        return Pairs(f"{origin.__name__}[{key.name}, {value.name}]", key, value)
    if issubclass(origin, Enum):
        return EnumShape(origin)
    if is_model(origin):
        return ModelShape(
            origin, partial(_model_fields, origin), _attribute(origin), _extra(origin)
        )
    if dataclasses.is_dataclass(origin):
        is_pydantic = "__pydantic_fields__" in vars(origin)
        kind = PydanticDataclassShape if is_pydantic else DataclassShape
        return kind(origin, partial(_dataclass_fields, origin, args), _attribute(origin))
    if issubclass(origin, tuple) and hasattr(origin, "_field_defaults"):
        return NamedTupleShape(origin, partial(_named_tuple_fields, origin, args))
    if issubclass(origin, dict) and hasattr(origin, "__required_keys__"):
        return TypedDictShape(origin, partial(_typed_dict_fields, origin, args))
    if origin in COLLECTIONS:
        return Collection(origin, *(*args, ANY, ANY)[:2])
    if hasattr(origin, "__get_pydantic_core_schema__") and "pydantic" in sys.modules:
        return Parsed(origin.__name__, origin, origin)
    try:
        return InstanceOf(origin)
    except TypeError:  # a protocol that cannot be checked at run time
        return ANY


def _alias(alias: Any, scope: Scope) -> Shape:
    try:
        return resolve(alias.__value__, scope)
    except NameError as error:
        return unresolved(Unresolved(f"{alias.__name__!r} cannot be resolved ({error})"))


def _collection(origin: type, item: Shape) -> Shape:
    name = f"{origin.__name__}[{item.name}{', ...' if origin is tuple else ''}]"
    kinds = frozenset(kind for kind in SEQUENCES_AND_SETS if issubclass(kind, origin))
    members: list[Shape] = [Items(name, kinds, item)]
    # To a type checker a dict is a collection of its keys, and a str of strs.
    if issubclass(dict, origin):
        members.append(Pairs(name, item, ANY))
    for whole, part in ((str, str), (bytes, int)):
        if issubclass(whole, origin) and part in item.direct:
            members.append(_named(whole, ()))
    if len(members) == 1:
        return members[0]
    union = Union(members)
    union.name = name
    return union


def _scopes(cls: type, args: tuple[Shape, ...]) -> dict[type, Scope]:
    """The scope of `cls` and of each base, with type arguments handed down to the bases."""
    scopes: dict[type, Scope] = {}

    def visit(owner: type, given: tuple[Shape, ...]) -> None:
        scope = scopes[owner] = scope_of(owner)
        scope.variables.update(zip(getattr(owner, "__parameters__", ()), given, strict=False))
        scope.variables[typing.Self] = _named(cls, args)
        for base in (*vars(owner).get("__orig_bases__", ()), *owner.__bases__):
            origin = get_origin(base) or base
            if isinstance(origin, type) and origin not in scopes:
                visit(origin, tuple(build(arg, scope) for arg in get_args(base)))

    visit(cls, args)
    return scopes


def _field_shape(cls: type, name: str, scopes: dict[type, Scope], is_whole: bool = False) -> Shape:
    for owner in cls.__mro__:
        # A plain base class may annotate the same name without declaring the field.
        if vars(owner).keys() & {"__dataclass_fields__", "_fields", "__private_attributes__"}:
            annotations = own_annotations(owner)
            if name in annotations:
                return resolve(annotations[name], scopes[owner], is_whole)
    return ANY


def _field(cls: type, name: str, scopes: dict[type, Scope], required: bool, default: Any) -> Field:
    return Field(
        _field_shape(cls, name, scopes), required, default, _field_shape(cls, name, scopes, True)
    )


def _dataclass_fields(cls: Any, args: tuple[Shape, ...], are_init_vars: bool) -> dict[str, Field]:
    scopes, declared = _scopes(cls, args), dataclasses.fields(cls)
    fields, infos = {}, getattr(cls, "__pydantic_fields__", {})
    if are_init_vars:
        others = (each for each in cls.__dataclass_fields__.values() if each not in declared)
        declared = tuple(each for each in others if each._field_type.name == "_FIELD_INITVAR")
    for field in declared:
        factory = field.default_factory
        default: Any = factory if is_empty_container(factory) else None
        is_required = field.init and field.default is factory is dataclasses.MISSING
        if type(field.default).__name__ == "FieldInfo":  # pydantic reads that inside a model
            default = field_of(cls, field.default, ANY, shape_of).default
        elif field.default is not dataclasses.MISSING:
            default = partial(getattr, field, "default")
        info = infos.get(field.name)
        fields[field.name] = (
            field_of(cls, info, _field_shape(cls, field.name, scopes), shape_of)
            if info
            else _field(cls, field.name, scopes, is_required, default)
        )
        if not (info or are_init_vars):
            made = fields[field.name]
            fields[field.name] = made._replace(shape=OrDefault.if_needed(made.shape, field.default))
    return fields


def _model_fields(cls: Any, is_private: bool) -> dict[str, Field]:
    if not cls.__pydantic_complete__:
        cls.model_rebuild(raise_errors=False)
    scopes, fields = _scopes(cls, ()), {}
    for name, info in ({} if is_private else cls.model_fields).items():
        fields[name] = field_of(cls, info, resolve(info.annotation, scopes[cls]), shape_of)
    for name, info in (cls.__private_attributes__ if is_private else {}).items():
        fields[name] = field_of(cls, info, _field_shape(cls, name, scopes), shape_of)
    return fields


def _extra(cls: type) -> Shape:
    """Extra fields may have an annotation, which what is assigned later need not fit."""
    name = "__pydantic_extra__"
    if not any(name in own_annotations(each) for each in cls.__mro__ if is_model(each)):
        return ANY
    return Union([LazyShape(name, lambda: _field_shape(cls, name, _scopes(cls, ()))), ANY])


def _attribute(cls: type) -> Shape:
    return Attribute(scope_of(cls), shape_of)


def _named_tuple_fields(cls: Any, args: tuple[Shape, ...]) -> dict[str, Field]:
    scopes = _scopes(cls, args)
    defaults = {name: partial(cls._field_defaults.get, name) for name in cls._field_defaults}
    return {
        name: _field(cls, name, scopes, name not in defaults, defaults.get(name))
        for name in cls._fields
    }


def _typed_dict_fields(cls: Any, args: tuple[Shape, ...]) -> dict[str, Field]:
    scopes = _scopes(cls, args)
    fields = {}
    for name, annotation in own_annotations(cls).items():
        # A TypedDict copies its bases' annotations, so the last to have one wrote it.
        owner = [c for c in scopes if own_annotations(c).get(name) == annotation][-1]
        required = _is_required(annotation, scopes[owner], name in cls.__required_keys__)
        fields[name] = Field(
            resolve(annotation, scopes[owner]),
            required,
            None,
            resolve(annotation, scopes[owner], True),
        )
    return fields


def _is_required(annotation: Any, scope: Scope, by_default: bool) -> bool:
    """`__required_keys__` overlooks a `Required` or `NotRequired` that is quoted."""
    try:
        annotation = scope.evaluate(annotation)
    except Unresolved:
        return by_default and "NotRequired[" not in text_of(annotation)
    while (origin := get_origin(annotation)) is typing.Annotated or _qualifier(origin):
        if _qualifier(origin) in ("Required", "NotRequired"):
            return _qualifier(origin) == "Required"
        annotation = get_args(annotation)[0]
    return by_default


def result_shape(fn: abc.Callable[..., Any], *, flow: bool = False) -> Shape:
    """The shape of the result of `fn`, once awaited. Names are resolved on first use.

    With `flow`, `fn` is a workflow, and the result of a generator is what it returns.
    """
    if type(fn) is FunctionType and fn.__code__.co_name == "<lambda>" and not fn.__dict__:
        return ANY
    owner = innermost(fn)
    if isinstance(owner, type):
        return shape_of(owner)
    if not isinstance(owner, FunctionType):
        return ANY
    annotation = own_annotations(owner).get("return", Any)
    if annotation is None or type(annotation) is type or annotation is Any:
        return shape_of(annotation)
    return LazyShape("result", partial(_result, annotation, owner, flow))


def _result(annotation: Any, owner: FunctionType, flow: bool) -> Shape:
    try:
        return _unwrap(annotation, scope_of(owner), flow)
    except Unresolved as error:
        return unresolved(error)


def _unwrap(annotation: Any, scope: Scope, flow: bool) -> Shape:
    annotation = scope.evaluate(annotation)
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is typing.Annotated:
        return _unwrap(args[0], scope, flow)
    if origin is typing.Union or origin is UnionType:
        return Union([_unwrap(arg, scope, flow) for arg in args])
    if origin is abc.Awaitable:
        return _unwrap(args[0], scope, flow) if args else ANY
    if origin is abc.Coroutine or (flow and origin is abc.Generator):
        return _unwrap(args[2], scope, flow) if len(args) == 3 else ANY
    if flow and origin is abc.Iterator:
        return ANY
    return build(annotation, scope)
