"""What clients ask of actors, and what the engine answers.

An `ask` is answered by the commit that takes it. If its turn has not come by then, that answer says
so, and the client goes on to `AwaitAnswer`. So a request that is sent again is never taken twice.
"""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal, TypeVar

import msgspec

from durable_actors.model.actors.changes import MethodCall
from durable_actors.model.actors.info import ActorInfo, MessageInfo
from durable_actors.model.actors.screens import ActorScreen, GlanceScreen
from durable_actors.model.events import Headers
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import MAX_SECONDS, Urgency
from durable_actors.model.payloads.fields import EngineBytes, UserText
from durable_actors.model.requests import (
    MAX_REASON,
    Count,
    Ref,
    Request,
    StreamPage,
    Traits,
    Waiting,
    read_traits,
)

A_co = TypeVar("A_co", covariant=True)

#: For the waits that are kept under no actor's number.
NOBODY = Ref(0, 0.0)

#: How many messages or rows a page may have.
PageSize = Annotated[int, msgspec.Meta(ge=1, le=200)]


class MethodResult(msgspec.Struct, array_like=True, gc=False):
    """How a message ended, or else where to wait for that."""

    #: For an `atomic`, the list of its calls' packed results.
    value: bytes = b""
    failure: Failure | None = None
    wait: Ref | None = None
    #: The key that the engine has given a message that had none.
    key: str | None = None


class ActorPage(msgspec.Struct, array_like=True):
    infos: list[ActorInfo]
    #: The id at which the next page starts, or None after the last.
    next: str | None


class MessagePage(msgspec.Struct, array_like=True):
    messages: list[MessageInfo]
    next: EngineBytes | None


class RowPage(msgspec.Struct, array_like=True):
    keys: list[EngineBytes]
    values: list[bytes]
    next: EngineBytes | None


class Messaging(Request[A_co]):
    calls: Annotated[list[MethodCall], msgspec.Meta(min_length=1)]
    key: str | None = None
    headers: Headers = None
    #: The module and digest of each method that the client called, by its name, if that is known.
    homes: dict[str, str] | None = None


class AskActor(Messaging[MethodResult]):
    public_name = "ask"
    traits = Traits(("caller",))
    #: Without this, there is exactly one call.
    is_atomic: bool = False


class TellActors(Messaging[None]):
    """All of `calls` or none. With a key, there is exactly one."""

    traits = Traits(("caller",), is_offline=True)
    delay: Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)] = 0.0


class AwaitAnswer(Waiting[MethodResult]):
    """Answered once the message has ended, or its actor is blocked."""

    public_name = "result"
    traits = read_traits("caller")
    #: Each actor that it waits for.
    actors: Annotated[list[tuple[str, str]], msgspec.Meta(min_length=1)]
    key: str
    #: The key is the user's, not one that the engine made up.
    is_kept: bool
    is_atomic: bool


class ReadActor(Waiting[MethodResult]):
    """Asks a read-only method. It waits only if that method has just been stuck."""

    public_name = "ask"
    traits = read_traits("caller", is_offline=False)
    call: MethodCall
    headers: Headers = None
    homes: dict[str, str] | None = None


class ReadActorStream(Waiting[StreamPage]):
    """Answered once there is a value at `start`."""

    public_name = "stream"
    traits = read_traits("caller")
    actor: str
    id: str
    name: str
    start: Count
    published: float | None = None


class ListActors(Request[ActorPage]):
    public_name = "actors"
    traits = read_traits(fetches=False)
    actor: str
    prefix: Annotated[str, msgspec.Meta(max_length=255)] = ""
    start: str | None = None


class BrowseActors(Request[GlanceScreen]):
    traits = read_traits(fetches=False)
    actor: str
    prefix: Annotated[str, msgspec.Meta(max_length=255)] = ""
    start: str | None = None
    only: Literal["", "blocked", "failed"] = ""


class AboutActor(Request[A_co]):
    actor: str
    id: str


class DescribeActor(AboutActor[ActorInfo]):
    public_name = "info"
    traits = read_traits(fetches=False)


class BrowseActor(AboutActor[ActorScreen]):
    public_name = "info"
    traits = read_traits(fetches=False)


class ListMessages(AboutActor[MessagePage]):
    public_name = "messages"
    traits = read_traits(fetches=False)
    kind: Literal["inbox", "delayed", "failed"]
    start: Annotated[EngineBytes, msgspec.Meta(max_length=32)] | None = None
    limit: PageSize = 200


class ListRows(AboutActor[RowPage]):
    public_name = "rows"
    traits = read_traits()
    table: str
    start: Annotated[EngineBytes, msgspec.Meta(max_length=401)] | None = None
    limit: PageSize = 200


class FailedPage(msgspec.Struct, array_like=True):
    """What one page of a request about failed messages has done."""

    count: int
    next: int | None
    #: The highest number of a message that had failed when the first page was asked for.
    last: int
    #: Why the first of those that were passed over was.
    refusal: UserText = ""


class AboutFailed(AboutActor[FailedPage]):
    """The failed messages with numbers from `first` to `last`."""

    first: Count = 0
    last: Count | None = None
    #: The caller has named this one message.
    is_by_number: bool = False
    #: The number of the actor that the caller has seen. One that was made anew since is not found.
    seen: Count | None = None
    #: When that one message failed. After a restore, another may have its number.
    failed_at: datetime | None = None


class RedriveMessages(AboutFailed):
    public_name = "redrive"
    traits = Traits(is_offline=True)


class DiscardMessages(AboutFailed):
    public_name = "discard"
    traits = Traits(is_offline=True, urgency=Urgency.PURGING)


class TerminateMethod(AboutActor[None]):
    public_name = "terminate"
    traits = Traits(is_offline=True, urgency=Urgency.STOPPING)
    reason: Annotated[UserText, msgspec.Meta(max_length=MAX_REASON)] = ""


class ResumeActor(AboutActor[None]):
    public_name = "resume"
    traits = Traits(is_offline=True)
    #: As for failed messages.
    seen: Count | None = None


class Deleted(msgspec.Struct):
    #: The failed messages up to this number are still to be discarded. Later ones are to stay.
    last_failed: int = 0
    #: The host leaves closed methods to its retention.
    cannot_purge: bool = False


class DeleteActor(AboutActor[Deleted]):
    public_name = "delete"
    traits = Traits(is_offline=True, urgency=Urgency.PURGING)
    #: As for failed messages.
    seen: Count | None = None
