"""Shapes for pydantic's models and types. If one exists, the application has imported pydantic.

pydantic lets a field hold what its annotation does not describe, and types that only it can read.
So a field is stored in the first of these ways that gives it back: by its annotation, as it is, or
as the JSON that its type parses. Failing those, the whole model is validated again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from durable_actors.model.values import wire
from durable_actors.model.values.attributes import Attribute
from durable_actors.model.values.compiled import Recipe
from durable_actors.model.values.containers import wrong_type
from durable_actors.model.values.derived import Derived, Deriving
from durable_actors.model.values.equality import alike, equal
from durable_actors.model.values.plain import ANY, Plain
from durable_actors.model.values.records import (
    Field,
    Layout,
    Left,
    State,
    is_empty_container,
)
from durable_actors.model.values.scope import scope_of
from durable_actors.model.values.shape import Invalid, LazyShape, Misfit, Shape, Walk, misfit_for

_PARTS = "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
_parts = attrgetter(*_PARTS)
#: In the text of a model's schema, which has those of all that it holds.
_FIELD_NAME = r"'(\w+)': {'type': '(?:model|typed-dict)-field'|(?:name|alias)': '([^']+)'"
_SIMPLE_MODEL = Recipe(
    "s = v.__dict__",
    "v.__pydantic_fields_set__ != given",
    "v = new(cls); set_dict(v, {}); set_pydantic_fields_set(v, given.copy()); "
    "set_pydantic_extra(v, None); set_pydantic_private(v, None)",
)


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and main.BaseModel in cls.__mro__[1:] and hasattr(cls, "model_validate")


class Parsed(Shape):
    """A type such as a URL. With a class, only objects of that are looked at."""

    def __init__(self, name: str, annotation: Any, cls: type = object) -> None:
        self.name, self._annotation, self._cls = name, annotation, cls

    @cached_property
    def _adapter(self) -> Any:
        return sys.modules["pydantic"].TypeAdapter(self._annotation)

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if not isinstance(value, self._cls) or isinstance(value, Iterator):
            raise wrong_type(value, [], self.name)
        with contextlib.suppress(Exception):
            plain = self._adapter.dump_python(value, mode="json", round_trip=True, warnings="error")
            tree = wire.named(self.name, ANY.dump(plain, depth, walk))
            if equal(back := self.load(tree, depth, Walk()), value) and alike(back, value):
                return tree
        raise Misfit(f"{type(value).__name__} would not come back equal", "Use a plain type")

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if walk.is_exact and wire.class_name(tree) != self.name:
            raise self.wrong_tree(tree)
        return self.parse(ANY.load(tree, depth, Walk()))

    def parse(self, plain: Any) -> Any:
        try:
            return self._adapter.validate_python(plain, strict=False)
        except Exception:
            raise Invalid(f"found {type(plain).__name__} that does not parse as its type") from None


class _AnyWay(LazyShape):
    """A field. The name in a mark that begins with "~" says in which other way it is stored."""

    def __init__(
        self, shape: Shape, info: Any, attribute: Shape, shape_of: Callable[[Any], Shape]
    ) -> None:
        self.name, self.direct, self.target = shape.name, shape.direct, shape
        self._others = {
            "~": attribute,
            "~default": LazyShape("", partial(shape_of, type(info.default))),
        }
        if hasattr(info, "rebuild_annotation"):  # a private attribute has no type to parse
            self._others["~parsed"] = Parsed("", info.annotation)
            self._others["~annotated"] = Parsed("", info.rebuild_annotation())

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        try:
            return self.target.dump(value, depth, walk)
        except Misfit:
            for name, shape in self._others.items():
                with contextlib.suppress(Misfit):
                    return wire.named(name, shape.dump_whole(value, depth, Walk()))
            raise

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if wire.code_of(tree) == wire.NAMED:
            if (way := wire.class_name(tree)) in self._others:
                return self._others[way].load_whole(
                    tree[1], depth, Walk(is_exact=way == "~default")
                )
            if way == wire.WHOLE:
                return Derived()
        return self.target.load(tree, depth, walk)


def is_check(cls: Any) -> bool:
    """A class such as `FutureDatetime` has no objects of its own, and only stands for a check."""
    has_objects = cls.__init__ is not object.__init__ or cls.__new__ is not object.__new__
    return hasattr(cls, "__get_pydantic_core_schema__") and not has_objects


def field_of(cls: Any, info: Any, shape: Shape, shape_of: Callable[[Any], Shape]) -> Field:
    """For the `FieldInfo` of a model or a pydantic dataclass, or for a private attribute."""
    factory, is_constant = info.default_factory, "Undefined" not in type(info.default).__name__
    default = info.get_default if is_constant and not factory else None
    is_parsed = getattr(cls, "model_config", {}).get("validate_default")
    if default and hasattr(info, "annotation") and (info.validate_default or is_parsed):
        default = partial(Parsed("", info.rebuild_annotation()).parse, info.default)
    # A private attribute need not have an annotation that says what it holds.
    as_is = ANY if hasattr(info, "annotation") else Attribute(scope_of(cls), shape_of)
    field = _AnyWay(shape, info, as_is, shape_of)
    return Field(
        field, not (is_constant or factory), factory if is_empty_container(factory) else default
    )


class _Input(Plain):
    """Reduces whatever is inside a model to the plain data that validation takes."""

    def dump_other(self, value: Any, depth: int, walk: Walk) -> Any:
        kind = type(value)
        if is_model(kind):
            parts = {name: getattr(value, name, None) for name in kind.model_fields}
            root = kind.__pydantic_root_model__
            plain = parts["root"] if root else parts | (value.__pydantic_extra__ or {})
        elif dataclasses.is_dataclass(kind):
            plain = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        elif isinstance(value, Enum):
            plain = value.value
        elif isinstance(value, dict) or hasattr(value, "_asdict"):
            plain = dict(value) if isinstance(value, dict) else value._asdict()
        elif isinstance(value, Iterator):  # converting it would use it up
            return super().dump_other(value, depth, walk)
        else:
            plain = sys.modules["pydantic_core"].to_jsonable_python(value)
        return self.dump(plain, depth, walk)


_INPUT = _Input()


class ModelShape(Deriving):
    def __init__(
        self, cls: Any, declared: Callable[[bool], dict[str, Field]], attribute: Shape
    ) -> None:
        super().__init__(cls, partial(declared, False), attribute)
        self._find_private = partial(declared, True)
        self.is_root = cls.__pydantic_root_model__
        self._origin = cls.__pydantic_generic_metadata__["origin"] or cls
        slots = vars(sys.modules["pydantic.main"].BaseModel)
        setters = {f"set_{name[2:-2]}": slots[name].__set__ for name in _PARTS}
        self._ingredients = {"new": object.__new__, **setters}
        self._takes_extra = cls.model_config.get("extra") == "allow"
        if not (cls.__private_attributes__ or self._takes_extra):
            self._recipe = _SIMPLE_MODEL

    @cached_property
    def _private(self) -> dict[str, Field]:
        return self._find_private()

    def _is_ours(self, kind: Any) -> bool:
        """`Page`, `Page[int]` and `Page[str]` stand for each other, if the fields fit."""
        generic = getattr(kind, "__pydantic_generic_metadata__", {})
        return (generic.get("origin") or kind) is self._origin

    def _class_named(self, name: str) -> Any:
        forms = [self._cls, self._origin, *filter(self._is_ours, self._origin.__subclasses__())]
        return next((form for form in forms if form.__name__ == name), self._cls)

    def _state(self, value: Any) -> Any:
        state, given, extra, private = _parts(value)
        state = state | (private or {}) | ({wire.EXTRA: extra} if extra else {})
        return self._mark_derived(state), given

    def _build(self, plan: Layout, state: State) -> Any:
        extra = state.pop(wire.EXTRA, {} if self._takes_extra else None)
        private = {name: state.pop(name) for name in self._private if name in state}
        parts = state, plan.given.union(extra or ()), extra, private if self._private else None
        if extra and plan.changes:
            self._promote(state, extra)
        value = object.__new__(plan.cls)
        for name, part in zip(_PARTS, parts, strict=True):
            if not self.is_root or part is not None:  # it has None for these in its class
                object.__setattr__(value, name, part)
        return value

    def _promote(self, state: State, extra: State) -> None:
        """An extra field may have been declared since."""
        for name in extra.keys() & self._fields.keys():
            shape, tree = self._shape(name), ANY.dump(extra.pop(name), 0, Walk())
            [state[name]] = shape.each(shape.load, [tree], 0, Walk(is_exact=True), f".{name}")

    def _aids(self, value: Any, left: Left) -> Iterator[Callable[[], State]]:
        """Nothing, if `model_post_init` will do, or else data to validate."""
        if not self._fields.keys() & left.keys():
            yield dict
        yield lambda: {wire.WHOLE: _INPUT.dump(value, 0, Walk())}
        yield lambda: {wire.WHOLE: value.model_dump(mode="json", round_trip=True, warnings=False)}

    def _run_hook(self, plan: Layout, state: State) -> Any:
        try:
            if wire.WHOLE in state:
                value = self._cls.model_validate(state[wire.WHOLE], strict=False, by_name=True)
            else:
                value = self._build(plan, state)
                object.__setattr__(value, _PARTS[-1], None)  # or pydantic would set no defaults
                value.model_post_init(None)
        except Exception as error:
            raise self._rejected(error) from None
        object.__setattr__(value, _PARTS[1], plan.given.union(value.model_extra or ()))
        return value

    def _overwrite(self, value: Any, state: State) -> None:
        for name, part in state.items():
            if name == wire.EXTRA:
                object.__setattr__(value, _PARTS[2], part)
            else:
                (value.__pydantic_private__ if name in self._private else vars(value))[name] = part

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        plain, fields = ANY.load(tree, depth, Walk()), self._cls.model_fields
        # A model's own data goes by name, also where one field's alias is another's name.
        is_crossed = any(f.validation_alias in [*fields.keys() - {n}] for n, f in fields.items())
        by_alias = not (is_crossed and type(plain) is dict and plain.keys() == fields.keys())
        try:  # lax even for a strict model, which would refuse an enum's value for the enum
            return self._cls.model_validate(plain, strict=False, by_name=True, by_alias=by_alias)
        except sys.modules["pydantic_core"].ValidationError as error:
            first = error.errors()[0]
            misfit = misfit_for(error)(f"pydantic reports {first['type']!r} for {self.name}")
            raise self._placed(misfit, first["loc"], plain) from None
        except Exception as error:
            raise self._rejected(error) from None

    def _placed(self, misfit: Misfit, location: tuple[Any, ...], plain: Any) -> Misfit:
        """A location also has the keys of dicts, which are values, and the members of unions."""
        names = re.findall(_FIELD_NAME, repr(self._cls.__pydantic_core_schema__))
        declared = {name or alias for name, alias in names}
        for step in location:
            if isinstance(plain, list) and type(step) is int:
                misfit.path += (f"[{step}]",)
                plain = plain[step] if step < len(plain) else None
            elif isinstance(plain, dict) and (step in declared or step in plain):
                misfit.path += (f".{step}" if step in declared else "[<key>]",)
                plain = plain.get(step)
        return misfit
