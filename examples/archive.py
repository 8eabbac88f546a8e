"""Compress every file of a folder, then write and verify a manifest of checksums.

    durable-actors run examples/archive.py archive SOURCE DESTINATION

Kill it whenever you like and run it again: it carries on with the files that are left.
SOURCE/a/b becomes DESTINATION/files/a/b.gz. DESTINATION/manifest.json holds the SHA-256 of each
original, and the reason for everything that was skipped.

An activity runs at least once, so each output appears whole or not at all, and is on the disk
before its activity returns. The manifest travels as one value, which is enough for about 100,000
files; beyond that, give each subfolder to a child workflow.
"""

import contextlib
import gzip
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

from durable_actors import Context, NonRetryable, Retry, activity, workflow

FILES = "files"
MANIFEST = "manifest.json"
DRAFTS = ".archive-drafts"
CHUNK = 1 << 20
MAX_NAME_BYTES = 255
RETRY = Retry(attempts=3)


@dataclass
class Archived:
    name: str
    size: int
    sha256: str


@dataclass
class Skipped:
    name: str
    reason: str


@dataclass
class Plan:
    source: Path
    destination: Path
    names: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@dataclass
class Summary:
    files: int
    size: int
    skipped: list[Skipped]
    manifest: Path


@workflow
async def archive(
    ctx: Context, source: Path, destination: Path, exclude: tuple[str, ...] = (), limit: int = 8
) -> Summary:
    """`exclude` names files and folders to leave out, and `limit` bounds the fan-out."""
    plan = await scan(source, destination, exclude)
    outcomes = await ctx.gather(
        *(compress(plan.source, plan.destination, name) for name in plan.names), limit=limit
    )
    files = [outcome for outcome in outcomes if isinstance(outcome, Archived)]
    skipped = plan.skipped + [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
    manifest = await write_manifest(plan.destination, files, skipped)
    verified = await verify(plan.destination)
    return Summary(verified, sum(file.size for file in files), skipped, manifest)


@activity(retry=RETRY)
def scan(source: Path, destination: Path, exclude: tuple[str, ...]) -> Plan:
    """List the files, and make a folder in the destination for each one in the source."""
    # Absolute paths are recorded, so that a resume from another folder means the same files.
    plan = Plan(source.resolve(), destination.resolve())
    if not plan.source.is_dir():
        raise NonRetryable(f"{source} is not a folder")
    if plan.source.is_relative_to(plan.destination):
        raise NonRetryable(f"the destination {destination} is or holds the source; choose another")
    make_folder(plan.destination / DRAFTS)
    pending = [Path()]
    while pending:
        folder = pending.pop()
        make_folder(plan.destination / FILES / folder)
        try:
            names = sorted(set(os.listdir(plan.source / folder)) - set(exclude))
        except OSError as error:
            plan.skipped.append(Skipped(str(folder), reason_of(error)))
            continue
        for name in (folder / name for name in names):
            path = plan.source / name
            if reason := obstacle(path, plan.destination):
                plan.skipped.append(Skipped(str(name), reason))
            elif os.path.isdir(path):
                pending.append(name)
            else:
                plan.names.append(str(name))
    return plan


def obstacle(path: Path, destination: Path) -> str | None:
    try:
        mode = path.lstat().st_mode
    except OSError as error:
        return reason_of(error)
    if path == destination:
        return "the destination"
    if stat.S_ISDIR(mode):
        # Closing one of LMDB's files would drop the locks that this process holds on it.
        is_store = all(os.path.exists(path / name) for name in ("engine.lock", "data.mdb"))
        return "an engine's store" if is_store else None
    if not stat.S_ISREG(mode):
        return "a symbolic link" if stat.S_ISLNK(mode) else "not a regular file"
    if len(os.fsencode(f"{path.name}.gz")) > MAX_NAME_BYTES:
        return "no room in its name for .gz"
    if os.path.isdir(f"{path}.gz"):
        return "a folder has the name of its output"
    return None


class Unreadable(Exception):
    """A fault of one source file, which is skipped. A fault of the destination is retried."""


@activity(retry=RETRY)
def compress(source: Path, destination: Path, name: str) -> Archived | Skipped:
    digest, size = hashlib.sha256(), 0
    try:
        with (
            replacing(output_of(destination, name), destination) as draft,
            # With no name or time in the header, a repeat writes the same bytes.
            gzip.GzipFile("", "wb", 6, draft, mtime=0) as packed,
        ):
            for chunk in chunks(source / name):
                digest.update(chunk)
                packed.write(chunk)
                size += len(chunk)
    except Unreadable as error:
        return Skipped(name, str(error))
    return Archived(name, size, digest.hexdigest())


def chunks(path: Path) -> Iterator[bytes]:
    try:
        # It may have become a link or a FIFO since the scan, and opening a FIFO would block.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Unreadable("not a regular file")
            while chunk := file.read(CHUNK):
                yield chunk
    except OSError as error:
        raise Unreadable(reason_of(error)) from error


@activity(retry=RETRY)
def write_manifest(destination: Path, files: list[Archived], skipped: list[Skipped]) -> Path:
    manifest = {"files": list(map(asdict, files)), "skipped": list(map(asdict, skipped))}
    with replacing(destination / MANIFEST, destination) as draft:
        # JSON's escapes keep a name that is not UTF-8 exactly.
        draft.write(json.dumps(manifest, indent=1).encode())
    shutil.rmtree(destination / DRAFTS)  # whatever killed attempts left behind
    return destination / MANIFEST


@activity(retry=RETRY)
def verify(destination: Path) -> int:
    """Read everything back from the destination, and return how many files there are."""
    files = json.loads((destination / MANIFEST).read_bytes())["files"]
    for file in files:
        output = output_of(destination, file["name"])
        with gzip.open(output) as unpacked:
            if hashlib.file_digest(unpacked, "sha256").hexdigest() != file["sha256"]:
                raise NonRetryable(f"{output} does not match its checksum")
    return len(files)


def output_of(destination: Path, name: str) -> Path:
    return destination / FILES / f"{name}.gz"


@contextlib.contextmanager
def replacing(path: Path, destination: Path) -> Iterator[BinaryIO]:
    """Write a draft, and give it its name only once it is whole and synced."""
    make_folder(destination / DRAFTS)
    descriptor, draft = tempfile.mkstemp(dir=destination / DRAFTS)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    sync_folder(path.parent)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def reason_of(error: OSError) -> str:
    return error.strerror or str(error)
