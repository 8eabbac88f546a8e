"""Test workflows like functions: on virtual time, with mocks, and under faults.

>>> with VirtualEngine([rollout], mocks={flash: lambda device: None}) as engine:
...     engine.start(rollout("pump-7")).result()
...     assert engine.calls(flash) == [("pump-7",)]
"""

from durable_actors.testing.attempts import Called, takes
from durable_actors.testing.engine import VirtualEngine
from durable_actors.testing.errors import InjectedFault, Nondeterministic, Stuck
from durable_actors.testing.exploring import explore
from durable_actors.testing.faults import Faults
from durable_actors.testing.replays import replay

__all__ = [
    "Called",
    "Faults",
    "InjectedFault",
    "Nondeterministic",
    "Stuck",
    "VirtualEngine",
    "explore",
    "replay",
    "takes",
]
