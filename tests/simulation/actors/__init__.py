"""Actors, locks and `atomic` in the same simulation, under the same faults.

The actors are accounts. Each message that takes effect writes one `Entry` in its account's journal,
which says who sent it, in which order, within which lock, and what else must have happened. The
`Ledger` reads those as they are committed, and needs nothing else of the engine.

    code       the accounts and workflows, in each release;  programs  what they are given to do
    clients    requests and answers;  witness  what they and the code have said
    engine     stuck methods and migrations;  releases  what can be deployed
    ledger     money, exactly once, order and exclusion;  waits  whether a `Deadlock` is real
    oracle     reads each commit;  indexes  accounts and derived rows;  world  runs a seed

A deadlock that is missed shows when the faults have ended and something does not finish.
"""
