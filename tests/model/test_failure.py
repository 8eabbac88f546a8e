import collections
import dataclasses
import importlib
import itertools
import json
import pickle
import types

import msgspec
import pytest

from durable_actors.http import HttpRefused, HttpUnavailable
from durable_actors.model.errors import Cancelled, DurableError, RetryLater, StreamTrimmed, TimedOut
from durable_actors.model.failures.classes import name_of
from durable_actors.model.failures.failure import (
    MAX_CHAIN,
    ActivityFailed,
    ChildFailed,
    Failed,
    Failure,
)
from durable_actors.model.values import ANY


class Declined(ValueError):
    pass


def stored(error):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(Failure.of(error)), type=Failure)


def raised(fn, *args):
    with pytest.raises(BaseException) as caught:
        fn(*args)
    return stored(caught.value)


def chain(failure):
    return [failure.type, *chain(failure.cause)] if failure else []


def test_an_error_that_was_never_raised_has_all_its_texts():
    failure = stored(Declined("no funds"))
    assert str(failure) == failure.traceback == "Declined: no funds"


@pytest.mark.parametrize("text", ["", " \n"])
def test_a_blank_message_becomes_the_type(text):
    failure = stored(Declined(text))
    assert failure.message == str(failure) == "Declined"


def test_a_hostile_exception_is_still_described():
    class Hostile(Exception):
        def __str__(self):
            raise SystemExit

        def __getattribute__(self, name):
            raise RuntimeError

    assert str(stored(Hostile())) == "Hostile"


def test_texts_are_bounded_valid_utf8():
    failure = stored(Declined("start" + "\udcff" * 1_000_000 + "end"))
    assert failure.message.startswith("start\\udcff")
    assert failure.message.endswith("end")
    assert len(failure.message) <= 2000


def test_a_long_traceback_keeps_its_innermost_frames():
    def ping(n):
        return pong(n) if n else 1 / 0

    def pong(n):
        return ping(n - 1)

    traceback = raised(ping, 200).traceback
    assert len(traceback) <= 8000
    assert "in raised" not in traceback
    assert traceback.rindex("in ping") > traceback.rindex("in pong")


def test_the_traceback_leaves_out_this_library():
    traceback = raised(ANY.pack, object()).traceback
    assert traceback.count("File ") == traceback.count(__file__) == 1


def test_a_group_shows_its_members_and_notes():
    group = ExceptionGroup("two", [KeyError("k"), Declined("no")])
    group.add_note("while paying")
    assert "while paying\n  + KeyError: 'k'\n  + Declined: no" in stored(group).traceback


def test_data_holds_the_public_attributes_that_can_be_stored():
    error = Declined()
    vars(error).update(huge="x" * 100_000, code=(4, 2), socket=object(), _private=1)
    assert stored(error).data == {"code": (4, 2)}
    data = stored(OSError(2, "gone", "\udcff")).data
    assert data == {"errno": 2, "strerror": "gone", "filename": "\udcff"}


def test_data_leaves_out_the_object_that_lacked_an_attribute():
    assert raised(lambda: {"password": "secret"}.nope).data == {"name": "nope"}


def test_the_cause_is_the_explicit_one_or_else_an_unsuppressed_context():
    error = Declined()
    error.__context__ = KeyError()
    assert chain(stored(error)) == ["Declined", "KeyError"]
    error.__cause__ = OSError()
    assert chain(stored(error)) == ["Declined", "OSError"]
    error.__cause__ = None
    assert chain(stored(error)) == ["Declined"]


def test_causes_are_bounded_and_may_form_a_cycle():
    errors = [Declined() for _ in range(100)]
    for error, cause in itertools.pairwise(errors):
        error.__cause__ = cause
    assert len(chain(stored(errors[0]))) == MAX_CHAIN
    errors[1].__cause__ = errors[0]
    assert len(chain(stored(errors[0]))) == 2


def test_only_standard_classes_are_named_with_their_module():
    assert name_of(ConnectionError) == "builtins.ConnectionError"
    assert name_of(json.JSONDecodeError) == "json.JSONDecodeError"
    assert name_of(type("Declined", (Exception,), {"__module__": "__main__"})) == "Declined"
    assert not stored(type("ConnectionError", (Exception,), {})()).matches(ConnectionError)


def test_matching_follows_subclasses_but_not_ordinary_causes():
    error = Declined()
    error.__cause__ = KeyError()
    failure = stored(error)
    assert failure.matches(OSError, ValueError)
    assert failure.is_any([("Declined", "")])
    assert not failure.matches(KeyError)
    assert not failure.matches()


def test_matching_reaches_the_original_through_any_number_of_wrappers():
    failure = stored(ActivityFailed("flash", stored(TimedOut("too slow"))))
    for _ in range(50):
        failure = stored(ChildFailed("child", failure))
    assert failure.matches(TimeoutError)
    assert failure.matches(ActivityFailed)
    assert len(chain(failure)) == MAX_CHAIN


