"""Looking after a store from outside its engine: verify, backup, restore, compact and salvage.

Blobs in a local folder are found without `codec`. Any others are reached through it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from durable_actors.model.actors.changes import actor_label
from durable_actors.model.errors import Refused, StoreDamaged
from durable_actors.model.limits import printable
from durable_actors.model.payloads.codec import Codec, check_codec
from durable_actors.runtime.payloads import ownership
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables import repair
from durable_actors.runtime.tables.actors import checks
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.opening import note_if_original, require_codec
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.store import blob_deed, blobs, copies, folder, inspection, replacing, rows
from durable_actors.store.environment import opening
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store
from durable_actors.store.view import View
from durable_broker import BrokerError, Keyring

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
    #: How many actors the new store has, without those that are lost.
    actors: int = 0
    #: By class and id, as "Account/ann", each actor that is lost or has lost something, and what.
    damaged_actors: dict[str, str] = field(default_factory=dict)


@dataclass
class Restored:
    #: Where the old store is now, if there was one.
    aside: str | None = None
    #: The names of the backup's keys that are not let in.
    keys_left_out: list[str] = field(default_factory=list)


def verify(path: StorePath, *, codec: Codec | None = None) -> list[str]:
    """Read every page, record and blob, and return what is wrong.

    An engine may be running, in this process or another.
    """
    return _problems(folder.absolute(path), codec, is_strict=True)


def _problems(store: Path, codec: Codec | None, is_strict: bool) -> list[str]:
    problems: list[str] = []
    with contextlib.ExitStack() as stack:
        try:
            snapshot = stack.enter_context(_snapshot(store))
        except StoreDamaged as damage:
            problems.append(str(damage).removesuffix(f"; {inspection.ADVICE}"))
            snapshot = None
        try:
            if (store / folder.DATA).is_file():
                found = rows.problems(store)
                if snapshot is not None:
                    snapshot.confirm()
                problems += found
            if snapshot is not None:
                for instance_id, flaw in repair.flaws(Tables(snapshot)):
                    problems.append(f"instance {instance_id!r}: {flaw}")
                problems.extend(checks.flaws(Tables(snapshot)))
                for _ in _blobs(store, snapshot, codec, problems.append, is_strict):
                    pass
        except StoreDamaged as damage:
            problems.append(str(damage))
        except Refused:
            if not problems:
                raise
    return list(dict.fromkeys(problems))


def backup(path: StorePath, destination: StorePath, *, codec: Codec | None = None) -> None:
    """Copy the store and its blobs, as of one moment, to a new folder.

    An engine may be running, in this process or another.
    """
    store = folder.absolute(path)
    with (
        _snapshot(store) as snapshot,
        copies.new_store(store, folder.absolute(destination)) as draft,
    ):
        if _save(_blobs(store, snapshot, codec, _refuse("no backup was made")), draft):
            blob_deed.write(
                draft, replace(blob_deed.read(draft) or blob_deed.new(store), carries_blobs=True)
            )
        copies.write(snapshot, draft / folder.DATA, _worth_copying(snapshot), snapshot.format)
        folder.mark_created(draft, snapshot.format)
        if problems := rows.problems(draft):
            raise StoreDamaged(f"no backup was made, as in the copy {problems[0]}")


def restore(
    backup: StorePath, store: StorePath, *, codec: Codec | None = None, with_keys: bool = False
) -> Restored:
    """Check a backup, and put a copy of it in a stopped store's place. The old one is kept aside.

    The store keeps its present keys for TCP, so a revoked one stays out. If those are lost, nobody
    is let in. `with_keys` takes the backup's instead, whichever of them have been revoked since.
    """
    source, target = folder.absolute(backup), folder.absolute(store)
    if target.resolve().is_relative_to(source.resolve()):
        raise Refused(f"{target} is the backup or is inside it; give the store's own folder")
    fail = _refuse("nothing was restored")
    # A blob that the backup has lost will do from wherever it still is.
    for problem in _problems(source, codec, is_strict=False):
        fail(f"in {source} {problem}")
    draft = target / f"{folder.DATA}.new"
    with copies.writing(target):
        with contextlib.suppress(StoreDamaged):
            folder.prepare(target)
        with contextlib.closing(folder.Lock(target)), _snapshot(source) as snapshot:
            try:
                copies.write(snapshot, draft, _worth_copying(snapshot))
                aside = replacing.begin_aside(target)
                saved = _save(_blobs(source, snapshot, codec, fail), target)
                _hand_down_blobs(source, target)
                left_out = _settle_keys(source, target, with_keys)
                copies.replace_data(target, draft)
                if aside is not None:
                    replacing.finish_aside(aside)
                blobs.Saved(target).keep_only(saved)
            finally:
                draft.unlink(missing_ok=True)
                replacing.tidy(target)
    return Restored(None if aside is None else str(aside), left_out)


def compact(path: StorePath) -> tuple[int, int]:
    """Give the store's free space back to the disk. Returns its size before and after."""
    store = folder.absolute(path)
    folder.require_store(store)
    before = (store / folder.DATA).stat().st_size
    with opening(store), contextlib.closing(folder.Lock(store)):
        marked_at = folder.marked_at(store) if folder.format_of(store) == 1 else None
        copies.compact(store, _worth_copying)
        if marked_at is not None:
            with contextlib.closing(Snapshot(store)) as snapshot:
                note_if_original(store, snapshot, marked_at)
    return before, (store / folder.DATA).stat().st_size


