"""The pytest plugin of Durable Actors.

pytest imports this at every start-up. It is outside the package, because importing any module
in there loads the whole engine.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from durable_actors.testing import VirtualEngine


@pytest.fixture
def virtual_engine() -> Iterator[Callable[..., VirtualEngine]]:
    """Call it with the arguments of `VirtualEngine`. The engines are closed after the test."""
    from durable_actors.testing import VirtualEngine

    with contextlib.ExitStack() as engines:

        def open_engine(*arguments: Any, **options: Any) -> VirtualEngine:
            return engines.enter_context(VirtualEngine(*arguments, **options))

        yield open_engine
