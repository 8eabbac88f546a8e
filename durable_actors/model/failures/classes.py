"""How an exception's class is known in another process, or years later.

A class is stored as its *name* and its *home*, the module that defines it. Two classes of one name
are taken for the same if they have the same home, or if one of those homes shows that the class has
moved. Nothing is ever imported to find that out.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

MAX_NAME = 255

#: The home of our own errors, wherever in the package they are.
OURS = __name__.partition(".")[0]
#: What a file is called when it is run as a script, by `multiprocessing`, or by our command line.
_SCRIPTS = ("__main__", "__mp_main__", "_app_")


def module_name(given: object) -> str:
    """The name of a module, which is the same whether it was imported or run as a script."""
    name = str(given)
    if not name.startswith(_SCRIPTS) or (module := sys.modules.get(name)) is None:
        return name
    spec, file = vars(module).get("__spec__"), vars(module).get("__file__")
    if spec is not None and not spec.name.startswith(_SCRIPTS):
        return str(spec.name)
    return os.path.splitext(os.path.basename(file))[0] if file else name


def name_of(cls: type) -> str:
    """The standard library's names have their package, since these classes have no home."""
    package = str(cls.__module__).partition(".")[0]
    name = f"{package}.{cls.__name__}" if package in sys.stdlib_module_names else cls.__name__
    return _bounded(name)


def home_of(cls: type) -> str:
    """Its module. A class that cannot be found there by its name adds its own full name."""
    package = str(cls.__module__).partition(".")[0]
    if package in sys.stdlib_module_names:
        return ""
    if package == OURS:
        return OURS
    home = module_name(cls.__module__)
    is_found = _defined_in(str(cls.__module__)).get(cls.__name__) is cls
    return _bounded(home if is_found else f"{home}:{cls.__qualname__}")


def is_same(name: str, one: str, other: str) -> bool:
    """Whether the classes of this name in these two homes are one. An empty home fits any."""
    if not one or not other or _plain(name, one) == _plain(name, other):
        return True
    return _has_moved(name, one, other) or _has_moved(name, other, one)


def is_gone(home: str) -> bool:
    """Whether this process could not import the module of `home`."""
    module = home.partition(":")[0]
    return module not in sys.modules and locate(module) is None


def locate(module: str) -> ModuleSpec | None:
    """As `find_spec`, which would import the packages above the module."""
    first, *rest = module.split(".")
    try:
        spec = find_spec(first)
    except (ImportError, ValueError):
        return None
    for part in rest:
        if spec is not None:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec


def _plain(name: str, home: str) -> str:
    """A class of a module that was reloaded is no longer found there, and is still the same."""
    return home.removesuffix(f":{name}")


def _has_moved(name: str, old: str, new: str) -> bool:
    if OURS in (old, new) or not (names := _defined_in(old)):
        return False
    found = names.get(name)
    return not isinstance(found, type) or home_of(found) == new


def _defined_in(module: str) -> dict[str, object]:
    return getattr(sys.modules.get(module), "__dict__", {})


def _bounded(text: str) -> str:
    return text[-MAX_NAME:].encode("utf-8", "replace").decode()
