"""Finds the values that a text gives under a secret's name.

Headers, JSON, YAML, XML, reprs, queries, connection strings and command lines all write a name, a
joint and a value. So one scanner reads them all: it finds a name with a joint after it, asks
what the name claims, and takes the value by how it begins. Its time is linear.

A sentence has colons too. So after a bare colon, a value must also look like a secret.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain

from durable_actors.model.failures.likeness import SHORTEST, Claim, claim_of, looks_secret
from durable_actors.model.redaction import is_secret

#: A quote may be escaped, as in JSON that a repr or other JSON holds.
_QUOTE = r"""\\{0,7}+['"]"""
_LABEL = re.compile(
    rf"""(?ix) (?<![\w.-]) (?:
        (?P<name> (?:api[ ](?=key))? [\w.-]++ ) (?P<quote> {_QUOTE} )?+ \]?+
        (?: [ ] (?:provided|supplied|given|received) (?=:) )?+
        (?: [ \t]*+ (?P<joint> =>|=(?!=)|:(?!//) ) | (?P<comma> , ) )
      | (?P<option> -[\w.-]++ ) (?=[ \t])
    ) [ \t]*+"""
)
_ELEMENT = re.compile(
    rf"""(?x) < (?:[\w.-]++:)?+ (?P<name> [\w.-]++ )
    (?P<attributes> \s++ [\w.:-]++ = {_QUOTE} [^<>]*+ (?<!/) )?+ > \s*+
    (?: <!\[CDATA\[ (?P<data> (?:(?!\]\]>).)*+ ) | (?P<text> [^<]*+ ) )"""
)
#: People paste in passwords with a `/` or `#` too. What begins as a port does is taken for one.
_URL_PASSWORD = re.compile(
    r"""://[^\s:/?#'"]*+:([^\s/?#'"]+|(?!\d++[/?#])[^\s@:'"\[\]]{1,200}+)@"""
)
#: A bearer token, and a key in place of a URL's user, need no name.
_UNNAMED = re.compile(r"\bBearer ([\w.~+/=-]{1,4096}+)|://([\w.~+-]{1,200}+):@")
_FORM_PART = re.compile(
    rf"form-data; name={_QUOTE}(?P<name>[\w.\[\]-]++){_QUOTE}(?:\r\n|\\++r\\++n){{2}}"
    r"(?P<value>[^\r\n\\]++)"
)
#: As in a list of headers, or an HTML form.
_NAME_AND_VALUE = re.compile(
    rf"""(?ix) \b(?:name|key) (?:{_QUOTE})?+ [ ]?[:=][ ]? {_QUOTE} (?P<name> [\w.-]++ ) {_QUOTE}
    ,?+[ ]?+ (?:{_QUOTE})?+ value (?:{_QUOTE})?+ [ ]?[:=][ ]? {_QUOTE} (?P<value> [^'"\\]++ )"""
)
_OPENING = re.compile(rf"(?:[bru]|bytearray\(b)?(?P<quote>{_QUOTE})|(?P<bracket>[\w.]*+[(\[{{])")
_NESTING = re.compile(rf"(?P<quote>{_QUOTE})|[(\[{{]|(?P<closer>[)\]}}])")
_ANY_QUOTE = re.compile(r"""(?<!\\)\\*+['"]|[\r\n]""")
#: A value without quotes. It may have a scheme before it, or be a list of cookies.
_UNQUOTED = r"""(?:(?i:basic|bearer|digest|token) )?(?:{})++(?:(?<=;) [^\s'"]++)*+"""
_WORD = re.compile(_UNQUOTED.format(r"""[^\s'"]"""))
_IN_QUERY = re.compile(_UNQUOTED.format(r"""[^\s&'"]"""))
#: What may be the first field of a form ends at an `&` only if the name of another follows.
_IN_FORM = re.compile(_UNQUOTED.format(r"""[^\s&'"]|&(?!(?:amp;)?[A-Za-z_.\[\]-]++\d?=)"""))
_SCHEME = re.compile(r"(?i)(?:basic|bearer|digest|token) ")
_TWO_WORDS = re.compile(r"""([^\s'"]{0,200}+)(?: ([^\s'"]{1,200}+))?""")
_LIST_OF_STRINGS = re.compile(rf"[(\[{{]++b?{_QUOTE}")
_FIRST_ITEM = re.compile(rf"[(\[](?:\s|\\++n)*+b?({_QUOTE})")
_NEXT_ITEM = re.compile(rf",(?:\s|\\++n)*+b?({_QUOTE})")
#: Go and Java print a list without quotes.
_BARE_ITEM = re.compile(r"(?i)\[((?:basic|bearer) [^\s\[\],]++)\]")
_COUNT = re.compile(r"\d++(?!\w)")
_REST_OF_LINE = re.compile(r"[^\r\n]*+")
#: Of `"`, `'`, `:`, `=`, `?`, `[`, `]`, `{` and `}`.
_ESCAPE = re.compile(r"(?i)%(?:2[27]|3[adf]|[57][bd])")
_PUNCTUATION = ".,;:)]}\\"

Span = tuple[int, int]


def secret_spans(text: str) -> Iterator[tuple[Span, Claim]]:
    """Where the secrets are, and what their names claim. Spans may overlap."""
    yield from ((found.span(1), Claim.PASSWORD) for found in _URL_PASSWORD.finditer(text))
    for found in _UNNAMED.finditer(text):
        if looks_secret(found[found.lastindex or 0], Claim.TOKEN):
            yield found.span(found.lastindex or 0), Claim.TOKEN
    if is_secret(text):
        for part in chain(_FORM_PART.finditer(text), _NAME_AND_VALUE.finditer(text)):
            if (claim := claim_of(part["name"])) >= Claim.TOKEN:
                yield part.span("value"), claim
        yield from _in_elements(text)
        yield from _after_labels(text)
        if "%" in text:
            yield from _percent_encoded(text)


def _percent_encoded(text: str) -> Iterator[tuple[Span, Claim]]:
    """In a form or a query, the brackets and quotes around a name may be encoded."""
    # By its position in the decoded text, each character that took three.
    shrunk = [found.start() - 2 * count for count, found in enumerate(_ESCAPE.finditer(text))]
    decoded = _ESCAPE.sub(lambda found: chr(int(found[0][1:], 16)), text)
    for span, claim in _after_labels(decoded) if shrunk else ():
        start, end = (at + 2 * bisect_left(shrunk, at) for at in span)
        yield (start, end), claim


def _in_elements(text: str) -> Iterator[tuple[Span, Claim]]:
    for element in _ELEMENT.finditer(text):
        start, end = element.span("text" if element["data"] is None else "data")
        claim = claim_of(element["name"])
        if not claim or start == end:
            continue
        # A repr such as <Token id='5'> has attributes too, but no closing tag.
        is_sure = not element["attributes"] or text.startswith(("</", "]]>"), end)
        if (claim >= Claim.TOKEN and is_sure) or _is_credential(text, start, end, claim):
            yield (start, end), claim


def _after_labels(text: str) -> Iterator[tuple[Span, Claim]]:
    position = 0
    record_end = 0  # of the token or authorization whose fields are being read
    while label := _LABEL.search(text, position):
        position, name = label.end(), label["name"] or label["option"]
        around = Claim.AUTHORIZATION if label.start() < record_end else Claim.NONE
        if not (claim := claim_of(name, around=around)):
            continue
        start, end = _value(text, label, name, claim)
        if start < end and (claim >= Claim.TOKEN or _is_credential(text, start, end, claim)):
            yield (start, end), claim
            position = end
        elif claim > Claim.MENTION and (label["joint"] or label["quote"]):
            for span in _listed(text, position):
                if _is_credential(text, *span, claim):
                    yield span, claim
            opening = _OPENING.match(text, position)
            if opening and opening["bracket"] and not around:
                record_end = _end_of_brackets(text, position)


def _listed(text: str, position: int) -> Iterator[Span]:
    """The values of a header that has a list of them."""
    if bare := _BARE_ITEM.match(text, position):
        yield bare.span(1)
    item = _FIRST_ITEM.match(text, position)
    while item:
        end = _closing(text, item.end(), item[1])
        yield item.end(), end
        item = _NEXT_ITEM.match(text, end + len(item[1]))


def _is_credential(text: str, start: int, end: int, claim: Claim) -> bool:
    """Whether a value begins with what looks like a secret, or with a scheme and then that."""
    words = _TWO_WORDS.match(text, start, end)
    assert words is not None
    first, second = ((word or "").rstrip(_PUNCTUATION) for word in words.groups())
    if _SCHEME.match(text, start, end) and (words.end() == end or first.lower() == "bearer"):
        return first.lower() != "token" or looks_secret(second, claim)
    may_be_scheme = claim is Claim.AUTHORIZATION and first.isalpha()
    is_cookie = claim is Claim.SECRET and "=" in first
    return (
        is_cookie or looks_secret(first, claim) or (may_be_scheme and looks_secret(second, claim))
    )


def quoted_spans(text: str) -> Iterator[Span]:
    """The strings in a value that is a list, a dict or an object."""
    position = 0
    while found := _NESTING.search(text, position):
        position = found.end()
        if quote := found["quote"]:
            end = _closing(text, position, quote)
            yield position, end
            position = end + len(quote)


def _value(text: str, label: re.Match[str], name: str, claim: Claim) -> Span:
    start = label.end()
    nothing, before = (start, start), text[max(label.start() - 3, 0) : label.start()]
    if _COUNT.match(text, start) and not is_secret(name, 0):
        return nothing
    opening = _OPENING.match(text, start)
    quote = opening["quote"] if opening else None
    if label["comma"]:  # an option in a list of arguments, or a pair
        is_pair = before[:-1].rstrip("b").endswith("(") and claim > Claim.MENTION
        if not (label["quote"] and opening and quote and (name.startswith("-") or is_pair)):
            return nothing
        span = opening.end(), _closing(text, opening.end(), quote)
        return span if name.startswith("-") or _is_credential(text, *span, claim) else nothing
    is_bare_colon = label["joint"] == ":" and not label["quote"]
    if opening and quote:
        start, end = opening.end(), _closing(text, opening.end(), quote)
        # A parser's error quotes a token too.
        is_symbol = is_bare_colon and end - start < 4 and not any(map(str.isalnum, text[start:end]))
        return nothing if is_symbol else (start, end)
    if opening:
        # The fields of a payment's record, and an error that a sentence quotes, are read on.
        is_list = _LIST_OF_STRINGS.match(text, start) is not None
        is_whole = is_list or not is_bare_colon
        if claim < Claim.SECRET:
            is_whole = claim is Claim.TOKEN and is_list and text[start] != "{"
        return (start, _end_of_brackets(text, start)) if is_whole else nothing
    if label["option"] and text.startswith("-", start):
        return nothing
    if is_bare_colon:
        return _after_colon(text, label, before, claim)
    if before.endswith(("?", "&")):
        word = _word(text, start, _IN_QUERY)
    else:
        word = _word(text, start, _WORD if name.startswith("-") else _IN_FORM)
    is_literal = label["joint"] == ":" and text[slice(*word)].isalpha()  # as JSON's null
    return nothing if is_literal else word


def _after_colon(text: str, label: re.Match[str], before: str, claim: Claim) -> Span:
    """The value of a header, but not the rest of a sentence."""
    start = label.end()
    is_quoted, is_line = before.endswith(("'", '"')), before[-1:] in ("", "\n", "\r")
    if not (is_quoted or is_line) and label[0][-1] == ":":  # as in "secrets.example:443"
        return start, start
    if _is_credential(text, start, len(text), claim):
        if is_quoted:
            return start, _closing(text, start, before[-1])
        return _span(_REST_OF_LINE, text, start) if is_line else _word(text, start)
    if (is_quoted or is_line) and claim >= Claim.SECRET:
        end = _word(text, start)[1]
        if end - start >= SHORTEST and text[end : end + 1] in ("", "\n", "\r", before[-1:]):
            return start, end
    return start, start


def _word(text: str, start: int, pattern: re.Pattern[str] = _WORD) -> Span:
    return start, start + len(text[slice(*_span(pattern, text, start))].rstrip(",;)]}\\"))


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
