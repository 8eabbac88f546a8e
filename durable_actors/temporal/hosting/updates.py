"""Temporal's updates of one run: which are accepted, and how each is answered.

The second argument of an update is the user's key, and the third tells one call from another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from temporalio import exceptions, workflow
from temporalio.common import RawValue

from durable_actors.model.events import UpdateAccepted, UpdateCompleted
from durable_actors.model.requests import HandlerResult
from durable_actors.model.values import UNTYPED
from durable_actors.temporal import payloads
from durable_actors.temporal.hosting.budget import Budget
from durable_actors.temporal.payloads import Declined, Keys


class Updates:
    def __init__(
        self,
        keys: Keys,
        budget: Budget,
        deliver: Callable[[UpdateAccepted], None],
        objection: Callable[[str, bytes], Declined | None],
    ) -> None:
        self._keys, self._budget = keys, budget
        self._deliver, self._objection = deliver, objection
        #: Those that the machine has had, by key, with their endings once they have any.
        self._endings: dict[str, Declined | None] = {}
        #: The large arguments that have come ahead of their updates, by digest.
        self._ahead: dict[bytes, bytes] = {}
        #: The run takes no more steps.
        self.is_over = False
        #: The run has yet to collect its keys.
        self.is_early = False

    def validate(self, name: str, args: Sequence[RawValue]) -> None:
        """Reject without a trace, where that can be decided now."""
        kept, arguments = self._keys.updates.get(_key()), self._arguments(args)
        if self.is_early or (self.is_over and kept is None):
            raise _error(Declined())
        if kept is None and arguments.startswith(payloads.DIGEST):  # they went to the run before
            raise _error(Declined())
        if kept is None and (objection := self._objection(name, arguments)) is not None:
            raise _error(objection)
        answer = payloads.most_bytes(kept.value) if kept else 0
        if not self._budget.admit_update(payloads.size(*args), answer):
            raise _error(Declined())

    async def handle(self, name: str, args: Sequence[RawValue]) -> RawValue:
        key, kept = _key(), self._keys.updates
        if (result := kept.get(key)) is None:
            self._deliver(UpdateAccepted(key, name, self._arguments(args), len(args) > 1))
            await workflow.wait_condition(lambda: self.is_over or bool(self._endings.get(key)))
            ending = self._endings.pop(key, Declined()) or Declined(HandlerResult(ending="cut off"))
            if (result := ending.answer) is None or result.ending == "rejected":
                if args[2:] and (ending.answer or ending.rejected):
                    ending.caller = payloads.key_text(args[2])
                raise _error(ending)
            if len(args) > 1:
                kept[key] = result
        if result.failure is not None or result.ending != "handled":
            raise _error(Declined(result))
        return payloads.wrap(result.value)

    def kept(self, args: Sequence[RawValue]) -> Keys:
        """The outcome of the update with the key in `args`. All together may not fit an answer."""
        if not args:
            return self._keys
        key, kept = payloads.read(args[0], str), self._keys.updates
        return Keys(updates={key: kept[key]} if key in kept else {})

    def expect(self, arguments: bytes) -> None:
        self._ahead[payloads.digest(arguments)] = arguments

    def _arguments(self, args: Sequence[RawValue]) -> bytes:
        given = arguments_of(args)
        return self._ahead.get(given, given)

    def stepped(self, key: str, declined: Declined | None) -> None:
        self._endings[key] = declined

    def completed(self, done: UpdateCompleted) -> None:
        self._endings[done.key] = Declined(HandlerResult(done.value, done.failure))


def arguments_of(args: Sequence[RawValue]) -> bytes:
    """The packed arguments of a query or an update."""
    return payloads.unwrap(args[0]) if args else UNTYPED.pack((), {})


def _key() -> str:
    update = workflow.current_update_info()
    assert update is not None
    return payloads.update_key(update.id)


def _error(declined: Declined) -> exceptions.ApplicationError:
    why = declined.rejected or (declined.answer and declined.answer.failure)
    message = why.message if why else "the run cannot take it just now"
    if declined.answer and declined.answer.ending == "cut off":
        message = "the run closed first"
    return exceptions.ApplicationError(message, payloads.write(declined), type=payloads.DECLINED)
