"""What the hooks of a class, such as `__post_init__`, do.

Their code is read to learn whether they have to run, since none may run for an unchanged class, and
what is at stake if they cannot. What they give, and whether they read a clock, is seen as they run.
"""

from __future__ import annotations

import contextvars
import dis
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from enum import Enum, EnumType
from functools import partial
from inspect import getattr_static
from itertools import islice, pairwise
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from zlib import crc32

from durable_actors.model.values.scope import annotation_parts, own_annotations

_PADDING = ("EXTENDED_ARG", "PUSH_NULL")
_SETTERS = ("setattr", "__setattr__")
#: Code that uses one of these can set an attribute whose name it does not spell out.
_REFLECTION = (*_SETTERS, "vars", "__dict__", "__pydantic_private__", "__pydantic_extra__")
_LIBRARIES = ("pydantic", "pydantic_core", "durable_actors", "dataclasses", "logging", "typing")
_RECORD_MARKS = ("__dataclass_fields__", "__pydantic_fields__")
#: A hook may call into a large library, which is read only this far.
_MOST_HELPERS = 200
#: After a collection is loaded, these steps and methods read all of it. A cache is not used so.
_READS_WHOLE = ("GET_ITER", "PRECALL", "CALL", "DICT_MERGE", "DICT_UPDATE", "items", "keys")
#: After the dict of an object's attributes is loaded, these methods change nothing.
_LOOKS = ("values", "items", "keys", "get", "copy")
#: A variable that is set after one of these holds what a call or a `with` has given.
_MAKES = ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "BEFORE_WITH")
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


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", "")).partition(".")[0]


def _functions(member: object) -> Iterator[FunctionType]:
    """The application's functions in a method, a property or a decorated function."""
    if type(member) is property:
        yield from (each for part in (member.fget, member.fset) for each in _functions(part))
    elif type(member) in (classmethod, staticmethod):
        yield from _functions(member.__func__)  # type: ignore[attr-defined]
    elif type(member) is FunctionType:
        is_generated = member.__code__.co_qualname.startswith("__create_fn__")
        if _package(member) not in _LIBRARIES and not is_generated:
            yield member
        yield from _functions(vars(member).get("__wrapped__"))


def codes_of(code: CodeType) -> Iterator[CodeType]:
    """With those of the lambdas, comprehensions and functions inside it."""
    yield code
    yield from (
        each for part in code.co_consts if type(part) is CodeType for each in codes_of(part)
    )


def _names(function: FunctionType) -> list[str]:
    return [name for code in codes_of(function.__code__) for name in code.co_names]


def _methods(cls: type, name: str, is_inherited: bool = False) -> Iterator[FunctionType]:
    members = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
    return (
        each for member in members[: None if is_inherited else 1] for each in _functions(member)
    )


def _named(cls: type, function: FunctionType) -> list[tuple[str, Any]]:
    """What its names may stand for: in its closure, its module, a module that it names or `cls`."""
    names = _names(function)
    found = [(name, function.__globals__.get(name)) for name in names]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            found.append((name, cell.cell_contents))
    modules = [vars(each) for _, each in found if type(each) is ModuleType]
    found += ((name, module.get(name)) for module in modules for name in names)
    found += ((name, getattr_static(cls, name, None)) for name in names if name[:2] != "__")
    return [(name, each) for name, each in found if each is not None]


def _helpers(cls: type, function: FunctionType) -> Iterator[FunctionType]:
    """What it may call by way of a name, as in `Base.__post_init__(self)` or `STEPS[0](self)`."""
    names = _names(function)
    for _, each in _named(cls, function):
        parts = each.values() if type(each) is dict else each
        is_collection = type(each) in (dict, list, tuple, set, frozenset)
        for part in list(islice(parts, _MOST_HELPERS)) if is_collection else [each]:
            yield from _called(part, names)


def _called(held: Any, names: list[str]) -> Iterator[FunctionType]:
    """The functions that may run if code with these names calls something, or a method of it."""
    while type(held) in (partial, MethodType):
        held = held.func if type(held) is partial else held.__func__
    yield from _functions(held)
    kind = held if issubclass(type(held), type) else type(held)
    yield from (each for name in (*names, "__call__") for each in _methods(kind, name))


def _methods_of_parts(cls: type, function: FunctionType) -> Iterator[FunctionType]:
    """Those that it may call on an object in a field, if its module has that object's class."""
    names = [name for name in _names(function) if not name.startswith("__")]
    classes = [cls]
    for each in classes:  # which grows
        annotations = repr([own_annotations(base) for base in each.__mro__])
        for part in map(function.__globals__.get, re.findall(r"\w+", annotations)):
            is_class = isinstance(part, type) and any(hasattr(part, m) for m in _RECORD_MARKS)
            if is_class and part not in classes:
                classes.append(part)  # type: ignore[arg-type]
    return (method for each in classes[1:] for name in names for method in _methods(each, name))


