import pytest

from durable_actors.codecs import Combined, Encrypt, Offload
from tests.codecs.sample import (
    KEYS,
)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def blobs(tmp_path):
    return tmp_path / "blobs"


@pytest.fixture
def codec(blobs):
    return Combined(Encrypt(KEYS, "old"), Offload(blobs, threshold=1000))
