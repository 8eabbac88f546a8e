"""Checks each answer, at the moment when the engine gives it, against what is durable."""

from durable_actors.model import requests
from durable_actors.model.values import ANY
from tests.simulation.violation import require

_DURABLE = "answers follow their commit"
_REFUSALS = {"AlreadyExists", "InstanceClosed", "NotFound", "Refused", "StoreFull"}


def check(oracle, request, answer):
    if isinstance(answer, requests.Rejected):
        require(answer.error in _REFUSALS, "refusals have a reason", request, answer)
        if isinstance(request, requests.Start) and request.if_exists == "fail":
            # Such ids are fresh, so only the request itself can have taken them.
            require(answer.error != "AlreadyExists", "a repeated request is harmless", answer)
    else:
        require(_is_durable(oracle, request, answer), _DURABLE, request, answer)


def _is_durable(oracle, request, answer):
    histories = oracle.histories
    match request:
        case requests.Start(signal=signal):
            return all(ref.number in histories.runs for ref in answer) and (
                signal is None
                or histories.signals.get(ANY.unpack(signal.value)) == answer[0].number
            )
        case requests.Send(requests.Ref(number), signal):
            return histories.signals.get(ANY.unpack(signal.value)) == number
        case requests.Cancel(requests.Ref(number)):
            return any(run.is_cancelled or run.has_ended for run in histories.runs[number])
        case requests.Terminate(requests.Ref(number)):
            return any(run.has_ended for run in histories.runs[number])
        case requests.Redrive(requests.Ref(number)):
            return any(run.is_redriven for run in histories.runs[number])
        case requests.Purge(requests.Ref(number)):
            return number not in oracle.records
        case requests.AwaitOutcome(requests.Ref(number)):
            closings = [run.closed for run in histories.runs[number] if run.closed]
            return (answer.status, answer.value) in [(c.ending, c.value) for c in closings]
        case requests.AskUpdate(key=key) if answer.ending == "handled":
            return (answer.value, answer.failure) in histories.verdicts.get(key, ())
        case requests.AskUpdate(key=key):
            return (key in histories.updates) == (answer.ending == "cut off")
        case requests.AskQuery():
            known = histories.signals.keys() | oracle.attempts.recorded.values()
            return answer.failure is None and known >= set(ANY.unpack(answer.value))
        case requests.ReadStream(requests.Ref(number), _, name, start) if number in oracle.records:
            stored = list(oracle.catalog.stream(number, name, start))
            return stored[: len(answer.values)] == answer.values
    return True
