"""`check`: which instances and actors new code would block. It reads a snapshot, and only that."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain

import click

from durable_actors.cli.actor_check import MOST_NAMED, ActorCheck, Finding, Findings
from durable_actors.cli.exits import Code
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.options import app_argument, store_command
from durable_actors.cli.place import existing_store
from durable_actors.cli.rendering.output import Output
from durable_actors.cli.rendering.progress import working
from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import VERSION, Created, Entry
from durable_actors.model.options import NO_OPTIONS
from durable_actors.model.payloads import encoding
from durable_actors.model.settings import Settings
from durable_actors.runtime.turn.watchdog import Superseded, Watchdog, too_slow
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.actors.tables import Rows
from durable_actors.workflow.machine import Machine, block_reason
from durable_actors.workflow.rehearsal import rehearse
from durable_actors.workflow.run import Halt

#: For an app that has turned `step_limit` off, since this command must end all the same.
_STEP_LIMIT = 10.0
#: In the report, a schedule has this for its status.
_SCHEDULE = "schedule"


@store_command()
@app_argument
def check(output: Output, store: str, app_name: str) -> None:
    """Try every open instance and every actor on APP, and name those that it would block.

    It runs no activity or recorded function and writes nothing, so the engine may go on running.
    """
    output.reserve_stdout()
    folder = existing_store(store)
    app = App.load(app_name)
    settings = Settings.checked(app.settings)
    watchdog = Watchdog(settings.step_limit or _STEP_LIMIT, take_over=lambda: None)
    checked, blocked, findings = 0, list[dict[str, object]](), Findings()
    with Reader(folder, codec=settings.codec) as reader, contextlib.closing(watchdog):
        watchdog.start()
        whole = reader.status()
        total = sum(n for status, n in whole.instances.items() if status.is_open)
        total += sum(counts.count for counts in whole.actors.values())
        actors = reader.stored_actors() if whole.actors else None
        with working("Checking", total) as advance:
            for record, history in reader.open_runs():
                checked += 1
                tie, size = record.method, settings.max_value_size
                rows = actors.rows(tie.number, size) if actors and tie else None
                reason = _Trial(app, settings, watchdog, record.id, history, rows).run()
                if reason and tie is not None:
                    reason = f"{record.workflow} (instance {record.id!r}): {reason}"
                    findings.add(Finding("method", (tie.actor, tie.id), reason))
                elif reason:
                    names = ("id", "workflow", "version", "status")
                    facts = {name: getattr(record, name) for name in names}
                    blocked.append(facts | {"reason": reason})
                advance(1)
            if actors is not None:
                ActorCheck(actors, app.registry, findings, advance).run(watchdog)
        for schedule_id, workflow, arguments in reader.scheduled_calls():
            # A firing is an instance that has yet to start.
            created = Created(workflow, arguments, "", 0.0, NO_OPTIONS)
            created.rules = VERSION
            if known := app.registry.workflows.get(workflow):
                created.version = known.version
            history = iter([Entry(VERSION, time.time(), 0.0, [created])])
            if reason := _Trial(app, settings, watchdog, schedule_id, history).run():
                facts = {"id": schedule_id, "workflow": workflow, "version": created.version}
                blocked.append(facts | {"status": _SCHEDULE, "reason": reason})
    if output.as_json:
        blocked += map(_document, findings.named)
        tallies = {name: _tally(counts) for name, counts in findings.counts.items()}
        output.document(
            {"checked": checked, "blocked": blocked} | ({"actors": tallies} if tallies else {})
        )
    else:
        for each in blocked:
            subject = "What is started by schedule" if each["status"] == _SCHEDULE else "Instance"
            output.line(f"{subject} {each['id']!r} would block: {each['reason']}")
        for finding in findings.named:
            output.line(_sentence(finding))
        methods = sum(counts["method"] for counts in findings.counts.values())
        output.line(
            f"Open instances checked: {checked:,}. Would block: {len(blocked) + methods:,}."
        )
        for name, counts in findings.counts.items():
            output.line(_summary(name, counts))
    if blocked or findings.named:
        raise click.exceptions.Exit(Code.BLOCKED)


def _document(finding: Finding) -> dict[str, object]:
    name, actor_id = finding.address
    facts = {"id": actor_id, "workflow": name, "version": finding.version}
    return {**facts, "status": finding.trouble, "reason": finding.reason}


def _tally(counts: Counter[str]) -> dict[str, int]:
    troubles = {f"{trouble}s": counts[trouble] for trouble in ("actor", "method", "message")}
    return {"checked": counts["checked"], **troubles}


def _sentence(finding: Finding) -> str:
    name, actor_id = finding.address
    actor = f"Actor {name} {actor_id!r}"
    subject = {
        "class": f"Every actor of {name} would block",
        "actor": f"{actor} would block",
        "method": f"{actor} would block in its running method",
        "message": f"{actor} has a message that no longer fits",
    }
    return f"{subject[finding.trouble]}: {finding.reason}"


def _summary(name: str, counts: Counter[str]) -> str:
    text = f"Actors of {name} checked: {counts['checked']:,}. Would block: {counts['actor']:,}."
    if counts["message"]:
        text += f" Messages that no longer fit: {counts['message']:,}."
    named = counts["method"], counts["message"], 0 if counts["class"] else counts["actor"]
    return f"{text} Only the first {MOST_NAMED} are named." if max(named) > MOST_NAMED else text


class _Trial:
    """Replays one run, on a thread that can be given up."""

    def __init__(
        self,
        app: App,
        settings: Settings,
        watchdog: Watchdog,
        instance_id: str,
        history: Iterator[Entry],
        rows: Rows | None = None,
    ) -> None:
        self._app = app
        self._settings = settings
        self._watchdog = watchdog
        self._id = instance_id
        self._history = history
        self._rows = rows
        self._machine: Machine | None = None
        self._reason = ""
        self._is_unwinding = False
        self._ended = threading.Event()

    def __str__(self) -> str:
        return f"instance {self._id!r}"

    def run(self) -> str:
        """Why the instance would block, or nothing."""
        threading.Thread(target=self._serve, name="durable-actors-check", daemon=True).start()
        self._ended.wait()
        return self._reason

    def give_up(self, line: str) -> None:
        assert self._machine is not None
        self._machine.disown_thread()
        if not self._is_unwinding:
            self._reason = too_slow(self._settings.step_limit or _STEP_LIMIT, line)
        self._ended.set()

    def _serve(self) -> None:
        self._watchdog.watched = threading.get_ident()
        try:
            self._reason = self._attempt()
            self._is_unwinding = True
            if self._machine is not None:
                self._watchdog.run(self, self._machine.dispose)
        except (Superseded, Halt):
            pass  # `give_up` has answered
        finally:
            self._ended.set()

    def _attempt(self) -> str:
        size = encoding.size_limit(self._settings.codec, self._settings.max_value_size)
        try:
            if (first := next(self._history, None)) is None:
                raise StoreDamaged("the history of an open instance is missing from the store")
            created, history = first.events[0], chain([first], self._history)
            assert isinstance(created, Created)
            machine = self._machine = Machine(
                self._app.registry, self._id, created, size, self._rows
            )
            # What blocked an instance is often its answer to an input that it still holds.
            for _ in rehearse(machine, history, partial(self._watchdog.run, self), time.time()):
                pass
        except StoreDamaged as damage:
            return describe.unreadable(damage)
        except Exception as error:
            return block_reason(error)
        return ""
