"""DBOS on SQLite, in WAL mode, which is faster than its default, and with full sync."""

import asyncio
import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from benchmarks import measures
from benchmarks.peers import workloads

FULL_SYNC = 2


@DBOS.step()
def add(x: int) -> int:
    return x + 1


@DBOS.step()
async def add_async(x: int) -> int:
    return x + 1


@DBOS.workflow()
def sequence(x: int, steps: int) -> int:
    for _ in range(steps):
        x = add(x)
    return x


@DBOS.workflow()
async def fan(x: int, width: int) -> int:
    return sum(await asyncio.gather(*(add_async(x + i) for i in range(width))))


def orders_workflow():
    """DBOS pickles its values, models too."""
    from benchmarks.orders import Order, advanced

    @DBOS.step()
    def step(order: Order) -> Order:
        return advanced(order)

    @DBOS.workflow()
    def orders(order: Order, steps: int) -> Order:
        for _ in range(steps):
            order = step(order)
        return order

    return orders


@contextlib.asynccontextmanager
async def peer(folder, has_orders):
    flows = {"sequence": sequence, "orders": orders_workflow() if has_orders else None}
    file = f"{folder}/dbos.sqlite"
    with contextlib.closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    url = f"sqlite:///{file}"
    dbos = DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        # Sync is a setting of each connection, so only one of DBOS's own can vouch for it.
        with dbos._sys_db.engine.connect() as connection:
            measures.check(connection.exec_driver_sql("PRAGMA journal_mode").scalar(), "wal")
            measures.check(connection.exec_driver_sql("PRAGMA synchronous").scalar(), FULL_SYNC)
        with ThreadPoolExecutor(1000) as threads:

            def run(workflow, x, n):
                if workflow == "fan":
                    return fan(x, n)
                return asyncio.wrap_future(threads.submit(flows[workflow], x, n))

            yield run
    finally:
        DBOS.destroy()


chain, chain_model, latency, fanout, long, footprint = workloads.on(peer)
