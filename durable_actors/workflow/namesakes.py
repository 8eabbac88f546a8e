"""Tells whether a call means the function that is registered under its name.

Only the name is stored, so a call of another function of that name would run the registered one.
"""

from __future__ import annotations

import contextlib
import dis
import os
import sys
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from hashlib import blake2b
from types import CodeType, FunctionType, MethodType
from typing import Any, Literal

from durable_actors.model.failures.classes import module_name
from durable_actors.workflow.definitions import Definition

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
        if _essence(ours) == _essence(theirs):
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
    """Its module and a digest of its code, for a process that does not have the function itself.

    It is empty if the name is all that counts: for a declaration, an implementation of one, or a
    name that the user gave.
    """
    is_by_name = definition._name_given or definition.implements or definition.__isabstractmethod__
    return _home(definition.source) if has_body(definition) and not is_by_name else ""


@lru_cache(maxsize=1024)
def _home(fn: FunctionType) -> str:
    used = map(fn.__globals__.get, fn.__code__.co_names)
    # A path often says where the file is, or differs between hosts.
    essence = _essence(fn), _settings(each for each in used if not isinstance(each, os.PathLike))
    digest = blake2b(repr(essence).encode(errors="replace"), digest_size=4).hexdigest()
    module = module_name(fn.__module__)
    is_script = module != fn.__module__ and "." not in module
    return f"{_ANY_PACKAGE * is_script}{module} {digest}"


def compare_homes(home: str, known: Definition) -> Literal["same", "moved", "other"]:
    """What `known` is to the function at `home`, which another process has called.

    Within one module, other code is only another release. In another module, the same code has
    most likely moved, and other code is a namesake, unless the old module still imports it.
    """
    module, _, digest = home.rpartition(" ")
    ours, _, our_digest = home_of(known).rpartition(" ")
    if module.startswith(_ANY_PACKAGE) or ours.startswith(_ANY_PACKAGE):
        module, ours = (each.rpartition(".")[2] for each in (module, ours))
    if not (module and ours) or module == ours:
        return "same"
    if getattr(sys.modules.get(module), "__dict__", {}).get(known.name) is known:
        return "same"
    return "moved" if digest == our_digest else "other"


def has_body(definition: Definition) -> bool:
    """Whether this is the code that runs, and not only a name or a declaration."""
    source = definition.source
    return isinstance(source, FunctionType) and not _declares(source)


def _is_other_object(called: object, known: object) -> bool:
    if not (isinstance(called, MethodType) and isinstance(known, MethodType)):
        return False
    one, other = called.__self__, known.__self__
    return (
        one is not other
        and type(one) is type(other)
        and _settings(getattr(one, "__dict__", {}).values())
        != _settings(getattr(other, "__dict__", {}).values())
    )


def _stands_in(called: Definition, known: Definition) -> bool:
    """Whether the user has said that the one is an implementation or a double of the other."""
    if called.source in known.implements or known.source in called.implements:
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


def _essence(fn: FunctionType) -> tuple[object, ...]:
    """What it does, wherever its lines stand: its code, and the constants that it was given."""
    given = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            given.append(cell.cell_contents)
    return code_essence(fn.__code__), _settings(given)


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
