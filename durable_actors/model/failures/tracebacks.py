"""Tracebacks as text of a bounded length, without our own frames."""

from __future__ import annotations

from collections import deque
from traceback import StackSummary, walk_tb

from durable_actors.model.limits import storable

MAX_TRACEBACK = 8_000  # characters
MAX_FRAMES = 50

_PACKAGE = __name__.partition(".")[0]


def clip(text: str, limit: int) -> str:
    """Valid UTF-8 of at most `limit` characters. Both ends tend to matter, so both stay."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = storable(text)
    if len(text) <= limit:
        return text
    half = (limit - len(" ... ")) // 2
    return f"{text[:half]} ... {text[-half:]}"


def frames(error: BaseException) -> list[str]:
    theirs = (
        (frame, line)
        for frame, line in walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] != _PACKAGE
    )
    innermost = deque(theirs, maxlen=MAX_FRAMES + 1)  # one more, to show that some are cut
    summary = StackSummary.extract(iter(innermost), limit=len(innermost))
    texts = [clip(text, MAX_TRACEBACK // 8) for text in summary.format()]
    return ["  ...\n", *texts[1:]] if len(innermost) > MAX_FRAMES else texts


def joined(texts: list[str], ending: str) -> str:
    if not texts:
        return ending
    heading, cut = "Traceback (most recent call last):\n", "  ...\n"
    room = MAX_TRACEBACK - len(heading) - len(cut) - len(ending)
    kept: deque[str] = deque()
    for frame in reversed(texts):
        room -= len(frame)
        if room < 0:
            kept.appendleft(cut)
            break
        kept.appendleft(frame)
    return heading + "".join(kept) + ending
