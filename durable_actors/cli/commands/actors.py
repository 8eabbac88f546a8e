"""`actor`: looking at actors, sending them messages, and stepping in."""

from __future__ import annotations

import contextlib
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import click

from durable_actors.cli import lookup
from durable_actors.cli.exits import Interrupted, StillOpen
from durable_actors.cli.parsing import completion
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.arguments import TakesArguments, call_of
from durable_actors.cli.parsing.groups import Suggesting
from durable_actors.cli.parsing.options import (
    DURATION,
    app_argument,
    engine_command,
    timeout_option,
)
from durable_actors.cli.place import Place, existing_store
from durable_actors.cli.rendering import actors as rendering
from durable_actors.cli.rendering import documents
from durable_actors.cli.rendering.changes import announce
from durable_actors.cli.rendering.output import Output, read_ahead, say, show_logs
from durable_actors.client.actors import ActorHandle
from durable_actors.client.instances import Instances
from durable_actors.hosts.engine import Engine
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from durable_actors.model.actors.changes import actor_label
from durable_actors.model.actors.info import ActorStatus
from durable_actors.model.errors import Blocked, NotFound, Refused, Unreachable
from durable_actors.model.limits import check_name, check_size
from durable_actors.model.settings import Settings
from durable_actors.model.values import ANY
from durable_actors.workflow.calls import Call

T = TypeVar("T")

_class = click.argument("name", metavar="CLASS", shell_complete=completion.classes)
_id = click.argument("actor_id", metavar="ID", shell_complete=completion.actor_ids)
_words = click.argument("words", metavar="[ARG]...", nargs=-1)
_number = click.argument("number", type=click.IntRange(1), required=False)
_limit = click.option(
    "--limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="Only the first N."
)


@engine_command("list")
@click.argument("name", metavar="[CLASS]", required=False, shell_complete=completion.classes)
@click.option("--prefix", default="", metavar="TEXT", help="Only ids that begin with this.")
@click.option(
    "--status",
    "statuses",
    type=click.Choice([each.value for each in ActorStatus], case_sensitive=False),
    multiple=True,
    help="Only those that have it. May repeat.",
)
@click.option("--failed", is_flag=True, help="Only those that keep failed messages.")
@_limit
def list_actors(
    output: Output,
    place: Place,
    name: str | None,
    prefix: str,
    statuses: tuple[str, ...],
    failed: bool,
    limit: int | None,
) -> None:
    """List the classes that have actors, or the actors of one."""
    if name is None:
        if prefix or statuses or failed or limit is not None:
            raise click.UsageError("give a CLASS to filter; without one, this lists the classes")
        return _list_classes(output, place)
    hint = ""

    def find(source: Instances) -> Iterator[Any]:
        nonlocal hint
        hint = lookup.class_hint(source, name)
        matching = (
            info
            for info in source.actors(name, prefix)
            if (not statuses or info.status in statuses) and (info.failed_count or not failed)
        )
        return islice(matching, limit)

    shown = rendering.document, rendering.ACTOR_HEADER, rendering.actor_row
    if not _print_all(output, place, find, *shown):
        say(f"No actors{hint or '.'}")


def _list_classes(output: Output, place: Place) -> None:
    with place.reader() as source:
        classes = source.status().actors
    if output.as_json:
        output.document([{"actor": name} | documents.fields(n) for name, n in classes.items()])
    elif not output.table(rendering.CLASS_HEADER, map(rendering.class_row, classes.items())):
        say("No actors. One exists once a message changes it.")


def _print_all(
    output: Output,
    place: Place,
    find: Callable[[Instances], Iterator[T]],
    document: Callable[[T], object],
    header: Sequence[str],
    row: Callable[[T], Sequence[str]],
) -> bool:
    """Returns False for a table that is empty."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(place.reader())
        shown: Iterable[Any] = map(document if output.as_json else row, find(source))
        if isinstance(source, Reader):
            shown = read_ahead(shown)
            stack.close()
        if output.as_json:
            output.array(shown)
        return output.as_json or output.table(header, shown)


@engine_command()
@_class
@_id
def show(output: Output, place: Place, name: str, actor_id: str) -> None:
    """Show an actor's state and messages, and who holds it."""
    with place.reader() as source:
        handle, info = lookup.find_actor(source, name, actor_id)
        glimpse = rendering.Glimpse.of(handle, info)
    if output.as_json:
        return output.document(rendering.document(info) | glimpse.document())
    for label, text in rendering.facts(info, glimpse):
        output.line(f"{label:<13}{text}")
    output.tracebacks(info.failed[0].failure if info.failed else None)
    for step in rendering.remedies(info, place, has_engine=not isinstance(source, Reader)):
        output.line()
        output.line(step.why)
        for command in step.commands:
            output.line(f"  {command}")


