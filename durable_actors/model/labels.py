"""Tags, by which instances are found; memos, which are only shown; and names that are ours."""

from __future__ import annotations

from collections.abc import Mapping

from durable_actors.model.errors import BadValue
from durable_actors.model.limits import check_name
from durable_actors.model.values import ANY

Tag = str | int | float | bool

#: An instance that has closed with undos that did not succeed has this tag, set to "failed".
UNDO_TAG = "durable.undo"
#: The name of the `caller` key that started the instance.
CALLER_TAG = "durable.caller"
#: The class and id of the actor whose async method an instance runs, as "Account/ann".
ACTOR_TAG = "durable.actor"

#: The workflow of the child that stands for a remote call; see `remotes.py`.
RELAY = "remote.call"
#: A redrive gives the relay this signal, and then a failure of its last call.
RELAY_REDRIVEN = "redriven"

MAX_TAGS = 64
#: For a memo as a whole, and for progress. Every listing carries both.
MAX_LABEL_BYTES = 64 * 1024


def check_tags(tags: Mapping[str, object]) -> dict[str, Tag | None]:
    """None stands for no such tag."""
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise BadValue(f"tags must be a dict of at most {MAX_TAGS} names and values")
    return {check_name(name, "a tag's name"): _tag(name, value) for name, value in tags.items()}


def _tag(name: str, value: object) -> Tag | None:
    if isinstance(value, str):
        return check_name(value, f"the value of tag {name!r}")
    if value is None or (type(value) in (int, float, bool) and abs(value) < 2**63):  # type: ignore[arg-type]
        return value  # type: ignore[return-value]
    raise BadValue(f"the value of tag {name!r} must be a str, a bool or a number that fits 64 bits")


def tag_text(value: Tag | None) -> str:
    """Tags are compared in this spelling, so that a command line can name any of them."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def pack_memo(memo: Mapping[str, object]) -> dict[str, bytes]:
    if not isinstance(memo, Mapping):
        raise BadValue("a memo must be a dict of names and values")
    packed = {
        check_name(name, "a name in the memo"): ANY.pack(value, f"the memo's {name!r}")
        for name, value in memo.items()
    }
    check_label(memo_size(packed), "the memo")
    return packed


def memo_size(memo: Mapping[str, bytes]) -> int:
    return sum(len(name) + len(value) for name, value in memo.items())


def check_label(size: int, what: str) -> None:
    if size > MAX_LABEL_BYTES:
        raise BadValue(f"{what} takes {size:,} bytes, over the limit of {MAX_LABEL_BYTES:,}")
