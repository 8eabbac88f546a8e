"""Objects with attributes beside their fields, which a hook such as `__post_init__` has derived.

Most are stored as they are, and those that point at other parts of the value as links. The rest,
such as a compiled pattern, only a hook can give back. Their object is stored *partly*: reading it
runs the hook, and then overwrites the result with what was stored. Writing it tries that once.
What does not come back is a *debt*, which the hook of an object further out may still pay.

An object that was stored before its class gained an attribute has to *catch up*, since a hook may
have a say in that attribute. So may the hook of an object further out. It gets what the hooks give
only where that is no guess.
"""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from durable_actors.model.values import hooks, wire
from durable_actors.model.values.equality import (
    Grown,
    alike,
    attributes_of,
    covers,
    divergence,
    divergences,
    equal,
    helpers_data,
    is_record,
)
from durable_actors.model.values.links import Debt, Graph, is_immutable, is_within, late_fields
from durable_actors.model.values.records import Attributes, Layout, Left, RecordShape
from durable_actors.model.values.shape import Misfit, Walk, findings, misfit_for

_FOLLOWS = Misfit("it follows from the fields, and the class's hook gives another")


class Derived:
    """Stands in a state for an attribute that only a hook can give back."""

    def __init__(self, leads_back: bool = False) -> None:
        #: It leads out of the value and back, as the parent of an item that is passed alone does.
        self.leads_back = leads_back


class _Trial(NamedTuple):
    """A way to store an object partly, and what reading that gives."""

    tree: list[Any]
    back: Any
    missing: list[str]
    paid: list[Debt]


class _Outcome(NamedTuple):
    """What the hooks make of a copy of what is stored."""

    remake: Callable[[Attributes], Any]
    held: Attributes
    #: The new attributes, of the object or of those inside it, that they change or set.
    made: list[str]
    #: The stored attributes that they do not keep.
    spoilt: list[str]
    varies: bool


