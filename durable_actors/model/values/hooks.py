"""What the hooks of a class, such as `__post_init__`, do. It is read from their code, unrun."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from inspect import getattr_static
from types import CodeType, MemberDescriptorType
from typing import Any

_PADDING = ("EXTENDED_ARG", "PUSH_NULL")


def _code_of(method: object) -> CodeType | None:
    return getattr(getattr(method, "__wrapped__", method), "__code__", None)


def names_used_by(method: object) -> tuple[str, ...]:
    return code.co_names if (code := _code_of(method)) else ()


def _hooks(cls: Any) -> Iterator[CodeType]:
    """Also the methods that they use."""
    validators = getattr(getattr(cls, "__pydantic_decorators__", None), "model_validators", ())
    names = ["__post_init__", "model_post_init", *validators]
    for name in names:
        for base in cls.__mro__:
            if code := _code_of(vars(base).get(name)):
                yield code
                names += (used for used in code.co_names if used not in names)
                if "super" not in code.co_names:
                    break


def used(cls: type) -> set[str]:
    return {name for code in _hooks(cls) for name in code.co_names}


def assigned(cls: type) -> set[str]:
    """The attributes that they may give an object, as far as their names are spelled out."""
    found = set()
    for code in _hooks(cls):
        own, setters = code.co_varnames[:1], ("setattr", "__setattr__")
        steps = [s for s in dis.get_instructions(code) if s.opname not in _PADDING]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            # From Python 3.13 on, one instruction may load two variables.
            if (step.argval[-1:] if type(step.argval) is tuple else (step.argval,)) == own:
                is_call = before.argval in setters and after.opname == "LOAD_CONST"
                if after.opname == "STORE_ATTR" or is_call:
                    found.add(after.argval)
    return {name for name in found if _is_held(getattr_static(cls, name, None))}


def _is_held(declared: object) -> bool:
    """A property, for one, is not itself in an object's state."""
    return type(declared) is MemberDescriptorType or not hasattr(declared, "__get__")
