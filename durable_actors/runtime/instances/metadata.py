"""What a workflow shows of itself: progress, tags, memo, streams and notes.

These are state beside the history. Each is written in the commit of the step that gave it, so it
happens once, and replay neither repeats nor compares it.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping

from durable_actors.model import events, labels
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.labels import Tag
from durable_actors.model.logs import loggable
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.keys import STREAMS
from durable_actors.runtime.tables.streams import Stream
from durable_actors.runtime.turn.effects import WakeRequests
from durable_actors.runtime.turn.services import Services

MAX_NOTES = 50


def note(instance: Instance, text: str, gist: str = "has a note") -> None:
    instance.amend(notes=[*instance.record.notes, text][-MAX_NOTES:])
    news = loggable(instance.services.settings.codec, text, gist)
    instance.batch.log(logging.WARNING, "%s: %s", str(instance), news)


def on_noted(instance: Instance, notice: events.Noted) -> None:
    note(instance, notice.text, notice.gist)


def set_progress(instance: Instance, notice: events.ProgressSet) -> None:
    instance.tables.put_progress(instance.number, notice.value)


def set_tags(instance: Instance, notice: events.TagsSet) -> None:
    tags = present({**instance.record.tags, **notice.tags})
    if len(tags) > labels.MAX_TAGS:
        note(instance, f"set_tags was ignored: an instance has at most {labels.MAX_TAGS} tags")
    else:
        instance.amend(tags=tags)


def present(tags: Mapping[str, Tag | None]) -> dict[str, Tag]:
    return {name: value for name, value in tags.items() if value is not None}


def set_memo(instance: Instance, notice: events.MemoSet) -> None:
    memo = {**instance.record.memo, **notice.memo}
    if labels.memo_size(memo) > labels.MAX_LABEL_BYTES:
        note(instance, f"set_memo was ignored: a memo has at most {labels.MAX_LABEL_BYTES:,} bytes")
    else:
        instance.amend(memo=memo)


def publish(instance: Instance, notice: events.Published) -> None:
    """The streams of an async method are those of its actor."""
    if (method := instance.record.method) is None:
        add_to_stream(instance.services, instance.number, notice)
        instance.batch.add(WakeRequests(instance.number, ("stream", notice.stream)))
    else:
        add_to_stream(instance.services, method.number, notice)
        instance.batch.add(WakeRequests(NOBODY.number, ("streams", method.actor, method.id)))


def add_to_stream(services: Services, number: int, notice: events.Published) -> None:
    tables, uptime = services.tables, services.batch.now.uptime
    Stream(tables, number, notice.stream).append(notice.value, uptime)
    tables.note_expiring(STREAMS, number, uptime)
