"""Where annotations are found, and what the names in them mean."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any, ForwardRef, get_args, get_origin, get_type_hints

from durable_actors.model.values.shape import Shape

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # Annotations are evaluated on access, and one undefined name must not spoil the rest.
    own_annotations = functools.partial(get_annotations, format=Format.FORWARDREF)
    _signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    own_annotations = inspect.get_annotations
    _signature = inspect.signature

_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def signature_of(fn: Any) -> inspect.Signature:
    try:
        return _signature(fn)
    except ValueError:  # some built-ins do not say
        return _ANYTHING


class Unresolved(Exception):
    """An annotation cannot be evaluated. The text says which and why."""


@dataclass
class Scope:
    """The surroundings of an annotation."""

    module: dict[str, Any]
    local: dict[str, Any] = field(default_factory=dict)
    #: What the type variables, and `Self`, stand for.
    variables: dict[object, Shape] = field(default_factory=dict)
    #: The forward references met so far, so that a recursive one leads back to itself.
    references: dict[str, Shape] = field(default_factory=dict)

    def evaluate(self, annotation: Any) -> Any:
        """The object that a quoted annotation names. Any other is returned as it is."""
        seen = set()
        while isinstance(annotation, str | ForwardRef):
            text, module = text_of(annotation), self.module
            if text in seen:
                raise Unresolved(f"{text!r} refers only to itself")
            seen.add(text)
            # The inherited fields of a TypedDict remember where they were written.
            if home := getattr(annotation, "__forward_module__", None):
                module = _module_names(home)
            try:
                annotation = eval(_compile(text), module, self.local)
            except Exception as error:
                raise Unresolved(f"{text!r} cannot be resolved ({error})") from None
        return annotation


def text_of(reference: str | ForwardRef) -> str:
    return reference if isinstance(reference, str) else reference.__forward_arg__


@functools.lru_cache(maxsize=1024)
def _compile(text: str) -> CodeType:
    return compile(text.strip(), "<annotation>", "eval")


def _module_names(name: str | None) -> dict[str, Any]:
    return getattr(sys.modules.get(name or ""), "__dict__", {})


def _type_parameters(owner: object) -> dict[str, Any]:
    parameters = getattr(owner, "__type_params__", ())
    return {p.__name__: p for p in parameters} if isinstance(parameters, tuple) else {}


def may_have_been(cls: type, name: str) -> bool:
    """Whether `cls` may be the class that had this name, since its module has no other by it."""
    other = _module_names(cls.__module__).get(name, cls)
    return other is cls or not isinstance(other, type)


def scope_of(owner: Any) -> Scope:
    """The scope of the annotations written in a function, class or type alias."""
    local = _type_parameters(owner)
    if isinstance(owner, FunctionType):
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                local[name] = cell.cell_contents
        return Scope(owner.__globals__, local)
    if isinstance(owner, type):
        # Only nested classes: in `date: date = None` the default must not hide the type.
        nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
        local = {owner.__name__: owner} | nested | local
    module = _module_names(getattr(owner, "__module__", None))
    return Scope(module, local)


def innermost(fn: Any) -> Any:
    """The function or class whose annotations describe the callable `fn`."""
    for _ in range(100):  # a mock has a `__wrapped__` for ever
        if isinstance(fn, type):
            break
        if isinstance(fn, MethodType):
            fn = fn.__func__
        elif hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        elif isinstance(fn, functools.partial):
            fn = fn.func
        elif callable(fn) and isinstance(type(fn).__call__, FunctionType):
            fn = type(fn).__call__
        else:
            break
    return fn


def annotation_parts(annotation: Any, has_keys: bool, seen: tuple[Any, ...] = ()) -> Iterator[Any]:
    """An annotation and all that it is made of, and if `has_keys` the keys of typed dicts too."""
    yield annotation
    inner, origin = list(get_args(annotation)), get_origin(annotation) or annotation
    if all(origin is not each for each in seen):
        with contextlib.suppress(NameError, TypeError):
            if type(origin).__name__ == "TypeAliasType":
                inner.append(origin.__value__)
            elif has_keys and hasattr(origin, "__required_keys__"):
                inner += get_type_hints(origin, include_extras=True).values()
    for each in inner:
        yield from annotation_parts(each, has_keys, (*seen, origin))
