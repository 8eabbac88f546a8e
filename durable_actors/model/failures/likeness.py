"""Tells a secret from the ordinary data that stands under a name like a secret's.

`authorization` and `token` are words of payments too, and `token_url` only tells of a secret. A
workflow decides by such data, so a name alone does not make a value one to hide everywhere.
"""

from __future__ import annotations

import re
from enum import IntEnum

from durable_actors.model.redaction import is_secret

#: Anything shorter stands in a text by chance.
SHORTEST = 6

_ABOUT = re.compile(
    r"(?:(?i:(?:^|[-_. ])(?=[a-z]))|(?<=[a-z])(?=[A-Z]))"
    r"(?i:url|uri|endpoint|domain|path|file|stdin|name|type|status|reason|error|exception|warning"
    r"|message|expires|expiry|at|length|count)s?$"
)
_ID = re.compile(r"(?:^|[-_. ])(?i:ids?)$|[a-z]I[dD]s?$")
_PLAIN = re.compile(r"(?i)cookie|passw(?:or)?d|secret|api[-_. ]?key")
_PASSWORD = re.compile(r"(?i)passw(?:or)?d")
_LAST = re.compile(r"(?i)(?:(token)|authori[sz]ation)s?[-_. ]?(?:value|header|str|string|key|\d)?$")
#: The fields in which the record of a token or an authorization has the credential itself.
_CREDENTIAL = re.compile(r"(?i)access|refresh|bearer|jwt|credentials?|value")
_WORDS = re.compile(r"(?:[A-Z]{0,5}(?:[A-Z]?[a-z]{2,20}+){1,6}+|[A-Z]{1,20}|[A-Z]?[a-z])?")
_BETWEEN_WORDS = re.compile(r"[-_.,:;/'()]")
_NUMBER = re.compile(r"[-+\d.,:/]++(?:T[-+\d.:]++Z?)?")
_ADDRESS = re.compile(r"[a-z]++://|[.~]?/[a-z]++/")


class Claim(IntEnum):
    """How much a name says of its value."""

    NONE = 0
    #: As `authorization_code`. A value that looks like a secret is hidden where it stands.
    MENTION = 1
    #: Such a value is hidden wherever else it stands, too.
    AUTHORIZATION = 2
    #: Any value is hidden where it stands, but a record is judged field by field.
    TOKEN = 3
    #: So is all of a record.
    SECRET = 4
    #: Even a number looks like a secret.
    PASSWORD = 5


def claim_of(name: object, value: object = None, around: Claim = Claim.NONE) -> Claim:
    """What `name` says of `value`, in a record of which `around` is claimed."""
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    is_named = is_secret(name, value)
    if not isinstance(name, str) or not (is_named or around):
        return around
    if _ABOUT.search(name):
        return Claim.NONE
    if not is_named:
        if around >= Claim.SECRET or name == "value":
            return around
        return min(around, Claim.AUTHORIZATION) if _CREDENTIAL.fullmatch(name) else Claim.NONE
    if _PLAIN.search(name):
        return Claim.PASSWORD if _PASSWORD.search(name) else Claim.SECRET
    if last := _LAST.search(name):
        return Claim.TOKEN if last[1] else Claim.AUTHORIZATION
    return Claim.NONE if _ID.search(name) else Claim.MENTION


def looks_secret(text: str, claim: Claim) -> bool:
    """Whether this is anything but words, a sentence, a number, a date or an address."""
    if len(text) < SHORTEST or _ADDRESS.match(text):
        return False
    if _NUMBER.fullmatch(text):
        return claim is Claim.PASSWORD and text.isdecimal()
    if len(text.split(maxsplit=1)) > 1:
        return text.startswith("-----BEGIN")
    return not all(map(_is_word, _BETWEEN_WORDS.split(text.rstrip("!?"))))


def _is_word(text: str) -> bool:
    return bool(_WORDS.fullmatch(text)) if text.isascii() else text.isalpha()
