"""What a call costs, in counts of work and never in time."""

import gc

from durable_actors import Actor, Context, Table, method
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.workflow.machine import Transaction


class Tally(Actor):
    counts: Table[str, int]

    @method
    def add(self, ctx: Context, word: str) -> int:
        self.counts[word] = self.counts.get(word, 0) + 1
        return self.counts[word]


def test_a_def_method_leaves_nothing_for_the_collector(open_engine):
    def transactions():
        return sum(type(each) is Transaction for each in gc.get_objects())

    engine = open_engine(Tally)
    gc.disable()
    try:
        before = transactions()
        assert [engine.ask(Tally.at("it").add("a")) for _ in range(3)] == [1, 2, 3]
        assert transactions() <= before
    finally:
        gc.enable()


def test_a_row_that_is_read_and_then_written_is_fetched_once(open_engine, monkeypatch):
    engine, fetched, get = open_engine(Tally), [], TableRows.get
    engine.ask(Tally.at("it").add("a"))
    monkeypatch.setattr(TableRows, "get", lambda *given: fetched.append(given) or get(*given))
    assert [engine.ask(Tally.at("it").add(word)) for word in "abab"] == [2, 1, 3, 2]
    assert len(fetched) == 4
