"""Digests of the type that a workflow expects of each signal.

A signal that does not fit when it is taken is either its sender's mistake, or has been spoilt by a
deploy. So it is stored with the digest that held when it arrived, which shows whether its type may
have changed since.

A workflow names that type only as it runs, so its code is read for the `Signal`s that it can reach
or makes. Where those do not show the type, as with a handler's annotation, a second digest counts,
which covers all the code that the workflow can reach, and the types in that.

They are followed by a set of bits for the names of the classes in those types, and by a checksum
of the workflow's name, since a signal may be passed on to another workflow.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from hashlib import blake2b
from inspect import getattr_static
from itertools import islice
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from durable_actors.model.events import NEVER_FITTED
from durable_actors.model.values import Shape, shape_of
from durable_actors.model.values.hooks import codes_of, steps_of
from durable_actors.model.values.scope import own_annotations, scope_of
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.fingerprints import is_library
from durable_actors.workflow.names import Signal
from durable_actors.workflow.sources import Namespace, namespace_of

#: A large program, and a large container in it, are read only this far.
_MOST_OBJECTS, _MOST_ITEMS = 2_000, 200
_DECLARED, _EVERYTHING, _CLASSES, _WORKFLOW = (slice(start, start + 4) for start in (0, 4, 8, 12))
_HOLDERS = (Signal, dict, list, tuple)
_TYPING = ("typing", "typing_extensions", "types")
#: What an annotation is made with, besides names. Python 3.14 has `LOAD_SMALL_INT`.
_OPERATORS = ("LOAD_CONST", "LOAD_SMALL_INT", "KW_NAMES", "BINARY_", "BUILD_TUPLE")


class _Digests(NamedTuple):
    by_name: dict[str, bytes]
    otherwise: bytes
    classes: set[str]


def expected(workflow: Definition, signal_name: str) -> bytes:
    digests = _digests(workflow)
    return digests.by_name.get(signal_name, digests.otherwise)


def has_changed(
    then: bytes, workflow: Definition, signal: Signal[Any], shape: Shape
) -> bool | None:
    """Whether `shape` may differ from what `expected` stood for `then`. None if that is unknown."""
    if then == NEVER_FITTED or not then:
        return False if then else None
    now = expected(workflow, signal.name)
    if then[_WORKFLOW] != now[_WORKFLOW]:
        return None
    part = _EVERYTHING if signal.type is Any else _DECLARED
    if then[part] != now[part]:
        return True
    # Its class may be where the walk does not lead, as behind an import in a function.
    return None if shape.has_classes and shape.all_names - _digests(workflow).classes else False


def is_other_type(then: bytes, now: bytes) -> bool:
    """Whether two results of `expected` are both known, and may stand for different types."""
    return len(then) == len(now) > len(NEVER_FITTED) and then[_DECLARED] != now[_DECLARED]


def has_class(then: bytes, class_name: str) -> bool:
    """Whether what was expected may have included a class."""
    return bool(int.from_bytes(then[_CLASSES]) & _bit(class_name))


@lru_cache(maxsize=1024)
def _digests(workflow: Definition) -> _Digests:
    reach = _Reach(workflow)
    everything, bits = _digest(reach.everything), sum({*map(_bit, reach.classes)})
    tail = everything + bits.to_bytes(4) + _digest({workflow.name})[:2]
    shown = reach.declared.keys() - reach.computed
    by_name = {name: _digest(reach.declared[name]) + tail for name in shown}
    return _Digests(by_name, everything + tail, reach.classes)


def _digest(parts: set[str]) -> bytes:
    return blake2b(ascii(sorted(parts)).encode(), digest_size=4).digest()


def _bit(class_name: str) -> int:
    return 1 << _digest({class_name})[0] % 32


class _Reach:
    """One walk over the application's code that a workflow uses. It calls none of that."""

    def __init__(self, workflow: Definition) -> None:
        #: By a signal's name, the types that it is given.
        self.declared: dict[str, set[str]] = defaultdict(set)
        #: The names of signals that are made with a type which the code does not show.
        self.computed: set[str] = set()
        self.everything: set[str] = set()
        self.classes: set[str] = set()
        self._home: Namespace = getattr(workflow.source, "__globals__", {})
        found = {id(each): each for each in (workflow.source, workflow.fn)}
        queue = list(found.values())
        for value in islice(queue, _MOST_OBJECTS):  # which grows
            with contextlib.suppress(Exception):  # an odd object only hides what is behind it
                for part in self._visit(value):
                    if id(part) not in found:
                        found[id(part)] = part
                        queue.append(part)

    def _visit(self, value: Any) -> Iterator[Any]:
        """Take note of `value`, and give what it leads to."""
        kind = type(value)
        if issubclass(kind, Signal):
            self.everything.add(f"{value.name} {value.shape.digest}")
            self.declared[value.name].add(value.shape.digest)
            self.classes |= value.shape.all_names
        elif kind is FunctionType:
            yield vars(value).get("__wrapped__")
            if not is_library(value.__globals__, self._home):
                yield from self._read(value)
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind in (staticmethod, classmethod, property, partial):
            yield from (getattr(value, name, None) for name in ("__func__", "fget", "func", "args"))
        elif kind in (dict, MappingProxyType, list) or issubclass(kind, tuple):
            items = [*islice(value.values() if hasattr(kind, "values") else value, _MOST_ITEMS)]
            yield from (
                each for each in items if issubclass(type(each), _HOLDERS) or callable(each)
            )
        elif kind is SimpleNamespace:
            yield vars(value)
        elif kind is type(_digests):
            yield value.__wrapped__
        elif _is_annotation(value):
            self.everything.add(shape_of(value).digest)
            self.classes |= shape_of(value).all_names
            for base in value.__mro__ if issubclass(kind, type) else ():
                yield from vars(base).values() if self._is_ours(base) else ()
        elif self._is_ours(kind):
            yield from (kind, object.__getstate__(value))

    def _is_ours(self, cls: type) -> bool:
        module = namespace_of(sys.modules.get(cls.__module__))
        return not is_library(module, self._home)

    def _read(self, function: FunctionType) -> Iterator[Any]:
        known = vars(builtins) | function.__globals__ | scope_of(function).local
        annotations = list(own_annotations(function).values())
        texts = [each for each in annotations if type(each) is str]
        self.everything.add(ascii(texts))
        names: list[str] = []
        for code in codes_of(function.__code__):
            steps = steps_of(code)
            self.everything.add(ascii([_spelling(step) for step in steps]))
            names += (*code.co_names, *code.co_freevars)
            for index, step in enumerate(steps):
                is_text = step.opname == "LOAD_CONST" and type(step.argval) is str
                if is_text and steps[index - 1].argval == Signal.__name__:
                    if kind := _type_in(steps[index + 1 :], known):
                        self.declared[step.argval].add(kind)
                    else:
                        self.computed.add(step.argval)
            for constant in code.co_consts:  # the annotations of inner functions may be text
                parts = constant if type(constant) is tuple else [constant]
                texts += (each for each in parts if type(each) is str)
        names = list(dict.fromkeys(names + re.findall(r"\w+", " ".join(texts))))
        values, modules = [known.get(name) for name in names], set()
        for each in values:  # which grows
            if type(each) is ModuleType and each not in modules:
                modules.add(each)
                values += map(namespace_of(each).get, names)
        yield from (*values, *annotations, function.__defaults__, function.__kwdefaults__)


def _is_annotation(value: object) -> bool:
    return issubclass(type(value), type) or type(value).__module__ in _TYPING


def _spelling(step: dis.Instruction) -> tuple[str, str]:
    """Without what differs from one process to the next: addresses, and the order of a set."""
    if type(step.argval) is frozenset:
        return step.opname, ascii(sorted(map(ascii, step.argval)))
    return step.opname, "" if type(step.argval) is CodeType else ascii(step.argval)


def _type_in(steps: list[dis.Instruction], known: Namespace) -> str:
    """The type in `Signal("name", ...)`, from the steps after the name. Empty if it is computed."""
    parts: list[object] = []
    value, depth = None, 1
    for step in steps:
        if (depth := depth + dis.stack_effect(step.opcode, step.arg)) < 1:
            break
        if step.opname.startswith(_OPERATORS):
            parts.append(_spelling(step))
            continue
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value = known.get(step.argval)
        else:
            value = getattr_static(value, step.argval, None) if step.opname == "LOAD_ATTR" else None
        if type(value) is not ModuleType:
            if value is Any or not _is_annotation(value):
                return ""
            parts.append(shape_of(value).digest)
    return " ".join(map(str, parts))
