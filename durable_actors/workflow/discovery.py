"""Finds the workflows, activities and classes of actors in what a user lists as `code`.

A module may hold anything, such as a proxy that connects when it is touched. So its values are
looked at only through their types and their own dictionaries.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FunctionType, ModuleType

from durable_actors.model.errors import BadValue
from durable_actors.workflow.actors.classes import ActorType, Reference, is_actor_class, type_of
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.definitions import Definition

_DEEPEST_WRAPPER = 5


def definitions_in(code: list[object]) -> list[Definition]:
    modules = [thing for thing in code if isinstance(thing, ModuleType)]
    found = [each for thing in code for each in _named_by(thing)]
    # An object that is listed takes the place of one that a module happens to hold.
    taken = {(each.kind, each.name) for each in found}
    held: dict[tuple[str, str], tuple[str, Definition]] = {}
    for place, each in (pair for module in modules for pair in _held_by(module)):
        if (key := (each.kind, each.name)) in taken:
            continue
        first, known = held.setdefault(key, (place, each))
        if known.fn != each.fn:
            raise BadValue(f"{first} and {place} both have {each}; add the one to use to the code")
    found += (each for _, each in held.values())
    for module in modules:
        for name, value in vars(module).items():
            hidden = _hidden_in(value, name)
            if hidden is not None and not any(each.source is hidden.source for each in found):
                raise _decorated(hidden)
    return found


def actors_in(code: list[object]) -> list[ActorType]:
    held = [vars(each).values() if isinstance(each, ModuleType) else [each] for each in code]
    return [type_of(thing) for some in held for thing in some if is_actor_class(thing)]


def _named_by(thing: object) -> Iterator[Definition]:
    if isinstance(thing, Method | Reference):
        raise BadValue(f"{thing} cannot be registered by itself; register the actor's class")
    if is_actor_class(thing):
        return
    if isinstance(thing, Definition):
        yield thing
    elif isinstance(thing, ModuleType):
        for value in vars(thing).values():
            # One that is unbound is another name for a method, which comes with its object.
            is_own = _is_definition(value) and value.kind != "method"
            if is_own and not (value.is_named or vars(value).get("is_unbound")):
                yield value
    elif isinstance(thing, type):
        raise BadValue(f"{thing.__name__} is a class; register an object of it")
    elif methods := list(_methods(thing)):
        yield from methods
    elif (hidden := _hidden_in(thing, None)) is not None:
        raise _decorated(hidden)
    else:
        what = getattr(thing, "__name__", None) or f"an object of type {type(thing).__name__}"
        raise BadValue(
            f"{what} cannot be registered: code lists functions decorated with @workflow or "
            "@activity, objects with @activity methods, subclasses of Actor, and modules"
        )


def _held_by(module: ModuleType) -> Iterator[tuple[str, Definition]]:
    """The methods of a module's objects, each with the object's name."""
    for name, value in list(vars(module).items()):
        if not issubclass(type(value), type | ModuleType | Definition):
            yield from ((f"{module.__name__}.{name}", each) for each in _methods(value))


def _methods(target: object) -> Iterator[Definition]:
    names: dict[str, None] = {}
    for base in type(target).__mro__:
        for name, value in vars(base).items():
            if type(value) is Method:
                raise BadValue(f"{base.__name__}.{name} has @method, so its class must be an Actor")
            if _is_definition(value.__func__ if type(value) is staticmethod else value):
                names[name] = None
            elif type(value) is FunctionType and (hidden := _hidden_in(value, name)) is not None:
                raise _decorated(hidden)
    for name in names:
        found = getattr(target, name)
        if not isinstance(found, Definition):
            where = f"{type(target).__name__}.{name}"
            raise BadValue(f"{where} overrides an activity, so it needs @activity too")
        if not found.is_named:
            yield found


def _is_definition(value: object) -> bool:
    return issubclass(type(value), Definition)  # `isinstance` would ask a proxy for its class


def _hidden_in(wrapper: object, name: str | None, depth: int = 0) -> Definition | None:
    """The workflow or activity that was written as `name`, if another decorator wraps it."""
    if not callable(wrapper) or issubclass(type(wrapper), type) or _is_definition(wrapper):
        return None
    for inner in _wrapped_by(wrapper) if depth < _DEEPEST_WRAPPER else ():
        if _is_definition(inner):
            if name is None or vars(inner).get("__name__") == name:
                return inner  # type: ignore[return-value]
        elif (hidden := _hidden_in(inner, name, depth + 1)) is not None:
            return hidden
    return None


def _wrapped_by(wrapper: object) -> Iterator[object]:
    if type(wrapper) is FunctionType:
        for cell in wrapper.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(wrapper, "__dict__").values())


def _decorated(hidden: Definition) -> BadValue:
    return BadValue(
        f"{hidden} at {hidden.line} is under another decorator, which would wrap only the making "
        f"of its calls; put @{hidden.kind} above the other one"
    )
