"""Keeps a run within the two limits at which Temporal would terminate it.

All that one workflow task issues goes to the server in one message of at most 4 MiB. So a step
that issues more is spread over several tasks, with the shortest timer between them. A run's history
has a limit too, and a step that would come near it blocks the instance instead.

What a task has issued is known only to the worker that runs it. So nothing here may steer a
replay: the journal keeps how each step was spread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from temporalio import workflow

from durable_actors.model import events
from durable_actors.temporal import limits, payloads
from durable_actors.temporal.hosting.commands import MOMENT
from durable_actors.workflow.machine import Drift

#: The rest of the 4 MiB is for small things, which are never made to wait.
_TASK_BYTES = 3_500_000
_SMALL_BYTES = 16 * 1024
#: What a command or a marker takes besides its values.
EVENT_BYTES = 300
_CALL_BYTES = 2_000
#: The end of a call adds events of its own, and those of the task that hears of it.
_EVENTS_TO_SETTLE = 5


class Cost(NamedTuple):
    events: int = 0
    size: int = 0


class Budget:
    def __init__(
        self,
        limit: limits.HistoryLimit,
        view_size: Callable[[Sequence[events.Output]], int],
        open_calls: Callable[[], int],
    ) -> None:
        self._limit, self._view_size, self._open_calls = limit, view_size, open_calls
        #: The history's length when the task began, which tells it from the next one.
        self._task = 0
        self._spent = Cost()
        #: The size of the answers to queries, and how often that count has begun anew.
        self._answered = self._round = 0
        #: A step has planned what its tasks will hold, so nothing large may join them.
        self.is_reserved = False
        #: The run was asked to stop, so its cleanup may use the room that is kept for that.
        self.is_ending = False

    @property
    def spent(self) -> Cost:
        if (task := workflow.info().get_current_history_length()) != self._task:
            self._task, self._spent, self._answered = task, Cost(), 0
        return self._spent

    def spend(self, cost: Cost) -> None:
        self._spent = total([self.spent, cost])

    def has_room(self, size: int) -> bool:
        return self.spent.size + size <= _TASK_BYTES

    async def next_task(self) -> None:
        await workflow.sleep(MOMENT)

    def admit_update(self, size: int, answer: int) -> bool:
        """Count an update and the answer that it gets at once, unless that has to wait."""
        if answer > _SMALL_BYTES and (self.is_reserved or not self.has_room(size + answer)):
            return False
        self.spend(Cost(1, size + answer))
        return True

    def admit_answer(self, size: int, ticket: str) -> str:
        """Count the answer to a query, or return a ticket with which to ask again.

        An answer may travel with the task before it, or by itself, and a workflow cannot tell
        which. But a client that has a ticket shows that the task which gave it out has ended.
        """
        spent = self.spent.size
        if ticket == f"{self._task} {self._round}":
            self._answered, self._round = -spent, self._round + 1
        if size > _SMALL_BYTES and not self.has_room(self._answered + size):
            return f"{self._task} {self._round}"
        self._answered += size
        return ""

    def costs(self, outputs: Sequence[events.Output]) -> list[Cost]:
        """The most that each output of a step adds to its task, and to the history."""
        stores = any(isinstance(each, _STORE_THE_VIEW) for each in outputs)
        view = self._view_size(outputs) if stores else 0
        return [_cost(each, view) for each in outputs]

    def plan(self, costs: Sequence[Cost], taken: int) -> list[tuple[int, Cost]]:
        """Share outputs among tasks, of which the first has `taken` bytes already.

        Returns how many outputs each task gets, and their cost.
        """
        shares: list[list[Cost]] = [[]]
        for cost in costs:
            if cost.size and taken + cost.size > _TASK_BYTES:
                shares.append([])
                taken = 0
            shares[-1].append(cost)
            taken += cost.size
        return [(len(share), total(share)) for share in shares]

    def check_bequest(self, size: int) -> None:
        """Block the instance if the next run would have no room for a step."""
        if excess := self._limit.excess(limits.FOR_STEPS, 0, size):
            raise Drift(
                f"its unread signals, keys and streams would take its next run to {excess}. "
                "Cancel it, and start another with its state"
            )

    def check_history(self, cost: Cost, is_last: bool) -> None:
        """Block the instance unless the history has room for a step, and for what follows it."""
        info = workflow.info()
        history = Cost(info.get_current_history_length(), info.get_current_history_size())
        calls = 0 if is_last else self._open_calls() + cost.events - 1
        after = total([history, self.spent, cost, Cost(calls * _EVENTS_TO_SETTLE)])
        share = limits.FOR_ENDING if is_last or self.is_ending else limits.FOR_STEPS
        if excess := self._limit.excess(share, *after):
            way_out = "terminate it" if share == limits.FOR_ENDING else "cancel it"
            raise Drift(
                f"its next step would take its run to {excess}. Deploy code that uses "
                f"ctx.continue_as_new at this point, or {way_out}"
            )


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(sum(each.events for each in costs), sum(each.size for each in costs))


_STORE_THE_VIEW = (events.TagsSet, events.MemoSet, events.Closed)


def _cost(output: events.Output, view: int) -> Cost:
    match output:
        case events.ActivityScheduled() | events.ChildScheduled():
            return Cost(1, payloads.most_bytes(output.arguments) + _CALL_BYTES)
        case events.WorkflowTold():
            return Cost(1, len(output.arguments) + _CALL_BYTES)
        case events.ActorsCalled():
            return Cost(1, sum(len(call.arguments) for call in output.calls) + _CALL_BYTES)
        case events.SignalSent() | events.UpdateCompleted():
            return Cost(1, payloads.most_bytes(output.value) + _CALL_BYTES)
        case events.Closed(ending="completed", changes=None):
            return Cost(2, payloads.most_bytes(output.value) + view)
        case events.Closed():  # it may hand over to another run, or report to its actor
            return Cost(2, payloads.MAX_PAYLOAD_BYTES + view)
        case events.TagsSet() | events.MemoSet():
            return Cost(1, view)
        case events.ReceiveStarted(timeout=None) | events.WaitStarted(timeout=None):
            return Cost()
        case events.TimerStarted() | events.ReceiveStarted() | events.WaitStarted():
            return Cost(1, EVENT_BYTES)
        case events.CancelCall():
            return Cost(1, EVENT_BYTES)
    return Cost()
