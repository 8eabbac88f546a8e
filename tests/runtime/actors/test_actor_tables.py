"""A `Table` behaves as a sorted dict does, whatever is stored and whatever is only changed."""

from itertools import islice

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from durable_actors import Actor, Blocked, Table, method
from durable_actors.store.order import KeyOrder
from durable_actors.workflow.actors import row_keys

TEXTS = st.text(st.sampled_from("\0a\xff\ud800\U0010ffff"), max_size=3)
BYTES = st.lists(st.sampled_from([0, 1, 255]), max_size=3).map(bytes)
INTS = st.integers(-(2**70), 2**70) | st.integers(-300, 300)
KEYS = [
    INTS,
    TEXTS,
    BYTES,
    st.tuples(TEXTS, INTS),
    st.lists(st.tuples(BYTES), max_size=2).map(tuple),
]


@settings(derandomize=True, max_examples=300, database=None)
@given(st.one_of([st.lists(each, max_size=8) for each in KEYS]))
def test_keys_come_back_and_sort_as_they_do_in_python(keys):
    assert [row_keys.decode(code) for code in sorted(map(row_keys.encode, keys))] == sorted(keys)


def play(rows, scan, moves):
    seen = []
    for move, key, other in moves:
        if move == "set":
            rows.update({each: [other] for each in range(key, key + 1 + other % 7)})
        elif move == "pop":
            seen.append(rows.pop(key, None))
        elif move == "append":
            rows.get(key, []).append(other)
        elif move == "clear" and key < 5:
            rows.clear()
        elif move == "drain":
            seen += [rows.pop(each) for each, _ in islice(scan(None, None, key % 2), other % 4)]
        else:
            bounds = (None if each < 5 else each for each in (key, other))
            seen.append([[k, [*v]] for k, v in scan(*bounds, move == "back")])
        seen += len(rows), key in rows
    return seen


class Shelf(Actor):
    rows: Table[int, list[int]]
    pairs: Table[tuple[str, int], int]

    @method
    def play(self, ctx, moves: list[tuple[str, int, int]]) -> list:
        return play(self.rows, self.rows.scan, moves)

    @method
    async def play_slowly(self, ctx, moves: list[tuple[str, int, int]]) -> list:
        seen = play(self.rows, self.rows.scan, moves)
        await ctx.sleep(0)
        return seen

    @method
    def by_prefix(self, ctx) -> list:
        self.pairs.update({(site, n): n for site in ("a", "ab", "b") for n in (1, 2)})
        return [list(self.pairs.scan(("a",), ("a\0",))), list(reversed(self.pairs))[:1]]

    @method
    def cycle(self, ctx, key: int) -> None:
        self.rows[key] = []
        if len(self.rows) > 10:
            del self.rows[next(iter(self.rows))]


MOVES = st.sampled_from(["set", "set", "pop", "append", "clear", "drain", "scan", "back"])
MESSAGES = st.lists(st.lists(st.tuples(MOVES, st.integers(0, 30), st.integers(0, 30))), max_size=5)


def test_a_table_behaves_as_a_sorted_dict(open_engine):
    engine, ids = open_engine(Shelf), iter(range(10**6))

    @settings(
        derandomize=True,
        max_examples=150,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(MESSAGES)
    def check(messages):
        shelf, model = Shelf.at(str(next(ids))), {}

        def scan(start, stop, reverse):
            keys = (k for k in sorted(model, reverse=reverse) if (start or 0) <= k < (stop or 99))
            return ((key, model[key]) for key in keys)

        for index, moves in enumerate([*messages, [("scan", 0, 0)]]):
            call = (shelf.play_slowly if index % 3 == 2 else shelf.play)(moves)
            assert engine.ask(call) == play(model, scan, moves)

    check()


def test_a_bound_may_be_the_beginning_of_a_tuple(open_engine):
    found = open_engine(Shelf).ask(Shelf.at("s").by_prefix())
    assert found == [[(("a", 1), 1), (("a", 2), 2)], [("b", 2)]]


@pytest.mark.no_audit  # which passes them
def test_a_queue_does_not_pass_the_rows_that_it_has_deleted(open_engine, monkeypatch):
    engine, passed, scan = open_engine(Shelf), [], KeyOrder.scan
    engine.tell_many([Shelf.at("s").cycle(key) for key in range(2_000)])
    engine.ask(Shelf.at("s").cycle(2_000))
    monkeypatch.setattr(
        KeyOrder, "scan", lambda *given: (passed.append(0) or r for r in scan(*given))
    )
    engine.ask(Shelf.at("s").cycle(2_001))
    assert 0 < len(passed) < 20


def test_a_table_that_a_migration_leaves_behind_blocks_nothing(open_engine):
    def shelf(version, *tables):
        def put(self, ctx):
            for name in tables:
                getattr(self, name)[len(getattr(self, name))] = 0
            return [len(getattr(self, name)) for name in tables]

        members = {"__annotations__": dict.fromkeys(tables, Table[int, int]), "put": method(put)}
        return type("Shelf", (Actor,), members, name="Shelf", version=version)

    put = Actor.named("Shelf").at("one").put
    assert open_engine(shelf(1, "old", "new")).ask(put()) == [1, 1]
    assert [open_engine(shelf(2, "new")).ask(put()) for _ in range(2)] == [[2], [3]]
    with pytest.raises(Blocked, match="the stored table 'new' has rows"):
        open_engine(shelf(2)).ask(put())
    assert open_engine(shelf(3, "old")).ask(put()) == [2]
