import pytest

from tests.conformance.actors.ledgers import Ledger


@pytest.fixture
def ann(host):
    return Ledger.at(host.id("ann"))


@pytest.fixture
def bob(host):
    return Ledger.at(host.id("bob"))
