import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from durable_actors import Client, Worker, WorkflowFailed, activity, workflow
from durable_actors.codecs import Encrypt
from durable_actors.telemetry.otel import Tracing
from durable_actors.telemetry.prometheus import Metrics
from tests.telemetry.flows import ACTIVITIES, CODE, child, each_kind, fails, parent
from tests.telemetry.scraping import samples
from tests.waiting import until, waiting_on


@pytest.fixture
def spans():
    return InMemorySpanExporter()


@pytest.fixture
def traced(spans):
    """Each call has a provider of its own, as each process would."""

    def traced():
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(spans))
        return {"interceptors": [Tracing(provider)]}

    return traced


def test_one_trace_links_everything_across_a_restart(store, open_engine, spans, traced):
    open_engine(*CODE, threads=0, **traced())
    with Worker(store, ACTIVITIES, **traced()), Client(store, **traced()) as client:
        handle = client.start(parent(), id="p")
        waiting_on(handle, "signal")
        open_engine(*CODE, threads=0, **traced())
        handle.send("go")
        handle.result()
    found = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in found}
    assert sorted((s.name, s.parent and names[s.parent.span_id]) for s in found) == [
        ("activity flaky", "open parent"),
        ("activity flaky", "open parent"),
        ("activity plain", "open child"),
        ("open child", "open parent"),
        ("open parent", "start parent"),
        ("run child", "open child"),
        ("run parent", "open parent"),
        ("send go", None),
        ("start parent", None),
    ]
    assert len({span.context.trace_id for span in found if span.name != "send go"}) == 1
    [run] = [span for span in found if span.name == "run parent"]
    attempts = [span for span in found if span.name == "activity flaky"]
    assert [span.status.is_ok for span in attempts] == [False, True]
    assert all(run.start_time < span.start_time < run.end_time for span in attempts)
    assert run.attributes["durable_actors.instance_id"] == "p"


def test_a_failed_run_is_an_error_span(open_engine, spans, traced):
    with pytest.raises(WorkflowFailed):
        open_engine(*CODE, **traced()).start(fails()).result()
    runs = [span for span in spans.get_finished_spans() if span.name == "run fails"]
    assert [span.status.is_ok for span in runs] == [False, False]


def test_metrics_follow_the_work(store, open_engine):
    metrics = Metrics(CollectorRegistry())
    engine = open_engine(*CODE, threads=0, interceptors=[metrics])
    metrics.watch(engine)
    handle = engine.start(parent(), id="an-id")
    until(lambda: samples(metrics.text()).get("queue_depth flaky default") == 1)
    with Worker(store, ACTIVITIES, interceptors=[metrics]):
        handle.send("go")
        handle.result()
    found = samples(metrics.text())
    assert found["attempts_total flaky failed"] == found["attempts_total flaky completed"] == 1
    assert found["schedule_to_start_seconds_count flaky"] == 2
    assert 0 < found["schedule_to_start_seconds_sum flaky"] < 60
    assert (found["instances completed"], found["instances running"]) == (2, 0)
    assert found["runs_opened_total child"] == found["runs_closed_total completed child"] == 1
    assert found["commit_seconds_count"] > 0 < found["store_bytes"]
    assert "an-id" not in metrics.text()
    engine.close()
    assert samples(metrics.text())["engine_up"] == 0


def test_names_beyond_the_cap_share_a_label(open_engine):
    metrics = Metrics(CollectorRegistry(), max_names=1)
    engine = open_engine(*CODE, interceptors=[metrics])
    engine.start(each_kind()).result()
    engine.start(child()).result()
    found = samples(metrics.text())
    assert found["attempts_total plain completed"] == found["attempts_total (other) completed"] == 2
    assert found["runs_opened_total (other)"] == 1


def test_no_extra_is_imported_until_it_is_used():
    program = "import sys, durable_actors, durable_actors.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    extras = {"opentelemetry", "prometheus_client", "PyInstaller", "starlette", "jinja2"}
    assert not extras & set(loaded)


@pytest.mark.parametrize(
    "codec", [None, Encrypt({"k": bytes(32)}, "k")], ids=["plain", "encrypted"]
)
def test_spans_hold_no_message_that_the_store_encrypts(open_engine, spans, traced, codec):
    parse = activity(lambda card: int(card), name="parse")
    flow = workflow(lambda ctx, card: parse(card), name="flow")
    with pytest.raises(WorkflowFailed):
        open_engine(flow, parse, codec=codec, **traced()).start(flow("4111-1111")).result()
    failed = until(
        lambda: (
            len(found := [s for s in spans.get_finished_spans() if not s.status.is_ok]) == 2
            and found
        )
    )
    assert ["4111" in span.to_json() for span in failed] == [codec is None] * 2
