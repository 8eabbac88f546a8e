"""`run`: see one instance through to its end, on the running engine or on one of its own."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import click

from durable_actors.cli.exits import Interrupted
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.arguments import TakesArguments, call_of
from durable_actors.cli.parsing.cluster import Cluster, cluster_options
from durable_actors.cli.parsing.options import app_argument, engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.processes import interrupts
from durable_actors.cli.rendering.output import Output, say, show_logs
from durable_actors.cli.rendering.progress import Progress
from durable_actors.client.handles import Handle
from durable_actors.client.instances import Instances
from durable_actors.client.remote import Client
from durable_actors.hosts.engine import Engine
from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import (
    AlreadyExists,
    BadValue,
    DurableError,
    NotFound,
    Unreachable,
)
from durable_actors.model.info import Info, Status
from durable_actors.model.limits import check_name, check_size
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.settings import Settings
from durable_actors.model.values import ANY
from durable_actors.store.folder import is_store
from durable_actors.workflow.calls import Call


@engine_command(cls=TakesArguments)
@app_argument
@click.argument("workflow")
@click.argument("words", metavar="[ARG]...", nargs=-1)
@click.option("--id", "instance_id", metavar="ID", help="The instance to start or resume.")
@cluster_options
def run(
    output: Output,
    place: Place,
    app_name: str,
    workflow: str,
    words: tuple[str, ...],
    instance_id: str | None,
    cluster: Cluster | None,
) -> None:
    """Start or resume a workflow, and print its result.

    APP is a module name or a .py file. Each ARG is VALUE or NAME=VALUE, and is converted by the
    workflow's annotation. Without --id, an unfinished instance with the same arguments resumes.
    """
    output.reserve_stdout()
    progress = Progress()
    # Opening an engine creates the store, so all input is checked first.
    if instance_id is not None:
        check_name(instance_id, "the id")
    app = App.load(app_name)
    call, refusal = _call(app, workflow, words)
    settings = Settings.checked(app.settings)
    limit = encoding.size_limit(settings.codec, settings.max_value_size)
    check_size(call.arguments, limit, f"the call of {call.definition}")
    show_logs()
    if cluster is not None:
        return _run_on(cluster, output, progress, app, call, instance_id, refusal)

    earlier = None if place.address else _earlier(place.store, call, instance_id, settings.codec)
    if refusal and not (earlier or place.address):
        raise refusal
    instance_id = earlier.id if earlier else instance_id
    engine = handle = None
    try:
        while True:
            with _reach(place, app) as engine:
                if place.address and (earlier := _earlier_on(engine, call, instance_id)):
                    instance_id = earlier.id
                handle = _start(engine, call, instance_id, earlier, refusal)
                output.subject = {"id": handle.id, "workflow": workflow}
                try:
                    result = _wait(output, progress, engine, handle, earlier)
                    return _answer(output, app, handle, result)
                except Unreachable:
                    if place.address or isinstance(engine, Engine):
                        raise
            # It may have been another `run`, which leaves when its own instance ends.
            say("The engine has gone, so this command opens the store.")
            instance_id, earlier = handle.id, _earlier(place.store, call, handle.id, settings.codec)
    except Interrupted as stop:
        if handle is None:
            raise
        if isinstance(engine, Client):
            parting = f"Stopped waiting. Instance {handle.id!r} is left to the running engine."
            raise Interrupted(stop.signal, parting) from None
        # The instance may have ended during the grace, and then there is nothing to resume.
        with Reader(place.store, codec=settings.codec) as reader:
            info = reader.get(handle.id).info()
        output.subject["status"] = info.status
        raise Interrupted(stop.signal, _parting(info)) from None


def _call(app: App, workflow: str, words: tuple[str, ...]) -> tuple[Call[Any], BadValue | None]:
    """Also why it can only resume an instance, as when a `NewPath` has been made since."""
    definition = app.workflow(workflow)
    try:
        return call_of(definition, words), None
    except BadValue as refusal:
        with contextlib.suppress(BadValue):
            return call_of(definition, words, checks=False), refusal
        raise


def _start(
    engine: Instances,
    call: Call[Any],
    instance_id: str | None,
    earlier: Info | None,
    refusal: BadValue | None,
) -> Handle[Any]:
    if refusal is None:
        return engine.start(call, instance_id)
    if earlier is not None:
        with contextlib.suppress(AlreadyExists, BadValue):
            return engine.start(call, earlier.id)
    raise refusal


def _run_on(
    cluster: Cluster,
    output: Output,
    progress: Progress,
    app: App,
    call: Call[Any],
    instance_id: str | None,
    refusal: BadValue | None,
) -> None:
    with cluster.open(app.code, **app.own_settings) as engine:
        earlier = _earlier_on(engine, call, instance_id)
        handle = _start(engine, call, earlier.id if earlier else instance_id, earlier, refusal)
        output.subject = {"id": handle.id, "workflow": call.name}
        try:
            _answer(output, app, handle, _wait(output, progress, engine, handle, earlier))
        except Interrupted as stop:
            say(interrupts.STOPPING)
            parting = f"Stopped. Instance {handle.id!r} is left to the workers of {cluster}."
            raise Interrupted(stop.signal, parting) from None


def _reach(place: Place, app: App) -> Client | Engine:
    engine = place.engine(app.code, app.own_settings)
    if isinstance(engine, Client):
        say(f"Using the running engine at {place}, with the code that it has loaded.")
    return engine


def _wait(
    output: Output, progress: Progress, engine: Instances, handle: Handle[Any], earlier: Info | None
) -> object:
    try:
        say(_opening(handle.id, earlier))
        return progress.result(handle)
    except Interrupted:
        if isinstance(engine, Engine):
            say(interrupts.STOPPING)
        raise
    except Unreachable:
        raise
    except DurableError:
        with contextlib.suppress(DurableError):
            output.subject["status"] = handle.info().status
        raise


def _earlier(
    store: str, call: Call[Any], instance_id: str | None, codec: Codec | None
) -> Info | None:
    """Ask before the engine opens: it may finish the instance before we could look."""
    if not store or not is_store(Path(store).expanduser()):
        return None
    with Reader(store, codec=codec) as reader, contextlib.suppress(NotFound):
        if found := instance_id or reader.unfinished(call):
            return reader.get(found).info()
    return None


def _earlier_on(engine: Instances, call: Call[Any], instance_id: str | None) -> Info | None:
    """The same, where the store is out of reach."""
    if instance_id is not None:
        with contextlib.suppress(NotFound):
            return engine.get(instance_id).info()
        return None
    for info in engine.instances([status for status in Status if status.is_open], call.name):
        if info.parent_id is None:
            # Starting under a taken id changes nothing, and has the engine compare arguments.
            with contextlib.suppress(AlreadyExists, BadValue):
                engine.start(call, info.id)
                return info
    return None


def _opening(instance_id: str, earlier: Info | None) -> str:
    if earlier is None:
        return f"Started {instance_id!r}. If it is stopped, the same command resumes it."
    if earlier.status.is_open:
        return f"Resuming {instance_id!r}; calls already done: {earlier.calls_done:,}."
    return f"Instance {instance_id!r} has already ended ({earlier.status}), and is not run again."


def _parting(info: Info) -> str:
    if info.status.is_open:
        return f"Stopped. Run the same command again to resume {info.id!r}."
    return f"Stopped. Instance {info.id!r} ended first ({info.status}); `show` prints how."


def _answer(output: Output, app: App, handle: Handle[Any], result: object) -> None:
    info = handle.info()
    # As the store holds it, so that `run` and `show` agree on how a user's class looks.
    if definition := app.registry.workflows.get(info.workflow):
        result = ANY.unpack(definition.result.pack(result, definition.result_label))
    if output.as_json:
        output.document(output.subject | {"status": info.status, "result": result})
    else:
        output.value(result)
    output.flush()
