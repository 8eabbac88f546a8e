"""The outcomes that an entity keeps: under a user's key, or for a client that is about to ask."""

from __future__ import annotations

import msgspec

from durable_actors.temporal import mail
from durable_actors.temporal.mail import MethodOutcome

#: Keys are kept until they take this much. Then the oldest go, once they have reached this age.
KEY_BYTES, KEY_AGE = 8 * 1024 * 1024, 24 * 3600.0
#: A client has this long to fetch an outcome that has no key, and a batch to come a second time.
LINGER = 300.0
_ANSWER_BYTES = 4 * 1024 * 1024


class Kept(msgspec.Struct, array_like=True):
    wall: float
    #: None until its message has ended.
    outcome: MethodOutcome | None = None


class Outcomes:
    """Both dicts have the oldest first."""

    def __init__(self, keys: dict[str, Kept], answers: dict[str, Kept]) -> None:
        self._keys, self._answers = keys, answers
        self._key_bytes = sum(map(mail.size_of, keys.items()))

    def has_room(self, now: float) -> bool:
        """Whether it can take a new key. It lets old ones go for that."""
        gone = []
        for key, kept in self._keys.items():
            if self._key_bytes < KEY_BYTES or now < kept.wall + KEY_AGE:
                break
            if kept.outcome is not None:
                gone.append(key)
                self._key_bytes -= mail.size_of((key, kept))
        for key in gone:
            del self._keys[key]
        return self._key_bytes < KEY_BYTES

    def put_key(self, key: str, kept: Kept) -> None:
        self.free_key(key)
        self._answers.pop(token_of(key), None)
        self._keys[key] = kept
        self._key_bytes += mail.size_of((key, kept))

    def free_key(self, key: str) -> None:
        if (kept := self._keys.pop(key, None)) is not None:
            self._key_bytes -= mail.size_of((key, kept))

    def put_answer(self, token: str, kept: Kept) -> None:
        self._answers.pop(token, None)
        self._answers[token] = kept

    def find(self, key: str, is_users: bool) -> Kept | None:
        if is_users:
            return self._keys.get(key) or self._answers.get(token_of(key))
        return self._answers.get(key)

    def prune(self, now: float) -> None:
        room = _ANSWER_BYTES
        for token, kept in reversed(list(self._answers.items())):
            room -= mail.size_of((token, kept))
            if room < 0 or now > kept.wall + LINGER:
                del self._answers[token]


def token_of(key: str) -> str:
    """Where the refusal of an ask is found, since that leaves its key free. No id has a tab."""
    return f"\t{key}"
