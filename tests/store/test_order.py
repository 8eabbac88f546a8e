from contextlib import closing
from itertools import islice
from random import Random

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


def test_letting_go_of_blobs_does_not_pass_over_those_already_let_go(store, monkeypatch):
    passed, scan = [], KeyOrder.scan

    def counted(*arguments):
        for row in scan(*arguments):
            passed.append(row)
            yield row

    monkeypatch.setattr(KeyOrder, "scan", counted)
    with closing(Store(store)) as opened:
        references = BlobReferences(opened)
        for number in range(1, 501):
            references.take(f"blob-{number}", number, 1)
        for number in range(500, 0, -1):
            references.let_go(number)
        assert len(passed) < 3 * 500
        assert list(references.held()) == []
