"""Prints docs/api.md.

It imports the public names only to find them. What it prints comes from their source, because
the text that `inspect` gives for a signature or an inherited docstring differs between Pythons.
"""

import ast
import functools
import importlib
import inspect
import re
import textwrap
from pathlib import Path

from durable_actors.client.faces import ClientOperation

#: With None, a module's `__all__`.
MODULES = {
    "durable_actors": None,
    "durable_actors.client.schedules": ["Schedules"],
    "durable_actors.codecs": None,
    "durable_actors.testing": None,
    "durable_actors.telemetry.logs": ["JsonFormatter"],
    "durable_actors.telemetry.otel": ["Tracing"],
    "durable_actors.telemetry.prometheus": ["Metrics"],
    "durable_actors.http": None,
    "durable_actors.ui": None,
}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
#: Names whose own source has no docstring to read.
ALIASES = {"Flow": "`Flow[T]` is the return annotation of a generator workflow that gives a `T`."}


@functools.cache
def parsed(module):
    source = Path(importlib.import_module(module).__file__).read_text()
    nodes = {node.name: node for node in ast.parse(source).body if hasattr(node, "name")}
    return nodes, source.splitlines()


def node_of(thing):
    return parsed(thing.__module__)[0][thing.__name__]


def prose(docstring):
    """Markdown, with each example in a block of its own."""
    paragraphs = (docstring or "").split("\n\n")
    return "\n\n".join(f"```pycon\n{p}\n```" if p.startswith(">>>") else p for p in paragraphs)


def signature(name, node, method=None):
    """`method` is what a face has made of the node, if that is a client operation."""
    arguments = re.sub(r"^(self|cls)\b(, /)?(, )?", "", ast.unparse(node.args))
    arguments = re.sub(r"(?<=\S)=", " = ", arguments)
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if method:
        returned = inspect.signature(method).return_annotation
        result = re.sub(r"collections\.abc\.|'", "", f" -> {returned}")
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return name + result.replace(" ->", ":")
    if node.name == "__init__":
        return f"{name}({arguments})"
    is_async = isinstance(node, ast.AsyncFunctionDef) or inspect.iscoroutinefunction(method)
    return f"{'async ' * is_async}{name}({arguments}){result}"


def comment_above(lines, node):
    first = node.lineno - 1
    while lines[first - 1].lstrip().startswith("#:"):
        first -= 1
    return " ".join(line.lstrip()[2:].strip() for line in lines[first : node.lineno - 1])


def members(cls):
    """By name, its text and its description. Those of our own base classes are included."""
    found = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("durable_actors"):
            continue
        for node in node_of(base).body:
            if isinstance(node, FUNCTIONS):
                inherited = found.get(node.name, ("", ""))[1]
                name = cls.__name__ if node.name == "__init__" else node.name
                is_operation = isinstance(vars(base).get(node.name), ClientOperation)
                text = signature(name, node, getattr(cls, node.name) if is_operation else None)
                found[node.name] = text, ast.get_docstring(node) or inherited
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                about = comment_above(parsed(base.__module__)[1], node)
                found[ast.unparse(target)] = ast.unparse(node).replace("UserText", "str"), about
    return found


def item(text, about):
    return f"- `{text}`" + (f"\n\n{textwrap.indent(prose(about), '  ')}\n" if about else "")


def section(module, name):
    thing = getattr(module, name)
    yield f"### {name}\n"
    if name in ALIASES:
        yield ALIASES[name]
    elif inspect.isfunction(thing):
        yield f"`{signature(name, node_of(thing))}`\n"
        yield prose(ast.get_docstring(node_of(thing)))
    else:
        cls = thing if inspect.isclass(thing) else type(thing)
        yield prose(ast.get_docstring(node_of(cls))) + "\n"
        if issubclass(cls, BaseException):
            yield f"Derives from {', '.join(f'`{base.__name__}`' for base in cls.__bases__)}.\n"
        twin = getattr(module, name.removeprefix("Async"), cls)
        same = members(twin) if inspect.isclass(twin) else {}
        for member, (text, about) in sorted(members(cls).items(), key=lambda m: m[0] != "__init__"):
            if member == "__init__" or not member.startswith(("_", "packed_")):
                yield item(text, about or same.get(member, ("", ""))[1])


def page():
    yield "# API reference\n\n`make api-docs` builds this page from the docstrings.\n"
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        yield f"## {path}\n"
        for name in sorted(names or module.__all__, key=lambda name: (name.lower(), name)):
            yield from section(module, name)
            yield ""


if __name__ == "__main__":
    print(re.sub(r"\n{3,}", "\n\n", "\n".join(page())).strip())
