"""Typed names for what reaches an instance from outside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from durable_actors.model.limits import check_name
from durable_actors.model.values import UNTYPED, Parameters, shape_of

T = TypeVar("T")


class _Name:
    kind: ClassVar[str]

    def __init__(self, name: str, type: object = Any) -> None:
        self.name = check_name(name, f"the {self.kind}'s name")
        self.type = type
        self.shape = shape_of(type)

    @classmethod
    def of(cls, name: Self | str) -> Self:
        return name if isinstance(name, cls) else cls(name)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"{self.kind} {self.name!r}"


class Signal(_Name, Generic[T]):
    """The name and value type of a message from outside.

    >>> approved = Signal("approved", str)
    """

    kind = "signal"

    @overload
    def __init__(self, name: str, type: type[T]) -> None: ...
    @overload
    def __init__(self: Signal[Any], name: str, type: object = ...) -> None: ...
    def __init__(self, name: str, type: object = Any) -> None:
        super().__init__(name, type)


class QueryOrUpdate(_Name, Generic[T]):
    """The name of a query or update, the type of its result, and those of its arguments."""

    @overload
    def __init__(self, name: str, type: type[T], *, args: Sequence[object] = ...) -> None: ...
    @overload
    def __init__(
        self: QueryOrUpdate[Any], name: str, type: object = ..., *, args: Sequence[object] = ...
    ) -> None: ...
    def __init__(self, name: str, type: object = Any, *, args: Sequence[object] = ()) -> None:
        super().__init__(name, type)
        #: None if it leaves the types of its arguments to the handler.
        self.parameters = Parameters.of_types(args, str(self)) if args else None

    def pack(self, arguments: tuple[object, ...]) -> bytes:
        return (self.parameters or UNTYPED).pack(arguments, {})


class Query(QueryOrUpdate[T]):
    """A question that an instance answers without changing.

    >>> flashed = Query("flashed", list[str])
    """

    kind = "query"


class Update(QueryOrUpdate[T]):
    """A request that changes an instance and has a result.

    >>> add_item = Update("add_item", Decimal, args=[Item])
    """

    kind = "update"
