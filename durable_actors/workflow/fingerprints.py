"""Digests of a function's source, with the source of all that it uses.

They tell a function that has moved to another module from a namesake with the same text. They are
made from source and not from loaded values, because a cache, a connection or a process id differs
from one process to the next, while the statement that makes it does not.

A module is taken as a table from each name to the top-level statements that bind or change it. A
digest covers the function's statement, then those of each name in it, and so on. There are two:

- The *near* one stops at imports, and takes the absolute name of what is imported. It stays the
  same if the function moves while a module that it imports is changed in place.
- The *far* one follows imports into the application's modules. It stays the same if a helper is
  left behind and imported, or if the whole package is renamed.
"""

from __future__ import annotations

import ast
import os
import sys
import tokenize
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from hashlib import blake2b
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any

from durable_actors.workflow import lines

#: A name and the attributes that are taken of it, as in `config.BANK.url`.
Dotted = tuple[str, ...]
Namespace = dict[str, Any]

#: The far digest is given up beyond this, so that opening never parses a whole large program.
_MOST_MODULES = 32
_MOST_ALIASES = 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LOCATION = frozenset({"__name__", "__package__", "__file__"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def fingerprints(fn: FunctionType, given: object) -> list[str]:
    """The digests of `fn`, which closes over `given`. There are none if its source is not there."""
    module, name = _module(fn.__globals__), fn.__code__.co_qualname.partition(".")[0]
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


def namespace_of(module: object) -> Namespace:
    """Asked plainly, a module that is loaded lazily would load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _top_package(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


class _Reach:
    """One walk over all that a name of the module `home` depends on."""

    def __init__(self, home: Namespace, is_far: bool) -> None:
        self._home, self._is_far = home, is_far
        self._modules: set[int] = set()

    def text(self, name: str) -> list[object]:
        """It holds no name of a module that was followed. It is empty if there are too many."""
        queue, numbers = [(self._home, name)], {(id(self._home), name): 0}
        parts: list[object] = []
        for namespace, name in queue:  # which grows
            module = _module(namespace)
            assert module is not None
            if name in module.located:
                parts.append(_plain(namespace.get(name)))
            for statement in module.statements[name]:
                parts.append(statement.text)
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

    def _resolve(self, namespace: Namespace, use: Dotted) -> tuple[Namespace, str] | str:
        """The module that has the statements for a name, or else its absolute name."""
        for _ in range(_MOST_ALIASES):
            name, module = use[0], _module(namespace)
            if module is None:
                return f"{namespace.get('__name__')}.{name}"
            if name in module.statements:
                return namespace, name
            if (origin := module.origin(name, namespace)) is None:
                return "" if name in _LOCATION or name not in namespace else _plain(namespace[name])
            absolute = (*origin, *use[1:])
            length = 1
            while length < len(absolute) and ".".join(absolute[: length + 1]) in sys.modules:
                length += 1
            namespace = namespace_of(sys.modules.get(".".join(absolute[:length])))
            if not self._is_far or length == len(absolute) or is_library(namespace, self._home):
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


class _Statement:
    """A statement at the top of a module. Most are never looked into."""

    def __init__(self, node: ast.stmt, module: str, package: str) -> None:
        self.node, self._module, self._package = node, module, package

    @cached_property
    def uses(self) -> list[Dotted]:
        # A function that sets a global does so wherever the module calls it.
        own = [(self.node.name,)] if isinstance(self.node, _FUNCTIONS) else []
        return list(dict.fromkeys([*own, *_uses(self.node, frozenset())]))

    @cached_property
    def text(self) -> bytes:
        parts = list(_tokens(self.node))
        for node in ast.walk(self.node):
            if isinstance(node, ast.ImportFrom):
                parts.append(_source_of(node, self._package))
        if ("__name__",) in self.uses and isinstance(self.node, _DEFINITIONS):
            parts.append(self._module)
        return blake2b(repr(parts).encode(errors="replace"), digest_size=16).digest()


class _Module:
    def __init__(self, tree: ast.Module, name: str, package: str) -> None:

        self.imports: dict[str, Dotted] = {}
        self._starred: list[str] = []
        self._defined = {node.name for node in tree.body if isinstance(node, _DEFINITIONS)}
        found = defaultdict(list)
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, package)
            elif not _is_main_block(node):
                statement = _Statement(node, name, package)
                for changed in set(self._changed_by(node)):
                    found[changed].append(statement)
        self.statements: dict[str, list[_Statement]] = dict(found)
        #: Names whose values follow from where the module is, which its text does not show.
        self.located: set[str] = set()
        for node in tree.body:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                used = {use[0] for use in _uses(node, frozenset())}
                if used & _LOCATION or used & self.located:
                    self.located.update(self._changed_by(node))

    def origin(self, name: str, namespace: Namespace) -> Dotted | None:
        """The absolute name of what the module has imported as `name`."""
        if name in self.imports:
            return self.imports[name]
        if name in namespace and name not in _LOCATION:
            for source in reversed(self._starred):
                if name in namespace_of(sys.modules.get(source)):
                    return *source.split("."), name
        return None

    def _add_import(self, node: ast.Import | ast.ImportFrom, package: str) -> None:
        for alias in node.names:
            path = tuple(alias.name.split("."))
            if isinstance(node, ast.Import):
                self.imports[alias.asname or path[0]] = path if alias.asname else path[:1]
            elif alias.name == "*":
                self._starred.append(_source_of(node, package))
            else:
                source = _source_of(node, package).split(".")
                self.imports[alias.asname or alias.name] = (*source, alias.name)

    def _changed_by(self, node: ast.AST) -> Iterator[str]:
        """The names that a statement binds, and those whose objects it may change."""
        if isinstance(node, _DEFINITIONS):
            yield node.name
            yield from _declared_global(node)
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(getattr(node, "ctx", None), ast.Store) and (root := _root(node)):
            yield root
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            passed = (each.id for each in call.args if isinstance(each, ast.Name))
            yield from (name for name in passed if name not in self._defined)
            # A call such as `logging.basicConfig()` sets up the process, and no one function.
            if self.imports.get(root := _root(call), ("",))[0] not in sys.stdlib_module_names:
                yield root
        elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            for child in ast.iter_child_nodes(node):
                yield from self._changed_by(child)


def _module(namespace: Namespace) -> _Module | None:
    file, name = namespace.get("__file__"), str(namespace.get("__name__"))
    if not isinstance(file, str):
        return None
    # The spec is made anew when a module is loaded again, perhaps from an edited file.
    return _parsed(file, name, namespace.get("__package__") or "", _Same(namespace.get("__spec__")))


class _Same:
    """Makes a cache's key of an object's identity."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


@lru_cache(maxsize=256)
def _parsed(file: str, name: str, package: str, spec: _Same) -> _Module | None:
    try:
        with tokenize.open(file) as source:
            return _Module(ast.parse(source.read(), file), name, package)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def _source_of(node: ast.ImportFrom, package: str) -> str:
    written = "." * node.level + (node.module or "")
    try:
        return resolve_name(written, package)
    except ImportError:  # a relative import in a script
        return written


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _declared_global(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Global):
        yield from node.names
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield from _declared_global(child)


def _root(node: ast.AST) -> str:
    """The `a` of `a.b[c]()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _last_name(node: ast.AST) -> str:
    """The `b` of `a.b` or `a.b()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _children(node: ast.AST) -> Iterator[tuple[str, object]]:
    """The parts of a node that bear on what it does, by the name of their field."""
    if isinstance(node, ast.Call) and _last_name(node) in ("getLogger", "get_logger"):
        yield "func", node.func
        return
    for field, value in ast.iter_fields(node):
        for each in value if isinstance(value, list) else [] if value is None else [value]:
            is_docstring = isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)
            is_options = field == "decorator_list" and _last_name(each) in ("activity", "workflow")
            # Some versions of Python put empty texts into an f-string.
            is_padding = isinstance(node, ast.JoinedStr) and getattr(each, "value", None) == ""
            if not (is_docstring or is_options or is_padding):
                yield field, each


def _tokens(node: object) -> Iterator[str]:
    """Unlike `ast.dump`, this is the same in each version of Python."""
    if not isinstance(node, ast.AST):
        yield hex(node) if type(node) is int else ascii(node)
        return
    yield type(node).__name__
    for field, child in _children(node):
        yield field
        yield from _tokens(child)
    yield ")"


def _uses(node: ast.AST, local: frozenset[str]) -> Iterator[Dotted]:
    """The names of the module that a piece of code reads."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load) and node.id not in local:
            yield node.id, *attributes
        return
    inner = local
    if isinstance(node, (*_FUNCTIONS, ast.Lambda, *_COMPREHENSIONS)):
        inner = local.union(_bound_in(node))
        if isinstance(node, _FUNCTIONS):
            inner = inner.difference(_declared_global(node))
    if isinstance(node, _COMPREHENSIONS):
        yield from _uses(node.generators[0].iter, local)
    for field, child in _children(node):
        if isinstance(child, ast.AST):
            # Defaults, annotations and decorators are worked out in the scope around a function.
            is_outside = field in ("args", "returns", "decorator_list")
            yield from _uses(child, local if is_outside else inner)


def _bound_in(scope: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, _DEFINITIONS):
            yield node.name
        elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            yield from _bound_in(node)
