"""Straight-line functions for the records, and tables of records, that have one layout.

They are quicker than a general loop over fields. Their source is made of numbers and of fragments
from this package, never of names or data. They give no path: after a `Misfit`, or a None for
another layout, the caller goes the general way.
"""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from msgspec.msgpack import Ext

from durable_actors.model.values import leaves, wire
from durable_actors.model.values.shape import DumpOrLoad, Shape

MOST_COLUMNS = 64


class Recipe(NamedTuple):
    """Source for one kind of record, which is called `v`."""

    #: Sets `s` to its state.
    take: str
    #: Whether it has another layout, beyond having other keys.
    differs: str
    #: Makes it from the state `{}`.
    build: str


class Compiled(NamedTuple):
    dump: DumpOrLoad
    dump_table: DumpOrLoad
    load: DumpOrLoad
    load_table: DumpOrLoad


_SOURCE = """
def dump(v, depth, walk):
    if type(v) is not cls: return None
    {take}
    if len(s) != {width} or {differs}: return None
    try: {cells} = {items}
    except KeyError: return None
    return [record, {dumped}]

def dump_table(values, depth, walk):
    {columns} = {lists}
    for v in values:
        {take}
        if len(s) != {width} or {differs}: return None
        try: {appends}
        except KeyError: return None
    return [table, {dumped_columns}]

def load(tree, depth, walk):
    _, {cells} = tree
    {build_loaded}
    return v

def load_table(tree, depth, walk):
    _, {columns} = tree
    values = []
    for {cells} in zip({loaded_columns} strict=True):
        {build}
        values.append(v)
    return values
"""

# In these, # stands for the number of a cell. Atoms and leaves are dealt with in place.
_DUMP_CELL = (
    "a# if type(a#) in direct# else dump_leaf(a#) if type(a#) in leaves# "
    "else shape#.dump(a#, depth, walk)"
)
_LOAD_CELL = (
    "a# if type(a#) in direct# else read#[a#.code](a#.data) "
    "if type(a#) is Ext and a#.code in read# else shape#.load(a#, depth, walk)"
)
_DUMP_COLUMN = (
    "c# if direct#.issuperset(map(type, c#)) else dump_decimals(c#) "
    "if decimal#.issuperset(map(type, c#)) else shape#.dump_list(c#, depth, walk)"
)
_LOAD_COLUMN = (
    "load_decimals(c#) if decimal# and type(c#[0]) is Ext and c#[0].code == DECIMALS "
    "else c# if direct#.issuperset(map(type, c#)) else shape#.load_list(c#, depth, walk)"
)
_SHARED = {
    "Ext": Ext,
    "DECIMALS": wire.DECIMALS,
    **{
        each.__name__: each
        for each in (leaves.dump_leaf, leaves.dump_decimals, leaves.load_decimals)
    },
}


@lru_cache(maxsize=256)
def _code(recipe: Recipe, width: int) -> CodeType:
    def each(text: str, between: str = ", ") -> str:
        return "".join(text.replace("#", str(n)) + between for n in range(width))

    source = _SOURCE.format(
        take=recipe.take,
        differs=recipe.differs,
        width=width,
        cells=each("a#"),
        columns=each("c#"),
        lists=each("[]"),
        items=each("s[key#]"),
        appends=each("c#.append(s[key#])", "; "),
        dumped=each(_DUMP_CELL),
        dumped_columns=each(_DUMP_COLUMN),
        loaded_columns=each(_LOAD_COLUMN),
        build=recipe.build.format(f"{{{each('key#: a#')}}}"),
        build_loaded=recipe.build.format(f"{{{each('key#: ' + _LOAD_CELL)}}}"),
    )
    return compile(source, "<records>", "exec")


def functions(
    recipe: Recipe, header: wire.Header, shapes: Sequence[Shape], **names: Any
) -> Compiled:
    """Each takes the depth of the cells. `names` has `cls`, and what the recipe uses."""
    names |= _SHARED
    names |= {"record": wire.marker(wire.RECORD, header), "table": wire.marker(wire.TABLE, header)}
    for n, (key, shape) in enumerate(zip(header.fields + header.hidden, shapes, strict=True)):
        names |= {f"key{n}": key, f"shape{n}": shape, f"direct{n}": shape.direct}
        names |= {f"leaves{n}": shape.leaves, f"read{n}": leaves.readers(shape.leaves)}
        names[f"decimal{n}"] = shape.leaves & {Decimal}
    exec(_code(recipe, len(shapes)), names)
    # Python tunes code to the globals that it meets, so each layout gets a copy.
    for name in Compiled._fields:
        names[name].__code__ = names[name].__code__.replace()
    return Compiled(*map(names.__getitem__, Compiled._fields))
