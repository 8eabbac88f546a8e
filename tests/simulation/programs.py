"""Draws programs for `workflows.py` to interpret. Each ends by itself, given its signals.

A program is a list of statements, and a statement is its kind followed by its arguments.
"""

WORKFLOWS = ["plain", "plain", "generator", "retried", "timed"]
#: Clients, parents and senders share these, so that they meet.
IDS = ["i0", "i1", "i2", "i3"]
SIGNALS = [*["a", "b", "handled", "handled"] * 3, "fatal"]

#: The depth and width of a tree of children.
_TREES = [(4, 1), (14, 1), (1, 5), (1, 18), (3, 2)]
#: The sizes of large values, for a store of 2 MiB. The last never fits.
SIZES = [*[3_000, 40_000, 40_000, 150_000, 150_000, 400_000] * 3, 1_100_000]
BULKS = ["result", "result", "arguments", "child", "signal", "item"]
_SECONDS = [0, 0.1, 1, 4, 15]
_LEAVES = {
    "call": 12,
    "sleep": 2,
    "sleep_until": 1,
    "receive": 3,
    "wait_until": 1,
    "send": 2,
    "record": 1,
    "patch": 1,
    "show": 2,
    "undo": 1,
    "fail": 0.5,
}
_ALL = _LEAVES | dict.fromkeys(["gather", "race", "attempt", "child"], 3)
_ALL |= dict.fromkeys(["shield", "spawn", "cancel", "finally"], 1.5)


def draw(random, depth=2):
    program = _block(random, depth, most=4)
    if depth and random.random() < 0.12:
        return _consumer(random, runs=random.randint(2, 4))
    if random.random() < 0.15:
        program.append(["continue", random.choice(WORKFLOWS), draw(random, max(depth - 1, 0))])
    elif depth and random.random() < 0.2:
        undos = [_undo(random) for _ in range(random.randint(1, 3))]
        program = [*undos, *program[: random.randint(0, 2)], ["fail"]]
    elif depth and random.random() < 0.25:
        program.insert(1, ["receive", "rare", None])  # so that deploys find instances at rest
    return program


def tree(random):
    """Its leaves mostly wait or fail, so that a cancel or a redrive has all of it to go through."""
    leaf = [
        ["sleep", random.choice([0, 4, 15])],
        *random.choice([[], [["fail"]], _block(random, 0)]),
    ]
    options = _some(random, on_parent_close=["abandon", "terminate"], cleanup_timeout=[0.5])
    return [["tree", *random.choice(_TREES), leaf, options]]


def with_bulk(random, program):
    for _ in range(random.randint(0, 3)):
        bulk = ["bulk", random.choice(BULKS), random.choice(SIZES)]
        program.insert(random.randrange(len(program)), bulk)
    return program


def _consumer(random, runs):
    """It takes a few signals in each run, so that the rest are passed on."""
    program = [["sleep", random.choice([0, 1, 4])]]
    for _ in range(random.randint(1, 3)):
        receives = [["receive", name, random.choice([1, 4])] for name in random.sample("ab", 2)]
        program.append(random.choice([*receives, ["race", receives, True]]))
    if runs > 1:
        return [*program, ["continue", random.choice(WORKFLOWS), _consumer(random, runs - 1)]]
    return program + random.choice([[], [["fail"]], _block(random, 0)])


def _undo(random):
    if random.random() < 0.2:
        return ["undo", random.choice(WORKFLOWS), _block(random, 0), {}]
    *call, options = _activity(random)
    return ["undo", *call, options | random.choice([{}, {"retry": 1}])]


def _block(random, depth, most=2):
    return [_statement(random, depth) for _ in range(random.randint(1, most))]


def _statement(random, depth):
    kinds, choice = _ALL if depth else _LEAVES, random.choice
    [kind] = random.choices(list(kinds), list(kinds.values()))
    match kind:
        case "call" | "undo":
            return [kind, *_activity(random)]
        case "sleep" | "sleep_until" | "wait_until":
            return [kind, choice(_SECONDS)]
        case "receive":
            return [kind, choice("ab"), choice([*_SECONDS, None])]
        case "send":
            return [kind, choice([*IDS, None]), choice(SIGNALS)]
        case "patch":
            return [kind, choice("pq")]
        case "gather":
            return [kind, _block(random, depth - 1, 4), choice([None, 1, 2]), choice([True, False])]
        case "race":
            return [kind, _block(random, depth - 1, 3), choice([True, False])]
        case "cancel":
            return [kind, _statement(random, depth - 1), choice(_SECONDS)]
        case "finally":
            return [kind, _block(random, depth - 1), _block(random, 0)]
        case "attempt" | "shield" | "spawn":
            return [kind, _block(random, depth - 1)]
        case "child":
            options = _some(
                random,
                id=IDS,
                on_parent_close=["cancel", "abandon", "terminate"],
                timeout=[1, 10],
                total_timeout=[2, 20],
                cleanup_timeout=[0.5, 5],
                retry=[2],
            )
            return [kind, choice(WORKFLOWS), draw(random, depth - 1), options]
    return [kind]


def _activity(random):
    name = random.choice(["free", "free", "careful", "limited", "rated"])
    options = _some(
        random,
        timeout=[0.5, 5],
        total_timeout=[1, 20],
        queue_timeout=[0.5, 10],
        heartbeat_timeout=[1.5],
        on_parent_close=["abandon", "cancel"],
        priority=[1],
        queue=["other"],
    )
    if random.random() < 0.6:
        options["retry"] = random.choice([2, 3, 5])
    return name, random.choice([0, 0, 0, 0.2, 2, 8]), random.choice([0, 0, 0, 0, 1, 2]), options


def _some(random, **choices):
    return {name: random.choice(of) for name, of in choices.items() if random.random() < 0.15}
