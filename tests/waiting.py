"""Waiting for a condition, so that no test guesses how long to sleep."""

import time


def until(condition, timeout=20):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.002)
    return value


def waiting_on(handle, kind, name=None):
    """Return the instance's wait of this kind, once it has one."""

    def find():
        waits = handle.info().waiting_on
        return next((w for w in waits if w.kind == kind and name in (None, w.name)), None)

    return until(find)


def kinds(handle, run=None):
    return [event.kind for event in handle.history(run)]