@engine_command()
@_class
@_id
@click.argument("table", shell_complete=completion.tables)
@_limit
def rows(
    output: Output, place: Place, name: str, actor_id: str, table: str, limit: int | None
) -> None:
    """Print the rows of one of an actor's tables."""
    tables: list[str] = []

    def find(source: Instances) -> Iterator[tuple[Any, Any]]:
        handle, info = lookup.find_actor(source, name, actor_id)
        tables.extend(info.rows)
        return islice(handle.rows(table), limit)

    if not _print_all(output, place, find, list, ("KEY", "VALUE"), rendering.table_row):
        say(f"No rows. Its tables that have any: {', '.join(tables) or 'none'}.")


@engine_command()
@_class
@_id
@click.argument("kind", type=click.Choice(["inbox", "delayed", "failed"], case_sensitive=False))
@_limit
def messages(
    output: Output, place: Place, name: str, actor_id: str, kind: str, limit: int | None
) -> None:
    """List an actor's messages of one kind. Alarms are among the delayed."""

    def find(source: Instances) -> Iterator[Any]:
        return islice(lookup.find_actor(source, name, actor_id)[0].messages(kind), limit)

    shown = rendering.message_document, rendering.MESSAGE_HEADER, rendering.message_row
    if not _print_all(output, place, find, *shown):
        say("No messages.")


@engine_command()
@_class
@_id
@click.argument("stream_name", metavar="NAME")
@click.option("--start", type=click.IntRange(0), default=0, metavar="N", help="Skip N values.")
@_limit
def stream(
    output: Output,
    place: Place,
    name: str,
    actor_id: str,
    stream_name: str,
    start: int,
    limit: int | None,
) -> None:
    """Print what an actor publishes, as it comes."""
    with place.reader() as source:
        try:
            lookup.find_actor(source, name, actor_id)
        except NotFound as error:
            if isinstance(source, Reader):
                raise
            say(f"Waiting, though {error}")
        except Refused:
            pass  # a caller's key may read a stream, but not describe its actor
        values = lookup.actor_handle(source, name, actor_id).stream(stream_name, start)
        output.stream(islice(values, limit))
        if isinstance(source, Reader):
            say("That is all so far: no engine is running.")


@engine_command(cls=TakesArguments)
@app_argument
@_class
@_id
@click.argument("method")
@_words
@click.option("--key", metavar="KEY", help="A key that was used before gives the first outcome.")
@timeout_option
def ask(
    output: Output,
    place: Place,
    app_name: str,
    name: str,
    actor_id: str,
    method: str,
    words: tuple[str, ...],
    key: str | None,
    timeout: float | None,
) -> None:
    """Have an actor run a method, and print its result.

    APP and each ARG are as for `run`. So is the engine that this opens if none is running.
    """
    app, call = _prepare(output, app_name, name, actor_id, method, words, key)
    is_readonly = app.method(name, method).is_readonly
    if is_readonly and place.address is None:
        existing_store(place.store)  # or a mistyped store would answer with the defaults
    show_logs()
    while True:
        with place.engine(app.code, app.own_settings) as engine:
            is_own = isinstance(engine, Engine)
            if key is None and not is_readonly and (timeout is not None or not is_own):
                key = output.subject["key"] = uuid.uuid4().hex  # or it could not be asked again
            again = f"; to wait again, repeat the command with --key {key}" if key else ""
            try:
                return _answer(output, call, engine.ask(call, key, timeout))
            except TimeoutError as error:
                raise StillOpen(f"{error}{again}") from None
            except Interrupted as stop:
                parting = f"Stopped waiting. The message may still take effect{again}."
                raise Interrupted(stop.signal, parting) from None
            except Unreachable as error:
                if place.address or is_own:
                    raise Unreachable(
                        f"{error}. The message may still take effect{again}"
                    ) from None
        # It may have been another `ask`, which leaves when it has its own answer.
        say("The engine has gone, so this command opens the store.")


def _answer(output: Output, call: Call[Any], result: object) -> None:
    # As the store holds it, so that a user's class looks as it does in `actor show`.
    result = ANY.unpack(call.definition.result.pack(result, call.definition.result_label))
    output.result(result)
    output.flush()


@engine_command(cls=TakesArguments)
@app_argument
@_class
@_id
@click.argument("method")
@_words
@click.option("--key", metavar="KEY", help="A message with a key that was used before is ignored.")
@click.option("--delay", type=DURATION, help="It arrives this much later: 90s, 2h.")
def tell(
    output: Output,
    place: Place,
    app_name: str,
    name: str,
    actor_id: str,
    method: str,
    words: tuple[str, ...],
    key: str | None,
    delay: float | None,
) -> None:
    """Send an actor a message, without waiting. APP and each ARG are as for `run`."""
    app, call = _prepare(output, app_name, name, actor_id, method, words, key)
    with place.writer(app.code, app.settings) as source:
        source.tell(call, key, delay)
    unless = ", unless its key was used before" if key else ""
    announce(output, source, f"Sent {method!r} to {actor_label((name, actor_id))}{unless}.")


