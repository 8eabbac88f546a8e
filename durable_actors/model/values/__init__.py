"""The value codec: Python values to msgpack and back, guided by annotations.

One promise holds throughout: what `pack` accepts, `unpack` gives back equal and of the
same type. Anything else is refused where it is sent, while the sender can still fix it.

    value  <-- Shape.dump / load -->  tree  <-- wire.encode / decode -->  bytes

The bytes describe built-in types fully and never name a class. A dataclass is stored as
a dict of its fields and an enum as its value, so a reader without the code sees plain
data, a writer without the code can send plain data, and classes can be moved or renamed.
"""

from durable_actors.model.values.annotations import shape_of
from durable_actors.model.values.callables import result_shape
from durable_actors.model.values.equality import same
from durable_actors.model.values.parameters import UNTYPED, Parameters
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.shape import Shape

__all__ = ["ANY", "UNTYPED", "Parameters", "Shape", "result_shape", "same", "shape_of"]
