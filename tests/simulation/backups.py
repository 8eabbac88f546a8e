"""Takes the store back to an earlier moment, and the oracle's accounts of it too."""

import shutil

from durable_actors import maintenance
from tests.simulation.holdings import names_in

_MOST = 3


class Backups:
    def __init__(self, world):
        self._world = world
        self._kept = []

    def __bool__(self):
        return bool(self._kept)

    def take(self):
        """Between two turns, as a file system's snapshot. LMDB cannot be opened twice in here."""
        world = self._world
        if len(self._kept) < _MOST:
            folder = world.path.with_name(f"backup-{len(self._kept)}")
            shutil.copytree(world.path, folder)
            oracle = world.oracle.copy()
            if world.blobs.is_offloading:  # a mere copy would lose its blobs to the original
                snapshot = folder.rename(folder.with_name("snapshot"))
                with world.blobs.spared():
                    maintenance.backup(snapshot, folder, codec=world.settings.codec)
                shutil.rmtree(snapshot)
                oracle.shadow.keep_only(oracle.tables.is_worth_copying)
            self._kept.append((folder, oracle))

    def restore(self):
        """By the command, or by putting the files back. No engine may run."""
        world = self._world
        folder, oracle = world.random.choice(self._kept)
        self._forget(oracle.copy())
        if world.random.random() < 0.3:
            with world.blobs.spared():
                aside = maintenance.restore(folder, world.path, codec=world.settings.codec).aside
            if aside:
                shutil.rmtree(aside)
            world.oracle.shadow.keep_only(world.oracle.tables.is_worth_copying)
        else:
            shutil.rmtree(world.path)
            shutil.copytree(folder, world.path)

    def wipe(self):
        self._forget(self._world.oracle_type(self._world))
        shutil.rmtree(self._world.path)
        self._world.path.mkdir()

    def _revive_blobs_on_their_way(self):
        """A known limit: a repeat may need a blob that the store before has deleted."""
        world = self._world
        names = names_in(
            item[2] for each in world.workers for item in each.session._results.values()
        )
        names.update(*(blobs for client in world.clients for blobs in client.unanswered.values()))
        world.blobs.live |= {name: world.blobs.archive[name] for name in sorted(names)}

    def _forget(self, oracle):
        world = self._world
        world.oracle = oracle
        world.outside.restores += 1
        self._revive_blobs_on_their_way()
        for worker in world.workers:
            for wire in worker.wires:
                wire.has_lapsed = True  # no limit can count tasks that the store never knew of
