from tests.cli.conftest import cli  # noqa: F401
from tests.runtime.conftest import disk  # noqa: F401
