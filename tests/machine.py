"""What a test does when this machine lacks something that it needs."""

import os

import pytest


def unavailable(why):
    """Skip, except in CI, where a skip would go unseen."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(why)
