"""The shape of what a callable returns."""

from __future__ import annotations

import typing
from collections import abc
from functools import partial
from types import FunctionType, UnionType
from typing import Any, get_args, get_origin

from durable_actors.model.values.annotations import build, shape_of, unresolved
from durable_actors.model.values.choices import Union
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.scope import (
    Scope,
    Unresolved,
    innermost,
    own_annotations,
    scope_of,
)
from durable_actors.model.values.shape import Deferred, Shape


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
    return Deferred("result", partial(_result, annotation, owner, flow))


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
