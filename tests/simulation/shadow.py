"""What has been committed, in plain dictionaries. A `Catalog` can read it as it does a store.

It shares no logic with the store's layers and folds, so it can be their judge.
"""

from collections import defaultdict

from tests.simulation.violation import require


class Shadow:
    def __init__(self):
        self.tables, self.logs = defaultdict(dict), defaultdict(list)

    def apply(self, layer):
        for name in layer.dropped:
            for known in (self.tables, self.logs):
                if name in known:
                    known[name].clear()
        for name, rows in layer.rows.items():
            table = self.tables[name]
            for key, value in rows.items():
                if value is None:
                    table.pop(key, None)
                else:
                    table[key] = value
        for name, stretch in layer.logs.items():
            log = self.logs[name]
            require(stretch.first == len(log), "histories have no gaps", name, stretch.first)
            log += stretch.entries

    def copy(self):
        other = Shadow()
        other.tables |= {name: dict(table) for name, table in self.tables.items()}
        other.logs |= {name: list(log) for name, log in self.logs.items()}
        return other

    def keep_only(self, is_wanted):
        for name, table in self.tables.items():
            for key in [key for key in table if not is_wanted(name + key)]:
                del table[key]

    def compare(self, store):
        """Names stay when their contents go, so what should be gone is looked for too."""
        for name in self.tables:
            found = list(store.scan(name))
            require(found == self.scan(name), "the store keeps what it committed", name, found)
        for name, log in self.logs.items():
            require(list(store.entries(name)) == log, "the store keeps what it committed", name)

    def get(self, table, key):
        return self.tables.get(table, {}).get(key)

    def scan(self, table, start=None, reverse=False, within=b""):
        rows = sorted(self.tables.get(table, {}).items(), reverse=reverse)
        if start is not None:
            rows = [row for row in rows if (row[0] <= start if reverse else row[0] >= start)]
        return [row for row in rows if row[0].startswith(within)] if within else rows

    def entries(self, log, start=0):
        return iter(self.logs.get(log, [])[start:])

    def last_entry(self, log):
        return next(reversed(self.logs.get(log, [])), None)
