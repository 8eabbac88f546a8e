"""Draws the programs of async methods and workflows. A step names a `do_` of the `Interpreter`."""

from tests.simulation.actors.code import IDS

_WEIGHTS = {
    "ask": 5,
    "insist": 3,
    "pay": 2,
    "tell": 3,
    "burst": 1.5,
    "timeout": 1,
    "race": 0.7,
    "drop": 0.7,
    "start": 2,
    "join": 2,
    "atomic": 2.5,
    "lock": 5,
    "both": 1,
    "raced": 0.7,
    "child": 1,
    "read": 0.7,
    "sleep": 4,
    "activity": 1,
    "fail": 0.3,
    "bug": 0.5,
}
_NESTING = ("lock", "both", "raced", "child")
_SENDING = ("ask", "tell", "burst")


class Programs:
    def __init__(self, random, seconds=(0.05, 0.3, 1, 3)):
        self._random, self._seconds = random, seconds
        self._weights = {verb: n * random.choice([0, 1, 1, 3]) for verb, n in _WEIGHTS.items()}
        self._weights["sleep"] += 1
        self._weights["lock"] += 2

    def body(self, depth=2):
        """For an async method: its name and its program."""
        return self._random.choice(["work", "work", "work", "hurry"]), self.draw(depth)

    def draw(self, depth=2, locked=()):
        """`locked` has the accounts of the innermost lock."""
        weights = {verb: n for verb, n in self._weights.items() if depth or verb not in _NESTING}
        count = self._random.randint(1, 3)
        verbs = self._random.choices(list(weights), list(weights.values()), k=count)
        return [self._step(verb, depth, locked) for verb in verbs]

    def _step(self, verb, depth, locked):
        random, choice = self._random, self._random.choice
        seconds, cents = choice(self._seconds), random.randint(1, 99)
        target = choice(locked if locked and random.random() < 0.7 else IDS)
        body = self.body(depth - 1) if depth and random.random() < 0.4 else None
        match verb:
            case "ask" | "insist" | "drop" | "start":
                return [verb, target, body]
            case "pay":
                return [verb, target, cents]
            case "tell":
                return [verb, target, body, choice([None, None, None, seconds])]
            case "burst":
                return [verb, target, random.randint(2, 4)]
            case "timeout" | "race":
                return [verb, target, body, seconds]
            case "atomic":
                return [verb, target, choice(IDS), cents, random.random() < 0.7]
            case "lock":
                ids = sorted({choice(IDS), choice(IDS)})
                first, last = (self._step(choice(_SENDING), 0, ids) for _ in range(2))
                program = [first, *self.draw(depth - 1, ids), last][choice([0, 0, 1]) :]
                return [verb, ids, choice([None, None, seconds]), program]
            case "both":
                return [verb, self.draw(depth - 1, locked), self.draw(depth - 1, locked)]
            case "raced":
                return [verb, self.draw(depth - 1), seconds]
            case "child":
                return [verb, self.draw(depth - 1)]
            case "read":
                return [verb, target]
            case "sleep" | "activity":
                return [verb, seconds]
        return [verb]
