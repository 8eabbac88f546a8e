"""A store that format 1 had filled, and then wedged by draining it, drains within its bound."""

import json
import tarfile
from pathlib import Path

import pytest

from durable_actors import maintenance
from tests.golden import wedge_flows as flows
from tests.waiting import until

pytestmark = [pytest.mark.no_audit, pytest.mark.slow]


def unpack(name, store):
    """Returns how many signals the store has accepted, and those that have been uploaded."""
    store.mkdir(mode=0o700)
    with tarfile.open(Path(__file__).with_name("format-1-wedges.tar.xz")) as archive:
        for file in ("format", "data.mdb"):
            (store / file).write_bytes(archive.extractfile(f"{name}/{file}").read())
        return json.load(archive.extractfile(f"{name}/progress"))


@pytest.mark.parametrize("name", flows.SHAPES)
def test_it_drains_completely(open_engine, store, monkeypatch, name):
    monkeypatch.setattr(flows, "uploaded", [])
    shape, (accepted, before) = flows.SHAPES[name], unpack(name, store)
    engine = open_engine(*flows.CODE, max_size=flows.MAX_SIZE, codec=shape.codec)
    until(lambda: {*before, *flows.numbers(flows.uploaded)} == set(range(accepted)), 50)
    engine.close()

    after = flows.numbers(flows.uploaded)
    assert flows.uploaded == [flows.batch(number, shape.signal_bytes) for number in after]
    # Only a call whose result had found no room is made again.
    assert len(before) + len(after) <= accepted + shape.instances
    for instance in range(shape.instances):
        own = [number for number in after if number % shape.instances == instance]
        assert own == sorted(own)
    assert maintenance.verify(store) == []
    assert (store / "data.mdb").stat().st_size <= flows.MAX_SIZE
