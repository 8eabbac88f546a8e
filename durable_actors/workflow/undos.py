"""Sagas: the calls that undo a run's steps if it does not complete."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from durable_actors.model.events import Noted
from durable_actors.model.failure import Failure
from durable_actors.model.limits import check_size, printable
from durable_actors.workflow import lines
from durable_actors.workflow.branches import Starter
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Flow


class Undo:
    """A call that `ctx.undo` has registered."""

    def __init__(self, starter: Starter, call: Call[Any], options: Mapping[str, Any]) -> None:
        call.used = True
        # So that a mistake shows now, not in the emergency.
        starter.options_of(call, options)
        check_size(call.arguments, starter.run.max_value_size, f"the call of {call.definition}")
        self._run = starter.run
        self._call = call
        self._options = options
        self._run.undos[self] = None

    def discard(self) -> None:
        """The step no longer needs undoing."""
        self._run.check()
        self._run.undos.pop(self, None)


def undo_all(starter: Starter) -> Flow[None]:
    """The body of the branch that runs the undos, last first."""
    run = starter.run
    while run.undos:
        undo, _ = run.undos.popitem()
        call = undo._call
        try:
            yield starter.call(call, undo._options)
        except Exception as error:
            where = f"{call.definition} at {lines.line(call.file, call.line)}"
            run.outputs.append(Noted(printable(f"the undo {where} failed: {Failure.of(error)}")))
