"""Actors with something of everything that the dashboard shows."""

from durable_actors import Actor, Context, Table, method, workflow
from tests.waiting import until, waiting_on


class Shelf(Actor):
    label: str = ""
    is_open: bool = False
    items: Table[int, str]
    places: Table[tuple[str, int], str]

    @method
    def name(self, ctx: Context, label: str) -> None:
        self.label = label

    @method
    def open(self, ctx: Context) -> None:
        self.is_open = True

    @method
    def take(self, ctx: Context, item: str) -> None:
        if not self.is_open:
            raise PermissionError(f"<b>{item}</b> is locked away")
        self.label += item

    @method
    def stock(self, ctx: Context, count: int, text: str = "item") -> None:
        self.items.update((n, f"{text}-{n}") for n in range(count))
        self.places[text, 1] = "top"

    @method
    def remind(self, ctx: Context, name: str) -> None:
        ctx.set_alarm(name, Shelf.at("office").name(name), 3600)

    @method
    async def count(self, ctx: Context, other: str = "") -> None:
        if other:
            await Shelf.at(other).open()
        await ctx.receive("go")


class Misfit(Actor, name="Shelf"):
    label: int = 0

    @method
    def open(self, ctx: Context) -> None: ...


north, south, east = map(Shelf.at, ("north", "south", "east"))


@workflow
async def audit(ctx: Context) -> None:
    await east.name("asked")
    ctx.tell(east.name("told"))
    ctx.tell(restock(), id="restock")
    async with ctx.lock(east):
        await ctx.atomic(east.name("first"), east.stock(1))
    async with ctx.lock(north, south):
        await ctx.receive("go")


@workflow
async def restock(ctx: Context) -> None:
    await ctx.receive("go")
    await ctx.atomic(north.stock(1), east.stock(1))


@workflow
async def visit(ctx: Context) -> None:
    await north.open()


CODE = [Shelf, audit, restock, visit]


def crowd(engine):
    """North is locked by one run, and waited for by two more and by a method of east."""
    waiting_on(engine.start(audit(), id="audit"), "signal")
    engine.get("restock").send("go")
    waiting_on(engine.get("restock"), "actor")
    waiting_on(engine.start(visit(), id="visit"), "actor")
    engine.tell(east.count("north"))
    until(lambda: engine.actor(north).info().inbox == 2)
    return engine.actor(east).info().instance_id
