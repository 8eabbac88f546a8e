"""Sets what workers were sent, and what they did, against what is durable about each activity."""

from durable_actors.model import tasks
from durable_actors.model.events import CallCompleted, CallFailed
from durable_actors.model.values import ANY
from durable_actors.runtime.instances.activities import address_of
from tests.simulation.violation import require
from tests.simulation.workflows import RATE

_NO_SPENDING = "only a failure spends an attempt"
_ENGINE_TIMEOUTS = ("total_timeout", "queue_timeout")


class Attempts:
    def __init__(self, oracle):
        self._oracle = oracle
        #: The durable attempt of each job, by instance number, run and call.
        self._current = {}
        #: And the serial number of its call.
        self._serials = {}
        #: The durable result, by run id and call.
        self.recorded = {}
        self._rated = []

    def forget(self, run_id):
        """A schedule's firing that was purged and is backfilled has the same run id again."""
        for key in [key for key in self.recorded if key[0] == run_id]:
            self.recorded[object(), key[1]] = self.recorded.pop(key)

    def on_scheduled(self, number, run, call):
        self._oracle.outside.calls += 1
        self._current[number, run, call] = 1
        self._serials[number, run, call] = self._oracle.outside.calls

    def on_job(self, number, pending):
        call, retry = pending.command.call, pending.command.options.retry
        before = self._current[number, pending.run, call]
        if pending.attempt != before:
            serial = self._serials[number, pending.run, call]
            has_failed = (serial, before) in self._oracle.outside.failures
            require(pending.attempt == before + 1 and has_failed, _NO_SPENDING, number, pending)
            require(
                retry and pending.attempt <= retry.attempts, "retries are bounded", number, pending
            )
            self._current[number, pending.run, call] = pending.attempt

    def on_settled(self, number, run, run_id, event):
        """For a result that is new, and not a redrive's copy."""
        outside, address = self._oracle.outside, (number, run, event.call)
        key = self._serials[address], self._current[address]
        if isinstance(event, CallCompleted):
            require(outside.results.get(key) == event.value, "results are fenced", address, event)
            require((run_id, event.call) not in self.recorded, "a result is applied once", address)
            self.recorded[run_id, event.call] = ANY.unpack(event.value)
        elif isinstance(event, CallFailed):
            is_ours = any(name in event.failure.message for name in _ENGINE_TIMEOUTS)
            require(is_ours or key in outside.failures, _NO_SPENDING, address, event)

    def check_claim(self, worker_id, task_id):
        """The broker leaves this task with a worker that had it from an earlier engine."""
        address = address_of(task_id)[:3]
        serial, _ = self._oracle.outside.sent[worker_id, task_id]
        require(serial == self._serials.get(address), "claims are fenced", worker_id, address)

    def on_dispatch(self, worker_id, task_id, name, payload, assigned_at):
        number, run, call, attempt = pending = address_of(task_id)
        order, outside = self._oracle.plain(tasks.decode_task(payload)), self._oracle.outside
        is_durable = attempt <= self._current.get((number, run, call), 0)
        runs = self._oracle.histories.runs
        is_durable = is_durable and runs[number][run - 1].id == order.run_id
        require(is_durable, "dispatch follows its commit", pending)
        require((order.run_id, call) not in self.recorded, "what is recorded never reruns", pending)
        outside.sent[worker_id, task_id] = self._serials[number, run, call], outside.restores
        outside.void.discard((worker_id, task_id))
        outside.cancelled.pop((worker_id, task_id), None)
        if name == "careful" and attempt > 1:
            checkpoint = order.checkpoint and ANY.unpack(order.checkpoint)
            require(
                checkpoint in (attempt - 1, attempt), "checkpoints are kept", pending, checkpoint
            )
        if name == "rated":
            count, period = RATE
            self._rated = rated = sorted([*self._rated, assigned_at])[-count - 1 :]
            references = len(rated) <= count or rated[-1] - rated[0] >= period - 1e-6
            require(references, "rates hold", rated)

    def on_cancel(self, worker_id, task_id):
        outside = self._oracle.outside
        outside.cancelled.setdefault((worker_id, task_id), outside.restores)

    def on_acknowledged(self, worker_id, task_id):
        """The worker now forgets its result, so the job must have no more need of it."""
        number, run, call, attempt = pending = address_of(task_id)
        outside = self._oracle.outside
        serial, restores = outside.sent[worker_id, task_id]
        if outside.cancelled.get((worker_id, task_id), outside.restores) < outside.restores:
            return  # it was cut short by a cancel that a restore has taken back
        if (worker_id, task_id) in outside.void:
            return
        if restores < outside.restores and attempt > 1:
            return  # it may have been dropped as too early, before the job got to that attempt
        if (serial, attempt) == (self._serials.get(pending[:3]), self._current.get(pending[:3])):
            history = self._oracle.histories.runs[number][run - 1]
            is_stored = any(
                (each.run, each.command.call) == (run, call)
                for each in self._oracle.tables.pending_activities(number)
            )
            is_open = is_stored or (call in history.open and not history.closed)
            require(not is_open, "a result is acknowledged after its commit", pending)
