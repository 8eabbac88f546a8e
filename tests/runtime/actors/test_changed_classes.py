"""A deploy never gives an actor a guess: its state stays as it was, or the actor is blocked."""

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

import pytest
from pydantic import BaseModel, create_model, field_validator

from durable_actors import Actor, Blocked, Table, method
from tests.runtime.actors.bank import Bank, failed, held, state
from tests.waiting import until

it = Actor.named("Thing").at("it")


def thing(fields, version=1, migrate=None, **methods):
    """Each field is an annotation and its default, if it has one."""
    names = {name: given[1] for name, given in fields.items() if given[1:]}
    names |= {"__annotations__": {name: given[0] for name, given in fields.items()}}
    names |= {"migrate": classmethod(lambda cls, state, version: migrate(state))} if migrate else {}
    names |= {name: method(each) for name, each in methods.items()}
    return type("Thing", (Actor,), names, version=version)


def touch(self, ctx): ...


class Login(BaseModel):
    password: str
    _tries: int = 0

    @field_validator("password")
    @classmethod
    def hashed(cls, text):
        return f"hash({text})"


def sign_up(self, ctx):
    for name in "abcd":
        self.logins[name] = login = Login(password=name)
        login._tries = 7
    self.recent = list(self.logins.values())


LOGINS = {"logins": (dict[str, Login], {}), "recent": (list[Login], [])}


def test_an_object_that_migrate_leaves_alone_stays_as_it_was(open_engine):
    def migrate(old):
        return {"users": old["logins"] | {"root": Login(password="r")}, "last": old["recent"][1:]}

    open_engine(thing(LOGINS, sign_up=sign_up)).ask(it.sign_up())
    new = {"users": LOGINS["logins"], "last": LOGINS["recent"]}
    (engine := open_engine(thing(new, 2, migrate, touch=touch))).ask(it.touch())
    found = state(engine, it)
    seen = [(each.password, each._tries) for each in (*found["users"].values(), *found["last"])]
    old = [(f"hash({name})", 7) for name in "abcd"]
    assert seen == [*old, ("hash(r)", 0), *old[1:]]


@pytest.mark.parametrize(
    ("kind", "migrate"),
    [
        (Login, lambda old: {"logins": {"a": dict(old["logins"]["a"])}}),
        (Login, lambda old: old["logins"]["a"].update(password="x") or {"logins": old["logins"]}),
        (create_model("Login", secret=(str, "")), lambda old: {"logins": old["logins"]}),
    ],
    ids=["alters", "resets", "drops"],
)
def test_plain_data_that_its_class_would_change_blocks(open_engine, kind, migrate):
    open_engine(thing(LOGINS, sign_up=sign_up)).ask(it.sign_up())
    engine = open_engine(thing({"logins": (dict[str, kind], {})}, 2, migrate, touch=touch))
    with pytest.raises(Blocked, match="ave migrate make that object"):
        engine.ask(it.touch())


@pytest.mark.parametrize("dollars", [100, 0])
def test_a_running_method_does_not_mix_two_versions_of_a_field(open_engine, dollars):
    def version(factor):
        async def pay(self, ctx):
            await ctx.receive("go")
            self.balance -= 5 * factor

        def open(self, ctx):
            self.balance, self.is_open = dollars, True

        def migrate(old):
            return old | {"balance": old["balance"] * factor}

        fields = {"balance": (int, 0), "is_open": (bool, False)}
        return thing(fields, 1 + (factor > 1), migrate, pay=pay, open=open, touch=touch)

    open_engine(version(1)).tell_many([it.open(), it.pay()])
    held(engine := open_engine(version(100)), it).send("go")
    until(lambda: "migrate changes Thing.balance" in engine.actor(it).info().reason)
    open_engine(version(1)).ask(it.touch())
    (engine := open_engine(version(100))).ask(it.touch())
    assert state(engine, it)["balance"] == (dollars - 5) * 100


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"lines": (Table[str, int],)}, {"items": (Table[str, int],)}),
        ({"lines": (Table[str, int],)}, {"lines": (dict[str, int], {})}),
        ({"lines": (dict[str, int], {})}, {"lines": (Table[str, int],)}),
    ],
)
def test_a_running_method_never_takes_a_changed_table_for_empty(open_engine, old, new, version):
    def cart(fields, version):
        (name,) = fields

        def add(self, ctx):
            getattr(self, name)["tea"] = 70

        async def check_out(self, ctx):
            await ctx.receive("go")
            self.total = sum(getattr(self, name).values())

        fields = fields | {"total": (int, 0)}
        return thing(fields, version, dict, add=add, check_out=check_out, touch=touch)

    open_engine(cart(old, 1)).tell_many([it.add(), it.check_out()])
    held(engine := open_engine(cart(new, version)), it).send("go")
    until(lambda: "the state that it began with" in engine.actor(it).info().reason)
    (engine := open_engine(cart(old, 1))).ask(it.touch())
    assert state(engine, it)["total"] == 70


