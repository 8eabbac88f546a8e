"""A firmware rollout: a canary, an approval, then the rest. If it fails, all are rolled back.

`python examples/rollout.py` runs it on a simulated fleet.
"""

import tempfile
from datetime import timedelta

from durable_actors import Context, Engine, Retry, Signal, TimedOut, activity, workflow

APPROVAL_TIMEOUT = timedelta(hours=24)
AT_ONCE = 20

approved = Signal("approved", str)


class Unhealthy(Exception):
    pass


class Fleet:
    """Simulated devices. A real one would talk to them, with the same methods."""

    def __init__(self, devices: list[str], version: str) -> None:
        self.running = dict.fromkeys(devices, version)
        self.flashed = dict(self.running)
        self.boots = dict.fromkeys(devices, 0)
        #: Pairs of a device and a version that does not work on it.
        self.faults: set[tuple[str, str]] = set()

    @activity(retry=Retry(attempts=5))
    def inspect(self, device: str) -> tuple[str, int]:
        """Its version, and the id of its current boot."""
        return self.running[device], self.boots[device]

    @activity(retry=Retry(attempts=5), timeout=600)
    def flash(self, device: str, version: str) -> None:
        self.flashed[device] = version

    @activity(retry=Retry(attempts=5))
    def reboot(self, device: str, boot: int) -> None:
        """End that boot.

        If the worker runs on the device, this kills it before it can report, and the activity is
        delivered again. By then the boot is another, so the device does not reboot for ever.
        """
        if self.boots[device] == boot:
            self.boots[device] += 1
            self.running[device] = self.flashed[device]

    @activity(retry=Retry(attempts=10, first_delay=5))
    def verify(self, device: str, version: str) -> None:
        """The retries give the device time to come up."""
        if self.running[device] != version or (device, version) in self.faults:
            raise Unhealthy(f"{device} does not work with {version}")


@workflow
async def install(ctx: Context, device: str, version: str) -> None:
    _, boot = await Fleet.inspect(device)
    await Fleet.flash(device, version)
    await Fleet.reboot(device, boot)
    await Fleet.verify(device, version)


@workflow
async def rollout(ctx: Context, devices: list[str], version: str) -> str:
    """Returns who approved it."""
    done: list[str] = []

    async def upgrade(device: str) -> None:
        previous, _ = await Fleet.inspect(device)
        # Before the step, because an install that fails half-way needs undoing too.
        ctx.undo(install(device, previous))
        await install(device, version)
        done.append(device)
        ctx.set_progress(f"{len(done)} of {len(devices)} devices")

    ctx.set_tags(firmware=version)
    canary, *rest = devices
    await upgrade(canary)
    try:
        approver = await ctx.receive(approved, timeout=APPROVAL_TIMEOUT)
    except TimedOut:
        ctx.log.warning("nobody approved %s, so the canary is rolled back", version)
        raise
    await ctx.gather(*(upgrade(device) for device in rest), limit=AT_ONCE)
    return approver


def main() -> None:
    devices = [f"pump-{number}" for number in range(1, 6)]
    fleet = Fleet(devices, "1.0")
    # The simulated fleet forgets everything at exit, so the store does too.
    with tempfile.TemporaryDirectory() as store, Engine(store, [rollout, install, fleet]) as engine:
        handle = engine.start(rollout(devices, "2.0"), id="firmware-2.0")
        handle.send(approved, "ops")
        print(f"Approved by {handle.result()}; upgraded {handle.info().progress}.")


if __name__ == "__main__":
    main()
