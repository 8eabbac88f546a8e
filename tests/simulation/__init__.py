"""A deterministic simulation of an engine, its workers and its clients, under faults.

One seed decides everything: the settings, the programs, the order of events and the faults.
`world.py` runs a seed. The checks believe only `Shadow`, a copy of what LMDB has committed.

    python -m tests.simulation --minutes 30
    python -m tests.simulation --seed 17 --trace
"""
