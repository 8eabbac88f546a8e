"""What the hooks of a class, such as `__post_init__`, do.

Their code is read to learn whether they have to run, since none may run for an unchanged class, and
what is at stake if they cannot. What they give, and whether they read a clock, is seen as they run.
"""

from __future__ import annotations

import contextvars
import dis
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from enum import Enum
from inspect import getattr_static
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

_PADDING = ("EXTENDED_ARG", "PUSH_NULL")
_LIBRARIES = ("pydantic", "pydantic_core", "durable_actors", "dataclasses", "logging", "typing")
#: A hook may call into a large library, which is read only this far.
_MOST_HELPERS = 200
_CLOCKS = (
    "time",
    "ctime",
    "asctime",
    "monotonic",
    "perf_counter",
    "clock_gettime",
    "localtime",
    "gmtime",
    "strftime",
)


def _code_of(method: object) -> CodeType | None:
    return getattr(getattr(method, "__wrapped__", method), "__code__", None)


def names_used_by(method: object) -> tuple[str, ...]:
    return code.co_names if (code := _code_of(method)) else ()


def _functions(member: object) -> Iterator[FunctionType]:
    """The application's functions in a method, a property or a decorated function."""
    if type(member) is property:
        yield from (each for part in (member.fget, member.fset) for each in _functions(part))
    elif type(member) in (classmethod, staticmethod):
        yield from _functions(member.__func__)  # type: ignore[attr-defined]
    elif type(member) is FunctionType:
        home = member.__globals__.get("__name__", "").partition(".")[0]
        if home not in _LIBRARIES and not member.__code__.co_qualname.startswith("__create_fn__"):
            yield member
        yield from _functions(vars(member).get("__wrapped__"))


def _codes(code: CodeType) -> Iterator[CodeType]:
    """With those of the lambdas, comprehensions and functions inside it."""
    yield code
    yield from (each for part in code.co_consts if type(part) is CodeType for each in _codes(part))


def _names(function: FunctionType) -> list[str]:
    return [name for code in _codes(function.__code__) for name in code.co_names]


def _methods(cls: type, name: str, is_inherited: bool = False) -> Iterator[FunctionType]:
    members = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    return (
        each for member in members[: None if is_inherited else 1] for each in _functions(member)
    )


def _helpers(function: FunctionType) -> Iterator[FunctionType]:
    """What it may call by name, also in a module or a class, as in `Base.__post_init__(self)`."""
    names = _names(function)
    found = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    for each in found:
        yield from _functions(each)
        if type(each) is ModuleType:
            yield from (part for name in names for part in _functions(vars(each).get(name)))
        elif issubclass(type(each), type):
            yield from (part for name in names for part in _methods(each, name))  # type: ignore[arg-type]


def _loads(step: dis.Instruction, variables: tuple[str, ...]) -> bool:
    """From Python 3.13 on, one instruction may load two variables. This is about the last."""
    name = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
    return ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and name in variables


