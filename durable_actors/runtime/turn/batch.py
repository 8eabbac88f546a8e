"""All that one commit will set off. Nothing that happens in a turn shows outside before then."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request, Waiting
from durable_actors.runtime.clock import Now
from durable_actors.runtime.turn.effects import DeferRequest, Effect, Observe
from durable_actors.runtime.turn.pending import Deferred

ReadyAnswer = tuple[Reply, object]

log = logging.getLogger("durable_actors.engine")


class Batch:
    def __init__(self, now: Now) -> None:
        #: Time stands still during a turn.
        self.now = now
        self.effects: list[Effect] = []
        self.add = self.effects.append
        self.answers: list[ReadyAnswer] = []
        #: The actors that woken requests will ask again in the next turn.
        self.asked_again: set[int] = set()

    def begin(self, now: Now) -> None:
        self.now = now
        self.asked_again.clear()

    def answer(self, request: Request[Any] | None, reply: Reply, answer: object) -> None:
        if type(answer) is Deferred:
            assert isinstance(request, Waiting)
            self.add(DeferRequest(request, reply, answer.topic))
        else:
            self.answers.append((reply, answer))

    def log(self, level: int, text: str, *arguments: object, **fields: object) -> None:
        self.add(Observe(partial(log.log, level, text, *arguments, extra=fields)))

    def take(self) -> tuple[list[Effect], list[ReadyAnswer]]:
        """Empty the batch, to carry it out or, if its commit has failed, to forget it."""
        taken, self.answers = (self.effects.copy(), self.answers), []
        self.effects.clear()
        return taken
