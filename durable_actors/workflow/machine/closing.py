"""How a run gets from the end of its workflow function to its `Closed` command.

One that returns or continues waits for running handlers. One that is cancelled waits for its
branches to clean up. One that does not complete, and has undos, first cancels all that is under
way, waits for that to stop, and runs the undos. If some of those fail, a redrive reopens the run
for them alone. A child waits in the same way if an ancestor has undos, or may be retried.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from msgspec.structs import replace

from durable_actors.model.errors import BadValue, Cancelled, Refused, TaskCancelled
from durable_actors.model.events import Closed, Noted, Undoing
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import check_size, printable
from durable_actors.model.values import ANY
from durable_actors.workflow.actors.drafts import Draft
from durable_actors.workflow.bugs import failed_calls
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine.actor_calls import ActorCall
from durable_actors.workflow.machine.branches import Branch, Starter
from durable_actors.workflow.machine.handover import Handover
from durable_actors.workflow.machine.operations import Invocation
from durable_actors.workflow.machine.registrations import Registrations
from durable_actors.workflow.machine.tasks import Shield, Task
from durable_actors.workflow.machine.undos import describe_left, undo_all

MAX_NOTES = 20
UNDOS_LEFT = "undos cannot carry over to a new run; discard them before continuing"
_GOOD_ENDINGS = "completed", "continued"
_NONE, _NO_ARGUMENTS = ANY.pack(None), ANY.pack([])


def _failed(error: BaseException) -> Closed:
    return Closed("failed", failure=Failure.of(error), failed_calls=failed_calls(error))


def _continued(call: Call[Any]) -> Closed:
    return Closed("continued", call.arguments, name=call.name, version=call.definition.version)


def cut_short(undos_left: str = "") -> Closed:
    """The end of a run whose cleanup has taken too long."""
    notes = ("cleanup was cut short by cleanup_timeout",)
    closed = Closed("cancelled", reason=undos_left, notes=notes)
    closed.is_imposed, closed.has_undos_left = True, bool(undos_left)
    return closed


class Closing:
    def __init__(
        self, starter: Starter, registered: Registrations, definition: Definition, root: Branch
    ) -> None:
        self._starter = starter
        self._registered = registered
        self._run = run = starter.run
        self.is_over = False
        self._wants_undos = True
        self._is_undoing = False
        self._has_closed_before = False
        #: Notes on the signals whose handlers a failure has cut short after they had an effect.
        self._cut_short: list[str] = []
        #: Whether the run's `handler_error` has been taken into account.
        self._has_heard_handler = False
        #: That of an async method.
        self._result, self._line = b"", definition.line
        if run.handler_error is not None and root._error is None:
            self._has_heard_handler, self.closed = True, _failed(run.handler_error)
        else:
            self.closed = self._ending_of(definition, root)
        #: Its value was fixed while handlers could still change what that is made of.
        self._is_early = registered.handlers is not None and bool(registered.handlers.running)

    def _ending_of(self, definition: Definition, root: Branch) -> Closed:
        run, error = self._run, root._see_error()
        if run.successor is not None:
            return _continued(run.successor)
        if error is None:
            what = definition.result_label
            try:
                data = definition.result.pack(root._value, what)
                if (draft := self._registered.draft) is not None:
                    self._result = check_size(data, draft.rows.max_value_size, what)
                    return Closed("completed", _NONE)
                return Closed("completed", check_size(data, run.max_value_size, what))
            except BadValue as unfit:
                run.check_for_bug(unfit, definition.line)
                error = unfit
        if isinstance(error, Cancelled) or (run.cancelled and isinstance(error, TaskCancelled)):
            return Closed("cancelled")
        return _failed(error)

    def _hear_handler(self, error: BaseException) -> None:
        """A signal handler has failed while the run was already on its way out."""
        self._has_heard_handler = True
        if self.closed.ending == "failed":
            news = f"a signal handler raised {Failure.of(error)} too"
            self._run.outputs.append(Noted(printable(news), "a signal handler raised too"))
        else:
            self.closed = _failed(error)

    def reopen(self) -> None:
        """Run the undos that are left, once those that were cut short have gone on."""
        self.is_over, self._has_closed_before = False, True
        self._wants_undos = True

    def advance(self) -> bool:
        """Close if nothing is left to wait for. Returns whether a branch may have to run first."""
        run, undos, handlers = self._run, self._registered.undos, self._registered.handlers
        if run.handler_error is not None and not self._has_heard_handler:
            self._hear_handler(run.handler_error)
        ending = self.closed.ending
        # A timeout overrules any ending, and a cancel overrules continue-as-new.
        is_overruled = run.cancelled == "timeout" or (run.cancelled and ending == "continued")
        went_wrong = is_overruled or ending in ("failed", "cancelled")
        if went_wrong and (undos or self._is_undoing or next(self._waited_for(), None) is not None):
            if not run.cancelled:
                run.is_failing = True
                run.cancel("cancel")
                return True
            if self._has_branches() or (not self._is_undoing and self._has_calls()):
                return False
            if self._wants_undos and undos:
                self._wants_undos, self._is_undoing = False, True
                self._settle_signals()
                run.outputs.append(Undoing())
                run.branch = None
                undoing = Branch(self._starter, "its undos", undo_all(self._starter, undos), None)
                undoing._shield = Shield(None)
                return True
        elif ending == "cancelled":
            if run.cancelled and self._has_branches():
                return False
        elif ending != "failed" and handlers is not None and handlers.running:
            return False
        elif ending == "continued" and handlers is not None and self._renew(handlers.handover):
            return True
        self._close()
        return False

    def awaited_handlers(self) -> Container[Task[Any]] | None:
        """The running handlers, if the run has gone well and so waits for nothing else."""
        handlers, has_gone_well = self._registered.handlers, self.closed.ending in _GOOD_ENDINGS
        return handlers.running if handlers is not None and has_gone_well else None

    def _renew(self, handover: Handover | None) -> bool:
        """Bring the next run's arguments up to date. Returns whether the run has failed instead."""
        if handover is None:
            return False
        run, call = self._run, handover.call
        line, is_live = handover.line, run.past is None and not run.cancelled
        self._is_early = handover.is_watched and handover.make is None
        try:
            run.successor = handover.make() if handover.is_watched and handover.make else call
            if is_live and handover.is_watched and self._registered.undos:
                raise Refused(UNDOS_LEFT)
        except Exception as error:
            run.check_for_bug(error, line)
            self.closed = _failed(error)
            return True
        self.closed = _continued(run.successor)
        if is_live and run.successor.arguments == call.arguments and (name := handover.changed()):
            run.has_bug = True
            run.halt(
                f"the workflow has a bug at {line}: a handler changed `{name}` after the next "
                "run's arguments had been made of it, so the change would be lost. Write "
                f"ctx.continue_as_new(lambda: {call.name}(...)), read `{name}` inside that "
                "function, and the instance carries on"
            )
        return False

    def _has_branches(self) -> bool:
        return any(isinstance(task, Branch) for task in self._run.live)

    def _open_calls(self) -> Iterator[Task[Any]]:
        return (
            task
            for task in self._run.pending.values()
            if (isinstance(task, Invocation) and task._options.on_parent_close != "abandon")
            or (isinstance(task, ActorCall) and task._is_request and not task._at)
        )

    def _has_calls(self) -> bool:
        return next(self._open_calls(), None) is not None

    def _waited_for(self) -> Iterator[Task[Any]]:
        """The calls that an ancestor's undo, or a retry, must not overtake."""
        if (which := self._run.waits_for) is None:
            return iter(())
        return (
            task
            for task in self._open_calls()
            if which == "calls"
            or (isinstance(task, Invocation) and task._definition.kind == "workflow")
        )

    def awaited(self) -> list[Task[Any]]:
        """What it waits for. Undos begin only once every call has ended, awaited or not."""
        if not self._run.cancelled or self._is_undoing:
            return [*self._run.live]
        calls = self._open_calls() if self._registered.undos else self._waited_for()
        return [*self._run.live, *calls]

    def _settle_signals(self) -> None:
        run, handlers = self._run, self._registered.handlers
        if handlers and (self.closed.ending == "failed" or run.cancelled == "timeout"):
            run.outputs += handlers.return_signals()
            self._cut_short = handlers.describe_unfinished()

    def _close(self) -> None:
        run = self._run
        self._settle_signals()
        if self.closed.ending == "continued" and run.successor is not None:
            self._starter.workflow_of(run.successor)  # a deploy may have removed it by now
        closed = replace(self.closed)
        if closed.ending == "continued":
            closed.lineage = run.bequest or None
        if closed.ending == "completed" and (draft := self._registered.draft) is not None:
            closed = self._with_changes(closed, draft)
        if self._is_undoing and (undos := self._registered.undos):
            closed.reason, closed.has_undos_left = describe_left(undos), True
        if run.owing_child and (run.cancelled or closed.ending in ("failed", "cancelled")):
            news = printable(f"{run.owing_child} ended with undos left")
            closed.reason = "; ".join(filter(None, (closed.reason, news)))
            closed.has_owing_child = True
        if (run.unseen or run.pending or self._cut_short) and not self._has_closed_before:
            notes = list(self._loose_ends())
            if len(notes) > MAX_NOTES:
                notes[MAX_NOTES:] = [f"and {len(notes) - MAX_NOTES} more like these"]
            closed.notes = tuple(notes)
        if self._is_early and closed.value not in (b"", _NONE, _NO_ARGUMENTS):
            what, cure = "result", "first await ctx.wait_until(lambda: not ctx.is_handling)"
            if closed.ending == "continued":
                what, cure = "next run's arguments", "give ctx.continue_as_new a function"
            closed.notes += (
                f"handlers were still running when its {what} had been fixed; if they change "
                f"what that holds, {cure}",
            )
        self.is_over = True
        run.outputs.append(closed)

    def _with_changes(self, closed: Closed, draft: Draft) -> Closed:
        """Only now, since handlers that were still running may have changed the state too."""
        draft.end_method()
        try:
            closed.changes = replace(draft.changes(), result=self._result)
        except BadValue as unfit:
            self._run.check_for_bug(unfit, self._line)
            return _failed(unfit)
        return closed

    def _loose_ends(self) -> Iterator[str]:
        yield from self._cut_short
        for task in self._run.unseen:
            if task._error is None or isinstance(task._error, Cancelled):
                continue  # the main body, which a handler's failure has cancelled
            failure = Failure.of(task._error)
            yield printable(f"nobody awaited {task!r}, which raised {failure}")
        for task in self._run.pending.values():
            if (
                isinstance(task, Invocation)
                and not (task.done() or task._is_stopping or task._options.on_parent_close)
                and not any(waiter._lost_race for waiter in task._and_waiters())
            ):
                yield (
                    f"{task!r} was cancelled because the run closed first, unless it had just "
                    "ended; await it, or give it on_parent_close="
                )
