"""Says what is named like a secret, and so is kept out of what is stored."""

from __future__ import annotations

import re

_WORDS = r"authori[sz]ation|cookie|passw(?:or)?d|secret|token|api[-_. ]?key"
_SECRET = re.compile(_WORDS, re.IGNORECASE)
#: As a whole word, or at the end of one.
_NAMED = re.compile(rf"(?i:(?:{_WORDS})s?(?:key)?)(?![a-z])")
#: What follows such a word in the name of something that only tells of a secret, or of none.
_ABOUT = re.compile(
    r"(?i)_?(?:name|type|kind|symbol|id|url|path|file|field|prefix|format|mode|policy|flavou?r)s?$"
)


def is_secret(name: object, value: object = None) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    if not isinstance(name, str) or not _SECRET.search(name):
        return False
    # A language model's `max_tokens` is a count.
    return not (isinstance(value, int) and "tokens" in name.lower())


def names_secret(name: str, value: object) -> bool:
    """A stricter test, which `tokenizer` does not pass, nor `token_symbol` with a short value."""
    if not is_secret(name, value) or not (found := [*_NAMED.finditer(name)]):
        return False
    return not (isinstance(value, str) and len(value) < 12 and _ABOUT.match(name, found[-1].end()))
