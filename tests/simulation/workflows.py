"""The code that the simulated engine runs: a few activities, and an interpreter of programs."""

from contextlib import suppress
from datetime import timedelta
from random import Random
from typing import NamedTuple

from durable_actors import (
    DurableError,
    Retry,
    Signal,
    TimedOut,
    activity,
    current_activity,
    workflow,
)
from durable_actors.model.values import UNTYPED
from durable_actors.testing import takes

CONCURRENCY = 2
RATE = (2, 3.0)
#: The stream on which a workflow tells of something that should be impossible.
ALARM = "alarm"
#: The signal whose handler fails, as it is meant to.
FATAL = "fatal"
#: How the value of a signal begins whose key may expire before it is sent again.
REPEATABLE = "again "
#: What follows it in a value is only there to take room.
PADDING = "|"
#: How the marks begin that tell of an undo's registration, and of its discarding.
UNDO, DISCARDED = "undo ", "discarded "
#: The sites at which a release may have a bug, with the mistake that it makes there.
BUGS = {
    "body": lambda: {}["total"],
    "branch": lambda: None.total,
    "signal handler": lambda: 1 + "1",
    "end of signal handler": lambda: [].pop(),
    "update handler": lambda: 1 / 0,
}
#: These set aside what is not a text.
_TYPED = {name: Signal(name, str) for name in ("a", "b", "rare", "handled")}


class Variant(NamedTuple):
    #: The site of its bug, if it has one.
    bug: str | None = None
    #: What each update adds to the balance.
    amount: int = 100


class Planned(Exception):
    pass


def _work(seconds, failures):
    context = current_activity()
    takes(seconds / 2)
    context.heartbeat()
    takes(seconds / 2)
    if context.attempt <= failures:
        raise Planned
    return f"{context.key}/{context.attempt}"


@activity
def free(seconds, failures, label=""):
    return _work(seconds, failures)


@activity
def careful(seconds, failures, label=""):
    current_activity().heartbeat(current_activity().attempt)
    return _work(seconds, failures)


@activity(concurrency=CONCURRENCY)
def limited(seconds, failures, label=""):
    return _work(seconds, failures)


@activity(rate=RATE)
def rated(seconds, failures, label=""):
    return _work(seconds, failures)


