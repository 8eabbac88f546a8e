from contextlib import closing
from itertools import islice
from random import Random

import pytest

from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.store.order import KeyOrder
from durable_actors.store.store import Store


def test_scans_between_writes_give_what_sorting_would():
    random, order, rows = Random(0), KeyOrder(), {}
    for _ in range(300):
        for _ in range(random.choice([0, 1, 5, 100])):
            rows[random.randbytes(2)] = random.choice([None, b"value"])
        start, reverse = random.choice([None, random.randbytes(2)]), random.random() < 0.5
        expected = [
            (key, rows[key])
            for key in sorted(rows, reverse=reverse)
            if start is None or (key <= start if reverse else key >= start)
        ]
        assert list(order.scan(rows, start, reverse)) == expected


def test_a_scan_keeps_its_place_when_another_sorts_keys_in():
    order, rows = KeyOrder(), {bytes([n]): b"" for n in range(100, 200)}
    scan = order.scan(rows, None, False)
    seen = list(islice(scan, 10))
    rows[bytes([1])] = b""
    assert next(order.scan(rows, None, False))[0] == bytes([1])
    assert [key[0] for key, _ in (*seen, *scan)] == list(range(100, 200))


def test_short_scans_of_a_growing_table_do_not_sort_it_again():
    class Key(bytes):
        def __lt__(self, other):
            comparisons.append(None)
            return bytes.__lt__(self, other)

    random, order, rows, comparisons = Random(0), KeyOrder(), {}, []
    for _ in range(2000):
        rows[key := Key(random.randbytes(8))] = b""
        assert next(order.scan(rows, key, False)) == (key, b"")
    assert len(comparisons) < 2000 * 40


@pytest.fixture
def passed(monkeypatch):
    """The rows that scans have gone over."""
    passed, scan = [], KeyOrder.scan

    def counted(*arguments):
        for row in scan(*arguments):
            passed.append(row)
            yield row

    monkeypatch.setattr(KeyOrder, "scan", counted)
    return passed


def test_letting_go_of_blobs_does_not_pass_over_those_already_let_go(store, passed):
    with closing(Store(store)) as opened:
        references = BlobReferences(opened)
        for number in range(1, 501):
            references.take(f"blob-{number}", number, 1)
        for number in range(500, 0, -1):
            references.let_go(number)
        assert len(passed) < 3 * 500
        assert list(references.held()) == []


def test_the_head_of_a_queue_is_found_without_passing_over_what_has_left_it(store, passed):
    with closing(Store(store)) as opened:
        for number in range(1, 600):
            opened.put(b"q", number.to_bytes(8), b"")
            opened.put(b"q", (number - 1).to_bytes(8), None)
            opened.commit()
            assert next(opened.scan(b"q")) == (number.to_bytes(8), b"")
    assert len(passed) < 6 * 600


def test_scans_agree_with_a_dict_through_commits_rollbacks_drops_and_folds(store):
    random, committed = Random(0), {}
    with closing(Store(store)) as opened:
        for _ in range(400):
            model = dict(committed)
            if random.random() < 0.02:
                opened.drop(b"t")
                model.clear()
            for _ in range(random.choice([1, 2, 100])):
                key, value = random.randrange(600).to_bytes(2), random.choice([None, b"a", b"b"])
                opened.put(b"t", key, value)
                model[key] = value
            if (chance := random.random()) < 0.8:
                opened.commit()
                committed = model
            if chance < 0.1:
                opened.fold_slice()
            start, reverse = random.randrange(600).to_bytes(2), random.random() < 0.5
            assert list(opened.scan(b"t", start, reverse)) == [
                (key, value)
                for key, value in sorted(model.items(), reverse=reverse)
                if value is not None and (key <= start if reverse else key >= start)
            ]
            opened.rollback()
