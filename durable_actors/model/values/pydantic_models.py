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
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime
from enum import Enum
from functools import cached_property, partial
from operator import attrgetter
from types import GenericAlias, UnionType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from msgspec.msgpack import Ext

from durable_actors.model.values import hooks, wire
from durable_actors.model.values.attributes import Attribute
from durable_actors.model.values.classes import BY_NAME, DataclassShape
from durable_actors.model.values.compiled import Recipe
from durable_actors.model.values.containers import wrong_type
from durable_actors.model.values.derived import Derived, Deriving
from durable_actors.model.values.equality import alike, attributes_of, equal, is_record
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
_CONVERTERS = ("BeforeValidator", "WrapValidator", "PlainValidator")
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
        value = self.parse(plain := ANY.load(tree, depth, Walk()))
        if wire.code_of(tree) != wire.NAMED:
            walk.has_validated = True
            if walk.is_typed:
                _check_kept(plain, value)
        return value

    def parse(self, plain: Any) -> Any:
        try:
            return self._adapter.validate_python(plain, strict=False)
        except Exception:
            raise Invalid(f"found {type(plain).__name__} that does not parse as its type") from None


def keys_of(name: str, info: Any) -> list[Any]:
    """Those under which plain data may have a field."""
    alias = getattr(info, "validation_alias", None)
    choices = getattr(alias, "choices", [alias] if alias else [])
    return [name, *(getattr(each, "path", [each])[0] for each in choices)]


def _check_kept(plain: Any, value: Any) -> None:
    """Raise unless validation has neither dropped nor altered any of `plain`."""
    if getattr(value, "__pydantic_root_model__", False):
        return _check_kept(plain, value.root)
    value = value.value if isinstance(value, Enum) else value
    if type(plain) is dict and (is_record(value) or isinstance(value, dict)):
        infos, parts = getattr(type(value), "__pydantic_fields__", {}), {}
        for name, part in (attributes_of(value) if is_record(value) else value).items():
            label = f".{name}" if name in infos else "[<key>]"
            for key in keys_of(name.value if isinstance(name, Enum) else name, infos.get(name)):
                parts[key] = label, part
        if not plain.keys() <= parts.keys():
            problem = f"the stored data has a key that {type(value).__name__} would drop"
            raise Misfit(problem, "Put its type back")
        pairs = [(each, *parts[key]) for key, each in plain.items()]
    elif type(plain) in (list, tuple) and isinstance(value, Sequence) and len(plain) == len(value):
        pairs = [(each, f"[{n}]", value[n]) for n, each in enumerate(plain)]
    else:
        is_spelled = (
            type(plain) is str
            and type(value) not in wire.ATOMS
            and (
                plain
                in (
                    str(value),
                    sys.modules["pydantic_core"].to_jsonable_python(value, fallback=str),
                )
            )
        )
        is_widened = (type(plain), type(value)) == (int, float) and plain == value
        if is_spelled or is_widened or equal(plain, value):
            return None
        problem = f"the stored {type(plain).__name__} would be altered by its new type"
        raise Misfit(problem, "Put its type back")
    for each, label, part in pairs:
        try:
            _check_kept(each, part)
        except Misfit as misfit:
            raise misfit.within(label) from None
    return None


def _kinds(annotation: Any, has_enum_values: bool) -> set[str]:
    """What an annotation is made of, in words that no renaming changes."""
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _kinds(args[0], has_enum_values)
    found = {kind for each in args for kind in _kinds(each, has_enum_values)}
    if origin is UnionType or not isinstance(origin, type):
        return found | _kinds(type(origin), has_enum_values) if isinstance(origin, Enum) else found
    if issubclass(origin, Enum):
        return {"value" if has_enum_values else "enum"}
    is_known = origin.__module__.partition(".")[0] in (*sys.stdlib_module_names, "pydantic")
    return found | {origin.__name__ if is_known and not is_model(origin) else "class"}


class _AnyWay(LazyShape):
    """A field. The name in a mark that begins with "~" says in which other way it is stored.

    The mark also has the field's `kinds`, since it excuses the value only from that annotation.
    """

    def __init__(
        self,
        shape: Shape,
        info: Any,
        attribute: Shape,
        shape_of: Callable[[Any], Shape],
        kinds: set[str],
    ) -> None:
        self.name, self.target = shape.name, shape
        self.direct, self.leaves = shape.direct, shape.leaves
        self._kinds, self._detail = kinds, " ".join(sorted(kinds))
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
                    return wire.named(
                        f"{name}[{self._detail}", shape.dump_whole(value, depth, Walk())
                    )
            raise

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if type(tree) is list and tree and type(tree[0]) is Ext and tree[0].code == wire.NAMED:
            way, _, kinds = str(tree[0].data, "utf-8").partition("[")
            if way in self._others:
                if kinds != self._detail and not self._kinds.issuperset(kinds.split()):
                    return self.target.load(tree[1], depth, walk)
                return self._others[way].load_whole(
                    tree[1], depth, Walk(is_exact=way == "~default")
                )
            if way == wire.WHOLE:
                return Derived()
        return self.target.load(tree, depth, walk)


