"""Digests of a function's source, with the source of all that it uses.

They tell a function that has moved to another module from a namesake with the same text. They are
made from source and not from loaded values, because a cache, a connection or a process id differs
from one process to the next, while the statement that makes it does not.

A digest covers the function's statement, then those of each name in it, and so on. There are two:

- The *near* one stops at imports, and takes the absolute name of what is imported. It stays the
  same if the function moves while a module that it imports is changed in place.
- The *far* one follows imports into the application's modules. It stays the same if a helper is
  left behind and imported, or if the whole package is renamed.

What a call or a decorator does as a module is imported cannot be read off its text. So if a
function reaches anything that such code could have set, its digests cover all of that code too.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from hashlib import blake2b
from types import FunctionType

from durable_actors.workflow import lines
from durable_actors.workflow.sources import (
    LOCATION,
    SETUP,
    WITH_SETTINGS,
    Dotted,
    Namespace,
    namespace_of,
    table_of,
)

#: The far digest is given up beyond this, so that opening never parses a whole large program.
_MOST_MODULES = 32
_MOST_ALIASES = 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: Packages that keep nothing which one part of a program sets for another.
_STATELESS = (sys.stdlib_module_names - WITH_SETTINGS) | {lines.PACKAGE}


def fingerprints(fn: FunctionType, given: object) -> list[str]:
    """The digests of `fn`, which closes over `given`. There are none if its source is not there."""
    module, name = table_of(fn.__globals__), fn.__code__.co_qualname.partition(".")[0]
    if module is None or name not in module.statements:
        return []
    try:
        texts = [_Reach(fn.__globals__, is_far).text(name) for is_far in (False, True)]
    except RecursionError:
        return []
    return list(dict.fromkeys(digest((text, given)) for text in texts if text))


def digest(parts: object) -> str:
    return blake2b(repr(parts).encode(errors="replace"), digest_size=4).hexdigest()


def is_library(namespace: Namespace, user: Namespace) -> bool:
    """Whether a module is installed software, and no part of the application that `user` is in."""
    package, file = _top_package(namespace), namespace.get("__file__")
    if package == _top_package(user):
        return False
    if not isinstance(file, str):
        return "__path__" not in namespace
    return (
        package == lines.PACKAGE
        or package in sys.stdlib_module_names
        or file.startswith(_STANDARD_LIBRARY)
        or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    )


def _top_package(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


class _Reach:
    """One walk over all that a name of the module `home` depends on."""

    def __init__(self, home: Namespace, is_far: bool) -> None:
        self._home, self._is_far = home, is_far
        self._modules: set[int] = set()
        self._has_state = False

    def text(self, name: str) -> list[object]:
        """It holds no name of a module that was followed. It is empty if there are too many."""
        queue, numbers = [(self._home, name)], {(id(self._home), name): 0}
        parts: list[object] = []
        for namespace, name in self._with_setup(queue):  # which grows
            module = table_of(namespace)
            assert module is not None
            if name in module.located:
                parts.append(_plain(namespace.get(name)))
            for statement in module.statements[name]:
                parts.append(statement.text)
                self._has_state |= statement.makes_state
                for use in statement.uses:
                    found = self._resolve(namespace, use)
                    if not isinstance(found, str):
                        if (key := (id(found[0]), found[1])) not in numbers:
                            numbers[key] = len(queue)
                            queue.append(found)
                        found = str(numbers[key])
                    parts.append(found)
                if len(self._modules) > _MOST_MODULES:
                    return []
            if name in module.imports:  # and then changed, as by `stripe.api_key = ...`
                parts.append(module.imports[name])
        return parts

    def _with_setup(self, queue: list[tuple[Namespace, str]]) -> Iterator[tuple[Namespace, str]]:
        """The queue, and once state has been reached, the setup of each module that is in it."""
        waiting: list[Namespace] = []
        seen: set[int] = set()
        for index, (namespace, name) in enumerate(queue):
            yield namespace, name
            module = table_of(namespace)
            if id(namespace) not in seen and module is not None and SETUP in module.statements:
                seen.add(id(namespace))
                waiting.append(namespace)
            if index == len(queue) - 1 and self._has_state and waiting:
                queue.append((waiting.pop(0), SETUP))

    def _resolve(self, namespace: Namespace, use: Dotted) -> tuple[Namespace, str] | str:
        """The module that has the statements for a name, or else its absolute name."""
        for _ in range(_MOST_ALIASES):
            name, module = use[0], table_of(namespace)
            if module is None:
                self._has_state = True
                return f"{namespace.get('__name__')}.{name}"
            if name in module.statements:
                return namespace, name
            if (origin := module.origin(name, namespace)) is None:
                return "" if name in LOCATION or name not in namespace else _plain(namespace[name])
            absolute = (*origin, *use[1:])
            length = 1
            while length < len(absolute) and ".".join(absolute[: length + 1]) in sys.modules:
                length += 1
            namespace = namespace_of(sys.modules.get(".".join(absolute[:length])))
            if not self._is_far or length == len(absolute) or is_library(namespace, self._home):
                self._has_state |= absolute[0] not in _STATELESS
                return ".".join(absolute)
            self._modules.add(id(namespace))
            use = absolute[length:]
        return ".".join(use)


def _plain(value: object, depth: int = 8) -> str:
    """Plain data as text. A path says where the files are on one host, and so is left out."""
    if type(value) is dict and depth:
        return repr([_plain(item, depth) for item in list(value.items())])
    if (type(value) is list or type(value) is tuple) and depth:
        return repr([_plain(each, depth - 1) for each in value])
    if type(value) is str:
        return "" if os.path.isabs(value) else repr(value)
    return repr(value) if type(value) in (bool, int, float, bytes) else ""
