"""Sagas: the calls that undo a run's steps if it does not complete."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from durable_actors.model.events import Noted
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import check_size, printable
from durable_actors.workflow import lines
from durable_actors.workflow.calls import Call
from durable_actors.workflow.decorators import Flow
from durable_actors.workflow.machine.branches import Starter
from durable_actors.workflow.machine.tasks import Operation

_MOST_NAMED = 5


class Undo:
    """A call that `ctx.undo` has registered."""

    def __init__(
        self, starter: Starter, undos: Undos, call: Call[Any], options: Mapping[str, Any]
    ) -> None:
        call.used = True
        # Check the call now, so that a mistake in it does not wait for the run to fail.
        starter.options_of(call, options)
        if options and call.definition.kind == "method":  # a redrive could make it twice
            raise TypeError(f"an undo waits for {call.definition} to end, so it takes no timeout")
        check_size(call.arguments, starter.run.max_value_size, f"the call of {call.definition}")
        call._handling = None
        self._run, self._undos = starter.run, undos
        self._call = call
        self._options = options
        #: Once it has been made: its latest task, and why that failed, if it did.
        self._task: Operation | None = None
        self._failure: Failure | None = None
        undos[self] = None

    def discard(self) -> None:
        """The step no longer needs undoing."""
        self._run.check()
        self._undos.pop(self, None)

    def _describe(self) -> str:
        call = self._call
        outcome = "did not finish" if self._failure is None else f"failed: {self._failure}"
        return printable(
            f"the undo {call.definition} at {lines.line(call.file, call.line)} {outcome}"
        )


#: The undos that are registered, oldest first.
Undos = dict[Undo, None]


def undo_all(starter: Starter, undos: Undos) -> Flow[None]:
    """The body of the branch that runs the undos, last first. Those that fail stay registered."""
    for undo in reversed(list(undos)):
        try:
            task = starter.call(undo._call, undo._options, is_undo=True, earlier=undo._task)
            undo._task, undo._failure = task, None
            yield task
        except Exception as error:
            undo._failure = Failure.of(error)
            gist = f"the undo {undo._call.definition} failed: {undo._failure.type}"
            starter.run.outputs.append(Noted(undo._describe(), gist))
        else:
            del undos[undo]


def describe_left(undos: Undos) -> str:
    """Name the undos that have not succeeded, for an instance's reason."""
    left = list(undos)[::-1]
    texts = [undo._describe() for undo in left[:_MOST_NAMED]]
    if len(left) > _MOST_NAMED:
        texts.append(f"so did {len(left) - _MOST_NAMED:,} more")
    return "; ".join(texts)
