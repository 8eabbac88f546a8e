"""Looking after a store from outside its engine's process: verify, backup, compact and salvage."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field

from durable_actors.model.errors import StoreDamaged
from durable_actors.runtime import catalog, repair
from durable_actors.store import copies, folder, inspection, rows
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store
from durable_actors.store.view import View

StorePath = str | os.PathLike[str]


@dataclass
class Salvaged:
    #: How many instances the new store has.
    kept: int = 0
    #: What could not be read.
    damage: list[str] = field(default_factory=list)
    #: Instances that were left out, by id, with the reason.
    lost: dict[str, str] = field(default_factory=dict)
    #: Open instances that may be behind, and wait for `resume()`.
    paused: list[str] = field(default_factory=list)


def verify(path: StorePath) -> list[str]:
    """Read every page and record, and return what is wrong. An engine may be running."""
    store = folder.absolute(path)
    problems: list[str] = []
    with contextlib.ExitStack() as stack:
        try:
            snapshot = stack.enter_context(contextlib.closing(Snapshot(store, check_pages=True)))
        except StoreDamaged as damage:
            problems.append(str(damage).removesuffix(f"; {inspection.ADVICE}"))
            snapshot = None
        try:
            if (store / folder.DATA).is_file():
                problems += rows.problems(store)
            for instance_id, flaw in repair.flaws(catalog.Catalog(snapshot)) if snapshot else ():
                problems.append(f"instance {instance_id!r}: {flaw}")
        except StoreDamaged as damage:
            problems.append(str(damage))
    return list(dict.fromkeys(problems))


def backup(path: StorePath, destination: StorePath) -> None:
    """Copy the store, as of one moment, to a new folder. An engine may be running."""
    store = folder.absolute(path)
    with (
        contextlib.closing(Snapshot(store, check_pages=True)) as snapshot,
        copies.new_store(store, folder.absolute(destination)) as draft,
    ):
        copies.write(snapshot, draft / folder.DATA, _worth_keeping(snapshot), snapshot.format)
        folder.mark_created(draft, snapshot.format)
        if problems := rows.problems(draft):
            raise StoreDamaged(f"no backup was made, as in the copy {problems[0]}")


def _worth_keeping(store: View) -> copies.Wanted:
    return catalog.Catalog(store).is_worth_copying


def compact(path: StorePath) -> tuple[int, int]:
    """Give the store's free space back to the disk. Returns its size before and after."""
    store = folder.absolute(path)
    folder.require_store(store)
    before = (store / folder.DATA).stat().st_size
    with contextlib.closing(folder.Lock(store)):
        copies.compact(store, _worth_keeping)
    return before, (store / folder.DATA).stat().st_size


def salvage(path: StorePath, destination: StorePath) -> Salvaged:
    """Copy what is sound to a new store, and say what is not. The old one is left as it is."""
    store, report = folder.absolute(path), Salvaged()
    with contextlib.suppress(StoreDamaged):
        folder.require_store(store)
    if not (store / folder.DATA).is_file():
        raise StoreDamaged(f"{store / folder.DATA} is missing, so there is nothing to salvage")
    owners: set[int | None] = set()

    def on_loss(problem: str, key: bytes | None) -> None:
        report.damage.append(problem)
        if key is None or (key and not catalog.is_derived(key)):
            owners.add(None if key is None else catalog.owner_of(key))

    with (
        contextlib.closing(folder.Lock(store)),
        copies.new_store(store, folder.absolute(destination)) as draft,
    ):
        copies.copy_sound(store, draft, lambda key: not catalog.is_derived(key), on_loss)
        with contextlib.closing(Store(draft)) as new:
            report.kept = repair.rebuild(
                catalog.WritableCatalog(new),
                damaged={owner for owner in owners if owner is not None},
                is_incomplete=None in owners,
                on_lost=report.lost.__setitem__,
                on_paused=report.paused.append,
            )
        copies.compact(draft, _worth_keeping)
    return report
