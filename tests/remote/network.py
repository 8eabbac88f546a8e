"""Two hosts on a private link. All of it, the filters too, is inside their own namespaces."""

import os
import shutil
import subprocess
import uuid

#: From the range that is reserved for documentation.
ENGINE_IP, WORKER_IP = "192.0.2.1", "192.0.2.2"


class Unavailable(Exception):
    pass


def tool(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if found is None:
        raise Unavailable(f"`{name}` is missing; install iproute2 and nftables")
    return found


def run(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unavailable(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


class Network:
    def __init__(self, cleanup):
        ip, self._nft = tool("ip"), tool("nft")
        near, far = (f"durable-{uuid.uuid4().hex[:12]}" for _ in range(2))
        for name in (near, far):
            run(ip, "netns", "add", name)
            cleanup.callback(run, ip, "netns", "delete", name)
        run(ip, "-n", near, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", far)
        for name, address in ((near, ENGINE_IP), (far, WORKER_IP)):
            run(ip, "-n", name, "address", "add", f"{address}/30", "dev", "wire")
            for device in ("lo", "wire"):
                run(ip, "-n", name, "link", "set", device, "up")
        #: What to put before a command to run it on each host.
        self.near, self.far = ([ip, "netns", "exec", name] for name in (near, far))
        self.lose(0)

    def lose(self, percent):
        """Drop this share of the packets, both ways. They go on arrival, so no sender is told."""
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        rule = f'iifname "wire" {chance} counter drop;' if percent else ""
        rules = f"""
            flush ruleset
            table inet faults {{
                chain input {{
                    type filter hook input priority 0; {rule}
                }}
            }}
        """
        for host in (self.near, self.far):
            run(*host, self._nft, "-f", "-", text=rules)

    def dropped(self):
        listings = (run(*host, self._nft, "list", "ruleset") for host in (self.near, self.far))
        return sum(int(text.partition("packets")[2].split()[0]) for text in listings)
