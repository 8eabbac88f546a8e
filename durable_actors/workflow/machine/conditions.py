"""`wait_until`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from durable_actors.model.errors import TimedOut
from durable_actors.model.events import Listening, WaitEnded, WaitStarted
from durable_actors.workflow.machine.tasks import Operation, Run, SettlingInput
from durable_actors.workflow.run import PREDICATE, Halt


class Condition(Operation):
    _reports_failure = False

    def __init__(
        self,
        run: Run,
        line: str,
        conditions: Conditions,
        predicate: Callable[[], object],
        timeout: float | None,
    ) -> None:
        if not callable(predicate) or inspect.iscoroutinefunction(predicate):
            raise TypeError("ctx.wait_until takes a plain function, such as lambda: done")
        super().__init__(run, line)
        self._conditions, self._predicate = conditions, predicate
        self._variables = run.copy_variables()
        run.outputs.append(WaitStarted(self._call, line, timeout))
        conditions[self] = None
        self._test()

    def _label(self) -> str:
        return "ctx.wait_until"

    def _test(self) -> bool:
        """Settle if the predicate holds or raises, and return whether that happened."""
        run, error = self._run, None
        try:
            if not run.host(PREDICATE, self._holds):
                return False
        except BaseException as raised:  # even SystemExit belongs to the waiter, not the engine
            if run.disabled:
                raise Halt from None
            error = raised
        run.outputs.append(WaitEnded(self._call, self._line))
        del run.pending[self._call]
        self._settle(error=error)
        return True

    def _holds(self) -> bool:
        variables = self._variables
        return bool(self._predicate() if variables is None else variables.run(self._predicate))

    def _on_input(self, event: SettlingInput) -> None:
        self._settle(error=self._blamed(TimedOut(f"{self!r} timed out")))

    def _rejoin(self) -> None:
        if not self._at and self not in self._conditions:
            self._conditions[self] = None
            self._run.outputs.append(Listening(self._call, True))

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        self._conditions.pop(self, None)
        super()._settle(value, error, at)


#: The conditions that are tested whenever all branches are blocked, oldest first.
Conditions = dict[Condition, None]


def wake_one(run: Run, conditions: Conditions) -> bool:
    """Settle the oldest condition that holds. Its branch may make the next one false again."""
    for condition in list(conditions):
        if condition._lost_race and not condition._waiters:
            # Or a loop of races would have ever more predicates to test.
            del conditions[condition]
            run.outputs.append(Listening(condition._call, False))
        elif condition._test():
            return True
    return False