def stands_for(cls: Any) -> Any:
    """A class such as `FutureDatetime` has no objects of its own. It checks those of another."""
    if not isinstance(cls, type) or not hasattr(cls, "__get_pydantic_core_schema__"):
        return cls
    if any(getattr(cls, name) is not getattr(object, name) for name in ("__init__", "__new__")):
        return cls
    is_stock = cls.__module__.startswith("pydantic.")
    bases = {"Datetime": datetime, "Date": date, "Str": str} if is_stock else {}
    return next((base for end, base in bases.items() if cls.__name__.endswith(end)), Any)


def _parts_of(annotation: Any, has_keys: bool, seen: tuple[Any, ...] = ()) -> Iterator[Any]:
    """An annotation and all that it is made of, and if `has_keys` the keys of typed dicts too."""
    yield annotation
    inner, origin = list(get_args(annotation)), get_origin(annotation) or annotation
    if all(origin is not each for each in seen):
        with contextlib.suppress(NameError, TypeError):
            if type(origin).__name__ == "TypeAliasType":
                inner.append(origin.__value__)
            elif has_keys and hasattr(origin, "__required_keys__"):
                inner += get_type_hints(origin, include_extras=True).values()
    for each in inner:
        yield from _parts_of(each, has_keys, (*seen, origin))


def _is_check(part: Any) -> bool:
    if type(part).__module__.startswith(("pydantic.", "annotated_types")):
        # A `Field(...)` may have only a description. A model's class has such a type too.
        return not isinstance(part, type) and bool(getattr(part, "metadata", True))
    return stands_for(part) is not part


def checked(shape: Shape, annotation: Any) -> Shape | None:
    """`shape` with the checks of an annotation outside a model, such as `PositiveInt`, if any."""
    has_checks = "pydantic" in sys.modules and any(map(_is_check, _parts_of(annotation, True)))
    return Checked(shape, annotation) if has_checks else None


