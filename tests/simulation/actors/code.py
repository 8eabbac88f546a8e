"""The accounts and workflows that the simulated engine runs.

They tell a `witness` what they are doing, and it decides which calls fail. It gives an async method
or a workflow no answers, so those stay deterministic.
"""

from contextlib import contextmanager, suppress
from typing import NamedTuple

from durable_actors import (
    Actor,
    ActorFailed,
    Cancelled,
    Deadlock,
    DurableError,
    Retry,
    Table,
    method,
    workflow,
)
from durable_actors.model.values import ANY
from durable_actors.workflow.machine.context import run_of
from tests.simulation.workflows import Planned, free, padding

IDS = ("a", "b", "c", "d")
#: The accounts of the class that has an `idle_ttl`.
FLEETING = ("d",)
IDLE_TTL = 6


def cents_in(state, version):
    """The balance in stored state. It is wrong if that has not had each migration once."""
    return ANY.unpack(state["balance"]) + ANY.unpack(state["level"]) - version if state else 0


class Release(NamedTuple):
    version: int = 1
    #: "def", "async" or "migrate".
    bug: str | None = None


class Entry(NamedTuple):
    """What a message is to do. Once that is committed, it is a row of the account's journal."""

    token: str
    account: str
    cents: int
    sender: str
    #: It rises with each message of its sender.
    place: int
    #: Nothing that its sender sends later may overtake it.
    is_ordered: bool = True
    #: The lock that its sender held on the account, if any.
    section: str = ""
    #: The tokens of what is in the same commit, in this or an earlier one, and in any at all.
    together: tuple = ()
    after: tuple = ()
    sent: tuple = ()
    #: How many bytes it takes besides.
    size: int = 0


def entry_of(data):
    return Entry(*data)


def address_of(id):
    return ("Purse" if id in FLEETING else "Account"), id


def define(release, witness, idle_ttl=IDLE_TTL, pause=free):
    """By name, the classes and workflows of a release. `pause` is their one activity."""
    version, bug = release
    code = {}

    class Base(Actor):
        balance: int = 0
        #: Each migration adds to it, so one more or less shows. A running method must not use it.
        level: int = version
        journal: Table[int, tuple]

        @classmethod
        def migrate(cls, state, stored):
            witness.on_migration()
            if bug == "migrate":
                raise KeyError("total")
            return {"balance": state["balance"], "level": state["level"] + version - stored}

        def write(self, entry):
            self.balance += entry.cents
            pad = padding(entry.token, entry.size) if entry.size else ""
            self.journal[len(self.journal)] = (tuple(entry), pad)

        def take(self, entry):
            """It fails only after it has changed everything, none of which may remain."""
            self.write(entry)
            witness.on_direct(entry, bug == "def")

        @method
        def deposit(self, ctx, data):
            self.take(entry_of(data))
            return data[0]

        @method
        def forward(self, ctx, data, target, delay):
            """Pays by a tell."""
            entry = entry_of(data)
            token, place = f"{entry.token}>", witness.next_place()
            credit = Entry(token, target, -entry.cents, self.id, place, not delay)
            ctx.tell(at(target).deposit(tuple(credit._replace(after=(entry.token,)))), delay)
            witness.on_sending(entry.token)
            self.take(entry._replace(sent=(token,)))
            return entry.token

        @method
        def remind(self, ctx, data, target, delay):
            """Sets its one alarm, or with no target clears it."""
            entry = entry_of(data)
            if target is None:
                ctx.clear_alarm("ring")
            else:
                ring = Entry(f"{entry.token}!", target, 0, f"alarm of {self.id}", 0, False)
                ctx.set_alarm("ring", at(target).deposit(tuple(ring)), delay)
            witness.on_alarm(entry.token, target, delay)
            self.take(entry)
            return entry.token

        @method
        def close(self, ctx):
            ctx.delete_actor()

        @method(readonly=True)
        def total(self, ctx):
            self.journal[-1] = ()  # nobody may ever see this
            return self.balance + self.level - version

        @method
        async def work(self, ctx, data, program):
            return await self.perform(ctx, entry_of(data), program)

        @method(retry=Retry(attempts=2, first_delay=1), timeout=8, cleanup_timeout=3)
        async def hurry(self, ctx, data, program):
            return await self.perform(ctx, entry_of(data), program)

        async def perform(self, ctx, entry, program):
            before = len(self.journal), self.balance, next(reversed(self.journal), None)
            run = Interpreter(ctx, code, witness, bug, self.id)
            await run.main(program)
            if before != (len(self.journal), self.balance, next(reversed(self.journal), None)):
                witness.on_impossible("a method's state changes under it", entry.token)
            self.write(run.sign(entry._replace(cents=entry.cents - run.paid)))
            return entry.token

    class Account(Base, version=version):
        pass

    class Purse(Base, version=version, idle_ttl=idle_ttl):
        pass

    def at(id):
        return code[address_of(id)[0]].at(id)

    @workflow
    async def teller(ctx, program, name):
        run = Interpreter(ctx, code, witness, bug, name)
        await run.main(program)
        if run.after or run.sent or run.paid:  # the bank itself pays for a workflow
            await run.settle(at(IDS[0]).deposit(tuple(run.sign(run.entry(IDS[0], -run.paid)))))

    code |= {"Account": Account, "Purse": Purse, "teller": teller, "pause": pause}
    return code


