"""The value codec: Python values to msgpack and back, guided by annotations.

What `pack` accepts, `unpack` gives back as it was, without running the class's code. Anything
else is refused where it is sent, while the sender can still fix it.

    value  <-- Shape.dump / load -->  tree  <-- wire.encode / decode -->  bytes

An object of a class is stored with a *mark*. A reader without the annotation ignores that and sees
plain data. Plain data under an annotation has no mark, and so is known to need validation.
"""

from durable_actors.model.values.annotations import result_shape, shape_of
from durable_actors.model.values.equality import difference, divergence, same, sketch
from durable_actors.model.values.parameters import UNTYPED, Parameters, joined
from durable_actors.model.values.plain import ANY, pack_raw
from durable_actors.model.values.pydantic_types.checks import stands_for
from durable_actors.model.values.pydantic_types.validation import check_whole, keys_of
from durable_actors.model.values.shape import (
    Shape,
    Walk,
    findings,
    is_outdated,
    is_rejected,
    is_unreadable,
)

__all__ = [
    "ANY",
    "UNTYPED",
    "Parameters",
    "Shape",
    "Walk",
    "check_whole",
    "difference",
    "divergence",
    "findings",
    "is_outdated",
    "is_rejected",
    "is_unreadable",
    "joined",
    "keys_of",
    "pack_raw",
    "result_shape",
    "same",
    "shape_of",
    "sketch",
    "stands_for",
]
