"""The function that a call was made from is the one that runs."""

import functools
import importlib.util
import itertools
import sys
import textwrap

import pytest

from durable_actors import BadValue, Blocked, Client, Refused, Worker, activity, workflow
from durable_actors.workflow.namesakes import home_of
from durable_actors.workflow.registry import Registry
from tests.waiting import until, waiting_on


@pytest.fixture
def load(tmp_path, monkeypatch):
    count = itertools.count()

    def load(name, source):
        path = tmp_path / f"{name}{next(count)}.py"
        path.write_text("from durable_actors import *\n" + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return load


APP = """
    WHO = {0!r}
    @activity
    def process(): return WHO
    @workflow
    def main(ctx): return WHO
    @workflow
    def {0}_activity(ctx): return process()
    @workflow
    def {0}_child(ctx): return main()
    @workflow
    def {0}_next(ctx): ctx.continue_as_new(main())
"""


@pytest.mark.parametrize("how", ["activity", "child", "next"])
def test_a_namesake_from_another_module_blocks_until_it_is_the_one(open_engine, load, how):
    billing, post = load("billing", APP.format("billing")), load("post", APP.format("post"))
    flow = getattr(post, f"post_{how}")
    with pytest.raises(Blocked, match=r"of post\.\w+ is not registered, and the one of billing"):
        open_engine(billing, flow).start(flow(), id="it").result()
    assert open_engine(post).get("it").result() == "post"


def test_a_namesake_cannot_be_started_or_scheduled(open_engine, load):
    billing, post = load("billing", APP.format("billing")), load("post", APP.format("post"))
    engine = open_engine(billing)
    with pytest.raises(Refused, match=r"post.main is not registered"):
        engine.start_many([billing.main(), post.main()])
    with pytest.raises(Refused, match=r"post.main is not registered"):
        engine.schedules.create("daily", post.main(), cron="@daily")
    assert list(engine.instances()) == engine.schedules.list() == []


CELL = "@workflow\ndef flow(ctx, n={}): return n {} 2\n"


def test_a_redefinition_is_refused_only_if_its_code_differs(open_engine, load):
    engine = open_engine(load("cell", CELL.format(5, "+")))
    assert engine.start(load("cell", "# moved\n" + CELL.format(5, "+")).flow()).result() == 7
    for changed in (CELL.format(5, "*"), CELL.format(6, "+")):
        with pytest.raises(Refused, match="defined again with other code"):
            engine.start(load("cell", changed).flow())


def test_a_declaration_or_a_double_stands_for_another_function(open_engine, load):
    caller = load(
        "caller",
        """
        @activity
        async def declared(n: int) -> int:
            "It runs elsewhere."
        @activity
        def real(n): return "real"
        @workflow
        def flow(ctx): return ctx.gather(declared(1), real(1))
        """,
    )
    worker = load(
        "worker",
        """
        @activity
        def declared(n): return n + 1
        @activity(name="real")
        def fake(n): return "fake"
        """,
    )
    assert open_engine(caller.flow, worker).start(caller.flow()).result() == [2, "fake"]


BANKS = """
    class Bank:
        def __init__(self, name): self.name = name
        @activity
        def charge(self): return self.name

    class Proxy:
        def __getattribute__(self, name): raise RuntimeError("touched outside a request")
        def __call__(self): ...

    request, bank = Proxy(), Bank("module")
    alias = bank

    @workflow
    def order(ctx): return Bank.charge()
"""


def test_a_module_brings_its_objects_unless_another_is_listed(open_engine, load):
    app = load("app", BANKS)
    assert open_engine(app).start(app.order()).result() == "module"
    assert open_engine(app, app.Bank("listed")).start(app.order()).result() == "listed"
    app.spare = app.Bank("spare")
    with pytest.raises(BadValue, match=r"app\.bank and app\.spare both have activity"):
        Registry([app])
    assert open_engine(app, app.spare).start(app.order()).result() == "spare"


WRAPPERS = """
    import functools
    def wraps(fn): return functools.wraps(fn)(lambda *args: fn(*args))
    def bare(fn): return lambda *args: fn(*args)
    class Instance:
        def __init__(self, fn): self.fn = fn
        def __call__(self, *args): return self.fn(*args)
"""


@pytest.mark.parametrize("decorators", ["wraps", "bare", "Instance", "wraps\n    @bare"])
def test_an_activity_under_another_decorator_is_refused(load, decorators):
    app = load("app", f"{WRAPPERS}\n    @{decorators}\n    @activity\n    def double(n): ...")
    for code in (app, app.double):
        with pytest.raises(BadValue, match=r"'double' at app0.py:.* put @activity above"):
            Registry([code])


def test_so_is_a_method_but_not_a_helper_that_calls_an_activity(load):
    helper = (
        "\n    @activity\n    def double(n): ...\n    twice = functools.partial(wraps(double), 2)"
    )
    assert list(Registry([load("app", WRAPPERS + helper)]).activities) == ["double"]
    method = "\n    class Bank:\n        @wraps\n        @activity\n        def pay(self): ..."
    with pytest.raises(BadValue, match="put @activity above"):
        Registry([load("app", WRAPPERS + method).Bank()])


def test_a_wrapper_may_supply_an_argument(open_engine):
    def with_db(fn):
        return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, db="db", **kwargs))

    @activity
    @with_db
    def save(item: str, *, db: str, mode: str = "a") -> str:
        return f"{db} {item} {mode}"

    flow = workflow(lambda ctx: save("tea", mode="w"), name="flow")
    assert open_engine(flow, save).start(flow()).result() == "db tea w"
    with pytest.raises(TypeError, match="colour"):
        save("tea", colour="red")
    with pytest.raises(TypeError, match="missing a required argument"):
        activity(lambda item: item)()


