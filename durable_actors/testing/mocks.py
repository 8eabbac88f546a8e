"""An engine's code, with mocks in place of some of it.

A mock keeps the name, options and annotations of what it replaces. A mocked workflow is a real
instance that runs the mock as its one activity, so that the mock is not replayed and can take time.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.failures.failure import ActivityFailed
from durable_actors.model.limits import check_name
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.decorators import Activity, Workflow
from durable_actors.workflow.definitions import Definition, with_function
from durable_actors.workflow.machine import Context
from durable_actors.workflow.registry import Registry

#: The keys are definitions or names. A mapping's key type is invariant, hence `Any`.
Mocks = Mapping[Any, Callable[..., Any]]
#: What a mocked workflow raised, by run id.
Raised = dict[str, tuple[BaseException, TracebackType | None]]


class MockedRegistry(Registry):
    def __init__(self, code: Iterable[object], mocks: Mocks, raised: Raised) -> None:
        super().__init__(code)
        self.raised = raised
        #: The workflow that each of these activities is the mock of.
        self.stands_for: dict[str, str] = {}
        #: Activities that take none of the worker's threads.
        self.threadless = {name for name, found in self.activities.items() if _is_async(found)}
        for target, mock in mocks.items():
            fn = mock.fn if isinstance(mock, Activity) else mock
            if not callable(fn) or isinstance(fn, Definition):
                raise BadValue(
                    f"the mock of {target!r} must be a plain function, such as lambda *args: value"
                )
            for original in self._originals(target):
                if isinstance(original, Activity):
                    self._mock_activity(original, fn)
                else:
                    self._mock_workflow(original, fn)

    def workflow(
        self, name: str, version: int, is_method: bool = False
    ) -> Workflow[..., Any] | None:
        found = super().workflow(name, version, is_method)
        if found is None and name in self.stands_for.values():
            return self.workflows[name]  # a mock stands for every version
        return found

    def _originals(self, target: object) -> list[Activity[..., Any] | Workflow[..., Any]]:
        name = name_of(target)
        is_method = name in self.methods and name not in self.activities | self.workflows
        if is_method or isinstance(target, Method):
            raise BadValue(
                f"{name!r} is a method of an actor, which cannot be mocked; mock its activities, "
                "or put another class with the same name= in the code"
            )
        activities = [self.activities[name]] if name in self.activities else []
        workflows = [found for found in self._versions.values() if found.name == name]
        if isinstance(target, Activity):
            return [*activities] if target.is_named and activities else [target]
        if isinstance(target, Workflow):
            return [*workflows] if target.is_named and workflows else [*workflows, target]
        # A name alone does not say which kind will be called.
        return [*activities, *workflows] or [Activity(None, name, {}), Workflow(None, name, {})]

    def _mock_activity(self, original: Activity[..., Any], fn: Callable[..., Any]) -> None:
        mocked = self.activities[original.name] = with_function(original, fn)
        if _is_async(mocked if original.is_named else original):
            self.threadless.add(original.name)

    def _mock_workflow(self, original: Workflow[..., Any], fn: Callable[..., Any]) -> None:
        name, version = original.name, original.version or 1
        runner: Activity[..., Any] = Activity(fn, f"mock of {name[:50]} v{version}", {})
        runner.parameters, runner.result = original.parameters, original.result
        runner.result_label = original.result_label
        self.activities[runner.name], self.stands_for[runner.name] = runner, name
        self.threadless.add(runner.name)

        async def stand_in(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return await runner(*args, **kwargs)
            except ActivityFailed:
                if ctx.run_id not in self.raised:
                    raise
            # The parent must see the mock's own error, with no activity wrapped around it.
            error, traceback = self.raised[ctx.run_id]
            raise error.with_traceback(traceback)

        mocked = self._versions[name, version] = with_function(original, stand_in)
        mocked.version, mocked.is_suspendable = version, True
        mocked.fail_on = (Exception,)  # whatever a mock raises, it means to
        if version >= self.workflows.get(name, mocked).version:
            self.workflows[name] = mocked


def name_of(target: object) -> str:
    if isinstance(target, Definition):
        return target.name
    if not isinstance(target, str):
        raise BadValue(f"{target!r} is not an activity, a workflow or the name of one")
    return check_name(target, "the name of the activity or workflow")


def _is_async(activity: Activity[..., Any]) -> bool:
    return inspect.iscoroutinefunction(inspect.unwrap(activity.fn))
