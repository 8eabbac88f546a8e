"""Archive Python's standard library, kill the engine part-way, resume, and check the result."""

import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "durable_actors"]
EXCLUDE = ["site-packages", "__pycache__"]
ID = "stdlib"

#: Tells one write of a file from another: each makes a new inode, at a new time.
Stamp = tuple[int, int]


def main() -> None:
    source = Path(sysconfig.get_path("stdlib"))
    names = regular_files(source)
    with tempfile.TemporaryDirectory(prefix="durable-actors-demo-") as scratch:
        destination, store = Path(scratch, "archive"), Path(scratch, "state")
        options = ["--store", str(store), "--json"]
        app = str(Path(__file__).with_name("archive.py"))
        arguments = [str(source), str(destination), f"exclude={json.dumps(EXCLUDE)}"]
        run = [*COMMAND, "run", app, "archive", *arguments, "--id", ID, *options]

        say(f"Archiving the {len(names):,} files of {source}")
        kill_part_way(run, destination, after=len(names) // 3)
        before = stamps(destination)
        recorded = recorded_files([*COMMAND, "history", ID, *options])
        say(f"Killed the engine with SIGKILL, with {len(recorded):,} files recorded as done.")

        say("Running the same command again.")
        subprocess.run(run, check=True, stdout=subprocess.DEVNULL)
        say(f"Verified {verify(source, destination, names):,} checksums against the originals.")

        after = stamps(destination)
        untouched = {name for name, stamp in before.items() if after[name] == stamp}
        if repeated := recorded - untouched:
            sys.exit(f"{len(repeated)} files were done again although they were recorded.")
        say(f"{len(untouched):,} files were not done again (same inode and modification time).")
        say(f"{len(before) - len(untouched)} written but not yet recorded at the kill were redone.")


def say(text: str) -> None:
    print(text, flush=True)


def regular_files(source: Path) -> set[str]:
    names = set()
    for folder, folders, files in os.walk(source):
        folders[:] = [name for name in folders if name not in EXCLUDE]
        for path in (Path(folder, name) for name in files):
            if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK):
                names.add(str(path.relative_to(source)))
    return names


def kill_part_way(run: list[str], destination: Path, after: int) -> None:
    with subprocess.Popen(run, stdout=subprocess.DEVNULL) as engine:
        try:
            while engine.poll() is None and count(destination / "files") < after:
                time.sleep(0.02)
        finally:
            engine.kill()
    if engine.returncode != -signal.SIGKILL:
        sys.exit(f"The engine ended by itself, with code {engine.returncode}.")


def count(folder: Path) -> int:
    return sum(len(files) for _, _, files in os.walk(folder))


def stamps(destination: Path) -> dict[str, Stamp]:
    root, found = destination / "files", {}
    for path in filter(Path.is_file, root.rglob("*.gz")):
        name, status = str(path.relative_to(root)).removesuffix(".gz"), path.stat()
        found[name] = (status.st_ino, status.st_mtime_ns)
    return found


def recorded_files(history: list[str]) -> set[str]:
    events = json.loads(subprocess.run(history, check=True, stdout=subprocess.PIPE).stdout)
    done = ("activity_completed", "compress")
    results = [event["value"] for event in events if (event["kind"], event["name"]) == done]
    return {result["name"] for result in results if "sha256" in result}


def verify(source: Path, destination: Path, names: set[str]) -> int:
    """Trusts nothing that the workflow said: the original, the copy and the manifest agree."""
    files = json.loads((destination / "manifest.json").read_bytes())["files"]
    if sorted(file["name"] for file in files) != sorted(names):
        sys.exit("The manifest does not list each file once.")
    for file in files:
        original = (source / file["name"]).read_bytes()
        copy = gzip.decompress((destination / "files" / f"{file['name']}.gz").read_bytes())
        if copy != original or hashlib.sha256(original).hexdigest() != file["sha256"]:
            sys.exit(f"{file['name']} does not match its checksum.")
    return len(files)


if __name__ == "__main__":
    main()