class Checked(Shape):
    """Checks input. What it packs has a label that says that it is not input."""

    def __init__(self, shape: Shape, annotation: Any) -> None:
        self.name, self._shape, self._annotation = shape.name, shape, annotation
        self._checks = [part for part in _parts_of(annotation, False) if _is_check(part)]
        self.converts = any(type(each).__name__ in _CONVERTERS for each in self._checks)

    @cached_property
    def _adapter(self) -> Any:
        """None if only the keys of a typed dict have checks, or pydantic cannot read it."""
        if not self._checks:
            return None
        with contextlib.suppress(Exception):
            adapter = sys.modules["pydantic"].TypeAdapter(
                GenericAlias(tuple, self._annotation), config={"arbitrary_types_allowed": True}
            )
            return adapter if adapter.pydantic_complete else None

    @property
    def unchecked(self) -> Shape:
        return self._shape

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return "", [self._shape]

    def _check(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python([value])[0] if self._adapter else value
        except sys.modules["pydantic_core"].ValidationError as error:
            raise _reported(error, self.name, None, None) from None
        except Exception as error:
            raise Misfit(f"checking it raised {type(error).__name__}") from None

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        return wire.named(wire.CHECKED, self._shape.dump(value, depth, walk))

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        is_input = not (walk.is_typed or walk.is_replay or walk.may_be_old)
        walk.is_checked |= is_input
        try:
            value = self._shape.load(tree, depth, walk)
        except Misfit:
            if not (is_input and self.converts and self._adapter):
                raise
            value = ANY.load(tree, depth, Walk())
        walk.has_validated |= is_input
        return self._check(value) if is_input else value


def field_of(cls: Any, info: Any, shape: Shape, shape_of: Callable[[Any], Shape]) -> Field:
    """For the `FieldInfo` of a model or a pydantic dataclass, or for a private attribute."""
    factory, is_constant = info.default_factory, "Undefined" not in type(info.default).__name__
    default = info.get_default if is_constant and not factory else None
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    is_parsed = config.get("validate_default")
    if default and hasattr(info, "annotation") and (info.validate_default or is_parsed):
        default = partial(Parsed("", info.rebuild_annotation()).parse, info.default)
    # A private attribute need not have an annotation that says what it holds.
    as_is = ANY if hasattr(info, "annotation") else Attribute(scope_of(cls), shape_of)
    kinds = _kinds(getattr(info, "annotation", None), config.get("use_enum_values", False))
    field = _AnyWay(shape, info, as_is, shape_of, kinds)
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

    def outline(self) -> tuple[object, Sequence[Shape]]:
        own, parts = super().outline()
        keys = [keys_of(*each) for each in sorted(self._cls.model_fields.items())]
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
            shape, tree = (
                self._shape(name),
                self._extra.dump({name: extra.pop(name)}, 0, Walk())[name],
            )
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

    def _remakes(self, plan: Layout) -> Iterator[Callable[[State], Any]]:
        """A field may not pass its validation twice: a check may lapse, and `Json` takes text."""
        yield partial(self._revalidate, plan, False)
        yield partial(self._revalidate, plan, True)
        decorators = self._cls.__pydantic_decorators__
        if not (
            any(each.info.mode != "after" for each in decorators.model_validators.values())
            or decorators.root_validators
            or self._cls.__pydantic_custom_init__
            or any(hooks.validates_default(self._cls, name) for name in plan.gained)
        ):
            yield partial(self._finish, plan)

    def _unhooked(self, plan: Layout, stored: State) -> Any:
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

    def _finish(self, plan: Layout, stored: State) -> Any:
        """Run only the hooks that follow the validation of the fields."""
        value = self._unhooked(plan, stored)
        value.model_post_init(None)
        for each in self._cls.__pydantic_decorators__.model_validators.values():
            value = each.func(value)
        return value

    def _revalidate(self, plan: Layout, as_input: bool, stored: State) -> Any:
        given = {name: part for name, part in stored.items() if name not in plan.header.hidden}
        if as_input:
            model = self._unhooked(plan, stored)
            dumped = model.model_dump(round_trip=True, by_alias=False, warnings=False)
            dumped = {"root": dumped} if self.is_root else dumped
            # Only what became text is taken, so that the objects inside stay as they are.
            given |= {n: dumped[n] for n in given if type(dumped.get(n)) in (str, bytes)}
        data = given["root"] if self.is_root else given
        value = plan.cls.model_validate(data, strict=False, by_name=True, by_alias=False)
        value.model_fields_set.difference_update(plan.header.unset)
        return value

    def _overwrite(self, value: Any, state: State) -> None:
        for name, part in state.items():
            if name == wire.EXTRA:
                object.__setattr__(value, _PARTS[2], part)
            else:
                (value.__pydantic_private__ if name in self._private else vars(value))[name] = part

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        return _validated(self, self._cls.model_validate, tree, depth, walk)


class PydanticDataclassShape(DataclassShape):
    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        if wire.kind_of(tree) is not dict or walk.is_replay:
            return super()._validate(tree, depth, walk)
        names, infos = BY_NAME.load(tree, depth, walk).keys(), self._cls.__pydantic_fields__
        if self._cls.__pydantic_config__.get("extra") != "allow":
            self._check_known(names, [k for n in self._inputs for k in keys_of(n, infos.get(n))])
        validate = self._cls.__pydantic_validator__.validate_python
        if walk.is_raw or walk.reads_json or names != self._fields.keys():
            return _validated(self, validate, tree, depth, walk)
        # It may be an object's own data, which no validator must convert a second time.
        if walk.is_first and not (self._is_constructible or walk.may_be_old):
            _validated(self, validate, tree, depth, Walk())
        return super()._validate(tree, depth, walk)


def _validated(shape: Deriving, validate: Any, tree: Any, depth: int, walk: Walk) -> Any:
    """What pydantic makes of plain data."""
    plain, fields = ANY.load(tree, depth, Walk()), shape._cls.__pydantic_fields__
    # A model's own data goes by name, also where one field's alias is another's name.
    is_crossed = any(f.validation_alias in [*fields.keys() - {n}] for n, f in fields.items())
    is_own = not walk.is_raw and type(plain) is dict and plain.keys() == fields.keys()
    try:  # lax even for a strict model, which would refuse an enum's value for the enum
        value = validate(plain, strict=False, by_name=True, by_alias=not (is_crossed and is_own))
    except sys.modules["pydantic_core"].ValidationError as error:
        raise _reported(error, shape.name, shape._cls.__pydantic_core_schema__, plain) from None
    except Exception as error:
        raise shape._rejected(error) from None
    if walk.is_typed and wire.kind_of(tree) is not wire.Marked:
        _check_kept(plain, value)
    return value


def _reported(error: Any, name: str, schema: object, plain: Any) -> Misfit:
    """An error's location also has the keys of dicts, which are values, and members of unions."""
    first = error.errors()[0]
    misfit = misfit_for(error)(f"pydantic reports {first['type']!r} for {name}")
    declared = {name or alias for name, alias in re.findall(_FIELD_NAME, repr(schema))}
    for step in first["loc"]:
        if isinstance(plain, list) and type(step) is int:
            misfit.path += (f"[{step}]",)
            plain = plain[step] if step < len(plain) else None
        elif isinstance(plain, dict) and (step in declared or step in plain):
            misfit.path += (f".{step}" if step in declared else "[<key>]",)
            plain = plain.get(step)
    return misfit
