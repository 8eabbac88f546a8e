"""The fields that an actor's class declares, and whether stored state fits them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, get_args, get_origin

from durable_actors.model.errors import BadValue
from durable_actors.model.values import Shape
from durable_actors.model.values.annotations import resolve
from durable_actors.model.values.scope import Unresolved, own_annotations, scope_of, text_of
from durable_actors.workflow.actors.tables import Table, TableType

NO_DEFAULT: Any = object()
_QUOTED = re.compile(r"\s*(?:\w+\.)*(Table|ClassVar)\b")


class Declared(NamedTuple):
    owner: type
    annotation: Any
    default: Any


class StateField(NamedTuple):
    shape: Shape
    #: As "Account.balance".
    label: str
    default: bytes


def declared_in(cls: type) -> Iterator[tuple[str, Declared]]:
    """Only its own annotations. The names in them need not exist yet."""
    for name, annotation in own_annotations(cls).items():
        if _origin(annotation, cls) is not ClassVar:
            yield name, Declared(cls, annotation, vars(cls).get(name, NO_DEFAULT))


def is_table(declared: Declared) -> bool:
    return _origin(declared.annotation, declared.owner) is Table


def _origin(annotation: Any, owner: type) -> object:
    try:
        annotation = scope_of(owner).evaluate(annotation)
    except Unresolved:
        found = _QUOTED.match(text_of(annotation))
        return found and {"Table": Table, "ClassVar": ClassVar}[found[1]]
    return get_origin(annotation) or annotation


def table_of(name: str, label: str, declared: Declared) -> TableType:
    scope = scope_of(declared.owner)
    try:
        arguments = get_args(scope.evaluate(declared.annotation))
    except Unresolved as error:
        raise BadValue(f"the annotation of {label}, {error}; define it at module level") from None
    keys, values = (resolve(each, scope) for each in arguments or (Any, Any))
    return TableType(name, label, keys, values)


def field_of(label: str, declared: Declared) -> StateField:
    """Each actor gets its own copy of the default, which is therefore kept packed."""
    shape, given = resolve(declared.annotation, scope_of(declared.owner)), declared.default
    values = [given]
    if isinstance(given, dataclasses.Field):
        make = given.default_factory
        values = [given.default] if make is dataclasses.MISSING else [make(), make()]
    first, *others = (shape.pack(each, f"the default of {label}") for each in values)
    if any(each != first for each in others):
        raise BadValue(f"the default of {label} differs each time; set that field in a method")
    return StateField(shape, label, first)
