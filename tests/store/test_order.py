from itertools import islice
from random import Random

from durable_actors.store.order import KeyOrder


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
