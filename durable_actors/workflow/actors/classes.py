"""`Actor`, what is known of each of its subclasses, and the references that `at` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from itertools import product
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from durable_actors.model.actors.changes import MAX_CLASS_BYTES, Address, actor_label
from durable_actors.model.errors import BadValue, StoreDamaged
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Duration, check_count, check_name, optional_seconds
from durable_actors.model.values import ANY
from durable_actors.model.values.scope import own_annotations
from durable_actors.workflow.actors import fields
from durable_actors.workflow.actors.fields import NO_DEFAULT, Declared, StateField
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.actors.migration import Migration
from durable_actors.workflow.actors.tables import Rows, TableType, exactly

_RESERVED = ("id", "at", "named", "migrate", "_address", "_draft", "_type")


def check_class_name(name: object) -> str:
    checked = check_name(name, "the name of an actor's class")
    if len(checked.encode()) > MAX_CLASS_BYTES:
        raise BadValue(f"the name of an actor's class has at most {MAX_CLASS_BYTES} bytes")
    return checked


class ActorType:
    """One class of actors."""

    def __init__(self, cls: Any, name: str | None, version: int, idle_ttl: Duration | None) -> None:
        self.cls, self.name = cls, check_class_name(cls.__name__ if name is None else name)
        self.version = check_count(version, f"the version of {self}", 1)
        self.idle_ttl = optional_seconds(idle_ttl, f"the idle_ttl of {self}")
        #: Its `idle_ttl` was given, and not inherited.
        self.has_own_ttl = False
        self.declared: dict[str, Declared] = {}
        for base in reversed(cls.__mro__[1:]):
            if base is not Actor:
                known = vars(base).get("_type")
                self.declared |= known.own if known else dict(fields.declared_in(base))
        self.own = dict(fields.declared_in(cls))
        for each in self.declared.keys() & vars(cls).keys() - self.own.keys():  # another default
            self.own[each] = self.declared[each]._replace(default=vars(cls)[each])
        self.declared |= self.own
        members = {key: value for base in cls.__mro__[::-1] for key, value in vars(base).items()}
        self.methods: dict[str, Method[..., Any]] = {
            key: value.of(cls, self.name, key, name is not None)
            for key, value in members.items()
            if isinstance(value, Method)
        }
        self._check()

    def __repr__(self) -> str:
        return f"actor class {self.name!r}"

    def _check(self) -> None:
        for name in (*self.declared, *self.methods):
            if name in _RESERVED:
                raise TypeError(f"{self} cannot declare {name!r}, which every actor has; rename it")
        for name, declared in self.declared.items():
            label, has_default = f"{self.name}.{name}", declared.default is not NO_DEFAULT
            if name in self.methods:
                raise TypeError(f"{label} is both a field and a method; rename one")
            if fields.is_table(declared) and has_default:
                raise TypeError(f"{label} is a Table, which begins empty and takes no default")
            if not fields.is_table(declared) and not has_default:
                raise TypeError(f"{label} needs a default, since no call makes an actor")
        for name, value in vars(self.cls).items():
            is_mutable = isinstance(value, MutableSequence | MutableMapping | MutableSet)
            is_known = name in self.declared or name in own_annotations(self.cls)
            if is_mutable and not (is_known or name.isupper() or name.startswith("__")):
                raise TypeError(
                    f"{self.name}.{name} has no annotation, so all actors would share it and none "
                    "would store it; annotate it with its type, or else with ClassVar"
                )
        if self.cls.__init__ is not Actor.__init__ and "__init__" in vars(self.cls):
            raise TypeError(f"{self} has an __init__, which would never run; give defaults instead")

    @functools.cached_property
    def fields(self) -> dict[str, StateField]:
        return {
            name: fields.field_of(f"{self.name}.{name}", declared)
            for name, declared in self.declared.items()
            if declared.default is not NO_DEFAULT
        }

    @functools.cached_property
    def tables(self) -> dict[str, TableType]:
        return {
            name: fields.table_of(name, f"{self.name}.{name}", declared)
            for name, declared in self.declared.items()
            if declared.default is NO_DEFAULT
        }

    @functools.cached_property
    def defaults(self) -> dict[str, bytes]:
        """The state of a new actor. Nobody changes this dict."""
        return {name: field.default for name, field in self.fields.items()}

    def fit(
        self,
        state: dict[str, bytes],
        version: int,
        lengths: Mapping[str, int],
        retired: tuple[str, ...],
    ) -> dict[str, bytes]:
        """Stored state as this class is to have it. Raises `BadValue` rather than guess.

        It is the same dict if nothing has to change. This runs the user's code. `retired` are the
        tables that the actor's last migration has left behind.
        """
        if version > self.version:
            raise BadValue(
                f"its state was stored by version {version} of {self}, and this is version "
                f"{self.version}; deploy the later code again"
            )
        if version < self.version:
            return self.migrated(state, version)
        advice = "Put it back, or raise the class's version= and write migrate"
        for name, data in state.items():
            if (field := self.fields.get(name)) is None:
                raise BadValue(f"the stored field {name!r} is not one of {self}. {advice}")
            try:
                exactly(field.shape, data, field.label)
            except BadValue as error:
                raise BadValue(f"its state does not fit {self}: {error} {advice}") from None
        for name in self.lacks(lengths.keys() - retired):
            raise BadValue(f"the stored table {name!r} has rows and is not one of {self}. {advice}")
        return state if len(state) == len(self.fields) else self.defaults | state

    def check_keys(self, lengths: Mapping[str, int], rows: Rows) -> None:
        """A key of another type would only seem absent. Each type sorts apart from the others."""
        for name, is_last in product(lengths.keys() & self.tables.keys(), (False, True)):
            with suppress(StoreDamaged):  # whoever needs that row will say so
                for code, _ in rows.page(name, None, is_last, 1)[:1]:
                    self.tables[name].check_key(code)

    def lacks(self, tables: Iterable[str]) -> tuple[str, ...]:
        """Those of the tables that it does not declare."""
        return tuple(sorted(name for name in tables if name not in self.tables))

    def migrated(self, state: dict[str, bytes], version: int) -> dict[str, bytes]:
        subject = f"{self.name}.migrate, from version {version},"
        migration = Migration(state)
        try:
            given = self.cls.migrate(migration.plain, version)
        except (Exception, SystemExit) as error:
            raise BadValue(f"{subject} raised {Failure.of(error)}") from None
        if not isinstance(given, dict):
            raise BadValue(f"{subject} must return the state as a dict, not {type(given).__name__}")
        fitted = dict(self.defaults)
        for name, value in given.items():
            if name in self.tables:
                advice = "give the table another name, and move the data in a method"
                raise BadValue(f"{subject} gave {name!r}, and cannot write rows; {advice}")
            if name not in self.fields:
                advice = "write a migrate that gives it its new name, or drops it"
                raise BadValue(f"{subject} gave {name!r}, which is no field; {advice}")
            try:
                fitted[name] = migration.packed(name, self.fields[name], value)
            except BadValue as error:
                raise BadValue(f"what {subject} gave does not fit: {error}") from None
        return fitted

    def shown(self, state: Mapping[str, bytes]) -> dict[str, Any]:
        """For a reader. What does not fit is plain data."""
        found = {}
        for name, data in state.items():
            try:
                found[name] = exactly(self.fields[name].shape, data, name)
            except (BadValue, KeyError):
                found[name] = ANY.unpack(data)
        return found


class _Attribute:
    """Stands for a field in its class, and unpacks it when a method first reads it."""

    def __init__(self, name: str, default: object) -> None:
        self._name, self._default = name, default

    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        if actor is None:
            return self if self._default is NO_DEFAULT else self._default
        value = vars(actor)[self._name] = actor._draft.load(self._name)
        return value


class Actor:
    """An object with stored state, which is called by its id and takes one message at a time.

    Its annotated fields are its state, and each but a `Table` has a default. `name` is stored in
    place of the class's own. Raise `version` to have `migrate` change stored state. `idle_ttl`
    deletes an actor that has had no message for that long. A subclass inherits those two.

    >>> class Account(Actor):
    ...     balance: int = 0
    ...
    ...     @method
    ...     def deposit(self, ctx: Context, cents: int) -> int:
    ...         self.balance += cents
    ...         return self.balance
    """

    _type: ClassVar[ActorType]
    _address: Address

    def __init_subclass__(
        cls,
        name: str | None = None,
        version: int | None = None,
        idle_ttl: Duration | EllipsisType | None = ...,
        **options: Any,
    ) -> None:
        super().__init_subclass__(**options)
        bases = [base._type for base in cls.__mro__[1:] if is_actor_class(base)]  # type: ignore[attr-defined]
        inherited = max((base.version for base in bases), default=1)
        has_own_ttl = idle_ttl is not ...
        if isinstance(idle_ttl, EllipsisType):
            idle_ttl = next((base.idle_ttl for base in bases if base.has_own_ttl), None)
        known = cls._type = ActorType(
            cls, name, inherited if version is None else version, idle_ttl
        )
        known.has_own_ttl = has_own_ttl
        is_ahead = known.version > inherited and "migrate" in vars(cls)
        if version is not None and inherited > 1 and not is_ahead:
            raise TypeError(
                f"{known} has a version of its own, so its state may miss the migration of its "
                f"base to version {inherited}; leave version= out, or give it a higher one and a "
                "migrate that includes that step"
            )
        for key, declared in known.declared.items():
            setattr(cls, key, _Attribute(key, declared.default))
        for key, each in known.methods.items():
            setattr(cls, key, each)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        raise TypeError(f"an actor is not made, but called by its id, as in {name}.at(id)")

    @classmethod
    def at(cls, id: str) -> Self:
        """A reference to the actor with this id, which need not exist. Its methods give calls."""
        reference: Any = Reference(type_of(cls).name, id, cls._type)
        return reference  # type: ignore[no-any-return]

    @staticmethod
    def named(name: str) -> NamedActor:
        """A class whose code cannot be imported here. It has `at`, and takes any method's name."""
        return NamedActor(check_class_name(name))

    @classmethod
    def migrate(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Given the state that an earlier `version` stored, as plain data, return today's."""
        return state

    @property
    def id(self) -> str:
        """The actor's id."""
        return self._address[1]

    def __repr__(self) -> str:
        return f"<{actor_label(self._address)}>"

    if not TYPE_CHECKING:  # or a type checker would let any name be assigned

        def __setattr__(self, name: str, value: object) -> None:
            known = self._type
            if name in known.fields:
                self.__dict__[name] = value
            elif name in known.tables:
                if value is not getattr(self, name):
                    raise AttributeError(f"{known.name}.{name} is a Table; use clear and update")
            elif isinstance(getattr(type(self), name, None), property) and name != "id":
                object.__setattr__(self, name, value)
            else:
                has = ", ".join(known.declared) or "none"
                raise AttributeError(
                    f"{known} has no field {name!r}, so that would not be stored (it has {has}); "
                    "declare it with an annotation and a default"
                )

        def __delattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"{self._type.name}.{name} cannot be deleted; assign its default")


