"""What a workflow shows of itself: progress, tags, memo, streams and notes.

These are state beside the history. Each is written in the commit of the step that gave it, so it
happens once, and replay neither repeats nor compares it.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from durable_actors.model import events, labels
from durable_actors.model.labels import Tag
from durable_actors.model.logs import loggable
from durable_actors.model.requests import ReadStream, StreamPage
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record

MAX_NOTES = 50
_PAGE_VALUES = 1_000
_PAGE_BYTES = 4 * 1024 * 1024

log = logging.getLogger("durable_actors.engine")


def note(instance: Instance, text: str) -> None:
    instance.record.notes = [*instance.record.notes, text][-MAX_NOTES:]
    instance.is_dirty = True
    instance.turn.after_commit(
        log.warning, "%s: %s", str(instance), loggable(instance.turn.settings.codec, text)
    )


def on_noted(instance: Instance, notice: events.Noted) -> None:
    note(instance, notice.text)


def set_progress(instance: Instance, notice: events.ProgressSet) -> None:
    instance.turn.tables.put_progress(instance.number, notice.value)


def set_tags(instance: Instance, notice: events.TagsSet) -> None:
    tags = present({**instance.record.tags, **notice.tags})
    if len(tags) > labels.MAX_TAGS:
        note(instance, f"set_tags was ignored: an instance has at most {labels.MAX_TAGS} tags")
    else:
        instance.record.tags, instance.is_dirty = tags, True


def present(tags: Mapping[str, Tag | None]) -> dict[str, Tag]:
    return {name: value for name, value in tags.items() if value is not None}


def set_memo(instance: Instance, notice: events.MemoSet) -> None:
    memo = {**instance.record.memo, **notice.memo}
    if labels.memo_size(memo) > labels.MAX_LABEL_BYTES:
        note(instance, f"set_memo was ignored: a memo has at most {labels.MAX_LABEL_BYTES:,} bytes")
    else:
        instance.record.memo, instance.is_dirty = memo, True


def publish(instance: Instance, notice: events.Published) -> None:
    turn = instance.turn
    turn.tables.publish(instance.number, notice.stream, notice.value)
    turn.after_commit(turn.waits.wake, instance.number, ("stream", notice.stream))


def read_stream(tables: Tables[Any], record: Record, request: ReadStream) -> StreamPage:
    values: list[bytes] = []
    size = 0
    for value in tables.stream(request.number, request.name, request.start):
        if len(values) == _PAGE_VALUES or size >= _PAGE_BYTES:
            return StreamPage(values, is_last=False)
        values.append(value)
        size += len(value)
    return StreamPage(values, is_last=not record.status.is_open)
