"""A deterministic simulation of an engine, its workers and its clients, under faults.

One seed decides everything: the settings, the programs, the order of events and the faults.
`world.py` runs a seed. The checks believe only `Shadow`, a copy of what LMDB has committed.

Among the faults are deploys of buggy code (`releases.py`), and restores of the store while workers
and clients live on (`backups.py`). A restore takes the oracle back too, all but `Outside`.

Some seeds have a codec with a blob store that fails (`blobs.py`), a `max_size` that large values
fill, or trees of children. Every seed ends by purging all, after which no row or blob may be left.
`actors/` runs actors, locks and `atomic` under the same faults, with judges of its own.

    python -m tests.simulation --minutes 30
    python -m tests.simulation --seed 17 --trace
    python -m tests.simulation --stress deploy update
    python -m tests.simulation --stress codec max_size tree
    python -m tests.simulation --actors --count 20000
"""