def test_a_message_cannot_pass_for_one_that_a_codec_has_sealed():
    assert Failure.of(ValueError("\x00sealed:secret")).message == "\\x00sealed:secret"


TOKEN = "made-up-token-123"


@dataclasses.dataclass
class Login:
    password: str


@pytest.mark.parametrize(
    ("attributes", "kept"),
    [
        ({"api_key": TOKEN, "AccessToken": TOKEN, "db_passwd": TOKEN, "status": 5}, {"status": 5}),
        ({"headers": {"Authorization": f"Bearer {TOKEN}", "Age": "1"}}, {"headers": {"Age": "1"}}),
        ({"raw": [(b"Set-Cookie", TOKEN.encode()), (b"a", b"1")]}, {"raw": [(b"a", b"1")]}),
        ({"cookies": {"session": TOKEN}, "password": TOKEN + "\\"}, {}),
        ({"sent": collections.OrderedDict(Authorization=TOKEN), "login": Login(TOKEN)}, {}),
        ({"cmd": f"curl -H 'Cookie: {TOKEN}' x"}, {"cmd": "curl -H 'Cookie: (hidden)' x"}),
        ({"body": f'{{"api_key": "{TOKEN}"}}'}, {"body": '{"api_key": "(hidden)"}'}),
        ({"url": f"/a?api_key={TOKEN}&b=1"}, {"url": "/a?api_key=(hidden)&b=1"}),
        ({"url": f"/bot{TOKEN}/send", "token": TOKEN}, {"url": "/bot(hidden)/send"}),
        ({"secrets": {"bank": {"live": [TOKEN]}}}, {}),
        ({"request": types.SimpleNamespace(headers={"Authorization": TOKEN})}, {}),
        ({"body": f"password={TOKEN}&user=b"}, {"body": "password=(hidden)&user=b"}),
        ({"cmd": ["ftp", f"--password={TOKEN}"]}, {"cmd": ["ftp", "--password=(hidden)"]}),
        ({"sent": [{"name": "Cookie", "value": TOKEN}]}, {"sent": [{"name": "Cookie"}]}),
        ({"request": {"body": [{"client_secret": TOKEN}]}}, {"request": {"body": [{}]}}),
        ({"cmd": ["curl", f"X-Api-Key: {TOKEN}"]}, {"cmd": ["curl", "X-Api-Key: (hidden)"]}),
        (
            {"_token": TOKEN, "max_tokens": 5, "why": "token: old"},
            {"max_tokens": 5, "why": "token: old"},
        ),
    ],
)
@pytest.mark.parametrize("wrap", ["alone", "quoted", "grouped"])
def test_what_is_named_like_a_secret_is_not_stored(attributes, kept, wrap):
    error = inner = Declined(f"refused {attributes}")
    vars(inner).update(attributes)
    if wrap != "alone":
        error = ExceptionGroup("", [inner]) if wrap == "grouped" else OSError(str(inner))
        error.__cause__ = None if wrap == "grouped" else inner
    failure = Failure.of(error)
    assert TOKEN.encode() not in msgspec.msgpack.encode(failure)
    assert wrap == "grouped" or (failure.cause or failure).data == kept


def test_a_secret_of_an_error_that_from_none_has_hidden_stays_out_of_the_message():
    inner, error = Declined(), OSError(f"refused {TOKEN}")
    inner.token, error.__context__, error.__suppress_context__ = TOKEN, inner, True
    assert Failure.of(error).message == "refused (hidden)"


def test_a_secret_among_the_arguments_stays_out_of_the_message():
    assert (
        str(Failure.of(Declined(500, {"Cookie": TOKEN})))
        == "Declined: (500, {'Cookie': '(hidden)'})"
    )


def all_errors(base):
    for kind in base.__subclasses__():
        if kind.__module__.startswith("durable_actors"):
            yield from (kind, *all_errors(kind))


class Throttled(RetryLater):
    def __init__(self, *, seconds):
        super().__init__("throttled", seconds)


def test_every_error_can_be_pickled():
    for module in ("testing", "cli.main"):
        importlib.import_module(f"durable_actors.{module}")
    errors = [Cancelled("timeout"), RetryLater("busy", after=3), Throttled(seconds=4)]
    errors += [HttpRefused("no", 403), HttpUnavailable("down", 503, after=5)]
    errors += [StreamTrimmed("gone", first=7)]
    for kind in set(all_errors(DurableError)) - set(map(type, errors)):
        error = kind("it", Failure.of(OSError()), 2) if issubclass(kind, Failed) else kind("why")
        errors.append(error)
    for error in errors:
        back = pickle.loads(pickle.dumps(error))
        assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))