def _is_beside(helper: FunctionType, caller: FunctionType) -> bool:
    """Whether it belongs to the same application, and so changes only with that."""
    is_installed = "-packages" in helper.__code__.co_filename or _is_standard(helper)
    return _package(helper) == _package(caller) or not is_installed


def steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _PADDING]


def _loads(step: dis.Instruction, variables: tuple[str, ...]) -> bool:
    """From Python 3.13 on, one instruction may load two variables. This is about the last."""
    name = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
    return ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and name in variables


def _hands_on(code: CodeType, variables: tuple[str, ...]) -> bool:
    """Whether it does more with one of those than to return it or use its attributes."""
    keeps = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "RETURN_VALUE")
    return any(
        (_loads(step, variables) and after.opname not in keeps)
        or (step.opname.count("LOAD_FAST") == 2 and step.argval[0] in variables)
        for step, after in pairwise(steps_of(code))
    )


def _field_validators(cls: Any) -> list[FunctionType]:
    if (decorators := getattr(cls, "__pydantic_decorators__", None)) is None:
        return []
    found = [*decorators.field_validators.values(), *decorators.validators.values()]
    for info in getattr(cls, "__pydantic_fields__", {}).values():
        for part in (*info.metadata, *annotation_parts(info.annotation, True)):
            found += [part] if type(part).__name__.endswith("Validator") else []
    return [function for each in found for function in _called(getattr(each, "func", None), [])]


def _hooks(cls: Any, is_wide: bool = False) -> dict[FunctionType, tuple[str, ...]]:
    """The hooks and what they call, each with its parameters that may be the object.

    What is not handed the object is among them only if `is_wide`: the validators of its fields,
    and the application's other helpers.
    """
    found: dict[FunctionType, tuple[str, ...]] = {}
    decorators = getattr(cls, "__pydantic_decorators__", None)
    names = ["__init__", "__post_init__", "model_post_init"]
    names += (*decorators.model_validators, *decorators.root_validators) if decorators else ()
    pending = [(each, 1) for name in names for each in _methods(cls, name)]
    pending += ((each, 0) for each in (_field_validators(cls) if is_wide else ()))
    helpers = 0
    for function, count in pending:
        if function in found:
            continue
        code, used = function.__code__, _names(function)
        own = found[function] = code.co_varnames[:count]
        pending += ((each, 1) for name in used for each in _methods(cls, name, "super" in used))
        if is_wide:
            called = [*_helpers(cls, function), *_methods_of_parts(cls, function)]
            called = [each for each in called if _is_beside(each, function)]
        else:
            is_handed_on = any(_hands_on(each, own) for each in codes_of(code))
            called = [*_helpers(cls, function)] if is_handed_on else []
        if helpers < _MOST_HELPERS:
            called = [each for each in dict.fromkeys(called) if each not in found]
            pending += ((each, max(each.__code__.co_argcount, 1)) for each in called)
            helpers += len(called)
    return found


def exist(cls: type) -> bool:
    return bool(_hooks(cls))


def see_parts(cls: type) -> bool:
    """Whether any of its code, a field's validator too, is given the objects that it holds."""
    return bool(_hooks(cls, True))


def set_in_fields(cls: type) -> bool:
    """Whether a field's validator assigns an attribute."""
    return any(next(_writes(each, ()), None) for each in _field_validators(cls))


def ask_what_was_set(cls: type) -> bool:
    functions = _hooks(cls) | _hooks(cls, True)
    words = {name for function in functions for name in _names(function)} | written(cls)
    return any("fields_set" in word or word == "exclude_unset" for word in words)


def used(cls: type) -> set[str]:
    return {name for function in _hooks(cls) for name in _names(function)}


def written(cls: type) -> set[str]:
    """The names that they assign on any object, or spell as a key of a dict or as a keyword is."""
    functions = _hooks(cls) | _hooks(cls, True)
    codes = [code for function in functions for code in codes_of(function.__code__)]
    stored = {
        step.argval for code in codes for step in steps_of(code) if step.opname == "STORE_ATTR"
    }
    return stored | _words(each for code in codes for each in code.co_consts)


def _words(constants: Iterable[Any]) -> set[str]:
    """The texts among them, or in them, that could be a name or a part of one."""
    found: list[object] = []
    for each in constants:
        found += each if type(each) in (tuple, frozenset) else [each]
    return {each for each in found if type(each) is str and each.isidentifier()}


def config_of(cls: type) -> Any:
    """That of a model or a pydantic dataclass."""
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})


def validates_default(cls: Any, name: str) -> bool:
    """Whether a field's default is validated in a way that its annotation does not show."""
    if (info := getattr(cls, "__pydantic_fields__", {}).get(name)) is None:
        return False
    config = config_of(cls)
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
    found = (name for each in _hooks(cls).items() for name, is_own in _writes(*each) if is_own)
    return {name for name in found if _is_held(getattr_static(cls, name, None))}


