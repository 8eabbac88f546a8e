"""Times, values and waits, in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime

from durable_actors.cli.rendering import documents
from durable_actors.model.info import Info, Status, Wait

_BRIEF = 120


def moment(when: datetime) -> str:
    return when.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def span(seconds: float) -> str:
    """In its two largest units."""
    if seconds < 1:
        return f"{seconds:.2g}s"
    parts: list[str] = []
    left = round(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def relative(when: datetime) -> str:
    ahead = round((when - datetime.now(UTC)).total_seconds())
    distance = f"in {span(ahead)}" if ahead > 0 else f"{span(-ahead)} ago" if ahead else "now"
    return f"{moment(when)} ({distance})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def value(data: object) -> str:
    return documents.encode(data, ascii_only=False)


def text(data: object) -> str:
    return data if isinstance(data, str) else value(data)


def status(info: Info) -> str:
    is_both = info.is_paused and info.status is not Status.PAUSED
    return f"{info.status} and paused" if is_both else info.status


def progress(info: Info) -> str:
    return "" if info.progress is None else brief(text(info.progress))


def brief(text: str) -> str:
    return text if len(text) <= _BRIEF else f"{text[: _BRIEF - 3]}..."


def arguments(positional: Iterable[object], keywords: Mapping[str, object]) -> Iterator[str]:
    yield from map(value, positional)
    yield from (f"{name}={value(data)}" for name, data in keywords.items())


def subject(wait: Wait) -> str:
    if wait.kind == "actor":
        return "an atomic" if wait.name == "atomic" else f"method {wait.name!r}"
    is_nameless = wait.kind in ("timer", "condition", "lock")
    return f"a {wait.kind}" if is_nameless else f"{wait.kind} {wait.name!r}"


def wait(wait: Wait) -> str:
    parts = [subject(wait) + (f" at {wait.line}" if wait.line else "")]
    if wait.deadline:
        parts.append(f"until {moment(wait.deadline)}")
    if wait.next_attempt:
        parts.append(f"attempt {wait.attempt} is due at {moment(wait.next_attempt)}")
    if wait.last_failure:
        parts.append(f"last failure {brief(str(wait.last_failure))}")
    if wait.detail:
        parts.append(wait.detail)
    return ", ".join(parts)


def waits(waiting_on: list[Wait]) -> str:
    """All of an instance's waits in a few words."""
    if not waiting_on:
        return ""
    more = len(waiting_on) - 1
    return subject(waiting_on[0]) + (f" and {more:,} more" if more else "")
