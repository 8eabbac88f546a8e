"""Says what is named like a secret, and so is kept out of what is stored."""

from __future__ import annotations

import re

_SECRET = re.compile(r"(?i)authori[sz]ation|cookie|passw(?:or)?d|secret|token|api[-_. ]?key")


def is_secret(name: object, value: object = None) -> bool:
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    if not isinstance(name, str) or not _SECRET.search(name):
        return False
    # A language model's `max_tokens` is a count.
    return not (isinstance(value, int) and "tokens" in name.lower())
