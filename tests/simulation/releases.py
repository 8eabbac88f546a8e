"""The versions of the code that can be deployed. A release has a `Variant` of each workflow."""

from functools import cache

from durable_actors.workflow.registry import Registry
from tests.simulation.workflows import ACTIVITIES, BUGS, Variant, define

_define = cache(define)
_AMOUNTS = (100, 99)

FIRST = dict.fromkeys(_define(Variant()), Variant())


def registry_of(release):
    return Registry([*ACTIVITIES, *(_define(variant)[name] for name, variant in release.items())])


def fixed(release):
    return {name: variant._replace(bug=None) for name, variant in release.items()}


def draw(random, earlier):
    """The release to follow these: a fix, a rollback, a new bug or other arithmetic."""
    last = earlier[-1]
    if last != FIRST and random.random() < 0.6:
        return random.choice([fixed(last), *earlier[-2:-1]])
    if random.random() < 0.7:
        change = {"bug": random.choice(["body", *BUGS])}
    else:
        change = {"amount": sum(_AMOUNTS) - last["plain"].amount}
    return {
        name: variant._replace(**change) if random.random() < 0.8 else variant
        for name, variant in last.items()
    }
