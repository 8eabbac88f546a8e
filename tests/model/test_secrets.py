"""What an exception holds under a secret's name is in no part of its failure."""

import collections
import itertools
import json
import subprocess
import sys
from urllib.parse import quote_plus

import msgspec
import pydantic
import pytest

from durable_actors.model.failures.failure import ActivityFailed, Failure

S = "Zq81-made-up-9Xk27"


class Declined(Exception):
    def __init__(self, message="no", /, **attributes):
        super().__init__(message)
        vars(self).update(attributes)


def stored(error):
    return msgspec.msgpack.encode(Failure.of(error)).decode("latin-1")


TEXTS = [
    "env PGPASSWORD=@ psql",
    "host=db password=@ user=app",
    "host=db password = '@' user=app",
    "Server=db;Password=@",
    "/a?access_token=@&b=1",
    "postgres://app:@" + "\0db/x",
    "ftp --password @ host",
    "['ftp', '--password', '@']",
    "[('Cookie', '@'), ('a', 'b')]",
    '{"secret_key": "@", "a": 1}',
    '{"SecretAccessKey":"@"}',
    "GET /\r\nX-Secret-Key: @\r\nHost: a",
    "GET /\r\napikey: @\r\nHost: a",
    "sent Authorization: Bearer @ twice",
    "bad API key: @",
    "curl -H 'X-Api-Key:@' x",
    "Config(host='h', password='@')",
    "env['TOKEN'] = '@'",
    "<password>@</password>",
    '<wsse:UsernameToken Id="a"> <wsse:Password Type="a#PasswordText">@</wsse:Password>',
    "<wsse:Password>@</wsse:Password><id>order-1234</id>",
    "<Password><![CDATA[@]]></Password>",
    "client_secret=@&grant_type=code",
    "/a?b=1&token=@&verbose",
    "amount=5&card%5Btoken%5D=@&b=1",
    "user%5bpassword%5d=@",
    "q=%7B%22api_key%22%3A%22@%22%7D",
    "next=/cb%3Faccess_token%3D@",
    "Invalid API Key provided: @",
    '[{"name": "X-Api-Key", "value": "@"}, {"name": "Accept", "value": "text/x-1"}]',
    '<input name="password" value="@">',
    "https://@:" + "\0api.example/v1",
    'Content-Disposition: form-data; name="password"\r\n\r\n@\r\n--b',
    "{'Authorization': ['Bearer @'], 'Accept': ['a/b2']}",
    '{"authorization": [\n  "none",\n  "Bearer @"\n]}',
    "[('Authorization', ['Bearer @'])]",
    "map[Authorization:[Bearer @] Accept:[a]]",
    '{"tokens":{"access":"@","id":"tok_1Ab2"},"access":"door-17"}',
    "{'authorization': {'type': 'Basic', 'credentials': '@'}}",
    "token=Grant(refresh='@', order='order-1234')",
    '{"authorization": {"id": "auth_1Ab2", "token": "@"}}',
    "could not refresh token: Refused(password='@')",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_loses_the_value_under_a_secrets_name_and_nothing_else(text):
    given, wanted = (text.replace("@", each).replace("\0", "@") for each in (S, "(hidden)"))
    wanted = wanted.replace("Bearer ", "")
    failure = Failure.of(Declined(given, body=given, raw=given.encode(), other=f"<{S}>"))
    assert failure.message == wanted
    assert failure.data == {"body": wanted, "raw": wanted.encode(), "other": "<(hidden)>"}
    assert Failure.of(Declined(wanted)).message == wanted


@pytest.mark.parametrize("password", [f"a/{S}", f"a#{S}", f"{S}?/b", f"a@{S}"])
def test_a_password_in_a_url_need_not_be_escaped(password):
    error = OSError(f"cannot reach postgres://app:{password}@db/x")
    assert Failure.of(error).message == "cannot reach postgres://app:(hidden)@db/x"


@pytest.mark.parametrize(
    "secret", [S, f"a'{S}", f'a"{S}', f"a\\{S}\\", f"a b {S}", [S], {"a": [S]}]
)
@pytest.mark.parametrize("write", [repr, json.dumps, lambda v: json.dumps(json.dumps(v))])
def test_quotes_escapes_and_brackets_do_not_end_a_value_early(secret, write):
    message = Failure.of(ValueError(write({"password": secret, "user": "ada"}))).message
    assert "made-up" not in message
    assert "ada" in message


@pytest.mark.parametrize(
    "text",
    [
        "bad token: expired",
        "Unexpected token: '}' at line 3",
        "InvalidTokenError: Signature has expired",
        "login() argument password: found int, expected str",
        '{"max_tokens": 1000000, "token": null}',
        "no route to https://secrets.example:8200/v1",
        "no route to https://api.example:8200/users/ada@example.org",
        "no route to https://[::1]:8200/users/ada@example.org",
        "missing ['password', 'username']",
        "ftp --no-password --verbose",
        "assert token == expected",
        "authorization: declined by issuer, insufficient funds (51)",
        "Authorization: declined",
        "tokenize_card: the gateway returned 502 for order 17",
        "could not refresh token: ConnectionRefusedError('the gateway is down')",
        "could not fetch token: [Errno 111] Connection refused",
        "Failed to refresh token: 503 Service Unavailable",
        "could not read token: /etc/app/v2/key.json",
        "password: must have 8 characters",
        "('Authorization failed', 'insufficient_funds')",
        "('token_expired', 'order-1234')",
        "('token', 'missing')",
        "<Token id='5'> was revoked",
        '<Password nil="true"/>order-1234',
        '<a:Authorization kind="card">declined</a:Authorization>',
        "{'authorization': ['declined', 'insufficient_funds']}",
        '{"token": {"access": "read_only", "amount": {"value": "1250.00"}}}',
        '{"authorization": {"id": "auth_1Ab2", "amount": 125000}, "token_type": "Bearer"}',
        '{"authorization": "declined", "authorization_id": "auth_1Ab2"}',
        "docker login --password-stdin registry2.example",
    ],
)
def test_a_text_that_only_speaks_of_secrets_stays(text):
    assert Failure.of(ValueError(text)).message == text


@pytest.mark.parametrize(
    "text",
    [
        "password=swordfish",
        "GET /?token=swordfish",
        "user: ada\npassword: swordfish\nport: 1",
        "{'Authorization': 'Bearer swordfish'}",
        "Authorization: Negotiate swordfish12==",
        "Cookie: a=b; sid=swordfish",
        "sent cookies: {'sid': 'swordfish'}",
    ],
)
def test_beside_its_name_a_secret_may_be_a_plain_word(text):
    assert "swordfish" not in stored(ValueError(text))


@pytest.mark.parametrize(
    "text",
    ["['ftp', '--password=@']", "ftp --password @ a", "host=db password=@ b=1", "bad password: @"],
)
@pytest.mark.parametrize("secret", [f"k7&{S}", f"{S}&3x", f"&{S}&"])
def test_an_ampersand_ends_a_value_only_in_a_query(text, secret):
    failure = Failure.of(ValueError(text.replace("@", secret)))
    assert failure.message == text.replace("@", "(hidden)")


INTENT = "pi_3MtwBwLkdIwHu7ix28a3tqPa"
ORDINARY = {
    "code": "insufficient_funds",
    "id": INTENT,
    "amount": 125000,
    "order": "order-1234",
    "url": "https://api2.bank.example/v1/charges",
    "errors": ["Authorization was declined", "Card has expired"],
    "rows": [["Authorization failed", "twice"], {"name": "Authorization fee", "value": 5}],
}


@pytest.mark.parametrize(
    "named",
    [
        {"authorization": ORDINARY},
        {"card_token": ORDINARY},
        {"authorization": "insufficient_funds"},
        {"authorization_id": INTENT, "authorization_code": "order-1234"},
        {"client_secret": f"{INTENT}_secret_YrKJUKribcBjcG8HVhfZluoGH"},
        {"token_url": "https://api2.bank.example/v1/charges", "token": 125000},
        {"Set-Cookie": f"sid={S}; Domain=api2.bank.example; Path=/v1/charges"},
        {"password": ["Card has expired", "insufficient_funds"], "token": "order-12"},
        {"device_tokens": [f"{n}{S * 9}" for n in range(2_000)]},
    ],
)
def test_ordinary_data_stays_whatever_stands_under_a_secrets_name(named):
    message = " ".join(map(str, ORDINARY.values()))
    failure = Failure.of(Declined(message, **ORDINARY, **named))
    assert (failure.message, failure.data) == (message, ORDINARY)


def test_a_name_that_only_tells_of_a_secret_stays_in_a_text_but_is_no_entry_of_data():
    named = {"authorization": {"id": INTENT}, "authorization_id": INTENT, "token_url": "https://a"}
    failure = Failure.of(Declined(repr(named), **named, nested=named, payment=INTENT))
    assert (failure.message, failure.data) == (repr(named), {"nested": {}, "payment": INTENT})


class Lazy(Exception):
    token = property(lambda self: S)
    password = property(lambda self: 1 / 0)


class Slotted:
    __slots__ = ("token",)

    def __init__(self):
        self.token = S


ERRORS = {
    "property": lambda: Lazy(f"bad {S}"),
    "slot": lambda: Declined(f"bad {S}", client=Slotted()),
    "one cookie": lambda: Declined(f"{S} expired", headers={"Cookie": f"sid={S}; a=b"}),
    "in a record": lambda: Declined(f"bad {S}", authorization={"id": 1, "token": {"value": S}}),
    "access": lambda: Declined(f"bad {S}", token={"access": S}),
    "credentials": lambda: Declined(f"bad {S}", authorization={"credentials": S}),
    "pair": lambda: Declined(tags=[{"name": "Cookie", "value": S}]),
    "capitals": lambda: Declined(tags=[{"Key": "db_password", "Value": S}]),
    "prefix": lambda: Declined(stack=[{"ParameterKey": "DbPassword", "ParameterValue": S}]),
    "key": lambda: Declined(token=S, uses={S: 1}),
    "cut short": lambda: Declined(f"bad {S[:14]}...", token=S),
    "encoded": lambda: Declined(quote_plus(f"/{S}/"), token=f"/{S}/"),
    "command": lambda: subprocess.CalledProcessError(1, ["ftp", "--password", S, "host"]),
    "late": lambda: Declined(S, body=[*({"n": n} for n in range(30_000)), {"token": S}]),
    "late member": lambda: ExceptionGroup("g", [OSError(S), *[OSError()] * 50, Declined(token=S)]),
    "long message": lambda: Declined(f"{S} {'x' * 50_000} token={S} {'x' * 50_000}"),
    "too many": lambda: Declined(S, secrets=[*(f"{n:x}" * 100_000 for n in range(3)), S]),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_secret_is_hidden_wherever_it_is_quoted(name):
    assert "made-up" not in stored(ERRORS[name]())


def test_a_number_is_a_secret_too():
    failure = Failure.of(Declined("bad pin 98765432", password=98765432, sent=[98765432, 7]))
    assert (failure.message, failure.data) == ("bad pin (hidden)", {"sent": ["(hidden)", 7]})


class Login(pydantic.BaseModel):
    user: str
    password: str = pydantic.Field(min_length=30)


@pytest.mark.parametrize(
    "given",
    [
        {"password": S * 2},
        {"a": "x" * 99, "password": S * 2},
        {"user": "ada", "password": S},
        {"user": "ada", "password": "de-up"},
    ],
)
def test_pydantic_does_not_give_its_input_away(given):
    with pytest.raises(pydantic.ValidationError) as caught:
        Login(**given)
    assert "de-up" in str(caught.value)
    assert "de-up" not in stored(caught.value)
    assert "for Login" in Failure.of(caught.value).message


def test_the_code_in_a_traceback_stays():
    with pytest.raises(Declined) as caught:
        raise Declined(token=S.lower())
    failure = Failure.of(caught.value)
    assert "Declined(token=S.lower())" in failure.traceback
    assert Failure.of(ActivityFailed("it", failure)).cause == failure


def test_an_object_that_never_ends_is_left_in_the_end():
    class Endless(collections.UserDict):
        def items(self):
            return ((n, n) for n in itertools.count())

    assert "made-up" not in stored(Declined(S, rows=Endless(), sent=[[{"token": S}]]))


@pytest.mark.parametrize(
    "unit",
    [
        *("token", "token='", "token=[", "token: a ", "\\", "://a:", "--token ", "token=a{n} "),
        *("a...", " authorization=['a',", " token={access:", "<token a='", "<a><![CDATA["),
    ],
)
def test_the_work_grows_no_faster_than_the_text(unit):
    def calls(size):
        error = Declined("token=" + "".join(unit.replace("{n}", f"{n:06}") for n in range(size)))
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            Failure.of(error)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(4_000) < 5 * calls(1_000)


def test_a_bearer_token_needs_no_name():
    assert S not in stored(ValueError(f"Invalid header value b'Bearer {S}\\n'"))
    assert "Bearer of bad news" in stored(ValueError("Bearer of bad news"))