def padding(seed, size):
    return PADDING + Random(seed).randbytes(size // 2).hex()


def unpadded(token):
    return token.partition(PADDING)[0] if isinstance(token, str) else token


@activity
def bulky(size, pad, label=""):
    return _work(0.2, 0) + padding(current_activity().key, size)


def _define(code, variant):
    """The workflows, by name. The constants that they close over count as their source."""
    bug, amount = variant

    @workflow
    async def plain(ctx, program, label=""):
        return await Interpreter(ctx, code, bug, amount).main(program)

    @workflow
    def generator(ctx, program, label=""):
        return (yield Interpreter(ctx, code, bug, amount).main(program))

    @workflow(retry=Retry(attempts=2, first_delay=2))
    async def retried(ctx, program, label=""):
        return await Interpreter(ctx, code, bug, amount).main(program)

    @workflow(timeout=12, cleanup_timeout=3)
    async def timed(ctx, program, label=""):
        return await Interpreter(ctx, code, bug, amount).main(program)

    return {each.name: each for each in (plain, generator, retried, timed)}


def code_of(release):
    """All definitions by name, given a `Variant` for each workflow. They call only each other."""
    code = {each.name: each for each in (free, careful, limited, rated, bulky)}
    defined = {variant: _define(code, variant) for variant in set(release.values())}
    code.update((name, defined[variant][name]) for name, variant in release.items())
    return code


FIRST_RELEASE = dict.fromkeys(_define({}, Variant()), Variant())
#: What clients and workers have.
CODE = code_of(FIRST_RELEASE)


def label_of(arguments):
    """What the oracle knows a call by. Only undos and clients' starts have a label."""
    values, named = UNTYPED.unpack(arguments)
    last = named.get("label", values[-1])
    return last if isinstance(last, str) else ""


def _options(options):
    if "retry" in options:
        return options | {"retry": Retry(attempts=options["retry"], first_delay=0.5)}
    return options


class Interpreter:
    def __init__(self, ctx, code, bug, amount):
        self.ctx, self.code, self.bug, self.amount = ctx, code, bug, amount
        #: Every result and signal, in the order in which the code saw them.
        self.seen = []
        self.undos, self.is_continuing = {}, False
        self.handled = self.tokens = self.balance = 0
        self.time = ctx.now()

    async def main(self, program):
        ctx = self.ctx
        ctx.on_signal(_TYPED["handled"], self.on_signal)
        ctx.on_signal(FATAL, self.on_fatal)
        ctx.on_query("seen", lambda: self.seen)
        ctx.on_update("update", self.on_update, validate=lambda token, is_valid: is_valid)
        await self.block(program[:1])
        self.reach("body")
        await self.block(program[1:])
        return f"{ctx.run_id}:{len(self.seen)}"

    async def branch(self, program):
        await self.block(program)
        self.reach("branch")

    async def on_signal(self, token):
        self.reach("signal handler")
        self.see(token)
        self.handled += 1
        await self.ctx.sleep(self.ctx.random.choice([0, 1]))
        self.reach("end of signal handler")

    def on_fatal(self, token):
        raise Planned

    async def on_update(self, token, is_valid):
        self.handled += 1
        if self.ctx.random.random() < 0.5:
            self.see(await free(0.2, 0))
        self.reach("update handler")
        self.balance += self.amount
        return token, self.balance

    def mark(self, name):
        """Leave a word for the oracle in the history. Replay does not compare it."""
        self.ctx.deprecate_patch(name)

    def reach(self, site):
        self.mark(site)
        if site == self.bug:
            BUGS[site]()

    def expect(self, references, what):
        if not references:
            self.ctx.publish(ALARM, what)

    def see(self, token):
        token = unpadded(token)
        is_new = token not in self.seen or str(token).startswith(REPEATABLE)
        self.expect(is_new, f"the workflow saw {token} twice")
        self.seen.append(token)

    def token(self):
        self.tokens += 1
        return f"{self.ctx.run_id}+{self.tokens}"

    async def block(self, program):
        for kind, *arguments in program:
            try:
                await getattr(self, f"do_{kind}")(*arguments)
            except Exception as error:
                self.expect(isinstance(error, DurableError | Planned), f"{kind} raised {error!r}")
                raise
            self.expect(self.ctx.now() >= self.time, "time went back")
            self.time = self.ctx.now()

    def start(self, statement):
        """A task of the statement's own kind where there is one, and otherwise a branch."""
        match statement:
            case ["call", name, seconds, failures, options]:
                return self.ctx.call(self.code[name](seconds, failures), **_options(options))
            case ["child", name, program, options]:
                return self.ctx.call(self.code[name](program), **_options(options))
            case ["sleep", seconds]:
                return self.ctx.sleep(seconds)
            case ["receive", name, timeout]:
                return self.ctx.receive(name, timeout)
        return self.ctx.spawn(self.branch([statement]))

    async def do_call(self, *arguments):
        self.see(await self.start(["call", *arguments]))

    async def do_child(self, *arguments):
        await self.start(["child", *arguments])

    async def do_tree(self, depth, width, leaf, options):
        program = [["tree", depth - 1, width, leaf, options]] if depth > 1 else leaf
        child = ["child", "plain", program, options]
        await self.ctx.gather(*(self.start(child) for _ in range(width)))

    async def do_carry(self, pad):
        """It only makes its program large."""

    async def do_bulk(self, kind, size):
        """Write a large value. Some are alike, and so are stored as deltas."""
        ctx, pad = self.ctx, padding(self.ctx.random.randrange(4), size)
        match kind:
            case "result":
                self.see(await ctx.call(bulky(size, "")))
            case "arguments":
                await ctx.call(bulky(0, pad), queue_timeout=ctx.random.choice([None, 10]))
            case "child":
                await self.do_child("plain", [["carry", pad], ["sleep", 1]], {})
            case "signal":
                await ctx.send(ctx.random.choice([ctx.instance_id, "i0"]), "a", self.token() + pad)
            case "item":
                ctx.publish("out", self.token() + pad)

    async def do_sleep(self, seconds):
        await self.ctx.sleep(seconds)

    async def do_sleep_until(self, seconds):
        await self.ctx.sleep_until(self.ctx.now() + timedelta(seconds=seconds))

    async def do_receive(self, name, timeout):
        """A receive that `start` makes has no type, and so takes what this one sets aside."""
        with suppress(TimedOut):
            self.see(await self.ctx.receive(_TYPED[name], timeout))

    async def do_wait_until(self, timeout):
        before = self.handled
        with suppress(TimedOut):
            await self.ctx.wait_until(lambda: self.handled > before, timeout)
            self.expect(self.handled > before, "a wait ended before its condition held")

    async def do_send(self, target, name):
        task = self.ctx.send(target or self.ctx.instance_id, name, self.token())
        if self.ctx.random.random() < 0.7:
            await self.ctx.gather(task, return_exceptions=self.ctx.random.random() < 0.7)

    async def do_record(self):
        wanted = str(self.ctx.uuid())
        self.expect(await self.ctx.record(lambda: wanted) == wanted, "a record changed")

    async def do_patch(self, name):
        if name == "q":
            self.ctx.deprecate_patch(name)
        else:
            self.expect(self.ctx.patched(name), "a new run took the old path")

    async def do_show(self):
        self.ctx.publish("out", self.token())
        self.ctx.set_progress(len(self.seen))
        self.ctx.set_memo(seen=len(self.seen))
        self.ctx.set_tags(colour=self.ctx.random.choice(["red", "blue", None]))

    async def do_undo(self, name, *rest):
        if self.is_continuing:  # this branch goes on only until the handlers have ended
            return
        *arguments, options = rest
        self.mark(label := f"{UNDO}{len(self.undos)}")
        self.undos[label] = self.ctx.undo(self.code[name](*arguments, label), **_options(options))

    async def do_fail(self):
        raise Planned

    async def do_continue(self, name, program):
        for label, undo in self.undos.items():
            self.mark(DISCARDED + label)
            undo.discard()
        self.is_continuing = True
        self.ctx.continue_as_new(self.code[name](program))

    async def do_gather(self, statements, limit, return_exceptions):
        running = set()

        async def counted(index):
            running.add(index)
            self.expect(len(running) <= limit, "a gather went over its limit")
            try:
                await self.branch([statements[index]])
            finally:
                running.remove(index)

        things = map(counted, range(len(statements))) if limit else map(self.start, statements)
        await self.ctx.gather(*things, limit=limit, return_exceptions=return_exceptions)

    async def do_race(self, statements, cancels_losers):
        tasks = [self.start(statement) for statement in statements]
        winner = await self.ctx.race(*tasks)
        self.expect(winner.done(), "a race was won by a task that is not done")
        for task in tasks if cancels_losers else ():
            task.cancel()

    async def do_cancel(self, statement, after):
        task = self.start(statement)
        if after:
            await self.ctx.sleep(after)
        task.cancel()
        with suppress(DurableError, Planned):
            await task

    async def do_spawn(self, program):
        self.ctx.spawn(self.branch(program))

    async def do_attempt(self, program):
        with suppress(DurableError, Planned):
            await self.block(program)

    async def do_shield(self, program):
        with self.ctx.shield():
            await self.block(program)

    async def do_finally(self, program, cleanup):
        try:
            await self.block(program)
        finally:
            await self.block(cleanup)