def salvage(path: StorePath, destination: StorePath, *, codec: Codec | None = None) -> Salvaged:
    """Copy what is sound to a new store, and say what is not. The old one is left as it is."""
    store, report = folder.absolute(path), Salvaged()
    with contextlib.suppress(StoreDamaged):
        folder.require_store(store)
    if not (store / folder.DATA).is_file():
        raise StoreDamaged(f"{store / folder.DATA} is missing, so there is nothing to salvage")
    losses = repair.Losses()

    def on_loss(problem: str, key: bytes | None) -> None:
        report.damage.append(problem)
        losses.note(key)

    with (
        contextlib.closing(folder.Lock(store)),
        copies.new_store(store, folder.absolute(destination)) as draft,
    ):
        copies.copy_sound(store, draft, repair.is_worth_salvaging, on_loss)
        with contextlib.closing(Store(draft)) as new:
            report.kept, report.actors = repair.rebuild(
                WritableTables(new),
                losses,
                on_lost=report.lost.__setitem__,
                on_paused=report.paused.append,
                on_actor=report.damaged_actors.__setitem__,
            )
            report.damage += losses.consequences(has_actors=report.actors > 0)
            _save(_blobs(store, new, codec, report.damage.append), draft)
        copies.compact(draft, _worth_copying)
    return report


@contextlib.contextmanager
def _snapshot(store: Path) -> Iterator[Snapshot]:
    """One whose pages are sound, and whose blobs its engine leaves alone meanwhile."""
    with contextlib.ExitStack() as stack:
        with opening(store):
            folder.require_store(store)
            stack.enter_context(blobs.pinned(store))
        yield stack.enter_context(contextlib.closing(Snapshot(store, check_pages=True)))


def _worth_copying(store: View) -> copies.Wanted:
    return Tables(store).is_worth_copying


def _refuse(outcome: str) -> Callable[[str], None]:
    def refuse(problem: str) -> None:
        raise StoreDamaged(f"{outcome}: {problem}")

    return refuse


def _blobs(
    store: Path,
    view: View,
    codec: Codec | None,
    on_problem: Callable[[str], None],
    is_strict: bool = False,
) -> Iterator[tuple[str, bytes]]:
    """Each blob that is held. With `is_strict`, it must be where this store is to have it."""
    tables, references = Tables(view), BlobReferences(view)
    if (codec := check_codec(codec)) is not None:
        require_codec(view, codec)
        codec = ownership.for_reading(store, references, codec)
    if not any(references.held()):
        return
    source, known = ownership.BlobSource(store, references, codec), blob_deed.read(store)
    is_holder = is_strict and known is not None and known.is_held_by(store)
    get_other = source.get
    if known is not None and known.carries_blobs:
        get_other = source.get_saved if is_strict else source.get_saved_or_kept
    for number, reference in references.held():
        get = source.get_kept if is_holder and not references.is_borrowed(reference) else get_other
        try:
            data = get(reference)
        except Refused:
            raise
        except Exception as error:
            on_problem(f"{_holder_of_blob(tables, number)}: {printable(str(error))}")
        else:
            yield reference, data


def _holder_of_blob(tables: Tables[View], number: int) -> str:
    if (record := tables.record(number)) is not None:
        return f"instance {record.id!r}"
    if (schedule := tables.schedule(number)) is not None:
        return f"schedule {schedule.id!r}"
    address = ActorRecords(tables).address_of(number)
    return "a signal or child that waits" if address is None else actor_label(address)


def _save(found: Iterator[tuple[str, bytes]], store: Path) -> set[str]:
    saved, references = blobs.Saved(store), set()
    for reference, data in found:
        saved.put(reference, data)
        references.add(reference)
    return references


def _hand_down_blobs(source: Path, target: Path) -> None:
    """The next opening is to treat the store as a copy, and to clear up after the old one."""
    if (known := blob_deed.read(target) or blob_deed.read(source)) is not None:
        inherited = replacing.inheritance(target)
        blob_deed.write(
            target, replace(known, holder=None, inherited=inherited, carries_blobs=False)
        )


def _settle_keys(source: Path, target: Path, with_keys: bool) -> list[str]:
    """Returns the names of the backup's keys that are not let in."""
    old, present = source / folder.KEYRING, target / folder.KEYRING
    if (holders := _holders(old)) is None:
        return []
    if with_keys or _holders(present) is None:
        # The engine's own key is kept in any case, since every key file names it.
        draft = present.with_suffix(".restored")
        draft.unlink(missing_ok=True)
        blobs.write(draft, old.read_bytes())
        for name in () if with_keys else holders.values():
            Keyring(draft).revoke(name)
        draft.replace(present)
        folder.sync(target)
    let_in = _holders(present) or {}
    return sorted(name for public, name in holders.items() if public not in let_in)


def _holders(file: Path) -> dict[str, str] | None:
    """Names by public key, or None if the keyring is missing or damaged."""
    with contextlib.suppress(BrokerError):
        if file.exists():
            return {public: holder.name for public, holder in Keyring(file).holders().items()}
    return None
