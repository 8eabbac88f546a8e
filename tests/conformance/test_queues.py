import pytest

from durable_actors import BadValue, activity, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on


@activity(queue="lab")
def measure():
    return "measured"


@activity
def anywhere():
    return "done"


@workflow
async def experiment(ctx):
    return [await measure(), await ctx.call(anywhere(), queue="bench")]


CODE = (experiment, measure, anywhere)
APP = """
    from durable_actors import activity, workflow

    @activity(queue="lab")
    def measure():
        return "measured"

    @activity
    def anywhere():
        return "done"

    @workflow
    async def experiment(ctx):
        return [await measure(), await ctx.call(anywhere(), queue="bench")]
"""


def test_an_engine_serves_only_the_default_queue_and_says_what_to_pass(host, caplog):
    handle = host.open(*CODE).start(experiment())
    until(lambda: "--queue lab" in waiting_on(handle, "activity", "measure").detail)
    assert "leaves the queue 'lab' to others" in caplog.text
    handle = host.open(*CODE, queues="lab").get(handle.id)
    until(lambda: "--queue bench" in waiting_on(handle, "activity", "anywhere").detail)
    handle = host.open(*CODE, queues=["default", "bench"]).get(handle.id)
    assert handle.result(PATIENCE) == ["measured", "done"]


def test_a_star_serves_every_queue_also_one_that_only_a_call_names(host):
    handle = host.open(*CODE, queues="*").start(experiment())
    assert handle.result(PATIENCE) == ["measured", "done"]


def test_an_empty_list_of_queues_is_refused(host):
    with pytest.raises(BadValue, match="queues is empty"):
        host.open(*CODE, queues=[])


def test_run_serves_more_than_the_default_queue(host, shell):
    shell.write("app.py", APP)
    assert shell.json("run", "app.py", "experiment", *host.options)["result"] == [
        "measured",
        "done",
    ]


def test_serve_and_worker_serve_the_queues_that_they_are_given(host, shell):
    shell.write("app.py", APP)
    shell.serve("app.py", "--queue", "lab", *host.options)
    with host.client() as client:
        handle = client.start(experiment())
        waiting_on(handle, "activity", "anywhere")
        shell.start("worker", "app.py", "--queue", "bench", *host.options)
        assert handle.result(PATIENCE) == ["measured", "done"]
