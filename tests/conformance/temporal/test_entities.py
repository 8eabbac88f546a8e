"""What is refused of actors on Temporal."""

import pytest

from durable_actors import Blocked, Refused, workflow
from tests.conformance.hosts import PATIENCE
from tests.runtime.actors.bank import Account, ann

pytestmark = pytest.mark.temporal


def test_actors_are_refused_by_name(temporal):
    @workflow
    async def teller(ctx):
        ctx.tell(teller())

    with pytest.raises(Refused, match="actor class 'Account' is not supported"):
        temporal.open(Account)
    with pytest.raises(Blocked, match=r"ctx\.tell, at test_entities\.py:\d+, is not supported"):
        temporal.start(teller()).result(PATIENCE)
    with pytest.raises(Refused, match=r"ask\(\) is not supported"):
        temporal.engine.ask(ann.deposit(1))
