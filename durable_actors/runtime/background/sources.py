"""A digest of each workflow's source, to tell after a restart which workflows may have changed.

A workflow's source is its function, the file of its module, and the files of the application's
modules that this one imports, however indirectly. Installed libraries do not count.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import lru_cache
from hashlib import blake2b
from importlib.util import resolve_name
from itertools import accumulate, islice
from types import FunctionType, ModuleType

from durable_actors.model.failures.classes import locate
from durable_actors.model.values.equality import CONTAINERS, is_record, parts_of
from durable_actors.workflow import lines
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.namesakes import code_essence
from durable_actors.workflow.registry import Registry

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_CONSTANTS = (bool, int, float, str, bytes, type(None))
_MOST_PARTS = 100
#: Parsing every file would take a hundred times as long, and a false find only costs a check.
_IMPORT = re.compile(r"(?:\bfrom\s+([.\w]+)\s+)?\bimport(?:_module)?\b *(\((?:#.*|[^)])*|.*)")


def digests(registry: Registry) -> dict[str, bytes]:
    """By the workflow's name, over all its versions."""
    workflows = [each for each in registry.definitions if each.kind == "workflow"]
    workflows += (each for each in registry.methods.values() if each.is_async)
    modules = _Modules({_package(_module_of(each)) for each in workflows})
    found = defaultdict(list)
    for each in sorted(workflows, key=lambda each: each.version):
        found[each.name].append(
            (each.version, *_made_with(each.fn), modules.digest(_module_of(each)))
        )
    return {name: _digest(repr(parts).encode()) for name, parts in found.items()}


def _made_with(fn: object, depth: int = 3) -> Iterator[object]:
    """Its code, and the settings and functions that it closes over, which no file shows."""
    if type(fn) in _CONSTANTS:
        yield fn
    elif depth and (isinstance(fn, CONTAINERS) or is_record(fn)):
        for key, part in islice(parts_of(fn), _MOST_PARTS) if not isinstance(fn, Set) else ():
            yield from _made_with(key, depth - 1)
            yield from _made_with(part, depth - 1)
    elif type(fn) is FunctionType and depth:
        yield code_essence(fn.__code__)
        for default in fn.__defaults__ or ():
            yield from _made_with(default, depth - 1)
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                yield from _made_with(cell.cell_contents, depth - 1)


class _Modules:
    """The application's modules: those outside any library, and those in a workflow's package."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages - {lines.PACKAGE}
        self._digests: dict[str, bytes] = {}
        self._uses: dict[str, set[str]] = {}
        self._files: dict[str, str] = {}

    def digest(self, name: str) -> bytes:
        if name not in self._digests:
            reached, new = set[str](), {name} if self._file(name) else set()
            while new:
                reached |= new
                new = {used for each in new for used in self._used_by(each)} - reached
            files = (_file_digest(self._file(each)) for each in reached)
            self._digests[name] = _digest(b"".join(sorted(files)))
        return self._digests[name]

    def _file(self, name: str) -> str:
        """The file of one of the application's modules, loaded or not. Any other has none."""
        if name not in self._files:
            file = _globals(name).get("__file__")
            if name not in sys.modules and (spec := locate(name)) and spec.has_location:
                file = spec.origin
            is_own = isinstance(file, str) and (
                _package(name) in self._packages or not _is_library(name, file)
            )
            self._files[name] = str(file) if is_own else ""
        return self._files[name]

    def _used_by(self, module: str) -> set[str]:
        if module not in self._uses:
            # A package also holds each of its modules that anyone has imported so far.
            used = {_module_of(value) for value in list(_globals(module).values())}
            used = {name for name in used if name.rpartition(".")[0] != module}
            used.update(_imports(module, self._file(module)))
            self._uses[module] = set(filter(self._file, filter(None, used)))
        return self._uses[module]


def _globals(name: str) -> dict[str, object]:
    """Asked plainly, a module that is loaded lazily would load."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if _is_module(module) else {}


def _imports(module: str, file: str) -> Iterator[str]:
    """What the import statements of a file may name, also those inside its functions."""
    package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
    with contextlib.suppress(OSError), open(file, encoding="utf-8", errors="replace") as source:
        for origin, names in _IMPORT.findall(source.read().replace("\\\n", " ")):
            with contextlib.suppress(ImportError):  # a relative one in a script
                prefix = resolve_name(origin, package) if origin else ""
                for name in ["", *re.findall(r"\w[.\w]*", names)]:
                    # The packages above a module are imported with it.
                    yield from accumulate(f"{prefix}.{name}".strip(".").split("."), "{}.{}".format)


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _module_of(value: object) -> str:
    if issubclass(type(value), Definition):
        value = vars(value)["source"]
    if _is_module(value):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))
    has_own = type(value) is FunctionType or issubclass(type(value), type)
    return str(getattr(value if has_own else type(value), "__module__", ""))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_library(name: str, file: str) -> bool:
    return (
        file.startswith(_STANDARD_LIBRARY)
        or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
        or _package(name) in (lines.PACKAGE, "durable_broker")
    )


def _file_digest(path: str) -> bytes:
    """A bundle has no source files, and changes as a whole."""
    for file in (path, sys.executable):
        with contextlib.suppress(OSError):
            facts = os.stat(file)
            stamp = facts.st_size, facts.st_mtime_ns
            return _read(file, stamp) if file is path else repr(stamp).encode()
    return b""


@lru_cache(maxsize=4096)
def _read(path: str, stamp: tuple[int, int]) -> bytes:
    with open(path, "rb") as file:
        return _digest(file.read())


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()
