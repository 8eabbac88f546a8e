"""One seed with accounts. The storm, the calm and the draining are those of `World`."""

from dataclasses import replace
from unittest.mock import patch

from durable_actors.runtime.actors import administration, line, turns
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors import records
from durable_actors.runtime.tables.actors.inboxes import Inbox
from tests.simulation.actors import indexes, releases
from tests.simulation.actors.clients import WISHES, ActorClient
from tests.simulation.actors.engine import ActorEngine
from tests.simulation.actors.oracle import ActorOracle, entry_in
from tests.simulation.actors.programs import Programs
from tests.simulation.actors.witness import MANY_MESSAGES, Witness
from tests.simulation.violation import require
from tests.simulation.world import World


class ActorWorld(World):
    oracle_type, client_type, engine_type = ActorOracle, ActorClient, ActorEngine
    releases, indexes, usual_wishes = releases, indexes, WISHES

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        choice = self.random.choice
        self.settings = replace(self.settings, max_inbox=choice([4, MANY_MESSAGES, MANY_MESSAGES]))
        self.outside = Witness(self)
        self.oracle, self.programs = ActorOracle(self), Programs(self.random)
        self._chances["failed method"] = choice([0, 0.05, 0.3])
        self._chances["stuck migration"] = choice([0, 0.2])
        self.has_stuck_migration = False

    @property
    def has_had_bad_code(self):
        """Whether an actor has had a reason to be blocked."""
        versions = [release.version for release in self._releases]
        has_bug = any(release.bug in ("async", "migrate") for release in self._releases)
        return has_bug or versions != sorted(versions) or self.has_stuck_migration

    def _shrink_bounds(self, undo):
        super()._shrink_bounds(undo)
        for module, name, small in [
            (line, "MOST_STEPS", [1, 3]),
            (line, "_MOST_TOUCHED", [1]),
            (turns, "_MOST_TIMERS", [1]),
            (administration, "_PAGE", [2]),
            (records, "_MOST_INLINE", [0]),
        ]:
            choices = small + [getattr(module, name)] * 2
            value = small[0] if "small bounds" in self.stress else self.random.choice(choices)
            self.note(name, value)
            undo.enter_context(patch.object(module, name, value))

    def _mend_code(self):
        if (release := releases.fixed(self._releases)) != self._releases[-1]:
            self._deploy(release)
        if self.engine is None:
            self._boot()

    def _calm(self):
        super()._calm()
        oracle = self.oracle
        failed = (
            each.message
            for record, _ in oracle.accounts.values()
            for _, each in Inbox(oracle.tables, record).failed()
        )
        entries = (entry_in(oracle.plain(message).arguments) for message in failed)
        oracle.ledger.check_nothing_is_lost({entry.token for entry in entries if entry})

    def _check_room(self):
        token = self.clients[0].start_large()
        self._settle(self._leftovers, lambda: None, "a drained store has room")
        require(token in self.oracle.ledger.entries, "a drained store has room")

    def _remains(self):
        return super()._remains() or list(self.oracle.accounts)

    def _leftovers(self):
        left, live = super()._leftovers(), self.engine.loop.cache.live
        idle = [record.number for record, _ in self.oracle.accounts.values()]
        if set(live) <= set(idle):  # those that exist may stay in the cache
            left = {what: found for what, found in left.items() if what not in ("actors", "cache")}
        for id, (record, _) in self.oracle.accounts.items():
            if record.messages > record.failed or record.running or record.holder or record.reason:
                left[id] = record
        if claims := self.oracle.shadow.scan(keys.CLAIMS):
            left["waits for actors"] = len(claims)
        return left