def _prepare(
    output: Output,
    app_name: str,
    name: str,
    actor_id: str,
    method: str,
    words: tuple[str, ...],
    key: str | None,
) -> tuple[App, Call[Any]]:
    """Opening an engine creates the store, so all input is checked first."""
    output.reserve_stdout()
    output.subject = {"actor": name, "id": actor_id, "method": method, "key": key}
    check_name(actor_id, "the actor's id")
    if key is not None:
        check_name(key, "the message's key")
    app = App.load(app_name)
    call = call_of(app.method(name, method), words)
    call.target = name, actor_id
    most = Settings.checked(app.settings).max_value_size
    check_size(call.arguments, most, f"the call of {call.definition}")
    return app, call


@contextlib.contextmanager
def _changing(
    output: Output, place: Place, name: str, actor_id: str
) -> Iterator[tuple[Instances, ActorHandle, str]]:
    """Also gives the actor's label."""
    output.subject = {"actor": name, "id": actor_id}
    with place.writer() as source:
        yield source, lookup.find_actor(source, name, actor_id)[0], actor_label((name, actor_id))


@engine_command()
@_class
@_id
@_number
def redrive(output: Output, place: Place, name: str, actor_id: str, number: int | None) -> None:
    """Put an actor's failed messages, or one, back in its inbox."""
    with _changing(output, place, name, actor_id) as (source, handle, label):
        before, count = handle.info().failed_count, handle.redrive(number)
    if not count:
        return output.report(f"The {label} has no failed message.", count=0, deferred=False)
    announce(output, source, f"Messages of {label} redriven: {count:,}.", count=count)
    if number is None and before > count:
        say(f"Left, as they cannot be redriven: {before - count:,}. Give a NUMBER to hear why.")


@engine_command()
@_class
@_id
@_number
@click.option("--all", "is_all", is_flag=True, help="Every failed message of this actor.")
def discard(
    output: Output, place: Place, name: str, actor_id: str, number: int | None, is_all: bool
) -> None:
    """Delete one of an actor's failed messages, or all."""
    if is_all == (number is not None):
        raise click.UsageError("give either a NUMBER, which `actor show` prints, or --all")
    with _changing(output, place, name, actor_id) as (_, handle, label):
        before, count = handle.info().failed_count, handle.discard(number)
    output.report(f"Messages of {label} discarded: {count:,}.", count=count)
    if is_all and before > count:
        say(f"Left, as they still owe undos: {before - count:,}. Those go only by their NUMBER.")


@engine_command()
@_class
@_id
@click.option("--reason", default="", metavar="TEXT", help="Kept with the method's instance.")
def terminate(output: Output, place: Place, name: str, actor_id: str, reason: str) -> None:
    """End an actor's running method at once. Its changes are dropped."""
    with _changing(output, place, name, actor_id) as (source, handle, label):
        if (running := handle.info().running) is None:
            return output.report(f"The {label} runs no method.", count=0, deferred=False)
        handle.terminate(reason)
    announce(output, source, f"Terminated {running!r} of {label}.", count=1)


@engine_command()
@_class
@_id
def resume(output: Output, place: Place, name: str, actor_id: str) -> None:
    """Try a blocked actor again."""
    with _changing(output, place, name, actor_id) as (source, handle, label):
        was_blocked = handle.info().status is ActorStatus.BLOCKED
        handle.resume()
        after = None if isinstance(source, Offline) else lookup.info_after(handle.info)
        if after is not None and after.reason:
            raise Blocked(f"{label} is {'still ' * was_blocked}blocked: {after.reason}")
    if was_blocked:
        announce(output, source, f"Resumed {label}.")
    else:
        output.report(f"The {label} is not blocked.", deferred=False)


@engine_command()
@_class
@_id
def delete(output: Output, place: Place, name: str, actor_id: str) -> None:
    """Delete an actor.

    Its state, rows, alarms, streams and failed messages go. Messages that wait meet fresh state.
    """
    with _changing(output, place, name, actor_id) as (_, handle, label):
        info = handle.info()
        handle.delete()
    output.report(f"Deleted {label}.", count=1)
    if waiting := info.inbox + info.delayed:
        say(f"Messages that still wait for it, and will meet fresh state: {waiting:,}.")


_COMMANDS = [list_actors, show, rows, messages, stream, ask, tell]
_COMMANDS += [redrive, discard, terminate, resume, delete]


@click.group(cls=Suggesting, commands=_COMMANDS, no_args_is_help=False)
def actor() -> None:
    """List, show, ask, tell, redrive and delete actors."""
