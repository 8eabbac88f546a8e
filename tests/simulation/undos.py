"""Follows a run's undos. The code marks the label of each in the history as it registers it."""

from durable_actors.model import events
from durable_actors.model.info import Status
from tests.simulation.violation import require
from tests.simulation.workflows import DISCARDED, UNDO, label_of


class Undos:
    def __init__(self):
        #: Those that are registered, and have neither succeeded nor been discarded.
        self.left = set()
        #: The label of each that has been made, by its call. With the run's id, that is its key.
        self._made = {}
        self.have_begun = self.are_redriven = False

    def add(self, event):
        match event:
            case events.PatchMarked(name) if name.startswith(UNDO):
                self.left.add(name)
            case events.PatchMarked(name) if name.startswith(DISCARDED):
                self.left.discard(name.removeprefix(DISCARDED))
            case events.ActivityScheduled() | events.ChildScheduled():
                if (label := label_of(event.arguments)).startswith(UNDO):
                    self._make(label, event.call)
            case events.Undoing():
                self.have_begun = True
            case events.UndosRedriven():
                self.are_redriven = True
            case events.CallCompleted(call) if call in self._made:
                self.left.discard(self._made[call])
            case events.Closed("failed" | "cancelled"):
                is_told = event.has_undos_left == bool(self.left)
                require(is_told, "no undo is lost in silence", sorted(self.left), event)

    def deserve_tag(self, status):
        """Whether an operator must be able to find the instance by its undos."""
        if status.is_open:
            return self.are_redriven
        if status is Status.TERMINATED:
            return self.have_begun
        return status is not Status.COMPLETED and bool(self.left)

    def _make(self, label, call):
        require(label in self.left, "an undo that succeeded never repeats", label, call)
        self._made.setdefault(call, label)
        calls = [each for each, made in self._made.items() if made == label]
        require(calls == [call], "an undo keeps its key", label, call, calls)
