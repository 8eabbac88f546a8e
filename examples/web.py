"""A FastAPI app whose server processes share one engine.

    pip install fastapi uvicorn
    durable-actors serve examples/expenses.py &
    uvicorn --app-dir examples web:app --workers 4

    curl -X PUT localhost:8000/expenses/taxi --json '{"person": "Ada", "cents": 1800}'
    curl -X PUT localhost:8000/expenses/taxi/decision --json '{"approved": true}'
    curl 'localhost:8000/expenses/taxi?wait=5'

Every request is safe to repeat, and any process can answer it. There is no login here.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated

from expenses import decision, expense
from fastapi import Body, Depends, FastAPI, Query, Request
from fastapi.responses import JSONResponse

from durable_actors import (
    AlreadyExists,
    AsyncClient,
    BadValue,
    DurableError,
    InstanceClosed,
    NotFound,
    Status,
    Unreachable,
)

HTTP_CODES = {
    BadValue: 422,
    NotFound: 404,
    AlreadyExists: 409,
    InstanceClosed: 409,
    Unreachable: 503,
}


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # Made here, and not at import, so that each server process has a client of its own.
    async with AsyncClient(os.environ.get("STORE", "state"), timeout=10) as app.state.client:
        yield


async def client_of(request: Request) -> AsyncClient:
    client: AsyncClient = request.app.state.client
    return client


app = FastAPI(lifespan=lifespan)
Shared = Annotated[AsyncClient, Depends(client_of)]


@app.exception_handler(DurableError)
async def explain(request: Request, error: DurableError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, HTTP_CODES.get(type(error), 500))


@app.put("/expenses/{name}", status_code=202)
async def submit(
    client: Shared, name: str, person: Annotated[str, Body()], cents: Annotated[int, Body(gt=0)]
) -> dict[str, object]:
    handle = await client.start(expense(person, cents), id=name)
    return {"id": handle.id, "process": os.getpid()}


@app.put("/expenses/{name}/decision", status_code=204)
async def decide(client: Shared, name: str, approved: Annotated[bool, Body(embed=True)]) -> None:
    handle = await client.get(name)
    await handle.send(decision, approved, key="decision")  # so only the first one counts


@app.get("/expenses/{name}")
async def look(
    client: Shared, name: str, wait: Annotated[float, Query(ge=0, le=60)] = 0
) -> dict[str, object]:
    handle = await client.get(name)
    with contextlib.suppress(TimeoutError):
        return {"status": Status.COMPLETED, "outcome": await handle.result(timeout=wait)}
    return {"status": (await handle.info()).status, "outcome": None}
