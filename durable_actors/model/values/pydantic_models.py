"""The shape of a pydantic model, which is loaded by the model's own validation.

Validators can do anything, so the only way to know that a model will come back equal is
to try: `dump` loads what it made and compares. It tries the fields as they are first,
which keeps bytes, zones and tuples exact, then the model's own JSON form, which honours
custom serializers.

pydantic is never imported here. If a model exists, the application has imported it.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from enum import Enum
from typing import Any

from durable_actors.model.values.equality import equal
from durable_actors.model.values.plain import ANY, Plain
from durable_actors.model.values.records import changed, check_class, rejected
from durable_actors.model.values.shape import Memo, Misfit, Shape


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel) and hasattr(cls, "model_validate")


class _Fields(Plain):
    """Reduces whatever is inside a model to the plain data that validation takes."""

    def dump_other(self, value: Any, depth: int, memo: Memo) -> Any:
        kind = type(value)
        if is_model(kind):
            parts = {name: getattr(value, name, None) for name in kind.model_fields}
            root = kind.__pydantic_root_model__
            plain = parts["root"] if root else parts | (value.__pydantic_extra__ or {})
        elif dataclasses.is_dataclass(kind):
            plain = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        elif isinstance(value, Enum):
            plain = value.value
        elif isinstance(value, tuple) and hasattr(value, "_asdict"):
            plain = value._asdict()
        elif isinstance(value, dict):
            plain = dict(value)
        elif hasattr(kind, "__next__"):  # converting an iterator would use it up
            return super().dump_other(value, depth, memo)
        else:
            try:
                plain = sys.modules["pydantic_core"].to_jsonable_python(value)
            except Exception:
                return super().dump_other(value, depth, memo)
        return self.dump(plain, depth, memo)


_FIELDS = _Fields()


class ModelShape(Shape):
    def __init__(self, cls: Any) -> None:
        self.name = cls.__name__
        self.keeps_atoms = False  # a root model or a validator may take one
        self._cls = cls
        # Lax even for a strict model, which would refuse an enum's value for the enum.
        self._options = {"strict": False}
        if "by_name" in inspect.signature(cls.model_validate).parameters:  # pydantic 2.11
            self._options["by_name"] = True

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        check_class(value, self._cls)
        try:
            return self._checked(_FIELDS.dump(value, depth, memo), value, depth, memo)
        except Misfit as misfit:
            try:
                plain = value.model_dump(
                    mode="json",
                    round_trip=True,
                    by_alias="by_name" not in self._options,
                    warnings=False,
                )
                return self._checked(ANY.dump(plain, depth, memo), value, depth, memo)
            except Exception:
                raise misfit from None

    def _checked(self, tree: Any, value: Any, depth: int, memo: Memo) -> Any:
        if not equal(self.load(tree, depth, memo), value):
            raise changed(self._cls)
        return tree

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        plain = ANY.load(tree, depth, memo)
        try:
            return self._cls.model_validate(plain, **self._options)
        except Exception as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> Misfit:
        if not isinstance(error, sys.modules["pydantic_core"].ValidationError):
            return rejected(self._cls, error)
        first = error.errors()[0]
        misfit = Misfit(f"pydantic reports {first['type']!r} for {self.name}")
        # Further into the location there may be dict keys, which are values.
        name = first["loc"][0] if first["loc"] else None
        return misfit.within(f".{name}") if name in self._cls.model_fields else misfit
