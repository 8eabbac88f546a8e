"""Keys for TCP: the broker's keyring, and the file that a peer is given."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import zmq

from durable_broker.errors import KeyProblem, KeyringUnavailable

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_Z85_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class Key(NamedTuple):
    """All that a peer needs to prove who it is, and to know the broker."""

    name: str
    role: str
    public: str
    secret: str
    server: str

    def __repr__(self) -> str:
        return f"<Key {self.name!r} ({self.role})>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Key:
        try:
            key = cls(**json.loads(Path(path).expanduser().read_bytes()))
            if all(_Z85_KEY.fullmatch(part) for part in key[2:]) and _NAME.fullmatch(key.name):
                return key
        except OSError as error:
            raise KeyProblem(f"the key file {path} cannot be read: {error.strerror}") from None
        except (ValueError, TypeError):
            pass
        raise KeyProblem(f"{path} is not a key file, or is damaged")


class Holder(NamedTuple):
    """Whose a public key is."""

    name: str
    role: str
    public: str
    #: Names that narrow the role. What they mean is up to the service.
    scope: tuple[str, ...] = ()


class Keyring:
    """One file with the broker's own key pair and the public keys that it lets in.

    Any process may change it. It is replaced whole, so a reader never sees half of a change.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._stamp: tuple[int, ...] | None = None
        self._holders: dict[str, Holder] = {}

    def server_secret(self) -> str:
        """The broker's secret key. It is made on first use."""
        with self._changing() as ring:
            secret: str = ring["secret"]
            return secret

    def add(
        self, name: str, role: str, out: str | os.PathLike[str], scope: Iterable[str] = ()
    ) -> Key:
        """Let a new key in, and write its file, which must not exist."""
        if not _NAME.fullmatch(name):
            raise KeyProblem(f"{name!r} cannot name a key; use up to 64 letters, digits and ._@-")
        public, secret = (half.decode() for half in zmq.curve_keypair())
        with self._changing() as ring:
            if any(name.lower() == known.lower() for known in ring["keys"]):
                raise KeyProblem(f"there is a key {name!r} already; revoke it or pick another name")
            key = Key(name, role, public, secret, ring["public"])
            try:
                _write(Path(out).expanduser(), key._asdict(), os.O_EXCL)
            except OSError as error:
                raise KeyProblem(f"{out} cannot be written: {error.strerror}") from None
            ring["keys"][name] = {"role": role, "public": public, "scope": sorted(set(scope))}
        return key

    def revoke(self, name: str) -> None:
        with self._changing() as ring:
            known = next((known for known in ring["keys"] if known.lower() == name.lower()), None)
            if known is None:
                raise KeyProblem(f"there is no key {name!r}")
            del ring["keys"][known]

    def holders(self) -> dict[str, Holder]:
        """By public key. The same object is returned for as long as the file is unchanged."""
        try:
            status = self.path.stat()
        except OSError:
            self._stamp, self._holders = None, {}
            return self._holders
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != self._stamp:
            self._holders = {
                key["public"]: Holder(name, key["role"], key["public"], tuple(key.get("scope", ())))
                for name, key in self._read()["keys"].items()
            }
            self._stamp = stamp  # only now, as a failure to read may pass
        return self._holders

    def _read(self) -> dict[str, Any]:
        try:
            ring: dict[str, Any] = json.loads(self.path.read_bytes())
            halves = [ring["public"], ring["secret"], *(k["public"] for k in ring["keys"].values())]
            roles = [key["role"] for key in ring["keys"].values()]
            scopes = [key.get("scope", []) for key in ring["keys"].values()]
            if (
                all(map(_Z85_KEY.fullmatch, halves))
                and all(map(_NAME.fullmatch, roles))
                and all(isinstance(scope, list) for scope in scopes)
            ):
                return ring
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise KeyringUnavailable(
                    f"the keyring {self.path} cannot be read just now: {error.strerror}"
                ) from None
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise KeyProblem(f"the keyring {self.path} cannot be read, or is damaged")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, Any]]:
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            before = self._read() if self.path.exists() else None
            if before is None:
                public, secret = (half.decode() for half in zmq.curve_keypair())
                ring = {"public": public, "secret": secret, "keys": {}}
            else:
                ring = {**before, "keys": dict(before["keys"])}
            yield ring
            if ring != before:
                draft = self.path.with_suffix(".new")
                _write(draft, ring, os.O_TRUNC)
                if os.geteuid() == 0:  # or the broker's own user could not read it
                    owner = os.stat(folder)
                    os.chown(draft, owner.st_uid, owner.st_gid)
                draft.replace(self.path)
                os.fsync(folder)
        finally:
            os.close(folder)


def _write(path: Path, content: dict[str, Any], flag: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | flag, 0o600), "w") as file:
        json.dump(content, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
