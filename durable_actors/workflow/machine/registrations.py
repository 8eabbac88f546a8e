"""What a workflow has registered through its context, for the machine to act on later."""

from __future__ import annotations

from durable_actors.workflow.actors.drafts import Draft
from durable_actors.workflow.machine.branches import Starter
from durable_actors.workflow.machine.conditions import Conditions
from durable_actors.workflow.machine.handlers import Handlers
from durable_actors.workflow.machine.undos import Undos


class Registrations:
    __slots__ = ("conditions", "draft", "handlers", "undos")

    def __init__(self) -> None:
        self.conditions: Conditions = {}
        self.undos: Undos = {}
        #: Only an async method has one.
        self.draft: Draft | None = None
        #: Most workflows have none, so this is made at the first need.
        self.handlers: Handlers | None = None

    def need_handlers(self, starter: Starter) -> Handlers:
        if self.handlers is None:
            self.handlers = Handlers(starter)
        return self.handlers
