"""`explore`: one scenario under many seeds of faults."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from inspect import iscoroutinefunction
from typing import Any, Unpack

from durable_actors.model.errors import DurableError
from durable_actors.model.limits import check_count
from durable_actors.model.settings import GivenSettings
from durable_actors.testing import explanations
from durable_actors.testing.engine import MAX_TURNS, START, VirtualEngine
from durable_actors.testing.errors import InjectedFault
from durable_actors.testing.faults import NO_FAULTS, Faults
from durable_actors.testing.mocks import Mocks
from durable_actors.workflow.actors.classes import is_actor_class
from durable_actors.workflow.definitions import Definition


def explore(
    scenario: Callable[..., object],
    code: Iterable[object] | Callable[[Any], Iterable[object]],
    mocks: Mocks | Callable[[Any], Mocks] | None = None,
    *,
    seeds: int = 30,
    seed: int | None = None,
    fresh: Callable[[], object] | None = None,
    faults: Faults | None = None,
    start: datetime = START,
    max_turns: int = MAX_TURNS,
    **settings: Unpack[GivenSettings],
) -> None:
    """Run `scenario(engine)` under each of `seeds` seeds, or under the one `seed`.

    If it raises, the seed, faults, histories and actors are printed, and the error passes on.
    `fresh` makes new state for each seed. It is then the scenario's second argument, and `code`
    and `mocks` may be functions of it.

    >>> def pays_once(engine: VirtualEngine, bank: Bank) -> None:
    ...     engine.start(checkout(30)).result()
    ...     assert bank.charged == 30
    >>> explore(pays_once, lambda bank: [checkout, Payments(bank)], fresh=Bank)
    """
    if iscoroutinefunction(scenario):
        raise TypeError("a scenario is a plain function: nothing of a VirtualEngine is awaited")
    if not callable(code) and isinstance(code, Iterator):
        code = list(code)
    for each in range(check_count(seeds, "seeds", 1)) if seed is None else [seed]:
        state = () if fresh is None else (fresh(),)
        engine = VirtualEngine(
            _given(code, state, "code"),
            _given(mocks, state, "mocks"),
            start=start,
            seed=each,
            faults=faults or Faults(),
            max_turns=max_turns,
            **settings,
        )
        with engine, _quiet_about_faults():
            try:
                scenario(engine, *state)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # what `pytest.raises` fails with is no Exception
                headline = f"explore failed with seed {each}; pass seed={each} to run it again"
                print(headline, *_report(engine), sep="\n")
                error.add_note(headline)
                raise


def _given(thing: Any, state: tuple[object, ...], name: str) -> Any:
    if not callable(thing) or isinstance(thing, Definition) or is_actor_class(thing):
        return thing
    if not state:
        raise TypeError(f"{name} is a function, so give fresh= to make its argument")
    return thing(*state)


def _report(engine: VirtualEngine) -> Iterator[str]:
    injector = engine._director.injector
    injector.faults = NO_FAULTS
    yield f"Faults: {injector.restarts} restarts"
    yield from (f"  {line}" for line in injector.log)
    try:
        yield from explanations.histories(engine)
        yield from explanations.actors(engine)
    except DurableError as error:  # it must not hide the scenario's own
        yield f"The histories cannot be read: {error}"


@contextlib.contextmanager
def _quiet_about_faults() -> Iterator[None]:
    """The engine warns of each retry, which would bury the one seed that matters."""

    def is_news(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        is_of_attempt = hasattr(record, "attempt")
        return not (is_of_attempt and (InjectedFault.__name__ in text or "] was lost " in text))

    log = logging.getLogger("durable_actors.engine")
    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