def test_a_call_waits_while_the_only_worker_has_a_namesake(open_engine, store, load, caplog):
    billing, post = load("billing", APP.format("billing")), load("post", APP.format("post"))
    engine = open_engine(post.post_activity, threads=0)
    with Worker(store, [billing.process]):
        handle = engine.start(post.post_activity())
        until(lambda: "has one in 'billing' with other code" in caplog.text)
        (wait,) = handle.info().waiting_on
        assert "does not fit the worker's code" in wait.detail
    with Worker(store, [post.process]):
        assert handle.result() == "post"


def test_each_call_keeps_to_its_own_function_whatever_workers_are_up(open_engine, store, load):
    billing, post = load("billing", APP.format("billing")), load("post", APP.format("post"))
    flows = post.post_activity, billing.billing_activity
    waiting_on(open_engine(*flows, threads=0).start(post.post_activity(), id="early"), "activity")
    engine = open_engine(*flows, threads=0)
    with Worker(store, [billing.process], threads=8):
        assert engine.start(billing.billing_activity()).result() == "billing"
        late = engine.start(post.post_activity())
        with Worker(store, [post.process], threads=1):
            assert (engine.get("early").result(10), late.result(10)) == ("post", "post")


GATEWAY = """
    class Gateway:
        @activity
        def pay(self): return {0!r}
    @activity
    def send(): return {0!r}
"""


@pytest.mark.parametrize(("one", "other"), [("live", "sandbox"), ("billing.tasks", "tasks")])
def test_a_method_or_a_module_of_the_same_last_name_can_be_a_namesake(load, one, other):
    called, known = (load(name, GATEWAY.format(name)) for name in (one, other))
    registry = Registry([known.Gateway(), known.send])
    for each in (called.Gateway.pay, called.send):
        clash = registry.clash_with_home(registry.activities[each.name], home_of(each))
        assert f"called from the module {one!r}" in clash


def test_a_client_cannot_start_or_schedule_a_namesake(open_engine, store, load):
    billing, post = load("billing", APP.format("billing")), load("post", APP.format("post"))
    engine = open_engine(billing)
    with Client(store) as client:
        with pytest.raises(Refused, match="called from the module 'post'"):
            client.start(post.main())
        with pytest.raises(Refused, match="called from the module 'post'"):
            client.schedules.create("daily", post.main(), cron="@daily")
    assert list(engine.instances()) == engine.schedules.list() == []


MOVING = """
    HERE = __import__("pathlib").Path(__file__)
    @activity
    def process(): return HERE and {0!r}
    @workflow
    def main(ctx): return process()
"""


@pytest.mark.parametrize(
    ("module", "result", "how"),
    [
        ("new", "as it was", ""),
        ("new", "changed", "named"),
        ("new", "changed", "imported"),
        ("old", "changed", ""),
    ],
)
def test_code_may_move_or_change_between_processes(open_engine, store, load, module, result, how):
    old = load("old", MOVING.format("as it was"))
    source = MOVING.format(result)
    if how == "named":
        source = source.replace("@activity", "@activity(name='process')")
    new = load(module, source)
    if how == "imported":
        load("old", "from new import *")
    open_engine(old.main, threads=0)
    with Worker(store, [new.process]), Client(store) as client:
        assert client.start(new.main()).result() == result


def made_for(setting):
    @activity
    def pay():
        return str(setting)

    return pay


class Gateway:
    def __init__(self, region):
        self.region, self.connection = region, object()

    @activity
    def pay(self):
        return self.region


@pytest.mark.parametrize("make", [made_for, lambda region: Gateway(region).pay])
def test_a_copy_with_other_settings_is_a_namesake(open_engine, make):
    flow = workflow(lambda ctx, region: make(region)(), name="flow")
    engine = open_engine(flow, make("eu"))
    assert engine.start(flow("eu")).result(10) == "eu"
    with pytest.raises(Blocked, match=r"defined again|another object"):
        engine.start(flow("us")).result(10)


def test_a_module_may_have_another_name_for_a_method(load):
    source = "class Bank:\n @activity\n def pay(self): ...\nbank, pay = Bank(), Bank.pay"
    assert list(Registry([load("app", source)]).activities) == ["Bank.pay"]


def test_a_script_is_its_module_in_any_package(load):
    script = load("__mp_main__", GATEWAY.format("changed"))
    script.__spec__, script.__file__ = None, "/somewhere/tasks.py"
    called = load("billing.tasks", GATEWAY.format("as it was"))
    assert Registry([script.send]).clash_with_home(script.send, home_of(called.send)) is None
