"""Activities whose timing a test controls, and short ways to look at an instance."""

import asyncio

from durable_actors import activity, current_activity
from tests.waiting import until

LONG = 3600


@activity
def echo(value):
    return value


@activity
def fail(message):
    raise ValueError(message)


class Gates:
    """An activity that runs until the test opens its gate."""

    def __init__(self):
        self.entered, self.opened, self.told = [], set(), []

    @activity
    async def wait(self, name, error=False):
        self.entered.append(name)
        try:
            while name not in self.opened:
                await asyncio.sleep(0.002)
        finally:
            if current_activity().cancelled:
                self.told.append(name)
        if error:
            raise ValueError(name)
        return name

    def reach(self, *names):
        until(lambda: set(names) <= set(self.entered))


def scheduled(handle, run=None):
    """The first argument of each activity that the history holds."""
    return [e.arguments[0][0] for e in handle.history(run) if e.kind == "activity_scheduled"]


def recorded(handle, kind, count=1):
    until(lambda: sum(event.kind == kind for event in handle.history()) >= count)


def reaches(handle, status):
    until(lambda: handle.info().status == status)
    return handle.info()
