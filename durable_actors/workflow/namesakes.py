"""Tells whether a call means the function that is registered under its name.

Only the name is stored, so a call of another function of that name would run the registered one.
"""

from __future__ import annotations

import contextlib
import dis
import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from durable_actors.model.failures.classes import module_name
from durable_actors.model.values.equality import attributes_of, is_helper
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.fingerprints import digest, fingerprints, is_library
from durable_actors.workflow.sources import imported_by, namespace_of

#: Comes before the module of a script, which does not know its package.
_ANY_PACKAGE = "."
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None))
_VALUE_MODULES = ("datetime", "decimal", "fractions", "pathlib", "pathlib._local", "uuid")
#: What a function with an empty body is compiled to, in any supported Python.
_STUB_OPERATIONS = frozenset(
    {"RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST", "COPY_FREE_VARS"}
    | {"RETURN_GENERATOR", "POP_TOP", "CALL_INTRINSIC_1", "RERAISE"}
)


def clash(called: Definition, known: Definition) -> str | None:
    """Why `known` must not run for a call of `called`, or None if it may."""
    ours, theirs = called.source, known.source
    if _is_other_object(called._fn, known._fn):
        return (
            f"{called} was called on another object than the registered one, which would run in "
            "its place; call it on the class, and pass what differs as an argument"
        )
    if ours is theirs or not (isinstance(ours, FunctionType) and isinstance(theirs, FunctionType)):
        return None
    if _is_in_same_place(ours, theirs):
        if not _differ(ours, theirs):
            return None
        return (
            f"{called} has been defined again with other code, and the engine has the one from "
            f"{known.line}; open the engine again with the new one"
        )
    if _stands_in(called, known):
        return None
    return (
        f"{called} of {_place(ours)} is not registered, and the one of {_place(theirs)} would run "
        "in its place; register it, under another name= if you need both"
    )


def home_of(definition: Definition) -> str:
    """Its module and digests of its code, for a process that does not have the function itself.

    It is empty if the name is all that counts: for a declaration, an implementation of one, or a
    name that the user gave.
    """
    is_by_name = definition._name_given or definition.implements or definition.__isabstractmethod__
    return _home(definition.source) if has_body(definition) and not is_by_name else ""


@lru_cache(maxsize=1024)
def _home(fn: FunctionType) -> str:
    digests = fingerprints(fn, _settings(_closed_over(fn)))
    if not digests:
        with contextlib.suppress(_Opaque, RecursionError):
            digests = [digest(_loaded(fn, fn.__globals__, []))]
    module = module_name(fn.__module__)
    is_script = module != fn.__module__ and "." not in module
    return f"{_ANY_PACKAGE * is_script}{module} {','.join(digests)}"


class _Opaque(Exception):
    """Nothing shows whether a value is the same as one in another process."""


def _loaded(value: Any, home: dict[str, Any], seen: list[object]) -> object:
    """A function and all that it uses, as they are in memory, where there is no source to read."""
    kind = type(value)
    if issubclass(kind, os.PathLike) or kind.__module__ == "logging":
        return ...  # these say where the module is
    if _is_constant(value):
        return repr(value)
    if issubclass(kind, Definition):
        return value.name, _loaded(value.source, home, seen)
    if kind in (tuple, list, dict, set, frozenset):
        parts = [_loaded(each, home, seen) for each in (value.items() if kind is dict else value)]
        return sorted(map(repr, parts)) if kind in (set, frozenset) else parts
    if kind is FunctionType and not is_library(value.__globals__, home):
        if value in seen:
            return seen.index(value)
        seen.append(value)
        used = [value.__globals__.get(name) for name in _names(value.__code__)]
        return code_essence(value.__code__), _loaded([*_given(value), *used], home, seen)
    if kind is ModuleType:
        return value.__name__
    is_code = kind in (FunctionType, type(len)) or issubclass(kind, type)
    if is_code and is_library(namespace_of(sys.modules.get(value.__module__)), home):
        return value.__module__, value.__qualname__
    raise _Opaque


def _names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def compare_homes(home: str, known: Definition) -> Literal["same", "moved", "other"]:
    """What `known` is to the function at `home`, which another process has called.

    Within one module, other code is only another release. In another module, the same code with
    the same helpers and settings has moved. Any other is a namesake, unless the old module still
    imports it.
    """
    module, _, digests = home.rpartition(" ")
    ours, _, our_digests = home_of(known).rpartition(" ")
    if module.startswith(_ANY_PACKAGE) or ours.startswith(_ANY_PACKAGE):
        module, ours = (each.rpartition(".")[2] for each in (module, ours))
    if not (module and ours) or module == ours:
        return "same"
    if imported_by(module, known.name) is known:
        return "same"
    shared = set(digests.split(",")) & set(our_digests.split(","))
    return "moved" if any(shared) else "other"


