"""OpenTelemetry traces.

A run can outlive many processes, and a span cannot. So a run has a short span when it is opened,
whose context is stored in its headers and is the parent of all that the run does, and another when
it closes, backdated to cover the whole run. Both end only after a commit, so replay adds none.

A message of a `def` method has one span, which is the parent of its tells and alarms. An async
method has the spans of its run.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

try:
    from opentelemetry import trace
    from opentelemetry.context import Context
    from opentelemetry.propagators.textmap import TextMapPropagator
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ModuleNotFoundError as error:
    error.add_note("Traces need an extra: pip install '.[otel]' in a clone")
    raise

from durable_actors.model.failures.failure import Failure
from durable_actors.model.interceptors import (
    ActivityAttempt,
    ClientCall,
    HandledMessage,
    Interceptor,
    WorkflowRun,
)

#: Health checks and dashboards repeat these for ever, so they never begin a trace.
_READS = frozenset(
    {"export", "get", "history", "info", "instances", "list_schedules", "result", "runs"}
    | {"status", "stream", "update_result", "workers"}
    | {"actors", "messages", "rows", "browse", "browse_actors", "browse_history"}
)


class Tracing(Interceptor):
    """Makes one trace of a start or a message, and of all the work that it sets off.

    Give it to every client, engine and worker. It uses the global tracer provider and W3C trace
    context, unless it is given others.
    """

    def __init__(
        self,
        provider: trace.TracerProvider | None = None,
        propagator: TextMapPropagator | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("durable_actors", tracer_provider=provider)
        self._propagator = propagator or TraceContextTextMapPropagator()

    @contextlib.contextmanager
    def client_call(self, call: ClientCall) -> Iterator[None]:
        if call.operation in _READS and not trace.get_current_span().get_span_context().is_valid:
            yield
            return
        with self._span(
            call.is_private,
            f"{call.operation} {call.name}" if call.name else call.operation,
            kind=trace.SpanKind.CLIENT,
            attributes=_attributes(
                operation=call.operation,
                instance_id=call.instance_id,
                actor_class=call.actor and call.actor[0],
                actor_id=call.actor and call.actor[1],
            ),
        ):
            self._propagator.inject(call.headers)
            yield

    @contextlib.contextmanager
    def activity(self, attempt: ActivityAttempt) -> Iterator[None]:
        with self._span(
            attempt.is_private,
            f"activity {attempt.activity}",
            self._stored(attempt.headers),
            trace.SpanKind.CONSUMER,
            _attributes(
                instance_id=attempt.instance_id,
                run_id=attempt.run_id,
                activity=attempt.activity,
                attempt=attempt.attempt,
            ),
        ):
            yield

    def run_opening(self, run: WorkflowRun) -> Callable[[], object]:
        parent = self._stored(run.headers)
        span = self._start(f"open {run.workflow}", run, parent)
        self._propagator.inject(run.headers, trace.set_span_in_context(span, parent))
        return span.end

    def run_closed(self, run: WorkflowRun) -> None:
        span = self._start(f"run {run.workflow}", run, self._stored(run.headers))
        span.set_attributes(_attributes(ending=run.ending))
        _note_failure(span, run.failure, run.is_private)
        span.end(_nanoseconds(max(run.closed or datetime.now(UTC), run.created)))

    def message_ending(self, message: HandledMessage) -> Callable[[], object] | None:
        if message.instance_id is not None:
            return None
        parent = self._stored(message.headers)
        span = self._tracer.start_span(
            f"handle {message.actor}.{message.method}",
            parent,
            trace.SpanKind.CONSUMER,
            _attributes(
                actor_class=message.actor,
                actor_id=message.id,
                method=message.method,
                kind=message.kind,
                outcome=message.outcome,
            ),
            start_time=time.time_ns() - round(message.seconds * 1e9),
        )
        _note_failure(span, message.failure, message.is_private)
        self._propagator.inject(message.headers, trace.set_span_in_context(span, parent))
        return span.end

    @contextlib.contextmanager
    def _span(self, is_private: bool, name: str, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Of an error that the store would encrypt, a span has only the class."""
        kwargs["record_exception"] = kwargs["set_status_on_exception"] = not is_private
        with self._tracer.start_as_current_span(name, *args, **kwargs) as span:
            try:
                yield
            except Exception as error:
                if is_private:
                    span.set_attribute("error.type", type(error).__name__)
                    span.set_status(trace.StatusCode.ERROR)
                raise

    def _start(self, name: str, run: WorkflowRun, parent: Context) -> trace.Span:
        attributes = _attributes(
            instance_id=run.instance_id,
            run_id=run.run_id,
            workflow=run.workflow,
            attempt=run.attempt,
        )
        # An engine's clock may be virtual, and then the present is no end for its start.
        began = None if run.ending is None else _nanoseconds(run.created)
        return self._tracer.start_span(name, parent, attributes=attributes, start_time=began)

    def _stored(self, headers: dict[str, str]) -> Context:
        return self._propagator.extract(headers, Context())


def _note_failure(span: trace.Span, failure: Failure | None, is_private: bool) -> None:
    if failure is not None:
        span.set_attribute("error.type", failure.type)
        span.set_status(trace.StatusCode.ERROR, None if is_private else failure.message)


def _attributes(**values: str | int | None) -> dict[str, str | int]:
    return {f"durable_actors.{key}": value for key, value in values.items() if value is not None}


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6) * 1000