def _hands_on(code: CodeType, variables: tuple[str, ...]) -> bool:
    """Whether it does more with one of those than to return it or use its attributes."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    keeps = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "RETURN_VALUE")
    return any(
        (_loads(step, variables) and after.opname not in keeps)
        or (step.opname.count("LOAD_FAST") == 2 and step.argval[0] in variables)
        for step, after in pairwise(steps)
    )


def _hooks(cls: Any, is_wide: bool = False) -> dict[FunctionType, tuple[str, ...]]:
    """The hooks and what they call, each with its parameters that may be the object.

    A helper that is not handed the object is among them only if `is_wide`.
    """
    found: dict[FunctionType, tuple[str, ...]] = {}
    decorators = getattr(cls, "__pydantic_decorators__", None)
    names = ["__init__", "__post_init__", "model_post_init"]
    names += (*decorators.model_validators, *decorators.root_validators) if decorators else ()
    pending = [(each, 1) for name in names for each in _methods(cls, name)]
    helpers = 0
    for function, count in pending:
        if function in found:
            continue
        code, used = function.__code__, _names(function)
        own = found[function] = code.co_varnames[:count]
        pending += ((each, 1) for name in used for each in _methods(cls, name, "super" in used))
        if helpers < _MOST_HELPERS and (is_wide or any(_hands_on(c, own) for c in _codes(code))):
            called = [each for each in dict.fromkeys(_helpers(function)) if each not in found]
            pending += ((each, max(each.__code__.co_argcount, 1)) for each in called)
            helpers += len(called)
    return found


def exist(cls: type) -> bool:
    return bool(_hooks(cls))


def used(cls: type) -> set[str]:
    return {name for function in _hooks(cls) for name in _names(function)}


def written(cls: type) -> set[str]:
    """The names that they assign on any object, or spell as a key of a dict or as a keyword is."""
    found: list[object] = []
    for code in (code for function in _hooks(cls, True) for code in _codes(function.__code__)):
        found += (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
        for constant in code.co_consts:
            found += constant if type(constant) in (tuple, frozenset) else [constant]
    return {name for name in found if type(name) is str}


def validates_default(cls: Any, name: str) -> bool:
    """Whether a field's default is validated in a way that its annotation does not show."""
    if (info := getattr(cls, "__pydantic_fields__", {}).get(name)) is None:
        return False
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    older = cls.__pydantic_decorators__.validators.values()
    if any(each.info.always and {name, "*"} & set(each.info.fields) for each in older):
        return True
    decorated = cls.__pydantic_decorators__.field_validators.values()
    return bool(info.validate_default or config.get("validate_default")) and (
        any({name, "*"} & set(each.info.fields) for each in decorated)
        or any(hasattr(each, "func") for each in info.metadata)
        or (isinstance(info.default, Enum) and bool(config.get("use_enum_values")))
    )


def assigned(cls: type) -> set[str]:
    """The attributes that they may give an object, as far as their names are spelled out."""
    found, setters = set(), ("setattr", "__setattr__")
    for function, own in _hooks(cls).items():
        for code in _codes(function.__code__):
            steps = [s for s in dis.get_instructions(code) if s.opname not in _PADDING]
            for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
                is_call = before.argval in setters and after.opname == "LOAD_CONST"
                if _loads(step, own) and (after.opname == "STORE_ATTR" or is_call):
                    found.add(after.argval)
    return {name for name in found if _is_held(getattr_static(cls, name, None))}


def _is_held(declared: object) -> bool:
    """A property, for one, is not itself in an object's state."""
    return type(declared) is MemberDescriptorType or not hasattr(declared, "__get__")


def watch(run: Callable[[], Any]) -> tuple[Any, bool]:
    """What `run` gives, and whether it read a clock or drew a random number, however indirectly."""
    if sys.getprofile() is not None:
        # A thread has one profiler, and one that is written in C cannot be put back.
        with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=(None,)) as pool:
            return pool.submit(contextvars.copy_context().run, watch, run).result()
    varies = False

    def notice(frame: FrameType, event: str, called: Any) -> None:
        nonlocal varies
        if event == "c_call" and _varies(called):
            varies |= frame.f_globals.get("__name__") != "logging"  # it stamps each record

    sys.setprofile(notice)
    try:
        return run(), varies
    finally:
        sys.setprofile(None)


def _varies(builtin: Any) -> bool:
    owner, name = getattr(builtin, "__self__", None), getattr(builtin, "__name__", "")
    if type(owner) is ModuleType:
        is_clock = owner.__name__ == "time" and name.removesuffix("_ns") in _CLOCKS
        return is_clock or name == "urandom"
    if issubclass(type(owner), type):
        return name in ("now", "utcnow", "today") and issubclass(owner, date)  # type: ignore[arg-type]
    return builtin in (random.random, random.getrandbits)
