"""Reads a module's source as a table from each name to the statements that bind or change it."""

from __future__ import annotations

import ast
import sys
import tokenize
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from hashlib import blake2b
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from durable_actors.workflow import lines

#: A name and the attributes that are taken of it, as in `config.BANK.url`.
Dotted = tuple[str, ...]
Namespace = dict[str, Any]

LOCATION = frozenset({"__name__", "__package__", "__file__"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
#: The statements that run unknown code at import stand in a module's table under this name.
SETUP = "<setup>"
#: Calls that are given the module's name, and have no bearing on results.
_REPORTERS = ("getLogger", "get_logger", "get_tracer", "get_meter")
WITH_SETTINGS = frozenset({"os", "decimal", "locale"})
_RECORD_PACKAGES = frozenset({"pydantic", "msgspec", "attr", "attrs", "typing_extensions"})
_REFLECTION = frozenset({"exec", "eval", "setattr", "globals", "vars", "__import__"})
_MUTABLE = (ast.Call, ast.List, ast.Dict, ast.Set, *_COMPREHENSIONS)


def imported_by(module: str, name: str) -> object:
    """What a module has, or would have, under a name that it imports. This runs none of it."""
    if module in sys.modules:
        return namespace_of(sys.modules[module]).get(name)
    spec, path = None, sys.path
    for part in module.split("."):
        if not part.isidentifier() or (spec := PathFinder.find_spec(part, path)) is None:
            return None
        path = list(spec.submodule_search_locations or ())
    if spec is None or spec.origin is None:
        return None
    package = module if path else module.rpartition(".")[0]
    found = _parsed(spec.origin, module, package, _Same(None))
    if found is None or name in found.statements or not (origin := found.origin(name, {name: 0})):
        return None
    return namespace_of(sys.modules.get(".".join(origin[:-1]))).get(origin[-1])


def namespace_of(module: object) -> Namespace:
    """Asked plainly, a module that is loaded lazily would load."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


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
    def makes_state(self) -> bool:
        """Whether it may make something that other code can change."""
        node = self.node
        if isinstance(node, _FUNCTIONS):
            is_wrapped = any(field == "decorator_list" for field, _ in _children(node))
            is_setter = any(_declared_global(node))
            return (
                is_wrapped
                or is_setter
                or any(isinstance(each, _MUTABLE) for each in ast.walk(node.args))
            )
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            is_mutable = any(isinstance(each, _MUTABLE) for each in ast.walk(node.value))
            return is_mutable and _last_name(node.value) not in _REPORTERS
        return True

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
        if setup := [_Statement(node, name, package) for node in self._setup(tree)]:
            self.statements[SETUP] = setup
        #: Names whose values follow from where the module is, which its text does not show.
        self.located: set[str] = set()
        for node in tree.body:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                used = {use[0] for use in _uses(node, frozenset())}
                if used & LOCATION or used & self.located:
                    self.located.update(self._changed_by(node))

    def origin(self, name: str, namespace: Namespace) -> Dotted | None:
        """The absolute name of what the module has imported as `name`."""
        if name in self.imports:
            return self.imports[name]
        if name in namespace and name not in LOCATION:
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

    def _setup(self, tree: ast.Module) -> Iterator[ast.stmt]:
        """The statements that run code which may set anything, and imports made for that alone."""
        used = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)} | {"*"}
        plain: set[str] = set()  # the classes that do nothing when they are subclassed
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (each.asname or each.name.partition(".")[0] for each in node.names)
                if any(name not in used and self._is_unknown(name) for name in names):
                    yield node
            elif _is_main_block(node):
                continue
            elif any(self._is_unknown(name) and name not in plain for name in self._run_by(node)):
                yield node
            elif isinstance(node, ast.ClassDef) and _is_plain(node):
                plain.add(node.name)

    def _run_by(self, node: ast.AST) -> Iterator[str]:
        """The first names of what a statement calls, decorates with or subclasses."""
        if isinstance(node, ast.Call) and _last_name(node) not in _REPORTERS:
            yield _root(node)
        # A call that is made for its effect may change a setting of the standard library.
        called = _root(node.value) if isinstance(node, ast.Expr) else ""
        if self.imports.get(called, ("",))[0] in WITH_SETTINGS:
            yield SETUP
        for field, child in _children(node):
            is_later = field == "body" and isinstance(node, (*_FUNCTIONS, ast.Lambda))
            if isinstance(child, ast.AST) and not is_later:
                if field in ("decorator_list", "bases"):
                    yield _root(child)
                elif isinstance(child, ast.keyword) and child.arg == "metaclass":
                    yield _root(child.value)
                yield from self._run_by(child)

    def _is_unknown(self, name: str) -> bool:
        """Whether a name may stand for code of the application, or of a library with settings."""
        is_own = name in self.statements and name not in self.imports
        if is_own or name in _REFLECTION or name == SETUP:
            return not self._is_reporter(name)
        sources = [self.imports[name][0]] if name in self.imports else self._starred
        known = sys.stdlib_module_names | _RECORD_PACKAGES | {lines.PACKAGE}
        return any(source.partition(".")[0] not in known for source in sources)

    def _is_reporter(self, name: str) -> bool:
        nodes = (statement.node for statement in self.statements.get(name, ()))
        return any(isinstance(n, ast.Assign) and _last_name(n.value) in _REPORTERS for n in nodes)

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


def table_of(namespace: Namespace) -> _Module | None:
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


def _is_plain(node: ast.ClassDef) -> bool:
    """Whether nothing of its own runs when it is called or subclassed."""
    hooks = ("__init_subclass__", "__init__", "__new__", "__post_init__")
    return not any(isinstance(each, _FUNCTIONS) and each.name in hooks for each in node.body)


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
    if isinstance(node, ast.Call) and _last_name(node) in _REPORTERS:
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
