import pytest

from tests.runtime.actors.bank import Account, Bank


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def restart(open_engine, bank):
    """Opens an engine with the shared code and more. With no arguments, it has the same again."""
    last = [(), {}]

    def restart(*code, **settings):
        if code or settings:
            last[:] = code, settings
        return open_engine(Account, bank, *last[0], **last[1])

    return restart
