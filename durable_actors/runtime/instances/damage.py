"""An open instance whose history cannot be read. It is blocked, and no other is affected."""

from __future__ import annotations

from typing import Any

from durable_actors.model import requests
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created
from durable_actors.runtime.instances import activities, lifecycle, signals
from durable_actors.runtime.instances.inbox import Ask, TaskReport
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import messages
from durable_actors.runtime.visibility import describe

_HARMLESS = requests.Describe | requests.AwaitOutcome | requests.PeekOutcome | requests.Purge


class DamagedInstance(Instance):
    """Nothing can be added to its history, so it takes no input but `terminate`."""

    is_damaged = True

    def quarantine(self, damage: StoreDamaged) -> None:
        record = self.record
        self._blank = Created(record.workflow, b"\x90", record.run_id, version=record.version)
        self.run_state = RunState(self._blank, self.turn.now.elapsed)
        self.run_state.started_at = self.turn.now.elapsed
        self.block(describe.unreadable(damage))

    def on_receive(self, message: Any) -> None:
        request = message.request if isinstance(message, Ask) else None
        damage = StoreDamaged(f"{self} is blocked: {self.record.reason}")
        if not self.is_damaged or isinstance(request, _HARMLESS):
            super().on_receive(message)
        elif isinstance(request, requests.Terminate) or self._is_terminated_by(message):
            self._begin_anew()
            super().on_receive(message)
        elif request is not None:
            self.turn.answers.append((message.reply, requests.rejection(damage)))
        elif isinstance(message, messages.Deliver):
            signals.refuse(self.turn, message.sender, damage)
        elif isinstance(message, TaskReport):
            activities.on_report(self, message)

    def _is_terminated_by(self, message: object) -> bool:
        return (
            isinstance(message, messages.StopChild)
            and message.terminate
            and message.parent == self.record.parent
        )

    def _begin_anew(self) -> None:
        """Give it an empty run, to record its end in."""
        self.is_damaged = False
        self.turn.tables.drop_pending_activities(self.number)
        self.record.run += 1
        lifecycle.open_run(self, self._blank)
