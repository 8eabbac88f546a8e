"""Shapes for models and for pydantic's dataclasses.

A model is rebuilt by setting its four parts. If a field cannot be stored in any way, the whole
model is stored as plain data and validated again.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cached_property, partial
from itertools import product
from operator import attrgetter
from typing import Any

from durable_actors.model.values import hooks, wire
from durable_actors.model.values.classes import BY_NAME, DataclassShape
from durable_actors.model.values.compiled import Recipe
from durable_actors.model.values.derived import Deriving
from durable_actors.model.values.equality import alike
from durable_actors.model.values.plain import Plain
from durable_actors.model.values.pydantic_types.checks import constraints_of
from durable_actors.model.values.pydantic_types.validation import is_model, keys_of, validated
from durable_actors.model.values.records import (
    Attributes,
    Field,
    Layout,
    Left,
)
from durable_actors.model.values.shape import Shape, Walk

_PARTS = "__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"
_parts = attrgetter(*_PARTS)
_SIMPLE_MODEL = Recipe(
    "s = v.__dict__",
    "v.__pydantic_fields_set__ != given",
    "v = new(cls); set_dict(v, {}); set_pydantic_fields_set(v, given.copy()); "
    "set_pydantic_extra(v, None); set_pydantic_private(v, None)",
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
        self, cls: Any, declared: Callable[[bool], dict[str, Field]], attribute: Shape, extra: Shape
    ) -> None:
        super().__init__(cls, partial(declared, False), attribute)
        self._extra = extra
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

    @cached_property
    def _sets_in_fields(self) -> bool:
        return hooks.set_in_fields(self._cls)

    @cached_property
    def _asks_what_was_set(self) -> bool:
        return hooks.ask_what_was_set(self._cls)

    def outline(self) -> tuple[object, Sequence[Shape]]:
        own, parts = super().outline()
        infos = sorted(self._cls.model_fields.items())
        keys = [
            (keys_of(name, info), constraints_of(info, info.annotation)) for name, info in infos
        ]
        return (own, keys, self._cls.model_config.get("extra")), parts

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

    def _build(self, plan: Layout, state: Attributes) -> Any:
        extra = state.pop(wire.EXTRA, {} if self._takes_extra else None)
        private = {name: state.pop(name) for name in self._private if name in state}
        promoted = self._promote(plan, state, extra) if extra and plan.gained else ()
        given = plan.given.union(extra or (), promoted)
        parts = state, given, extra, private if self._private else None
        value = object.__new__(plan.cls)
        for name, part in zip(_PARTS, parts, strict=True):
            if not self.is_root or part is not None:  # it has None for these in its class
                object.__setattr__(value, name, part)
        return value

    def _promote(self, plan: Layout, state: Attributes, extra: Attributes) -> list[str]:
        """An extra field may have been declared since, under that name or with it as an alias."""
        promoted = []
        for name in filter(self._fields.__contains__, plan.gained):
            keys = keys_of(name, self._cls.model_fields[name])
            if (key := next((each for each in (*keys[1:], name) if each in extra), None)) is None:
                continue
            shape, tree = self._shape(name), self._extra.dump({key: extra.pop(key)}, 0, Walk())[key]
            [state[name]] = shape.each(shape.load, [tree], 0, Walk(is_exact=True), f".{name}")
            promoted.append(name)
        return promoted

    def _aids(self, value: Any, left: Left) -> Iterator[Callable[[], Attributes]]:
        """Nothing, if `model_post_init` will do, or else data to validate."""
        if not self._fields.keys() & left.keys():
            yield dict
        yield lambda: {wire.WHOLE: _INPUT.dump(value, 0, Walk())}
        yield lambda: {wire.WHOLE: value.model_dump(mode="json", round_trip=True, warnings=False)}

    def _run_hook(self, plan: Layout, state: Attributes) -> Any:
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

    def _remakes(self, plan: Layout) -> Iterator[Callable[[Attributes], Any]]:
        """A field may not pass its validation twice: a check may lapse, and `Json` takes text."""
        for gives_all, as_input, aliases in product(
            (False, True) if self._fields.keys() & plan.header.unset else (False,),
            (False, True),
            (self._aliases, {}) if self._aliases else ({},),
        ):
            yield partial(self._revalidate, plan, gives_all, as_input, aliases)
        decorators = self._cls.__pydantic_decorators__
        if not (
            any(each.info.mode != "after" for each in decorators.model_validators.values())
            or decorators.root_validators
            or self._cls.__pydantic_custom_init__
            or self._sets_in_fields
            or any(hooks.validates_default(self._cls, name) for name in plan.gained)
        ):
            yield partial(self._finish, plan)

    def _unhooked(self, plan: Layout, stored: Attributes) -> Any:
        """A model of the stored fields and the new ones' defaults, with no private attributes."""
        new = {name: make() for name, make in plan.changes.items() if make}
        fields = {
            n: stored[n] if n in stored else new[n] for n in self._fields if n in stored | new
        }
        known = {*self._fields, *plan.header.hidden}
        extra = {name: part for name, part in stored.items() if name not in known}
        value = self._build(plan, fields | ({wire.EXTRA: extra} if extra else {}))
        if not self.is_root or self._private:
            object.__setattr__(value, _PARTS[-1], None)  # or pydantic would set no defaults
        return value

    def _finish(self, plan: Layout, stored: Attributes) -> Any:
        """Run only the hooks that follow the validation of the fields."""
        value = self._unhooked(plan, stored)
        value.model_post_init(None)
        for each in self._cls.__pydantic_decorators__.model_validators.values():
            value = each.func(value)
        return value

    def _revalidate(
        self,
        plan: Layout,
        gives_all: bool,
        as_input: bool,
        aliases: dict[str, str],
        stored: Attributes,
    ) -> Any:
        given = {name: part for name, part in stored.items() if name not in plan.header.hidden}
        for name in given.keys() & plan.header.unset:
            # One that a factory or an earlier default has filled in must be given, to stay so.
            if (
                not gives_all
                and (default := self._fields[name].default)
                and alike(default(), given[name])
            ):
                del given[name]
            elif self._asks_what_was_set:
                raise LookupError(f"the hooks would take {name!r} for a field that was set")
        if as_input:
            model = self._unhooked(plan, stored)
            dumped = model.model_dump(round_trip=True, by_alias=False, warnings=False)
            dumped = {"root": dumped} if self.is_root else dumped
            # Only what became text is taken, so that the objects inside stay as they are.
            given |= {n: dumped[n] for n in given if type(dumped.get(n)) in (str, bytes)}
        keyed = {aliases.get(name, name): part for name, part in given.items()}
        data = keyed.get("root", stored["root"]) if self.is_root else keyed
        value = plan.cls.model_validate(data, strict=False, by_name=True, by_alias=bool(aliases))
        value.model_fields_set.difference_update(plan.header.unset)
        return value

    def _overwrite(self, value: Any, state: Attributes) -> None:
        for name, part in state.items():
            if name == wire.EXTRA:
                object.__setattr__(value, _PARTS[2], part)
            else:
                (value.__pydantic_private__ if name in self._private else vars(value))[name] = part

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        return validated(self, self._cls.model_validate, tree, depth, walk)


class PydanticDataclassShape(DataclassShape):
    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        if wire.kind_of(tree) is not dict or walk.is_replay:
            return super()._validate(tree, depth, walk)
        names, infos = BY_NAME.load(tree, depth, walk).keys(), self._cls.__pydantic_fields__
        if self._cls.__pydantic_config__.get("extra") != "allow":
            self._check_known(names, [k for n in self._inputs for k in keys_of(n, infos.get(n))])
        validate = self._cls.__pydantic_validator__.validate_python
        if walk.is_raw or walk.reads_json or names != self._fields.keys():
            return validated(self, validate, tree, depth, walk)
        # It may be an object's own data, which no validator must convert a second time.
        if walk.is_first and not (self._is_constructible or walk.may_be_old):
            validated(self, validate, tree, depth, Walk())
        return super()._validate(tree, depth, walk)
