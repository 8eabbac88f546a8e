"""Which faults happen, and when. Every choice comes from one seeded generator.

By default a fault must not fail a workflow that is correct. So it takes no virtual time (the
back-off that follows is cut short, and nothing crashes while a mock takes time), and an attempt
that it has used up is made good if the activity turns out to need it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from durable_actors.model.errors import BadValue
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Duration, seconds
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.instances import activities
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.rows import PendingActivity
from durable_actors.testing.attempts import Performance
from durable_actors.testing.errors import InjectedFault
from durable_actors.testing.stage import Stage

FAULTS_PER_CALL = 2
#: Each restart replays all that went before, so after this many steps they thin out.
DENSE_STEPS = 100


@dataclass(frozen=True)
class Faults:
    """What `explore` does to a scenario. The numbers are chances, from 0 to 1."""

    #: Of a restart after a step. None varies with the seed: always, sometimes or never.
    restarts: float | None = None
    #: That an attempt has its effect and its result is lost, so that it is delivered again.
    duplicates: float = 0.25
    #: That an attempt fails, before or after its effect, if its retry policy allows another.
    failures: float = 0.25
    #: Whether activities that are under way together finish in any order.
    reorder: bool = True
    #: That an attempt fails when no other will follow. The workflow sees this one.
    final_failures: float = 0.0
    #: Each attempt takes up to this much longer, so that it may time out or lose a race.
    delay: Duration = 0
    #: That a crash comes after methods of actors have run and before their commit, so that they
    #: run again.
    lost_commits: float = 0.25

    def __post_init__(self) -> None:
        seconds(self.delay, "the delay")
        for name in ("restarts", "duplicates", "failures", "final_failures", "lost_commits"):
            chance = getattr(self, name)
            is_chance = isinstance(chance, int | float) and 0 <= chance <= 1
            if not is_chance and (name, chance) != ("restarts", None):
                raise BadValue(f"{name} must be a chance from 0 to 1, not {chance!r}")


NO_FAULTS = Faults(restarts=0, duplicates=0, failures=0, reorder=False, lost_commits=0)


class Injector:
    def __init__(self, faults: Faults, seed: int) -> None:
        self.faults = faults
        #: What was done, in words.
        self.log: list[str] = []
        self.restarts = 0
        self._random = Random(f"faults {seed}")
        self._usual_restarts = (1.0, 0.3, 0.0)[seed % 3]
        self._steps = 0
        #: Turns in which methods ran, and how many of the last were lost in a row.
        self._method_turns = self._lost_in_a_row = 0
        #: By run id and call: faults so far, and attempts that they used up.
        self._suffered: Counter[tuple[str, int]] = Counter()
        self._owed: Counter[tuple[str, int]] = Counter()

    def wants_restart(self) -> bool:
        """Asked after each step."""
        chance = self._usual_restarts if self.faults.restarts is None else self.faults.restarts
        self._steps += 1
        wanted = self._happens(chance * min(1, DENSE_STEPS / self._steps) ** 2)
        self.restarts += wanted
        return wanted

    def loses_commit(self, actors: list[LiveActor]) -> bool:
        """Asked before the commit of a turn in which these actors have run methods."""
        self._method_turns += 1
        chance = self.faults.lost_commits * min(1, DENSE_STEPS / self._method_turns) ** 2
        is_lost = self._lost_in_a_row < FAULTS_PER_CALL and self._happens(chance)
        self._lost_in_a_row = self._lost_in_a_row + 1 if is_lost else 0
        if is_lost:
            more = f" and {len(actors) - 1:,} more" if len(actors) > 1 else ""
            self.log.append(f"{actors[0]}{more}: a commit was lost, so its methods ran again")
        return is_lost

    def choose(self, unstarted: list[bytes]) -> list[bytes]:
        """The tasks to run before the next turn."""
        return [self._random.choice(unstarted)] if self.faults.reorder and unstarted else unstarted

    def perform(
        self, stage: Stage, performance: Performance, run: Callable[[Performance], None]
    ) -> None:
        """Run an attempt, or not, and perhaps change how it ends."""
        if self.faults is NO_FAULTS or (pending := _pending_activity(stage, performance)) is None:
            return run(performance)
        faults, call, retry = (
            self.faults,
            (pending.run_id, pending.command.call),
            pending.command.options.retry,
        )
        failure = Failure.of(InjectedFault("explore made this attempt fail"))
        is_retried = retry is not None and retry.allows(pending.attempt, failure)
        is_spared = self._suffered[call] >= FAULTS_PER_CALL
        failures = 0 if is_spared else faults.failures
        fails = self._happens(failures if is_retried else faults.final_failures)
        is_early = fails and self._happens(0.5)
        if not is_early:
            run(performance)
        ending = performance.ending
        if isinstance(ending, Failure):
            is_last = retry is not None and retry.is_last(pending.attempt)
            if retry and is_last and self._owed[call] and retry.allows(0, ending):
                self._owed[call] -= 1
                self._note(performance, "was delivered again, for the attempt that a fault used")
                performance.ending = None
        elif fails:
            self._owed[call] += 1
            when = "before" if is_early else "after"
            self._spoil(performance, failure, f"failed {when} its effect")
        elif not is_spared and self._happens(faults.duplicates):
            self._spoil(performance, None, "had its effect, and its result was lost")
        elif faults.delay:
            delay = self._random.uniform(0, seconds(faults.delay, "the delay"))
            self._note(performance, f"took {delay:.3g} s longer")
            performance.spend(delay)

    def excuse(self, stage: Stage) -> None:
        """Before a commit: end the back-offs that faults have caused."""
        if self.faults is not NO_FAULTS:
            for instance in stage.loop.cache.touched(Instance):
                activities.hasten(instance, _waits_for_a_fault)

    def _happens(self, chance: float) -> bool:
        return chance > 0 and self._random.random() < chance

    def _spoil(self, performance: Performance, ending: Failure | None, news: str) -> None:
        task = performance.attempt.task
        self._suffered[task.run_id, task.call] += 1
        performance.ending, performance.length = ending, 0.0
        performance.checkpoints.clear()
        self._note(performance, news)

    def _note(self, performance: Performance, news: str) -> None:
        task, name = performance.attempt.task, performance.attempt.activity.name
        self.log.append(
            f"{task.instance_id} call {task.call}: attempt {task.attempt} of {name} {news}"
        )


def _pending_activity(stage: Stage, performance: Performance) -> PendingActivity | None:
    number, run, call, _ = activities.address_of(performance.attempt.task_id)
    instance = stage.loop.cache.live.get(number)
    return instance.activities.get((run, call)) if isinstance(instance, Instance) else None


def _waits_for_a_fault(pending: PendingActivity) -> bool:
    is_injected = pending.failure is not None and pending.failure.matches(InjectedFault)
    return is_injected or pending.losses > activities.FREE_LOSSES