def has_body(definition: Definition) -> bool:
    """Whether this is the code that runs, and not only a name or a declaration."""
    source = definition.source
    return isinstance(source, FunctionType) and not _declares(source)


def _is_other_object(called: object, known: object) -> bool:
    if not (isinstance(called, MethodType) and isinstance(known, MethodType)):
        return False
    one, other = called.__self__, known.__self__
    if type(one) is not type(other):
        return False
    ours, theirs = attributes_of(one), attributes_of(other)
    return any(_differ(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())


def _stands_in(called: Definition, known: Definition) -> bool:
    """Whether the user has said that the one is an implementation or a double of the other."""
    if called.source in known.implements:
        return True
    is_double = known._name_given and not called._name_given and known.name != known.source.__name__
    return is_double or called.__isabstractmethod__ or _declares(called.source)


def _declares(fn: FunctionType) -> bool:
    return _is_stub(fn.__code__, fn.__doc__)


@lru_cache(maxsize=1024)
def _is_stub(code: CodeType, doc: str | None) -> bool:
    """Whether a function has no body to speak of, and so only declares what runs elsewhere."""
    if code.co_names == ("NotImplementedError",):
        return True
    is_empty = all(each.opname in _STUB_OPERATIONS for each in dis.get_instructions(code))
    return is_empty and set(code.co_consts) <= {None, doc}


def _is_in_same_place(one: FunctionType, other: FunctionType) -> bool:
    files = {os.path.realpath(fn.__code__.co_filename) for fn in (one, other)}
    is_one_module = one.__module__ == other.__module__ or len(files) == 1
    return is_one_module and one.__qualname__ == other.__qualname__


def _differ(one: Any, other: Any, depth: int = 6) -> bool:
    """Whether the copy that is called has other code or settings than the registered `other`.

    A connection may differ between them, so only constants count. And a container that is empty
    in the one that never runs is taken for a log or a cache.
    """
    kind = type(one)
    if one is other or not depth:
        return False
    if _is_constant(one) or _is_constant(other):
        return _settings([one]) != _settings([other])
    if isinstance(one, type) and isinstance(other, type):
        return one.__qualname__ != other.__qualname__
    if kind is not type(other):
        return False
    if kind is BuiltinFunctionType:
        return bool(one.__qualname__ != other.__qualname__)
    if kind in (set, frozenset) and one:
        return set(filter(_is_constant, one)) != set(filter(_is_constant, other))
    if kind is FunctionType:
        return code_essence(one.__code__) != code_essence(other.__code__) or _differ(
            _given(one), _given(other), depth - 1
        )
    if issubclass(kind, tuple) or (kind is list and one):
        items = zip(one, other, strict=False)
        return len(one) != len(other) or any(_differ(*pair, depth - 1) for pair in items)
    if kind is dict:
        pairs = ((one[key], other[key]) for key in one.keys() & other.keys())
        return _differ(set(one), set(other)) or any(_differ(*pair, depth - 1) for pair in pairs)
    for marker in ("__dataclass_fields__", "__struct_fields__", "__pydantic_fields__"):
        if names := getattr(kind, marker, None):
            fields = ({name: getattr(each, name, None) for name in names} for each in (one, other))
            return _differ(next(fields), next(fields), depth)
    if kind is MethodType or kind is partial:
        names = ("__func__", "__self__") if kind is MethodType else ("func", "args", "keywords")
        return any(_differ(getattr(one, name), getattr(other, name), depth - 1) for name in names)
    ours, theirs = _settings_of(one), _settings_of(other)
    return any(_differ(ours[name], theirs[name], depth - 1) for name in ours.keys() & theirs.keys())


def _settings_of(value: object) -> dict[str, object]:
    """Of a library's object, only public text such as a URL. Its flags and numbers may be state."""
    held = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    if is_helper(type(value)):
        return held
    return {name: part for name, part in held.items() if type(part) is str and name[:1] != "_"}


def _given(fn: FunctionType) -> tuple[object, ...]:
    return *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values(), *_closed_over(fn)


def _closed_over(fn: FunctionType) -> Iterator[object]:
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _settings(values: Iterable[object]) -> list[object]:
    """The values that are constants. A connection or a list may differ between two copies."""
    return [
        _settings(value) if type(value) is tuple else repr(value) if _is_constant(value) else ...
        for value in values
    ]


def _is_constant(value: object) -> bool:
    kind = type(value)
    return kind in _CONSTANTS or kind.__module__ in _VALUE_MODULES or issubclass(kind, Enum)


def code_essence(code: CodeType) -> tuple[Any, ...]:
    """What code does, in a form that reads the same in any process."""
    return code.co_code, code.co_names, code.co_varnames, list(map(_constant, code.co_consts))


def _constant(value: object) -> object:
    if isinstance(value, CodeType):
        return code_essence(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _place(fn: FunctionType) -> str:
    return f"{module_name(fn.__module__)}.{fn.__qualname__}"
