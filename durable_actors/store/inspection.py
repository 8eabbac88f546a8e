"""Checks of a store's file that are safe whatever is in it."""

from __future__ import annotations

import contextlib
import logging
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

log = logging.getLogger("durable_actors.engine")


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
        if serial_of(pages, pages.metas[-1]) <= serial_of(pages, pages.metas[0]):
            return
        if not _has_unnumbered_commit(pages):
            raise StoreDamaged(f"the last commit in {file.name} is damaged; {ADVICE}")
        if _is_whole(pages, pages.metas[-1]):
            raise StoreDamaged(
                f"the last commit in {file.name} has a wrong number; an engine mends that when it "
                "opens the store"
            )


def mend_header(store: Path) -> None:
    """Settle a commit whose header could not be written, if a kill came before that was undone.

    LMDB puts the old number and the old count of pages back, and leaves the new roots. If the count
    is the same anyway, one flipped bit in the number of a good commit looks just like that. So a
    commit that is whole is kept, and only one whose count is wrong is known to have failed.
    Hold the store's lock.
    """
    with (store / folder.DATA).open("r+b") as file:
        pages = Pages(file)
        if _has_unnumbered_commit(pages):
            good, is_kept = pages.metas[0].transaction, _is_whole(pages, pages.metas[-1])
            pages.own_after(good) if is_kept else pages.disown_after(good)
            outcome = "is whole, and has been kept" if is_kept else "had failed, and is undone"
            log.warning("the last commit in %s had a wrong header. It %s", file.name, outcome)


def _has_unnumbered_commit(pages: Pages) -> bool:
    """Whether the header that has the number before the newest leads to the commit after it."""
    newest, other = pages.metas[0], pages.metas[-1]
    serial = serial_of(pages, newest)
    is_next = serial >= 0 and serial_of(pages, other) == serial + 1
    return is_next and other.transaction == newest.transaction - 1


def _is_whole(pages: Pages, meta: MetaPage) -> bool:
    return pages.count_pages(meta) == meta.last_page + 1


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
