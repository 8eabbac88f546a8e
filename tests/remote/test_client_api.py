"""The tests of an engine's own client API, run again through a `Client`."""

import pytest

from tests.client.test_blocking import *  # noqa: F403
from tests.client.test_talking import *  # noqa: F403


@pytest.fixture(params=["ipc", "tcp"])
def scheme(request):
    return request.param


@pytest.fixture
def open_engine(site):
    def open_engine(*code, **settings):
        site.open(*code, threads=4, **settings)
        return site.client(code=code)

    return open_engine
