"""Finds the values that a text gives under a secret's name.

Headers, JSON, YAML, XML, reprs, queries, connection strings and command lines all write a name, a
joint and a value. So one scanner reads them all: it finds a name with a joint after it, asks
`is_secret`, and takes the value by how it begins. It never goes back, so its time is linear.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from durable_actors.model.redaction import is_secret

#: A quote may be escaped, as in JSON that a repr or other JSON holds.
_QUOTE = r"""\\{0,7}+['"]"""
_LABEL = re.compile(
    rf"""(?ix) (?<![\w.-]) (?:
        (?P<name> (?:api[ ](?=key))? [\w.-]++ ) (?P<quote> {_QUOTE} )?+ \]?+
        (?: [ \t]*+ (?P<joint> =>|=(?!=)|:(?!//) ) | (?P<tag> > ) | (?P<comma> , ) )
      | (?P<option> -[\w.-]++ ) (?=[ \t])
    ) [ \t]*+"""
)
_URL_PASSWORD = re.compile(r"""://[^\s:/?#'"]*+:([^\s/?#'"]+)@""")
_OPENING = re.compile(rf"(?:[bru]|bytearray\(b)?(?P<quote>{_QUOTE})|(?P<bracket>[\w.]*+[(\[{{])")
_NESTING = re.compile(rf"(?P<quote>{_QUOTE})|[(\[{{]|(?P<closer>[)\]}}])")
_ANY_QUOTE = re.compile(r"""(?<!\\)\\*+['"]|[\r\n]""")
#: A value without quotes. It may have a scheme before it, or be a list of cookies.
_WORD = re.compile(r"""(?i)(?:(?:basic|bearer|digest|token) )?[^\s&'"]++(?:(?<=;) [^\s'"]++)*+""")
_PROSE = re.compile(r"""(?i)(?!(?:basic|bearer|digest|token) )[a-z]{1,15}[.,;:)}\]]*(?![^\s'"])""")
_COUNT = re.compile(r"\d++(?!\w)")
_REST_OF_LINE = re.compile(r"[^\r\n]*+")
_UP_TO_TAG = re.compile(r"[^<]*+")
_ERROR_CLASS = ("Error", "Exception", "Warning")
_SHORTEST_LINE = 6

Span = tuple[int, int]


def secret_spans(text: str) -> Iterator[Span]:
    """Where the secrets are. Spans may overlap."""
    yield from (found.span(1) for found in _URL_PASSWORD.finditer(text))
    position = 0 if is_secret(text) else len(text)
    while label := _LABEL.search(text, position):
        position, name = label.end(), label["name"] or label["option"]
        if is_secret(name) and not name.endswith(_ERROR_CLASS):
            start, end = _value(text, label, name)
            if start < end:
                yield start, end
            position = max(position, end)


def quoted_spans(text: str) -> Iterator[Span]:
    """The strings in a value that is a list, a dict or an object."""
    position = 0
    while found := _NESTING.search(text, position):
        position = found.end()
        if quote := found["quote"]:
            end = _closing(text, position, quote)
            yield position, end
            position = end + len(quote)


def _value(text: str, label: re.Match[str], name: str) -> Span:
    start = label.end()
    nothing, before = (start, start), text[max(label.start() - 3, 0) : label.start()]
    if label["tag"]:
        return _span(_UP_TO_TAG, text, start) if before.endswith("<") else nothing
    if _COUNT.match(text, start) and not is_secret(name, 0):
        return nothing
    opening = _OPENING.match(text, start)
    quote = opening["quote"] if opening else None
    if label["comma"]:  # an option in a list of arguments, or a pair
        is_pair = before[:-1].rstrip("b").endswith("(")
        if not (label["quote"] and quote and (name.startswith("-") or is_pair)):
            return nothing
    is_header = label["joint"] == ":" and not label["quote"]
    if opening and quote:
        return opening.end(), _closing(text, opening.end(), quote)
    if is_header and before.endswith(("'", '"')):
        return start, _closing(text, start, before[-1])
    if is_header and before[-1:] in ("", "\n", "\r"):
        line = _span(_REST_OF_LINE, text, start)
        return nothing if line[1] - start < _SHORTEST_LINE and _PROSE.match(text, start) else line
    if opening:
        return start, _end_of_brackets(text, start)
    if label["option"] and text.startswith("-", start):
        return nothing
    # Within a line, "bad token: expired" is a sentence and "secrets.example:443" is an address.
    if label["joint"] == ":" and (_PROSE.match(text, start) or (is_header and label[0][-1] == ":")):
        return nothing
    return start, start + len(text[slice(*_span(_WORD, text, start))].rstrip(",;)]}\\"))


def _span(pattern: re.Pattern[str], text: str, start: int) -> Span:
    found = pattern.match(text, start)
    return found.span() if found else (start, start)


def _closing(text: str, start: int, quote: str) -> int:
    """Where a string ends that `quote` has opened. One that is cut off ends with its line."""
    for found in _ANY_QUOTE.finditer(text, start):
        if found[0] in "\r\n":
            return found.start()
        # Each level of escaping doubles the backslashes that are part of the string.
        if found[0].endswith(quote) and (len(found[0]) - len(quote)) % (2 * len(quote)) == 0:
            return found.end() - len(quote)
    return len(text)


def _end_of_brackets(text: str, position: int) -> int:
    depth = 0
    while found := _NESTING.search(text, position):
        position = found.end()
        if quote := found["quote"]:
            position = _closing(text, position, quote) + len(quote)
        else:
            depth += -1 if found["closer"] else 1
            if not depth:
                return position
    return len(text)
