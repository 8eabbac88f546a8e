"""What the hooks of a class, such as `__post_init__`, do. It is read from their code, unrun."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from enum import Enum
from inspect import getattr_static
from types import CodeType, MemberDescriptorType
from typing import Any

_PADDING = ("EXTENDED_ARG", "PUSH_NULL")


def _code_of(method: object) -> CodeType | None:
    return getattr(getattr(method, "__wrapped__", method), "__code__", None)


def names_used_by(method: object) -> tuple[str, ...]:
    return code.co_names if (code := _code_of(method)) else ()


def _hooks(cls: Any) -> Iterator[CodeType]:
    """Those that the application wrote, and the methods that they use."""
    validators = getattr(getattr(cls, "__pydantic_decorators__", None), "model_validators", ())
    names = ["__init__", "__post_init__", "model_post_init", *validators]
    for name in names:
        for base in cls.__mro__:
            if code := _code_of(method := vars(base).get(name)):
                home = getattr(getattr(method, "__wrapped__", method), "__module__", None) or ""
                if home.startswith("pydantic.") or code.co_qualname.startswith("__create_fn__"):
                    break
                yield code
                names += (used for used in code.co_names if used not in names)
                if "super" not in code.co_names:
                    break


def exist(cls: type) -> bool:
    return any(_hooks(cls))


def used(cls: type) -> set[str]:
    return {name for code in _hooks(cls) for name in code.co_names}


def written(cls: type) -> set[str]:
    """The names that they assign on any object, or spell as text, as a key of a dict is."""
    steps = (step for code in _hooks(cls) for step in dis.get_instructions(code))
    kinds = ("STORE_ATTR", "LOAD_CONST")
    return {step.argval for step in steps if step.opname in kinds and type(step.argval) is str}


def validates_default(cls: Any, name: str) -> bool:
    """Whether a field's default is validated in a way that its annotation does not show."""
    if (info := getattr(cls, "__pydantic_fields__", {}).get(name)) is None:
        return False
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    decorated = cls.__pydantic_decorators__.field_validators.values()
    return bool(info.validate_default or config.get("validate_default")) and (
        any({name, "*"} & set(each.info.fields) for each in decorated)
        or any(hasattr(each, "func") for each in info.metadata)
        or (isinstance(info.default, Enum) and bool(config.get("use_enum_values")))
    )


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
