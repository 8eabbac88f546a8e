"""Plain arguments are validated once, by `start`, although they are offloaded."""

from dataclasses import dataclass, field
from pathlib import Path
from uuid import UUID, uuid4

import pytest

from durable_actors import AlreadyExists, BadValue, workflow
from tests.codecs.sample import BIG, files, has_marker
from tests.waiting import until

made = []


@dataclass
class Upload:
    path: Path
    text: str
    id: UUID = field(default_factory=uuid4)

    def __post_init__(self):
        if not self.path.exists():
            raise ValueError("there is no such file")
        made.append(self.id)


@workflow
async def take(ctx, upload: Upload) -> UUID:
    return upload.id


def named(path, text=BIG):
    return workflow.named("take")({"path": path, "text": text})


def test_a_check_may_lapse_before_the_run_begins_and_before_a_repeat(
    open_engine, codec, store, blobs, tmp_path
):
    made.clear()
    (path := tmp_path / "file").touch()
    engine = open_engine(take, codec=codec)
    engine.start(named(path), "it", paused=True)
    assert engine.start(named(path), "it").id == "it"
    with pytest.raises(AlreadyExists):
        engine.start(named(path, BIG * 2), "it")
    path.unlink()
    engine = open_engine(take, codec=codec)
    handle = engine.start(named(path), "it")
    handle.resume()
    assert handle.result() == made[0]
    assert not has_marker(store)
    handle.purge()
    until(lambda: not files(blobs))


def test_invalid_ones_are_refused_and_leave_nothing(open_engine, codec, blobs, tmp_path):
    engine = open_engine(take, codec=codec)
    with pytest.raises(BadValue, match="argument upload"):
        engine.start_many([named(tmp_path), named(tmp_path / "missing")])
    assert not list(engine.instances())
    until(lambda: not files(blobs))