def indirect(cls: type) -> set[str]:
    """What stands for their other writes. A new word here means that they may set something new.

    For an attribute of another object, that is its name. If a name is computed or goes through
    `__dict__`, it is every word that the name could be made of.
    """
    handed, found = _hooks(cls), set[str]()
    functions = [each for each in handed | _hooks(cls, True) if not _is_standard(each)]
    for function in functions:
        found.update(
            name for name, is_own in _writes(function, handed.get(function, ())) if not is_own
        )
    for function in functions if found.intersection(_REFLECTION) else ():
        found |= _words(each for code in codes_of(function.__code__) for each in code.co_consts)
        # Such names are often listed somewhere. That may hold secrets, so it is not spelled out.
        uses = _uses(function)
        for name, listed in _named(cls, function):
            is_fixed = type(listed) in (tuple, frozenset) and uses.get(name) != {"CONTAINS_OP"}
            is_whole = not uses.get(name, set()).isdisjoint(_READS_WHOLE)
            if (is_fixed or is_whole) and (entries := sorted(_entries(listed))):
                found.add(f"{name}#{crc32(ascii(entries).encode()):x}")
    return found


def far_from_object(cls: type) -> set[str]:
    """The words of `indirect` that are only ever set on a global or on something newly made."""
    near, far = set[str](), set[str]()
    for function in _hooks(cls) | _hooks(cls, True):
        for code in codes_of(function.__code__):
            steps = steps_of(code)
            made = {
                b.argval for a, b in pairwise(steps) if a.opname in _MAKES and "STORE" in b.opname
            }
            for index, step in enumerate(steps):
                if step.opname == "STORE_ATTR":
                    # In `a.b.c += 1` too, the last variable that is loaded before `c` is its owner.
                    first = next(
                        (i for i in range(index, 0, -1) if _rereads(steps, i, step)), index
                    )
                    owner = next(each for each in steps[first::-1] if _is_variable(each))
                    is_far = owner.opname == "LOAD_GLOBAL" or _loads(owner, tuple(made))
                    (far if is_far else near).add(step.argval)
    return far - near


def _rereads(steps: list[dis.Instruction], index: int, store: dis.Instruction) -> bool:
    """Whether an augmented assignment reads its attribute here."""
    step = steps[index]
    return (
        step.opname == "LOAD_ATTR"
        and step.argval == store.argval
        and steps[index - 1].opname == "COPY"
    )


def _is_variable(step: dis.Instruction) -> bool:
    return "LOAD_FAST" in step.opname or step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "RESUME")


def _uses(function: FunctionType) -> dict[str, set[object]]:
    """For each name that it loads, the steps and the attributes that come next."""
    found: dict[str, set[object]] = {}
    for code in codes_of(function.__code__):
        for step, after in pairwise(steps_of(code)):
            if type(step.argval) is str:
                is_attribute = after.opname in ("LOAD_ATTR", "LOAD_METHOD")
                found.setdefault(step.argval, set()).add(
                    after.argval if is_attribute else after.opname
                )
    return found


def _entries(listed: Any) -> Iterator[str]:
    """For each entry of a collection or an enum, what a name could be made of."""
    if not isinstance(listed, (tuple, frozenset, list, set, Mapping, EnumType)):
        return
    for each in list(listed):
        parts = [each, *each] if isinstance(each, tuple | list) else [each]
        parts += each.values() if isinstance(each, dict) else getattr(each, "__dict__", {}).values()
        yield ascii(each) if type(each) is int else " ".join(sorted(_words(parts)))


def _is_standard(function: FunctionType) -> bool:
    return _package(function) in sys.stdlib_module_names


def _writes(function: FunctionType, own: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Each name that it sets or way of `_REFLECTION`, and whether that is an attribute of `own`."""
    for code in codes_of(function.__code__):
        steps = steps_of(code)
        for index, step in enumerate(steps):
            if step.opname == "STORE_ATTR":
                yield step.argval, _loads(steps[index - 1], own)
            elif step.opname.startswith("LOAD_") and step.argval in _REFLECTION:
                # That is `self.__dict__.values()` or `vars(self).values()`.
                rest = (s for s in steps[index + 1 :] if not ("CALL" in s.opname or _loads(s, own)))
                if step.argval not in _SETTERS and next(rest).argval in _LOOKS:
                    continue
                is_own = step.argval in _SETTERS and _loads(steps[index + 1], own)
                name = _text_argument(steps[index + 2 :]) if is_own else ""
                yield name or step.argval, bool(name)


def _text_argument(steps: list[dis.Instruction]) -> str:
    """The text that the steps begin with, unless they go on to make another of it."""
    if steps[0].opname != "LOAD_CONST" or steps[1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return ""
    depth = 0
    for step in steps[1:]:
        if (depth := depth + dis.stack_effect(step.opcode, step.arg)) <= 0:
            return "" if step.opname in ("BINARY_OP", "BUILD_STRING") else str(steps[0].argval)
    return ""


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
