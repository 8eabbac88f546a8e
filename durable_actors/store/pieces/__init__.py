"""Large values in a file that cannot grow.

LMDB keeps a large value in consecutive pages, and the free pages of a full store are scattered.
So a write that finds no such run cuts its large values into pieces of one page each, for which any
free page will do, and leaves a small manifest in each value's place.

A piece is an ordinary row of the sorted data, under a name that no table has. So it is sealed,
counted and checked like any other, and a store that has no pieces pays nothing for them.
"""
