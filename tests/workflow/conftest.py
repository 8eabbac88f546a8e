import pytest

from tests.runtime.conftest import clock  # noqa: F401
from tests.workflow.scene import Gates, echo, fail


@pytest.fixture
def gates():
    return Gates()


@pytest.fixture
def start(open_engine, gates):
    """Starts a call as instance "it". Calling it again restarts the engine and attaches."""

    def start(call, *code, **settings):
        start.engine = open_engine(call.definition, echo, fail, gates, *code, **settings)
        return start.engine.start(call, id="it", if_exists="attach")

    return start
