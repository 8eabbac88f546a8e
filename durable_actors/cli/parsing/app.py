"""Loads APP: the module or file that holds a user's workflows, activities and actors."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from durable_actors.cli.exits import BadApp, choices, suggestion
from durable_actors.model.errors import BadValue, NotFound
from durable_actors.model.queues import EVERY
from durable_actors.model.settings import EngineSettings, GivenSettings, Settings
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.decorators import Workflow
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.registry import Registry

_NOT_THE_USERS = (
    f"{Path(__file__).parents[2]}{os.sep}",
    f"{Path(importlib.__file__).parent}{os.sep}",
    "<frozen importlib",
)


@dataclass(frozen=True)
class App:
    name: str
    registry: Registry
    settings: GivenSettings

    @classmethod
    def load(cls, name: str) -> App:
        module = _import(name)
        # A module may well use these names for something else, as `import settings` does.
        code = getattr(module, "code", None)
        if code is None or isinstance(code, Definition) or code is sys.modules.get("code"):
            code = [module]
        given = getattr(module, "settings", None)
        settings = cast(GivenSettings, dict(given) if isinstance(given, Mapping) else {})
        try:
            Settings.checked(settings)
            return cls(name, Registry(code), settings)
        except (BadValue, TypeError) as error:
            raise BadApp(f"in {name}: {error}") from None

    @property
    def code(self) -> list[object]:
        return [*self.registry.definitions, *(each.cls for each in self.registry.actors.values())]

    @property
    def own_settings(self) -> EngineSettings:
        """An engine that is to see a call through alone serves every queue, unless APP says not."""
        return {"queues": EVERY, **self.settings}

    def workflow(self, name: str) -> Workflow[..., Any]:
        known = self.registry.workflows
        if name in known:
            return known[name]
        listed = f"; it has {', '.join(sorted(known)) or 'none'}"
        if name in self.registry.activities:
            hint = f", only an activity of that name{listed}"
        elif name.partition(".")[0] in self.registry.actors:
            hint = f"; an actor is called with `actor ask` or `actor tell`{listed}"
        else:
            hint = suggestion(name, known) or listed
        raise NotFound(f"{self.name} has no workflow {name!r}{hint}")

    def method(self, actor: str, name: str) -> Method[..., Any]:
        classes = self.registry.actors
        if actor not in classes:
            raise NotFound(f"{self.name} has no actor class {actor!r}{choices(actor, classes)}")
        methods = classes[actor].methods
        if name not in methods:
            raise NotFound(f"{classes[actor]} has no method {name!r}{choices(name, methods)}")
        return methods[name]


def _import(name: str) -> ModuleType:
    is_file = name.endswith(".py")
    if is_file and not os.path.isfile(name):
        raise BadApp(f"there is no file {name}")
    if not is_file and ("/" in name or not all(name.split("."))):
        raise BadApp(f"APP must be a module name or a .py file, not {name!r}")
    try:
        if is_file:
            return _import_file(Path(name).resolve())
        _make_importable(Path.cwd())
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            nearby = (path.stem for path in Path().glob("*.py"))
            raise BadApp(f"there is no module {name!r}{suggestion(name, nearby)}") from None
        message = f"{name} could not be imported: {type(error).__name__}: {error}"
        raise BadApp(message, _users_frames(error)) from None


def _import_file(path: Path) -> ModuleType:
    _make_importable(path.parent)
    # Under its own name, a neighbour that imports it gets this module and not a second copy.
    name = path.stem if _is_found_as(path) else f"_app_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not Python source")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_found_as(path: Path) -> bool:
    if "." in path.stem or path.stem in sys.modules:
        return False
    spec = importlib.util.find_spec(path.stem)
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path


def _make_importable(folder: Path) -> None:
    """Put it before installed packages, as for a script, but behind the standard library."""
    standard = {sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")}
    places = [index for index, entry in enumerate(sys.path) if entry in standard]
    sys.path.insert(places[-1] + 1 if places else len(sys.path), str(folder))


def _users_frames(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [f for f in described.stack if not f.filename.startswith(_NOT_THE_USERS)]
    return "".join(described.format())
