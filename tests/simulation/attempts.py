"""Sets what workers were sent, and what they did, against what is durable about each activity."""

from durable_actors.model import tasks
from durable_actors.model.events import CallCompleted, CallFailed
from durable_actors.model.values import ANY
from durable_actors.runtime.activities import address_of
from tests.simulation.violation import require
from tests.simulation.workflows import RATE

_NO_SPENDING = "only a failure spends an attempt"
_ENGINE_TIMEOUTS = ("total_timeout", "queue_timeout")


class Attempts:
    def __init__(self, oracle):
        self._oracle = oracle
        #: The durable attempt of each job, by instance number, run and call.
        self._current = {}
        #: What workers came to, by run id, call and attempt. A redrive keeps the run id.
        self._results, self._failures = {}, set()
        #: The durable result, by run id and call.
        self.recorded = {}
        self._rated = []

    def on_scheduled(self, number, run, call):
        self._current[number, run, call] = 1

    def on_job(self, number, job):
        call, retry = job.command.call, job.command.options.retry
        before = self._current[number, job.run, call]
        if job.attempt != before:
            has_failed = (job.run_id, call, before) in self._failures
            require(job.attempt == before + 1 and has_failed, _NO_SPENDING, number, job)
            require(retry and job.attempt <= retry.attempts, "retries are bounded", number, job)
            self._current[number, job.run, call] = job.attempt

    def on_settled(self, number, run, run_id, event):
        """For a result that is new, and not a redrive's copy."""
        attempt = self._current[number, run, event.call]
        key = run_id, event.call, attempt
        if isinstance(event, CallCompleted):
            require(self._results.get(key) == event.value, "results are fenced", key, event)
            require(key[:2] not in self.recorded, "a result is applied once", key)
            self.recorded[key[:2]] = ANY.unpack(event.value)
        elif isinstance(event, CallFailed):
            is_ours = any(name in event.failure.message for name in _ENGINE_TIMEOUTS)
            require(is_ours or key in self._failures, _NO_SPENDING, number, key, event)

    def on_dispatch(self, task_id, name, payload, assigned_at):
        number, run, call, attempt = job = address_of(task_id)
        order = tasks.decode_order(payload)
        is_durable = attempt <= self._current.get((number, run, call), 0)
        runs = self._oracle.histories.runs
        is_durable = is_durable and runs[number][run - 1].id == order.run_id
        require(is_durable, "dispatch follows its commit", job)
        require((order.run_id, call) not in self.recorded, "what is recorded never reruns", job)
        if name == "careful" and attempt > 1:
            checkpoint = order.checkpoint and ANY.unpack(order.checkpoint)
            require(checkpoint in (attempt - 1, attempt), "checkpoints are kept", job, checkpoint)
        if name == "rated":
            count, period = RATE
            self._rated = rated = sorted([*self._rated, assigned_at])[-count - 1 :]
            holds = len(rated) <= count or rated[-1] - rated[0] >= period - 1e-6
            require(holds, "rates hold", rated)

    def on_ended(self, order, ending):
        key = order.run_id, order.call, order.attempt
        if isinstance(ending, bytes):
            self._results[key] = ending
        else:
            self._failures.add(key)

    def on_acknowledged(self, task_id):
        """The worker now forgets its result, so the job must have no more need of it."""
        number, run, call, attempt = job = address_of(task_id)
        if attempt == self._current[number, run, call]:
            history = self._oracle.histories.runs[number][run - 1]
            is_stored = any(
                (each.run, each.command.call) == (run, call)
                for each in self._oracle.catalog.jobs(number)
            )
            is_open = is_stored or (call in history.open and not history.closed)
            require(not is_open, "a result is acknowledged after its commit", job)
