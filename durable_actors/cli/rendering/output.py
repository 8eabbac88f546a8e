"""Answers go to stdout, and everything else to stderr. No text can steer the terminal."""

from __future__ import annotations

import io
import json
import logging
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TextIO

from durable_actors.cli.rendering import documents, phrases
from durable_actors.model.errors import StreamTrimmed
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import printable

#: Columns are sized by this many rows, so that a long table starts to print at once.
_SIZING_ROWS = 500


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        #: What the command is about so far. The document of an error includes it.
        self.subject: dict[str, object] = {}
        self._stream: TextIO = sys.stdout or io.StringIO()
        self._has_answered = False
        if isinstance(self._stream, io.TextIOWrapper):
            self._stream.reconfigure(errors="backslashreplace")

    def reserve_stdout(self) -> None:
        """With `--json`, send whatever else this process and its children print to stderr.

        It is never undone, because a thread or an exit hook may print after the document.
        """
        if self.as_json:
            self._stream = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
            sys.stdout = sys.stderr

    def document(self, value: object) -> None:
        """Print the command's JSON document, unless it has printed one."""
        if not self._has_answered:
            text = documents.encode(value)
            self._has_answered = True
            self._stream.write(text + "\n")

    def array(self, items: Iterable[object]) -> None:
        """Print a JSON array as its items come, one to a line. An error ends it properly."""
        opening = "["
        try:
            for item in items:
                self._stream.write(f"{opening}{documents.encode(item)}\n")
                opening, self._has_answered = ",", True
                self.flush()
        finally:
            if opening == ",":
                self._stream.write("]\n")
        self.document([])

    def stream(self, values: Iterable[object]) -> None:
        """Print the items of a stream as they come, one to a line."""
        try:
            if self.as_json:
                return self.array(values)
            for value in values:
                self.line(phrases.text(value))
                self.flush()
        except StreamTrimmed as error:
            raise StreamTrimmed(f"{error}, with --start {error.first}", error.first) from None

    def tracebacks(self, failure: Failure | None) -> None:
        heading = "Failure"
        while failure is not None:
            self.line()
            self.line(f"{heading}: {failure}")
            self.lines(failure.traceback)
            heading, failure = "Caused by", failure.cause

    def report(self, news: str, **document: object) -> None:
        """Say what a command has changed."""
        say(news)
        if self.as_json:
            self.document(self.subject | document)

    def result(self, value: object) -> None:
        """The answer to what the subject names."""
        if self.as_json:
            self.document(self.subject | {"result": value})
        else:
            self.value(value)

    def value(self, value: object) -> None:
        """A string as it is, None as nothing, and the rest as JSON."""
        if value is not None:
            self.lines(phrases.text(value))

    def line(self, text: str = "") -> None:
        self._stream.write(printable(text) + "\n")

    def lines(self, text: str) -> None:
        self._stream.write(_printable_lines(text) + "\n")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> bool:
        """Print aligned columns, never cut short. Returns whether there were any rows."""
        cells = ([printable(cell) for cell in row] for row in rows)
        first = [list(header), *islice(cells, _SIZING_ROWS)]
        if len(first) == 1:
            return False
        widths = [max(map(len, column)) for column in zip(*first, strict=True)]
        for row in chain(first, cells):
            self.line("  ".join(map(str.ljust, row, widths)).rstrip())
        return True

    def flush(self) -> None:
        self._stream.flush()


def read_ahead(items: Iterable[object]) -> Iterator[Any]:
    """Take all the items now, as JSON has them, so that their store can be closed.

    They are kept compressed, since there may be millions.
    """
    rest = iter(items)
    batches = iter(lambda: list(islice(rest, 1000)), [])
    packed = [zlib.compress(documents.encode(batch).encode(), 1) for batch in batches]
    return (item for batch in packed for item in json.loads(zlib.decompress(batch)))


def say(text: str) -> None:
    """Tell the user something, in one line on stderr."""
    say_lines(printable(text))


def say_lines(text: str) -> None:
    # Looked up each time: the progress display replaces it, to print above itself.
    if sys.stderr is not None:
        sys.stderr.write(_printable_lines(text) + "\n")


def _printable_lines(text: str) -> str:
    lines = text.removesuffix("\n").split("\n")
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(f"{record.levelname} {record.getMessage()}")
            if record.exc_info:
                say_lines(logging.Formatter().formatException(record.exc_info))
        except Exception:
            self.handleError(record)


def show_logs() -> None:
    """Print our log lines from INFO up, and defer to whatever logging the app has set up."""
    ours = logging.getLogger("durable_actors")
    if ours.level == logging.NOTSET and ours.getEffectiveLevel() > logging.INFO:
        ours.setLevel(logging.INFO)
    if not ours.hasHandlers():
        logging.getLogger().addHandler(_LogLines())
