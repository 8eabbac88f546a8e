"""Checks of a store's file that are safe whatever is in it."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from durable_actors.model.errors import StoreDamaged
from durable_actors.store import folder, head
from durable_actors.store.head import Head
from durable_actors.store.pages import MetaPage, Pages

#: Up to this size, every page is checked whenever a store is opened. Beyond it that would make
#: opening slow, and the engine checks it in the background.
CHECKED_WHOLE = 10 * 1024 * 1024

ADVICE = "restore a backup, or copy what is sound with `durable-actors salvage`"


def check_file(store: Path) -> int:
    """Raise unless the file is fit to be mapped. Returns how much of it is in use."""
    with (store / folder.DATA).open("rb") as file:
        pages = Pages(file)
        newest = pages.metas[0]
        if pages.size < newest.size:
            problem = f"it has been cut to {pages.size:,} of {newest.size:,} bytes"
        elif len(pages.metas) < 2:
            problem = "one of its two headers is damaged"
        else:
            return newest.size
    raise StoreDamaged(f"{store / folder.DATA} cannot be opened: {problem}; {ADVICE}")


def check_newest(store: Path) -> None:
    """LMDB goes by a number in its headers, and if that is wrong, silently opens an older state."""
    with (store / folder.DATA).open("rb") as file:
        pages = Pages(file)
        if serial_of(pages, pages.metas[-1]) > serial_of(pages, pages.metas[0]):
            raise StoreDamaged(f"the last commit in {file.name} is damaged; {ADVICE}")


def serial_of(pages: Pages, meta: MetaPage) -> int:
    rows = dict(pages.rows(meta, meta.root, on_loss=lambda problem: None))
    with contextlib.suppress(StoreDamaged):
        return Head.read(rows.get(head.KEY)).serial
    return -1


def structural_problems(store: Path) -> list[str]:
    """What is wrong with the trees of pages. If an engine may run, hold a read transaction."""
    from lmdb import verify

    if sys.maxsize < 2**32:
        return []  # the library's checker reads only 64-bit files
    problems: list[str] = []
    for _ in range(2):  # a header that is being written can look torn once
        try:
            problems = verify.verify(str(store / folder.DATA))  # type: ignore[no-untyped-call]
            problems = problems or _misfiled(store)
        except Exception as error:
            problems = [f"its pages cannot be read: {error!r}"]
        if not problems:
            break
    return problems


def _misfiled(store: Path) -> list[str]:
    """The library's checker does not compare the keys in a branch with the leaves beneath it."""
    with (store / folder.DATA).open("rb") as file:
        pages = Pages(file)
        meta = pages.metas[0]
        main = dict(pages.rows(meta, meta.root, on_loss=lambda problem: None))
        trees = (b"data", b"keys", b"journal")
        roots = filter(None, (Pages.root_of(main.get(name, b"")) for name in trees))
        return [
            f"page {number} is filed under a wrong key"
            for root in roots
            for number in pages.misfiled(meta, root)
        ]


def check_structure(store: Path, size: int) -> None:
    if size <= CHECKED_WHOLE and (problems := structural_problems(store)):
        raise StoreDamaged(f"{store / folder.DATA} is damaged ({problems[0]}); {ADVICE}")
