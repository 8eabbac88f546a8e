"""`bundle`: make one executable of an app, the engine, the worker and this command line."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

import durable_actors
import durable_broker
from durable_actors.cli.exits import BadApp
from durable_actors.cli.parsing.app import App
from durable_actors.cli.processes import bundled, libraries
from durable_actors.cli.rendering.output import Output, say, say_lines
from durable_actors.model.errors import Refused

#: Our dependencies can reach these, but never do for us. One that the app imports stays in.
_NEEDLESS = (
    *("IPython", "PIL", "_pytest", "attr", "attrs", "cffi", "Cython", "gevent", "hypothesis"),
    *("ipywidgets", "mypy", "numpy", "pydantic", "pytest", "setuptools", "tkinter", "tornado"),
    *("yaml", "zmq.backend.cffi"),
)
#: Our own extras, which only add size unless they are asked for.
_EXTRAS = {
    "prometheus": ("prometheus_client",),
    "temporal": ("durable_actors.temporal", "temporalio"),
    "ui": ("durable_actors.ui", "starlette", "uvicorn", "jinja2"),
}
#: Reads only the app's own import statements, also those in functions, which have not run.
_IMPORTED = """
import modulefinder, sys
finder = modulefinder.ModuleFinder([sys.argv[1]])
finder.run_script(sys.argv[2])
print(*finder.badmodules)
"""


@click.command()
@click.argument("source", metavar="APP")
@click.option("--out", metavar="PATH", help="Where to put it.  [default: dist/APP]")
@click.option("--onedir", is_flag=True, help="Make a folder, which unpacks nothing as it starts.")
@click.option(
    "--with", "extras", type=click.Choice(list(_EXTRAS)), multiple=True, help="Add this extra."
)
@click.option(
    "--include",
    "packages",
    multiple=True,
    metavar="PACKAGE",
    help="Add all of a package, with its data files. May repeat.",
)
@click.option("--json", is_flag=True, expose_value=False, help="Print one JSON document.")
@click.pass_obj
def bundle(
    output: Output,
    source: str,
    out: str | None,
    onedir: bool,
    extras: tuple[str, ...],
    packages: tuple[str, ...],
) -> None:
    """Make an executable that needs no Python.

    It holds APP, a module name or a .py file, and has these commands, with APP implied.
    """
    output.reserve_stdout()
    _require("PyInstaller", "bundle")
    for extra in extras:
        _require(_EXTRAS[extra][-1], extra)
    App.load(source)
    for package in packages:
        if importlib.util.find_spec(package.partition(".")[0]) is None:
            raise click.UsageError(f"--include: there is no package {package!r}")
    module, folder = _locate(source)
    target = Path(out or Path("dist", module.rpartition(".")[2])).expanduser().absolute()
    _check_target(target, onedir)
    target.parent.mkdir(parents=True, exist_ok=True)
    say(f"Bundling {source}, which takes a minute or so.")
    # Beside the target, so that one rename puts the finished bundle in place.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".bundling-") as scratch:
        work = Path(scratch)
        options = [
            "--onedir" if onedir else "--onefile",
            f"--name={target.name}",
            *_contents(module, folder, extras, packages),
        ]
        _build(work, module, options)
        if target.is_dir():
            target.rename(work / "previous")
        (work / "dist" / target.name).replace(target)
    executable = target / target.name if onedir else target
    size = sum(file.lstat().st_size for file in (target.rglob("*") if onedir else [target]))
    if output.as_json:
        output.document({"executable": str(executable), "bytes": size})
    else:
        output.line(f"{executable} ({size / 1e6:.1f} MB)")


def _require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Refused(f"{module} is not installed; pip install '.[{extra}]' in a clone")


def _locate(source: str) -> tuple[str, Path]:
    """The name by which the bundle imports the app, and where that name is found."""
    if not source.endswith(".py"):
        return source, Path.cwd()
    path = Path(source).resolve()
    origin = (
        None if "." in path.stem else getattr(importlib.util.find_spec(path.stem), "origin", "")
    )
    if not origin or Path(origin).resolve() != path:
        raise BadApp(f"`import {path.stem}` would not find {source}; rename it to bundle it")
    return path.stem, path.parent


def _check_target(target: Path, onedir: bool) -> None:
    if target.is_dir() and not (target / "_internal" / bundled.MARK).exists():
        raise Refused(f"{target} is a folder and not a bundle; name the bundle itself with --out")
    if onedir and target.is_file():
        raise Refused(f"{target} is a file; remove it, or give another --out")


def _contents(
    module: str, folder: Path, extras: tuple[str, ...], packages: tuple[str, ...]
) -> list[str]:
    from importlib import metadata  # slow to import, and every command imports this file

    unasked = [name for extra, names in _EXTRAS.items() if extra not in extras for name in names]
    used = {*sys.modules, *_imported_by(module, folder), *packages}
    # The analysis cannot follow an editable install's import hook.
    roots = [Path(each.__path__[0]).parent for each in (durable_actors, durable_broker)]
    options = [f"--paths={path}" for path in (folder, *roots)]
    options += [f"--exclude-module={name}" for name in (*_NEEDLESS, *unasked) if name not in used]
    options += [f"--hidden-import={name}" for name in (module, "asyncio")]
    options += [f"--collect-all={name}" for name in packages]
    if "ui" in extras or "durable_actors.ui" in used:
        options.append("--collect-all=durable_actors.ui")
    if any(metadata.distributions(name="durable-actors")):  # `--version` reads it
        options.append("--copy-metadata=durable-actors")
    return options


def _imported_by(module: str, folder: Path) -> set[str]:
    origin = getattr(importlib.util.find_spec(module), "origin", None) or ""
    command = [sys.executable, "-c", _IMPORTED, str(folder), origin]
    names = subprocess.run(command, capture_output=True, text=True).stdout.split()
    return {*names, *(name.partition(".")[0] for name in names)}


def _build(work: Path, module: str, options: list[str]) -> None:
    script, mark = work / "_durable_actors_bundle.py", work / bundled.MARK
    script.write_text(
        f"{libraries.PRELUDE}"
        "from durable_actors.cli import main\n"
        "from durable_actors.cli.processes import bundled\n"
        f"bundled.prepare(main.commands, {module!r})\n"
        "main.main()\n"
    )
    mark.touch()
    command = [sys.executable, "-m", "PyInstaller", "--noupx", "--log-level=WARN", *options]
    command += [f"--add-data={mark.name}:.", script.name]
    done = subprocess.run(
        command,
        cwd=work,
        env=os.environ | {"PYINSTALLER_CONFIG_DIR": str(work / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        say_lines(done.stdout)
        raise Refused("PyInstaller could not make the bundle; its own words are above")