def test_a_retired_table_does_not_block_a_method_that_reads_an_empty_one(open_engine):
    def add(self, ctx):
        self.lines["tea"] = 70

    async def count(self, ctx):
        return len(self.items)

    open_engine(thing({"lines": (Table[str, int],)}, add=add)).ask(it.add())
    engine = open_engine(thing({"items": (Table[str, int],)}, 2, dict, count=count))
    assert engine.ask(it.count()) == 0


def test_a_subclass_inherits_the_version_and_the_lifetime():
    class Base(Actor, version=2, idle_ttl=60): ...

    class Mixin(Actor): ...

    class Plain(Mixin, Base): ...

    class Lasting(Base, idle_ttl=None): ...

    assert (Plain._type.version, Plain._type.idle_ttl, Lasting._type.idle_ttl) == (2, 60, None)
    with pytest.raises(TypeError, match="may miss the migration of its base"):

        class Behind(Base, version=2): ...


def test_a_class_that_would_lose_changes_is_refused():
    with pytest.raises(TypeError, match=r"Cart\.items has no annotation"):
        type("Cart", (Actor,), {"items": []})
    type("Cart", (Actor,), {"RATES": {}, "seen": [], "__annotations__": {"seen": ClassVar[list]}})
    with pytest.raises(TypeError, match="must not be a @dataclass"):
        dataclass(thing({"count": (int, 0)})).at("it")


def add(self, ctx):
    self.rows[42] = "paid"


def test_a_table_whose_keys_no_longer_fit_blocks(open_engine):
    open_engine(thing({"rows": (Table[int, str],)}, add=add)).ask(it.add())
    with pytest.raises(Blocked, match=r"a key of Thing\.rows: found int"):
        open_engine(thing({"rows": (Table[str, str],)}, touch=touch)).ask(it.touch())
    open_engine(thing({"rows": (Table[int | str, str],)}, touch=touch)).ask(it.touch())


def test_a_read_that_meets_an_unfit_row_blocks_nobody_else(open_engine):
    class Reading(thing({"rows": (Table[int, int],)}, touch=touch), name="Thing"):
        @method(readonly=True)
        def look(self, ctx):
            return self.rows[42]

    open_engine(thing({"rows": (Table[int, str],)}, add=add)).ask(it.add())
    with pytest.raises(Blocked, match="does not fit"):
        (engine := open_engine(Reading)).ask(Reading.at("it").look())
    engine.ask(it.touch())


def test_a_new_lifetime_counts_from_its_deploy(open_engine, clock):
    old = thing({"rows": (Table[int, str],)}, add=add)

    class Brief(old, name="Thing", idle_ttl=100): ...

    (engine := open_engine(old)).ask(it.add())
    clock.advance(1_000)
    engine.ask(it.add())
    engine = open_engine(Brief)
    until(lambda: engine._parts.driver.loop._background.due() > 10_000)
    clock.advance(60)
    engine = open_engine(Brief)
    assert [len(engine.status().actors) for _ in range(3)] == [1, 1, 1]
    clock.advance(60)
    until(lambda: not engine.status().actors)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_version_does_not_make_one_member_of_an_enum_into_another(open_engine, is_inside):
    def version(number, names, migrate=None):
        stage = Enum("Stage", names)
        order = create_model("Order", stage=stage)

        def pay(self, ctx):
            self.it = order(stage=stage.PAID) if is_inside else stage.PAID

        fields = {"it": ((order if is_inside else stage) | None, None)}
        return thing(fields, number, migrate, pay=pay, touch=touch)

    open_engine(version(1, "NEW PAID")).ask(it.pay())
    with pytest.raises(Blocked, match="has another value now"):
        open_engine(version(2, "NEW CANCELLED PAID")).ask(it.touch())

    def shift(old):
        return {"it": {"stage": old["it"]["stage"] + 1} if is_inside else old["it"] + 1}

    (engine := open_engine(version(2, "NEW CANCELLED PAID", shift))).ask(it.touch())
    assert "PAID" in repr(state(engine, it))


def test_a_blocked_actor_does_not_expire(open_engine, clock):
    def version(field):
        def fill(self, ctx):
            setattr(self, field, 2)

        class Cart(
            thing({field: (int, 0)}, fill=fill, touch=touch), name="Thing", idle_ttl=100
        ): ...

        return Cart

    open_engine(version("items")).ask(it.fill())
    engine = open_engine(version("lines"))
    for _ in range(4):
        with pytest.raises(Blocked):
            engine.ask(it.touch())
        clock.advance(60)
    engine = open_engine(version("items"))
    until(lambda: not engine.actor(it).info().reason)
    clock.advance(60)
    assert [state(engine, it) for _ in range(3)] == [{"items": 2}] * 3


def test_a_first_message_that_is_redriven_meets_todays_version(open_engine, bank):
    def version(number, fee):
        async def charge(self, ctx):
            await Bank.transfer(self.id, self.fee)

        return thing({"fee": (int, fee)}, number, charge=charge, touch=touch)

    bank.is_up = False
    (engine := open_engine(version(1, 5), bank)).tell(it.charge())
    failed(engine, it)
    bank.is_up = True
    (engine := open_engine(version(2, 500), bank)).actor(it).redrive()
    engine.ask(it.touch())
    assert list(bank.transfers.values()) == [500]
