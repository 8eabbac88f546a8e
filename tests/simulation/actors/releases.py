"""The versions of the accounts that can be deployed."""

from tests.simulation.actors.code import Release

FIRST_RELEASE = Release()


def fixed(earlier):
    """It has no bug, and fits whatever any of these has stored."""
    return Release(max(release.version for release in earlier))


def draw(random, earlier):
    """The release to follow these: a fix, a rollback, a new version or a new bug."""
    last = earlier[-1]
    if last != fixed(earlier) and random.random() < 0.6:
        return fixed(earlier)
    if len(earlier) > 1 and random.random() < 0.2:
        return earlier[-2]
    bug = random.choice([None, None, "def", "async", "migrate"])
    return Release(last.version + (bug in (None, "migrate")), bug)
