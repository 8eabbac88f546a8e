"""The errors that only tests meet."""

from durable_actors.model.errors import Blocked, DurableError


class Stuck(DurableError):
    """A wait on a `VirtualEngine` can never end, or was given up."""


class Nondeterministic(Blocked):
    """A workflow did something else when its own history was replayed."""


class InjectedFault(DurableError):
    """The failure of an attempt that `explore` chose to fail."""