class NamedActor:
    """What `Actor.named` gives."""

    def __init__(self, name: str) -> None:
        self.name = name

    def at(self, id: str) -> Any:
        """A reference to the actor with this id."""
        return Reference(self.name, id, None)


class Reference:
    """Names an actor. It has nothing but the actor's `id`, and a call for each of its methods."""

    __slots__ = ("_address", "_type")
    _address: Address
    _type: ActorType | None

    def __init__(self, name: str, id: str, known: ActorType | None) -> None:
        self._address, self._type = (name, check_name(id, "the actor's id")), known

    @property
    def id(self) -> str:
        return self._address[1]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        if (known := self._type) is None:
            return functools.partial(_named_method(self._address[0], name).call, self._address)
        if (found := known.methods.get(name)) is not None:
            return functools.partial(found.call, self._address)
        if name in known.declared:
            problem = f"{name!r} is state, which only a method can read; ask one that returns it"
        elif hasattr(known.cls, name):
            problem = f"{name!r} is a helper, which only a method can use; mark it with @method"
        else:
            problem = f"it has no method {name!r} (it has {', '.join(known.methods) or 'none'})"
        raise AttributeError(f"this only refers to {actor_label(self._address)}, and {problem}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reference) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return f"{self._address[0]}.at({self.id!r})"


@functools.lru_cache(maxsize=256)
def _named_method(actor: str, name: str) -> Method[..., Any]:
    blank: Method[..., Any] = Method(None, {})
    return blank.of(None, actor, check_name(name, "the method's name"), True)


def is_actor_class(thing: object) -> bool:
    return issubclass(type(thing), type) and thing is not Actor and issubclass(thing, Actor)  # type: ignore[arg-type]


def type_of(cls: Any) -> ActorType:
    if not is_actor_class(cls):
        raise TypeError(f"this needs a subclass of Actor, not {cls!r}")
    if "__dataclass_fields__" in vars(cls):
        raise TypeError(f"{cls.__name__} is an actor, so it must not be a @dataclass as well")
    known: ActorType = cls._type
    return known


def address_of(actor: object, owner: str) -> Address:
    if not isinstance(actor, Reference | Actor):
        given = getattr(actor, "__name__", None) or f"a {type(actor).__name__}"
        raise TypeError(f"{owner} takes an actor, as in Account.at(id), not {given}")
    return actor._address
