"""Pages as HTML, and how times, sizes and values read on them. Everything is escaped."""

from __future__ import annotations

import pprint
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2
import msgspec
from starlette.responses import HTMLResponse

from durable_actors.model.errors import DurableError
from durable_actors.model.labels import tag_text
from durable_actors.model.values import ANY, UNTYPED

_MAX_VALUE_BYTES = 64 * 1024
_MAX_VALUE_TEXT = 4_000


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    code: int = 200


def url(page: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def _actor_url(actor: str, id: str, /, **query: object) -> str:
    return url("actor", **{"class": actor}, id=id, **query)


def span(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)):
        if seconds >= length:
            count = seconds / length
            return f"{round(count, 1 if count < 10 else 0):,g} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def _relative(moment: datetime) -> str:
    seconds = round((moment - datetime.now(UTC)).total_seconds())
    if not seconds:
        return "now"
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"


def _value(packed: bytes, is_arguments: bool = False) -> str:
    if len(packed) > _MAX_VALUE_BYTES:
        return f"({len(packed):,} bytes, too large to show)"
    try:
        if is_arguments:
            positional, keywords = UNTYPED.unpack(packed)
            named = (f"{name}={value!r}" for name, value in keywords.items())
            text = f"({', '.join([*map(repr, positional), *named])})"
        else:
            text = pprint.pformat(ANY.unpack(packed), width=100, compact=True, sort_dicts=False)
    except (DurableError, ValueError, RecursionError):  # such as an int with too many digits
        return f"({len(packed):,} bytes that cannot be shown)"
    return text if len(text) <= _MAX_VALUE_TEXT else text[:_MAX_VALUE_TEXT] + "…"


def _results(packed: bytes) -> list[bytes]:
    """Those of an `atomic`, each of which is packed by itself."""
    try:
        return msgspec.msgpack.decode(packed, type=list[bytes])
    except msgspec.DecodeError:  # a codec has encoded them
        return [packed]


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("durable_actors.ui"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(url=url, actor_url=_actor_url)
_templates.filters.update(
    span=span,
    relative=_relative,
    value=_value,
    results=_results,
    tag=tag_text,
    number="{:,}".format,
)


def render(page: Page, read_only: str = "") -> HTMLResponse:
    template = _templates.get_template(f"{page.template}.html")
    text = template.render(page.values, read_only=read_only, page=page.template)
    return HTMLResponse(text.encode(errors="backslashreplace"), page.code)
