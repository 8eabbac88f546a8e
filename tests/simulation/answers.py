"""Checks each answer, at the moment when the engine gives it, against what is durable."""

from durable_actors.model import requests
from durable_actors.model.info import Status
from durable_actors.model.values import ANY
from durable_actors.runtime.tables.streams import Stream
from tests.simulation import deploys
from tests.simulation.violation import require
from tests.simulation.workflows import unpadded

_DURABLE = "answers follow their commit"
_OWN = "a handle reaches only its own instance"
_REFUSALS = {"AlreadyExists", "Blocked", "InstanceClosed", "NotFound", "Refused", "StoreFull"}


def check(oracle, release, request, answer):
    if isinstance(request, requests.Addressed) and not oracle.is_own(request.ref):
        is_turned_away = getattr(answer, "error", None) in ("NotFound", "StoreFull")
        require(is_turned_away, _OWN, request, answer)
    elif isinstance(answer, requests.Rejection):
        _check_refusal(oracle, release, request, answer)
    elif isinstance(answer, requests.Outcome) and answer.status is Status.BLOCKED:
        # The store may still show an earlier release's block.
        record = oracle.records.get(request.number)
        if record is None or record.status is not Status.BLOCKED:
            deploys.check_refusal(oracle.histories.runs[request.number], release, answer)
    elif isinstance(request, requests.ReadResults):
        require(all(map(oracle.is_own, request.refs[: len(answer)])), _OWN, request, answer)
    else:
        require(_is_durable(oracle, request, answer), _DURABLE, request, answer)


def _check_refusal(oracle, release, request, answer):
    require(answer.error in _REFUSALS, "refusals have a reason", request, answer)
    match request, answer.error:
        case _, "Blocked":
            deploys.check_refusal(oracle.histories.runs[request.number], release, answer)
        case requests.Start(if_exists="fail"), error:
            # Such ids are fresh, so only the request itself can have taken them.
            require(error != "AlreadyExists", "a repeated request is harmless", answer)
        case requests.Start(if_exists="replace"), error:
            require(error != "InstanceClosed", "a replacement takes the signal", request, answer)


def _is_durable(oracle, request, answer):
    histories, holders = oracle.histories, oracle.histories.signals.holders
    match request:
        case requests.Start(signal=signal):
            return all(ref.number in histories.runs for ref in answer) and (
                signal is None or answer[0].number in holders.get(ANY.unpack(signal.value), ())
            )
        case requests.Send(requests.Ref(number), signal):
            return number in holders.get(ANY.unpack(signal.value), ())
        case requests.SendMany(requests.Ref(number), _, values):
            return all(number in holders.get(ANY.unpack(value), ()) for value in values)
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
            known = set(map(unpadded, [*holders, *oracle.attempts.recorded.values()]))
            return answer.failure is None and known >= set(ANY.unpack(answer.value))
        case requests.ReadStream(requests.Ref(number), _, name, start) if number in oracle.records:
            if (first := Stream(oracle.tables, number, name).first) > start and answer.first:
                return start < answer.first <= first and not answer.values
            published = [value for _, value in oracle.retention.published.get(number, [])[start:]]
            return answer.first is None and published[: len(answer.values)] == answer.values
    return True