class Scope(NamedTuple):
    """Where a step is in its program."""

    #: By account, the name of the lock that the enclosing blocks hold on it.
    locks: dict
    #: It is in a race or has a timeout, so none of its waits can close a cycle.
    is_bounded: bool = False


class Interpreter:
    """Runs a program; see `programs.py`. `name` is the account of a method, or else a label."""

    def __init__(self, ctx, code, witness, bug, name):
        self.ctx, self.code, self.witness, self.bug, self.name = ctx, code, witness, bug, name
        self.sender, self.count = ctx.run_id[-12:], 0
        #: The tokens of what it has seen take effect, and of the tells that were taken.
        self.after, self.sent = [], []
        #: What it has paid, and the accounts and children that it has called.
        self.paid, self.called = 0, []
        self.started, self.has_undos = [], False

    def at(self, id):
        return self.code[address_of(id)[0]].at(id)

    def label(self):
        self.count += 1
        return f"{self.sender}.{self.count}"

    def entry(self, account, cents, scope=None, is_ordered=True):
        section = scope.locks.get(account, "") if scope and is_ordered else ""
        return Entry(self.label(), account, cents, self.sender, self.count, is_ordered, section)

    def sign(self, entry):
        return entry._replace(after=(*entry.after, *self.after), sent=tuple(self.sent))

    def call(self, entry, body):
        account = self.at(entry.account)
        self.called.append(entry.account)
        if body is None:
            return account.deposit(tuple(entry))
        return getattr(account, body[0])(tuple(entry), body[1])

    @contextmanager
    def may_fail(self):
        try:
            yield
        except (Exception, Cancelled):
            # Its undos wait for all that it has called, and so may those of an ancestor or a retry.
            if waits_for := "calls" if self.has_undos else run_of(self.ctx).waits_for:
                wanted = [each for each in self.called if waits_for == "calls" or each not in IDS]
                self.witness.on_wait(self.label(), self.sender, self.name, (), wanted, False)
            raise

    async def main(self, program):
        with self.may_fail():
            await self.run(program, Scope({}))
            await self.do_join(Scope({}))

    async def settle(self, call):
        with self.may_fail(), suppress(Deadlock):
            await self.wait(Scope({}), call, [IDS[0]])

    async def run(self, program, scope):
        for verb, *arguments in program:
            try:
                await getattr(self, f"do_{verb}")(scope, *arguments)
            except ActorFailed:
                if verb in ("insist", "pay"):
                    raise
            except DurableError:
                pass

    async def wait(self, scope, awaitable, wanted, tokens=(), is_lock=False):
        label = self.label()
        if not scope.is_bounded:
            self.witness.on_wait(label, self.sender, self.name, scope.locks, wanted, is_lock)
        try:
            result = await awaitable
        except (Exception, Cancelled) as error:
            if isinstance(error, Deadlock):
                self.witness.on_deadlock(label, tokens)
            self.witness.on_wait_ended(label, False)
            raise
        self.witness.on_wait_ended(label, True)
        self.after += tokens
        return result

    async def wait_briefly(self, awaitable):
        return await self.wait(Scope({}, is_bounded=True), awaitable, [])

    async def do_ask(self, scope, target, body):
        entry = self.entry(target, 0, scope)
        answer = await self.wait(scope, self.call(entry, body), [target], [entry.token])
        if answer != entry.token:
            self.witness.on_impossible("an answer is its call's own", entry.token, answer)

    #: If this one fails, so does the run.
    do_insist = do_ask

    async def do_pay(self, scope, target, cents):
        entry = self.entry(target, cents, scope)
        await self.wait(scope, self.call(entry, None), [target], [entry.token])
        self.paid, self.has_undos = self.paid + cents, True
        self.ctx.undo(
            self.call(
                self.entry(target, -cents, is_ordered=False)._replace(
                    sender=f"undo of {self.sender}"
                ),
                None,
            )
        )

    async def do_tell(self, scope, target, body, delay):
        entry = self.entry(target, 0, scope, not delay)
        await self.ctx.tell(self.call(entry, body), delay)
        self.sent.append(entry.token)

    async def do_burst(self, scope, target, count):
        for _ in range(count):
            self.ctx.tell(self.call(self.entry(target, 0, scope), None))

    async def do_timeout(self, scope, target, body, seconds):
        call = self.call(self.entry(target, 0, scope), body)
        await self.wait_briefly(self.ctx.call(call, timeout=seconds))

    async def do_race(self, scope, target, body, seconds):
        call = self.call(self.entry(target, 0, scope), body)
        await self.wait_briefly(await self.ctx.race(call, self.ctx.sleep(seconds)))

    async def do_drop(self, scope, target, body):
        self.ctx.call(self.call(self.entry(target, 0, scope), body))

    async def do_start(self, scope, target, body):
        entry = self.entry(target, 0, scope)
        self.started.append((self.ctx.call(self.call(entry, body)), [target], [entry.token]))

    async def do_join(self, scope):
        while self.started:
            await self.run([["finish", *self.started.pop()]], scope)

    async def do_finish(self, scope, task, wanted, tokens):
        await self.wait(scope, task, wanted, tokens)

    async def do_atomic(self, scope, source, target, cents, is_awaited):
        debit = self.entry(source, -cents, is_ordered=False)
        credit = self.entry(target, cents, is_ordered=False)
        task = self.ctx.atomic(
            self.call(debit._replace(together=(credit.token,)), None),
            self.call(credit._replace(together=(debit.token,)), None),
        )
        started = task, [source, target], [debit.token, credit.token]
        if is_awaited:
            return await self.do_finish(scope, *started)
        self.started.append(started)

    async def do_lock(self, scope, ids, timeout, program):
        block = self.ctx.lock(*map(self.at, ids), timeout=timeout)
        if timeout is None:
            await self.wait(scope, block.__aenter__(), ids, is_lock=True)
        else:
            await self.wait_briefly(block.__aenter__())
        try:
            locks = scope.locks | dict.fromkeys(ids, self.label())
            await self.run(program, scope._replace(locks=locks))
        finally:
            await block.__aexit__()

    async def do_both(self, scope, *programs):
        await self.ctx.gather(*(self.run(program, scope) for program in programs))

    async def do_raced(self, scope, program, seconds):
        branch = self.ctx.spawn(self.run(program, Scope({}, is_bounded=True)))
        try:
            await self.ctx.race(branch, self.ctx.sleep(seconds))
        finally:
            branch.cancel()

    async def do_child(self, scope, program):
        self.called.append(name := self.label())
        await self.wait(scope, self.code["teller"](program, name), [name])

    async def do_read(self, scope, target):
        # It waits for nothing, unless the account is blocked.
        await self.ctx.call(self.at(target).total(), timeout=5)

    async def do_sleep(self, scope, seconds):
        await self.ctx.sleep(seconds)

    async def do_activity(self, scope, seconds):
        await self.code["pause"](seconds, 0)

    async def do_fail(self, scope):
        raise Planned

    async def do_bug(self, scope):
        if self.bug == "async":
            raise KeyError("total")
