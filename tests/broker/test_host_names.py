"""Names are looked up in a hosts file of our own, inside a network that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.remote.network import Unavailable, run, tool

HOSTS = "127.0.0.1 localhost four.test both.test\n::1 six.test both.test ip6-localhost\n"

PROGRAM = """
import pathlib, sys
from tests.broker.network import Network, ask

net = Network(pathlib.Path(sys.argv[1]))
try:
    key = net.key("operator")
    for port, pair in enumerate(sys.argv[2:], 7000):
        listen, connect = pair.split()
        net.broker.bind(f"tcp://{listen}:{port}", net.keyring)
        answer = ask(net.client(f"tcp://{connect}:{port}", key), pair.encode())
        net.until(answer.done)
        print(answer.result().decode())
finally:
    net.close()
"""

IPV4 = ["127.0.0.1 four.test", "127.0.0.1 both.test", "both.test 127.0.0.1"]
IPV6 = ["[::1] six.test", "[::1] both.test", "six.test [::1]", "ip6-localhost six.test"]


@pytest.mark.parametrize("has_ipv6", [True, False])
def test_a_name_is_reached_by_whichever_address_works(tmp_path, has_ipv6):
    (tmp_path / "hosts").write_text(HOSTS)
    try:
        steps = [f"mount --bind {tmp_path}/hosts /etc/hosts", f"{tool('ip')} link set lo up"]
        if not has_ipv6:
            steps.append(f"{tool('ip')} address delete ::1/128 dev lo")
        inside = [tool("unshare"), "-mn", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh"]
        run(*inside, "true")
    except Unavailable as error:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"namespaces cannot be used here: {error}")
    pairs = IPV4 + IPV6 if has_ipv6 else IPV4
    command = [*inside, sys.executable, "-c", PROGRAM, tmp_path, *pairs]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=50)
    assert said.splitlines() == pairs
