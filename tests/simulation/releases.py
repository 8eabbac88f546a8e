"""The versions of the code that can be deployed. A release has a `Variant` of each workflow."""

from durable_actors.workflow.registry import Registry
from tests.simulation.workflows import BUGS, FIRST_RELEASE, code_of

_AMOUNTS = (100, 99)


def registry_of(release):
    return Registry(code_of(release).values())


def fixed(release):
    return {name: variant._replace(bug=None) for name, variant in release.items()}


def draw(random, earlier):
    """The release to follow these: a fix, a rollback, a new bug or other arithmetic."""
    last = earlier[-1]
    if last != FIRST_RELEASE and random.random() < 0.6:
        return random.choice([fixed(last), *earlier[-2:-1]])
    if random.random() < 0.7:
        change = {"bug": random.choice(["body", *BUGS])}
    else:
        change = {"amount": sum(_AMOUNTS) - last["plain"].amount}
    return {
        name: variant._replace(**change) if random.random() < 0.8 else variant
        for name, variant in last.items()
    }
