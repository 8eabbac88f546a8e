"""A wall clock that steps, and that can be far ahead for a while."""

from durable_actors.testing.clock import VirtualClock

YEAR = 365 * 24 * 3600.0


class FaultyClock(VirtualClock):
    _wrong_until = 0.0
    has_been_wrong = False

    def step(self, seconds):
        self._origin += seconds

    def go_wrong(self, seconds):
        """Be a year ahead and unsynchronised, and after this long be corrected."""
        self._wrong_until, self.has_been_wrong = self.ticks() + seconds, True

    def correct(self):
        self._wrong_until = 0.0

    def is_synchronised(self):
        return self.ticks() >= self._wrong_until

    def true_wall(self):
        return super().wall()

    def wall(self):
        return self.true_wall() + (0 if self.is_synchronised() else YEAR)
