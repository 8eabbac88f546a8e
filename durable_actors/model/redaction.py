"""Says what is named like a secret, and so is kept out of what is stored."""

from __future__ import annotations

import re

_WORDS = r"authori[sz]ation|cookie|passw(?:or)?d|secret|token|api[-_. ]?key"
_SECRET = re.compile(_WORDS, re.IGNORECASE)
#: As a whole word, or at the end of one.
_NAMED = re.compile(rf"(?i:(?:{_WORDS})s?(?:key)?)(?![a-z])")


def is_secret(name: object, value: object = None) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    if not isinstance(name, str) or not _SECRET.search(name):
        return False
    # A language model's `max_tokens` is a count.
    return not (isinstance(value, int) and "tokens" in name.lower())


def names_secret(name: str, value: object) -> bool:
    """A stricter test, which `tokenizer` and `secretary` do not pass."""
    return is_secret(name, value) and bool(_NAMED.search(name))