class Deriving(RecordShape):
    """The shape of a class that may have a hook."""

    #: Setting its attributes is not enough to make one.
    _needs_hook = False

    @cached_property
    def _derived(self) -> list[str]:  # type: ignore[override]
        return sorted(hooks.assigned(self._cls).difference(self._fields, self._private))

    @cached_property
    def _indirect(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(sorted(hooks.indirect(self._cls)))

    def _run_hook(self, plan: Layout, state: Attributes) -> Any:
        """Make an object in the way that lets its class derive what is not stored."""
        raise NotImplementedError

    def _remakes(self, plan: Layout) -> Iterator[Callable[[Attributes], Any]]:
        """Ways to make an object of the stored fields, with its class's hooks. Each may raise."""
        raise NotImplementedError

    def _overwrite(self, value: Any, state: Attributes) -> None:
        raise NotImplementedError

    def _aids(self, value: Any, left: Left) -> Iterator[Callable[[], Attributes]]:
        """Further cells, any of which may let the hook give back the attributes in `left`."""
        raise NotImplementedError

    def _may_drop(
        self, name: str, was: object, now: object, leads_back: bool, has_run: bool
    ) -> bool:
        """Whether an attribute may be left behind, if no hook gives it back or could run."""
        return False

    @cached_property
    def _given_fields(self) -> frozenset[str]:
        return frozenset({*self._fields, wire.EXTRA}).difference(late_fields(self._cls))

    def _mark_derived(self, state: Attributes) -> Attributes:
        """Leave out what is cached, and put `Derived` for a hash, which differs by process."""
        for name in state.keys() - self._fields.keys():
            if isinstance(getattr(self._cls, name, None), cached_property):
                del state[name]
            elif "hash" in name and name in hooks.names_used_by(self._cls.__hash__):
                is_digest = type(state[name]) in (str, bytes)
                state[name] = state[name] if is_digest else Derived()
        return state

    def _flat_state(self, value: Any) -> tuple[Attributes, set[str] | None]:
        state, given = self._state(value)
        is_flat = all(is_immutable(state[name]) for name in state.keys() - self._given_fields)
        return state if is_flat and not self._needs_hook else {}, given

    def _dump_object(self, value: Any, depth: int, walk: Walk) -> Any:
        state, given = self._state(value)
        for name in sorted(state.keys() - self._given_fields):
            if not (is_immutable(state[name]) or type(state[name]) is Derived):
                self._link(value, state, name, depth, walk)
        plan, known = self._plan(value, state, given), len(walk.graph.debts) if walk.graph else 0
        cells, left = self._dump_cells(plan, state, depth, walk)
        debts = walk.graph.debts[known:] if walk.graph else []
        if not (left or debts or self._needs_hook):
            return [plan.mark, *cells.values()]
        graph = Graph.of(walk)
        home = graph.places.get(id(value))
        debts = [debt for debt in debts if (debt.owner, debt.name) not in graph.paid]
        trial = self._best_trial(value, plan, cells, left, home, debts, graph)
        for name in trial.missing if trial else left:
            mark = state[name] if type(state[name]) is Derived else None
            misfit = left[name] if mark is None else _FOLLOWS.within(f".{name}")
            if name in self._fields or name == wire.EXTRA:
                raise misfit
            was, now = getattr(value, name), getattr(trial and trial.back, name, None)
            leads_back = mark is not None and mark.leads_back
            may_drop = self._may_drop(name, was, now, leads_back, trial is not None)
            graph.debts.append(Debt(home, name, was, None if may_drop else misfit))
            walk.is_quick = False  # compiled code further out would not try its hook
        if trial and (trial.paid or self._needs_hook or any(_has(trial.back, n) for n in left)):
            graph.paid.update((debt.owner, debt.name) for debt in trial.paid)
            if not (trial.missing or debts or plan.linked):
                graph.rebuilt[id(trial.tree)] = trial.tree, trial.back
            return trial.tree
        return _partial_tree(plan.header, cells, False)

    def _link(self, value: Any, state: Attributes, name: str, depth: int, walk: Walk) -> None:
        """If an attribute points at other parts of the value, put a cell of links for it."""
        graph = Graph.of(walk)
        reach, home = graph.reach(value, name, state[name]), graph.places.get(id(value))
        if reach.is_tangled and name not in self._fields:
            state[name] = Derived(reach.leads_back)
        elif reach.targets:
            above = graph.anchor(home, reach.targets.values())
            start = 0 if above is None else len(home or ()) - above
            links = {key: path[start:] for key, path in reach.targets.items()}
            try:
                tree = self._attribute.dump(state[name], depth, Walk(is_quick=False, links=links))
            except Misfit:
                state[name] = state[name] if name in self._fields else Derived()
                return
            state[wire.LINKED + name] = [above, tree]
            # A reader with no annotation sees only fields, so those keep a copy if they can.
            if name not in self._fields or above != 0 or () in links.values():
                del state[name]

    def _best_trial(
        self,
        value: Any,
        plan: Layout,
        cells: Attributes,
        left: Left,
        home: Any,
        debts: list[Debt],
        graph: Graph,
    ) -> _Trial | None:
        best = None
        for aid in self._aids(value, left):
            with contextlib.suppress(Exception):
                tree = _partial_tree(plan.header, cells | aid(), True)
                remake = partial(self._read_back, tree, graph)
                back = remake()
                if not (left or debts) or equal(back, value):
                    missing = [n for n in left if not _is_back(back, n, _attribute(value, n))]
                    missing += (n for n in left if _forgets(value, back, remake, n))
                    follow = partial(Graph(back).follow, ())
                    paid = [
                        debt
                        for debt in debts
                        if debt.owner is not None
                        and is_within(debt.owner, home)
                        and _is_back(follow(debt.owner[len(home) :]), debt.name, debt.value)
                    ]
                    trial = _Trial(tree, back, missing, paid)
                    if not missing and len(paid) == len(debts):
                        return trial
                    best = best or trial
        return best

    def _read_back(self, tree: list[Any], graph: Graph) -> Any:
        """Parts that have had a trial of their own are not rebuilt again at each level."""
        return self.load(tree, 0, Walk(rebuilt=graph.rebuilt))

    def _assemble(self, plan: Layout, tree: list[Any], depth: int, walk: Walk) -> Any:
        if walk.rebuilt and id(tree) in walk.rebuilt:
            return walk.rebuilt[id(tree)][1]
        state = self._load_state(plan, tree, depth, walk)
        linked = {name: state.pop(wire.LINKED + name) for name in plan.linked}
        is_behind = plan.lacks or plan.hints or (walk.grown and self._sees_parts)
        if is_behind and not walk.skips_hooks and (made := self._catch_up(plan, state, walk)):
            [value], walk.has_validated = made, True
        elif plan.header.is_partial and not walk.skips_hooks:
            value = self._rerun_hook(plan, state)
            self._restore(value, plan, tree, depth, walk)
        else:
            value = self._build(plan, state)
        for name, (above, cell) in () if walk.skips_hooks else linked.items():
            # Links within the object are resolved at once, so that hooks further out find them.
            put = partial(self._put_linked, value, name, cell, above or None)
            put(Graph(value)) if above == 0 else Graph.of(walk).waiting.append(put)
        return value

    def _rerun_hook(self, plan: Layout, state: Attributes) -> Any:
        """The object was valid when it was stored, so a hook that raises now is at fault."""
        try:
            return self._run_hook(plan, state)
        except Misfit as misfit:
            if plan.header.name != self.name:  # a sender's own class has other checks
                raise
            if names := [name for name in plan.header.unset if name not in self._fields]:
                misfit.problem += f", and its hook has to run, since {names[0]!r} cannot be stored"
                misfit.advice = "Make that a cached_property, or make the hook accept the object"
            raise misfit.as_unreadable() from None

    def _is_left_to_hook(self, name: str) -> bool:
        is_bare = name in self._private and self._private[name].required
        return is_bare or (name not in self._given_fields and name in self._written)

    def _has_hook_for(self, names: Collection[str]) -> bool:
        return self._has_hooks or any(hooks.validates_default(self._cls, n) for n in names)

    @cached_property
    def _has_hooks(self) -> bool:
        return hooks.exist(self._cls)

    @cached_property
    def _sees_parts(self) -> bool:  # type: ignore[override]
        return self._has_hooks or hooks.see_parts(self._cls)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """By field, the key that its input has in place of its name."""
        infos = getattr(self._cls, "__pydantic_fields__", {}).items()
        keys = (
            (name, getattr(info.validation_alias, "choices", [info.validation_alias])[0])
            for name, info in infos
        )
        return {name: key for name, key in keys if type(key) is str and key != name}

    @cached_property
    def _written(self) -> set[str]:
        spelled = hooks.written(self._cls)
        validated = (name for name in self._fields if hooks.validates_default(self._cls, name))
        return spelled.union(
            validated, (name for name, key in self._aliases.items() if key in spelled)
        )

    @cached_property
    def _far(self) -> set[str]:
        return hooks.far_from_object(self._cls)

    @cached_property
    def _used(self) -> set[str]:
        return hooks.used(self._cls)

    def _catch_up(self, plan: Layout, state: Attributes, walk: Walk) -> list[Any]:
        """The object that the hooks make, or none if they leave what it lacks to the defaults."""
        stored = _flat({name: part for name, part in state.items() if not plan.changes.get(name)})
        lacks = [name for name in plan.lacks if name not in stored]
        defaults = {name: state[name] for name in lacks if name in state}
        inner = _grown_within(stored, walk.grown) if walk.grown else {}
        if not (lacks or inner or plan.hints):
            return []
        outcome = None
        if not any(type(state.get(name)) is Derived for name in self._fields):
            outcome = self._try_hooks(plan, stored, defaults, inner)
        theirs = [name for _, names in inner.values() for name in names]
        if outcome is None:
            # A check may have lapsed, which does not matter if the hooks leave the defaults alone.
            at_stake = [n for n in lacks if n in self._used and not is_immutable(defaults.get(n))]
            for name in (*lacks, *theirs):
                if name in self._written or name in at_stake:
                    raise self._behind(name, "its hook cannot run on what is stored")
            near = [word.partition("#")[0] for word in plan.hints if word not in self._far]
            if words := ", ".join(map(repr, near[:5])):
                problem = f"a hook of {self.name} may now set {words}, and it cannot run"
                raise Misfit(f"{problem} on what is stored", "Make what is new a property")
            return []
        remake, held, made, spoilt, varies = outcome
        # In a part that the hooks reshape, there is no telling what they set.
        if spoilt and (unsure := made or [name for name in theirs if name in self._written]):
            raise self._behind(unsure[0], f"its hook would not keep the stored {spoilt[0][:100]!r}")
        if not made:
            return []
        try:
            value = remake(stored)
        except Exception as error:
            raise self._rejected(error) from None
        if walk.is_replay:  # otherwise the result is stored, or is only read
            again = _flat(self._state(value)[0])
            new = [name for name in held if name in made or name in stored]
            varying = [name for name in new if _differ(held[name], again.get(name))]
            if varying or varies:
                name = next((name for name in varying if name in made), made[0])
                raise self._behind(name, "its hook may give another on each replay")
        return [value]

    def _try_hooks(
        self, plan: Layout, stored: Attributes, defaults: Attributes, inner: Grown
    ) -> _Outcome | None:
        """By the first way that keeps what is stored, or else by the first that runs at all.

        A hook may look for aliases or for names, so there a way that adds nothing is not the last.
        """
        first, known = None, {*stored, *plan.header.unset, *plan.linked}
        # A hook that has changed may also have put something new on an object further in.
        old = plan.header.indirect if plan.hints or plan.lacks else None
        for remake in self._remakes(plan):
            try:
                value, varies = hooks.watch(partial(remake, copy.deepcopy(stored)))
                held = _flat(self._state(value)[0])
            except Exception:
                continue
            gained = (name for name in held if name not in known)
            made = [n for n in gained if n not in defaults or _differ(held[n], defaults[n])]
            spoilt: list[str] = []
            for name, part in stored.items():
                for _, new in divergences(part, held.get(name, Derived), inner, old):
                    (made if new else spoilt).append(new or name)
            outcome = _Outcome(remake, held, made, spoilt, varies)
            if not spoilt and (made or not self._aliases):
                return outcome
            first = outcome if first is None or (first.spoilt and not spoilt) else first
        return first

    def _behind(self, name: str, why: str) -> Misfit:
        if name in self._derived or name in self._private:
            problem = f"the attribute {name!r} that {self.name} now derives is missing, and {why}"
            return Misfit(problem, "Make it a property")
        where = "of" if name in self._fields else "within"
        problem = f"the new field {name!r} {where} {self.name} is missing, and {why}"
        return Misfit(problem, "Keep the hooks away from that field, or use a new class")

    def _restore(self, value: Any, plan: Layout, tree: list[Any], depth: int, walk: Walk) -> None:
        """What the hook derives may refer to the fields, so those that it has not changed stay."""
        stored = self._load_state(plan, tree, depth, Walk(skips_hooks=True, rebuilt=walk.rebuilt))
        changed = {
            name
            for name, part in stored.items()
            if not (name.startswith((wire.WHOLE, wire.LINKED)) or type(part) is Derived)
            and not (name in self._fields and covers(getattr(value, name, Derived), part))
        }
        if changed:
            again = self._load_state(plan, tree, depth, walk, only=changed)
            self._overwrite(value, {name: again[name] for name in again if name in changed})

    def _put_linked(
        self, value: Any, name: str, cell: Any, above: int | None, graph: Graph
    ) -> None:
        if (home := graph.places.get(id(value)) if above else ()) is None:
            return  # it was only tried out
        walk = Walk(links=partial(graph.follow, home[:-above] if above else ()))
        try:
            self._overwrite(value, {name: self._attribute.load(cell, 0, walk)})
        except Misfit as misfit:
            raise misfit.within(f".{name}") from None

    def _rejected(self, error: Exception) -> Misfit:
        # The error's own text may quote the value.
        problem = f"rebuilding {self.name} raised {type(error).__name__}"
        misfit = misfit_for(error)(problem, "Make the class accept the values of its own fields")
        first = next((step for each in findings(error)[:1] for step in each["loc"]), None)
        return misfit.within(f".{first}") if first in self._fields else misfit


def _flat(state: Attributes) -> Attributes:
    """The attributes that have a value, with a model's extra fields among them."""
    names = (name for name in state if name not in (wire.EXTRA, wire.WHOLE))
    held = {name: state[name] for name in names if type(state[name]) is not Derived}
    return {**held, **state.get(wire.EXTRA, {})}


def _grown_within(stored: Attributes, grown: Grown) -> Grown:
    found, seen, pending = {}, {}, list(stored.values())
    while pending:
        if id(part := pending.pop()) not in seen:
            seen[id(part)] = part
            if id(part) in grown:
                found[id(part)] = grown[id(part)]
            if is_record(part):
                pending += attributes_of(part).values()
            elif isinstance(part, list | tuple | deque | set | frozenset | dict):
                pending += [*part, *part.values()] if isinstance(part, dict) else part
    return found


def _differ(one: object, other: object) -> bool:
    return divergence(one, other) is not None


def _attribute(value: object, name: str) -> Any:
    return getattr(value, "model_extra" if name == wire.EXTRA else name, Derived)


def _has(value: object, name: str) -> bool:
    return _attribute(value, name) is not Derived


def _is_back(back: object, name: str, was: object) -> bool:
    return alike(_attribute(back, name), was)


def _forgets(value: object, back: object, remake: Callable[[], object], name: str) -> bool:
    """Whether a helper object holds data that a new one lacks, as a counter does.

    What differs in each new one, such as the time of its making, is not data.
    """
    held, new = (helpers_data(_attribute(each, name)) for each in (value, back))
    if not (lost := [path for path in held if not equal(held[path], new.get(path, Derived))]):
        return False
    again = helpers_data(_attribute(remake(), name))
    return any(equal(new.get(path, Derived), again.get(path, Derived)) for path in lost)


def _partial_tree(header: wire.Header, cells: Attributes, is_partial: bool) -> list[Any]:
    """A field that cannot be stored keeps its place, with a mark, and the hook supplies it."""
    fields = [cells.pop(name, wire.named(wire.WHOLE, None)) for name in header.fields]
    unset = (*header.unset, *(name for name in header.hidden if name not in cells))
    header = replace(header, unset=unset, hidden=tuple(cells), is_partial=is_partial)
    return [wire.marker(wire.RECORD, header), *fields, *cells.values()]
