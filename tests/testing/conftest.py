# By import, so that these tests also run where the entry point is not installed.
from pytest_durable_actors import virtual_engine  # noqa: F401
