"""Shapes for the standard library's records: typed dicts, named tuples and dataclasses."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from inspect import getattr_static
from types import MemberDescriptorType
from typing import Any

from durable_actors.model.values import hooks, wire
from durable_actors.model.values.compiled import Recipe
from durable_actors.model.values.containers import Pairs, wrong_type
from durable_actors.model.values.derived import Derived, Deriving
from durable_actors.model.values.equality import attributes_of, equal, parts_of
from durable_actors.model.values.links import late_fields
from durable_actors.model.values.plain import ANY, InstanceOf
from durable_actors.model.values.records import Attributes, Field, Layout, Left, RecordShape
from durable_actors.model.values.scope import signature_of
from durable_actors.model.values.shape import LazyShape, Misfit, Shape, Untouched, Walk, deeper

#: Loads the keys of a dict, and leaves its values as trees.
BY_NAME = Pairs("a dict by name", InstanceOf(str), Untouched())
_DEFAULT = "~default"


class _Declared(RecordShape):
    """Its plain data is a dict by field name."""

    @cached_property
    def _inputs(self) -> dict[str, Field]:
        """What its plain data may have."""
        return self._fields

    def _convert(self, step: str, parts: Attributes, depth: int, walk: Walk) -> Attributes:
        for name, field in self._fields.items():
            if field.required and name not in parts:
                self._default(name, field)
        done, depth = {}, deeper(depth)
        # A typed dict has no mark, so only the whole value shows whether it is input.
        checks = not isinstance(self, TypedDictShape) or (step == "load" and walk.is_checked)
        for name, part in parts.items():
            known = self._inputs.get(name)
            shape, label = (known.shape, f".{name}") if known else (ANY, "[<key>]")
            shape = known.checked if known and known.checked and checks else shape
            [done[name]] = shape.each(getattr(shape, step), [part], depth, walk, label)
        return done

    def _plain_fields(self, tree: Any, depth: int, walk: Walk) -> Attributes:
        if wire.kind_of(tree) is not dict:
            raise self.wrong_tree(tree)
        parts = BY_NAME.load(tree, depth, walk)
        if not isinstance(self, TypedDictShape):
            self._check_known(parts, self._inputs)
        return self._convert("load", parts, depth, walk)

    def _check_known(self, names: Iterable[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                has = ", ".join(self._inputs) or "none"
                problem = f"found a field that {self.name} does not have (it has {has})"
                # The name is part of the value, so only the cause has it.
                cause = LookupError(f"there is no field {name!r}")
                raise Misfit(problem, "Leave it out, or put the field back") from cause


class OrDefault(LazyShape):
    """A field whose default does not fit its annotation, as in `note: str = None`."""

    def __init__(self, shape: Shape, default: object) -> None:
        self.name, self.target, self._default = shape.name, shape, default
        self.direct, self.leaves = shape.direct, shape.leaves

    @classmethod
    def if_needed(cls, shape: Shape, default: object) -> Shape:
        if type(default) in wire.ATOMS and type(default) not in shape.direct:
            try:
                shape.dump_whole(default, 0, Walk())
            except Misfit:
                return cls(shape, default)
        return shape

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) is type(self._default) and equal(value, self._default):
            return wire.named(_DEFAULT, value)
        return self.target.dump(value, depth, walk)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        is_default = wire.code_of(tree) == wire.NAMED and wire.class_name(tree) == _DEFAULT
        if is_default and type(tree[1]) is type(self._default):
            return tree[1]
        return self.target.load(tree, depth, walk)


class TypedDictShape(_Declared):
    """It is a plain dict. Type checkers allow extra keys, and keeping them loses nothing."""

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) is not dict:
            raise wrong_type(value, [dict], self.name)
        if not {str}.issuperset(map(type, value)):
            raise Misfit(f"found a dict with a key that is not a str, expected {self.name}")
        return self._convert("dump", value.copy(), depth, walk)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        is_plain = wire.kind_of(tree) is dict
        return (self._plain_fields if is_plain else self.load_other)(tree, depth, walk)

    dump_table, load_table = Shape.dump_table, Shape.load_table


class NamedTupleShape(_Declared):
    def _state(self, value: Any) -> Any:
        return dict(zip(self._fields, value, strict=False)), None

    def _build(self, plan: Any, state: Attributes) -> Any:
        # Not the constructor, which a subclass may have given other parameters.
        return tuple.__new__(self._cls, [state[name] for name in self._fields])

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        if walk.reads_json and wire.kind_of(tree) is list:
            items = wire.rows(tree)
            if len(items) <= len(self._fields):
                tree = dict(zip(self._fields, items, strict=False))
        return self._build(None, self._cls._field_defaults | self._plain_fields(tree, depth, walk))


class DataclassShape(_Declared, Deriving):
    def __init__(
        self, cls: Any, declared: Callable[[bool], dict[str, Field]], attribute: Shape
    ) -> None:
        super().__init__(cls, partial(declared, False), attribute)
        self._find_init_vars = partial(declared, True)
        self._declared = {field.name: field for field in dataclasses.fields(cls)}
        self._init_names = {name for name, field in self._declared.items() if field.init}
        held = [getattr_static(cls, name, None) for name in self._declared]
        #: Setting attributes is not enough for a class with descriptors, or a built-in base.
        self._needs_hook = cls.__new__ is not object.__new__ or any(
            hasattr(each, "__set__") and type(each) is not MemberDescriptorType for each in held
        )
        has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
        if cls.__dictoffset__ and not (has_slots or self._needs_hook or late_fields(cls)):
            is_open = getattr_static(cls, "__setattr__") is object.__setattr__
            put = "v.__dict__ = {}" if is_open else "put(v, '__dict__', {})"
            self._recipe = Recipe("s = v.__dict__", "False", f"v = new(cls); {put}")
            self._ingredients = {"new": object.__new__, "put": object.__setattr__}

    @cached_property
    def _is_constructible(self) -> bool:
        """Not if the constructor needs more than the fields, as with an `InitVar`."""
        return self._takes(self._init_names)

    def _takes(self, names: Iterable[str]) -> bool:
        with contextlib.suppress(TypeError):
            return bool(signature_of(self._cls).bind(**dict.fromkeys(names)))
        return False

    @cached_property
    def _inputs(self) -> dict[str, Field]:
        return self._fields | self._find_init_vars()

    def _remakes(self, plan: Layout) -> Iterator[Callable[[Attributes], Any]]:
        if self._is_constructible and self._inputs.keys() == self._fields.keys():
            yield lambda stored: self._construct(stored, {})

    def _state(self, value: Any) -> Any:
        if self._needs_hook and isinstance(value, dict | list | set) and value:
            problem = f"{self.name} has items besides its fields, and those cannot be stored"
            raise Misfit(problem, "Put them in a field")
        state = attributes_of(value)
        state |= {name: getattr(value, name) for name in self._declared if hasattr(value, name)}
        if isinstance(value, BaseException) and value.args:
            state["args"] = value.args
        return self._mark_derived(state), None

    def _build(self, plan: Layout, state: Attributes) -> Any:
        return self._set(self._cls.__new__(self._cls), state)

    def _set(self, value: Any, state: Attributes) -> Any:
        for name, part in state.items():
            if not self._needs_hook or getattr(value, name, Derived) is not part:
                with contextlib.suppress(*([] if name in self._declared else [AttributeError])):
                    object.__setattr__(value, name, part)
        return value

    def _aids(self, value: Any, left: Left) -> Iterator[Callable[[], Attributes]]:
        if self._is_constructible and not self._declared.keys() & left.keys():
            yield dict

    def _may_drop(
        self, name: str, was: object, now: object, leads_back: bool, has_run: bool
    ) -> bool:
        """A handle that was attached later, such as a connection, may be left behind. Data not."""
        has_no_equals = getattr_static(type(was), "__eq__") is object.__eq__ and not parts_of(was)
        is_handle = leads_back or has_no_equals or type(was) is weakref.ref
        is_args = name == "args" and issubclass(self._cls, BaseException)
        is_attached = (now is None or now == []) and (has_run or name not in self._derived)
        return is_args or not self._is_constructible or (is_handle and is_attached)

    def _run_hook(self, plan: Layout, state: Attributes) -> Any:
        fields = {name: state[name] for name in self._declared if name in state}
        return self._set(self._construct(fields, {}), fields)

    def _overwrite(self, value: Any, state: Attributes) -> None:
        self._set(value, state)

    def _validate(self, tree: Any, depth: int, walk: Walk) -> Any:
        is_input = walk.is_first and not walk.is_typed
        state = self._plain_fields(tree, depth, walk)
        init_vars = {name: state.pop(name) for name in [*state] if name not in self._fields}
        # An object's own data has every field and no `InitVar`. Its hook has run already.
        is_own = not (walk.is_raw or init_vars) and state.keys() >= self._init_names
        if walk.is_raw or (is_input and not walk.may_be_old and (self._derived or not is_own)):
            for name, field in self._inputs.items():
                if field.required and name not in state and name not in init_vars:
                    raise Misfit(f"the InitVar {name!r} of {self.name} is missing", "Supply it")
        value = self._construct(state, init_vars)
        if walk.is_raw or init_vars:
            late = state.keys() - self._init_names - hooks.used(self._cls)
            return self._set(value, {name: state[name] for name in late})
        # Tidying, such as `.strip()`, is kept. A hook that would change its own result again is
        # not heeded, since the data may be that of an object on which it has run already.
        if is_input and any(getattr(value, n, None) is not state[n] for n in state):
            tidy = {name: getattr(value, name) for name in state if name in self._init_names}
            again = self._construct(copy.deepcopy(tidy), {})
            state |= {n: part for n, part in tidy.items() if equal(getattr(again, n), part)}
        return self._set(value, state)

    def _construct(self, state: Attributes, init_vars: Attributes) -> Any:
        """Lets `__post_init__` check and derive."""
        try:
            if (
                self._takes([*self._init_names, *init_vars])
                if init_vars
                else self._is_constructible
            ):
                given = {name: state[name] for name in state if name in self._init_names}
                return self._cls(**given, **init_vars)
            for name, field in self._declared.items():
                if name not in state and field.default_factory is not dataclasses.MISSING:
                    state[name] = field.default_factory()
                elif name not in state and field.default is not dataclasses.MISSING:
                    # In a pydantic dataclass, the default may be a `Field(...)`.
                    info: Any = field.default
                    is_info = type(info).__name__ == "FieldInfo"
                    state[name] = info.get_default(call_default_factory=True) if is_info else info
            return self._set(self._cls.__new__(self._cls), state)
        except Exception as error:
            raise self._rejected(error) from None
