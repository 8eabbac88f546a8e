"""The function that a call was made from is the one that runs."""

import contextlib
import functools
import importlib.util
import itertools
import os
import subprocess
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
        source = source.replace("@workflow", "@workflow(name='main')")
    new = load(module, source)
    if how == "imported":
        load("old", "from new import *")
    open_engine(old.main, threads=0)
    with Worker(store, [new.process]), Client(store) as client:
        # An engine of the old release cannot know of an import that the new release has kept.
        assert client.start((old if how == "imported" else new).main()).result() == result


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


class Connection:
    def __init__(self, region):
        self.region = region

    def where(self):
        return self.region


def made_with(settings):
    return activity(lambda: settings["region"](), name="pay")


@pytest.mark.parametrize(
    "make",
    [
        made_for,
        lambda region: Gateway(region).pay,
        lambda region: made_with({"region": lambda: region}),
        lambda region: made_with({"region": Connection(region).where}),
        lambda region: made_with({"region": functools.partial(str, region)}),
    ],
)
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


def verdict(called, known):
    """What a process that has `known` says to a call of `called`. None lets it run."""
    return Registry([known]).clash_with_home(known, home_of(called))


def charging(setup, expression):
    return f"{setup}\n@activity\ndef charge(n): return {expression}\n"


#: What stands in a module beside a function, and the expression that the function returns.
USES = {
    "helper": ("def post(): return 'WHO'", "post()"),
    "helper's constant": ("BANK = 'WHO'\ndef post(): return BANK", "post()"),
    "dict": ("CONFIG = {'a': ['WHO']}", "CONFIG['a']"),
    "dict that is filled": ("CONFIG = {}\nCONFIG.update(a='WHO')", "CONFIG['a']"),
    "item that is set": ("CONFIG = {}\nif True: CONFIG['a'] = 'WHO'", "CONFIG['a']"),
    "global": ("def use(b):\n global BANK\n BANK = b\nuse('WHO')", "BANK"),
    "inner scope": ("BANK = 'WHO'", "[(lambda: BANK)() for _ in n]"),
    "default": ("BANK = 'WHO'\ndef post(BANK=BANK): return BANK", "post()"),
    "class": ("class Bank:\n def post(self): return 'WHO'", "Bank().post()"),
    "object": ("import functools\npost = functools.partial(str, 'WHO')", "post()"),
    "import": ("from WHO_bank import post", "post()"),
    "star import": ("from WHO_bank import *", "post()"),
    "module": ("import WHO_bank as bank", "bank.post()"),
    "activity": ("@activity\ndef post(): return 'WHO'", "post.fn()"),
}
OPAQUE = ("class", "object")


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("use", USES)
def test_the_same_text_has_moved_only_if_all_that_it_uses_is_the_same(load, use, has_source):
    def charge(module, who):
        load(f"{who}_bank", f"def post(): return {who!r}")
        loaded = load(module, charging(*USES[use]).replace("WHO", who))
        if not has_source:
            os.remove(loaded.__file__)
            os.remove(sys.modules[f"{who}_bank"].__file__)
        return loaded.charge

    called = charge("old", "eu")
    assert "other helpers or settings" in verdict(called, charge("namesake", "us"))
    assert (verdict(called, charge("new", "eu")) is None) == (has_source or use not in OPAQUE)
    assert verdict(called, charge("old", "us")) is None


SDK = "A = None\ndef configure(a):\n global A\n A = a\ndef pay(): return A"
#: Code that runs at import, and an expression that reaches what it has set.
SETUPS = {
    "call": ("C = {}\ndef setup(): C['a'] = 'WHO'\nsetup()", "C['a']"),
    "assigned call": ("C = {}\ndef setup(a): C['a'] = a\ndone = setup('WHO')", "C['a']"),
    "decorator": ("R = []\ndef add(f): R.append(f)\n@add\ndef fee(): return 'WHO'", "R[0]()"),
    "dispatch": (
        "import functools\n@functools.singledispatch\ndef fee(n): ...\n"
        "@fee.register\ndef _(n: int): return 'WHO'",
        "fee(n)",
    ),
    "subclass": (
        "R = []\nclass Bank:\n def __init_subclass__(c): R.append(c)\nclass WHO(Bank): ...",
        "R[0]",
    ),
    "library": ("from sdk import configure, pay\nconfigure('WHO')", "pay()"),
    "import": ("import sdk, WHO_settings", "sdk.pay()"),
    "environment": ("from os import getenv, putenv\nputenv('UNUSED_BANK', 'WHO')", "getenv('B')"),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_code_that_runs_at_import_counts_if_the_function_reaches_state(load, setup):
    def charge(module, who, expression=SETUPS[setup][1]):
        load("sdk", SDK)
        load(f"{who}_settings", f"import sdk\nsdk.configure({who!r})")
        return load(module, charging(SETUPS[setup][0], expression).replace("WHO", who)).charge

    assert verdict(charge("old", "eu"), charge("namesake", "us"))
    assert verdict(charge("old", "eu"), charge("new", "eu")) is None
    assert verdict(charge("old", "eu", "str(n)"), charge("new", "us", "str(n)")) is None


def test_records_and_loggers_that_stay_behind_do_not_stop_a_move(load):
    behind = (
        "import dataclasses, logging, pydantic\nlog = logging.getLogger(__name__)\nlog.info('up')\n"
        "@dataclasses.dataclass\nclass A: ...\nclass B(pydantic.BaseModel): ...\nclass C(B): ...\n"
    )
    old, new = (charging(f"{each}SEEN = {{}}", "SEEN[n]") for each in (behind, ""))
    assert verdict(load("old", old).charge, load("new", new).charge) is None


@pytest.mark.parametrize(
    ("kept", "runs"),
    [("from new import charge", True), ("from new import *", True), ("import new", False)],
)
def test_an_import_in_the_old_module_counts_without_loading_it(
    load, tmp_path, monkeypatch, kept, runs
):
    home = home_of(load("shop.old", charging("", "1")).charge)
    del sys.modules["shop.old"]
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "old.py").write_text(f"{kept}\nraise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    known = load("new", charging("", "2")).charge
    assert (Registry([known]).clash_with_home(known, home) is None) is runs


@pytest.mark.parametrize("source", [("", "__name__"), ("A = __name__\nB = {1: A}", "B[1]")])
def test_a_function_that_goes_by_its_modules_name_has_not_moved(load, source):
    assert verdict(*(load(name, charging(*source)).charge for name in ("eu", "us")))


def test_a_move_may_leave_helpers_behind_and_change_what_does_not_run(load):
    helpers = "import logging\nlog = logging.getLogger(__name__)\ndef post(n): log.info(n)\nn = 1"
    called = load("old", charging(helpers + "\nlogging.disable(0)", "post(n)")).charge
    home_of(called)
    load("old", helpers)
    moved = """
        from old import post
        @activity(timeout=5)
        def charge(n):
            "It has a docstring now."
            return post(n)  # and a comment
    """
    assert verdict(called, load("new", moved).charge) is None


def test_a_move_may_go_with_a_change_in_a_module_that_stays(load):
    source = charging("from bank import post", "post()")
    load("bank", "def post(): return 1")
    home_of(called := load("old", source).charge)
    load("bank", "def post(): return 2")
    assert verdict(called, load("new", source).charge) is None


STATEFUL = """
import os, time
from durable_actors import activity
from .bank import post
STARTED, CACHE, KINDS, client = (os.getpid(), time.time()), {}, {"a", "b", "c"}, object()
@activity
def charge(n): return post(STARTED, CACHE, KINDS, client, f"{n:>{n}}", n in {"x", "y", "z"})
"""


def test_a_renamed_package_has_the_same_digest_in_any_process(tmp_path):
    def digests(package, seed, bank):
        (tmp_path / package).mkdir()
        (tmp_path / package / "tasks.py").write_text(STATEFUL)
        (tmp_path / package / "bank.py").write_text(f"def post(*given): return {bank!r}")
        program = (
            f"import sys; sys.path.append({str(tmp_path)!r}); from {package} import tasks\n"
            "from durable_actors.workflow.namesakes import home_of\n"
            f"tasks.CACHE[{seed}] = 1; print(home_of(tasks.charge))"
        )
        env = {**os.environ, "PYTHONHASHSEED": str(seed)}
        home = subprocess.check_output([sys.executable, "-c", program], env=env, timeout=60)
        return set(home.split()[1].split(b","))

    old = digests("old", 1, "eu")
    assert old & digests("new", 2, "eu")
    assert not old & digests("namesake", 1, "us")


def flasher(target):
    @activity
    def flash() -> str:
        return repr(target)

    return flash


class Flasher:
    __slots__ = ("target",)

    def __init__(self, target):
        self.target = target

    @activity
    def flash(self) -> str:
        return repr(self.target)


class Config:
    def __init__(self, is_live):
        self.is_live = is_live


class DryFlasher(Flasher):
    @activity
    def flash(self) -> str:
        return "nothing"


@pytest.mark.parametrize(
    ("registered", "called", "is_blocked"),
    [
        (flasher(int), flasher(str), True),
        (flasher(min), flasher(max), True),
        (flasher(Config(0.01)), flasher(Config(0.25)), True),
        (Flasher(Config(True)), Flasher(Config(False)).flash, True),
        (flasher(["a", "b"]), flasher(["a"]), True),
        (flasher({"a"}), flasher({"b"}), True),
        (flasher({}), flasher({"dry_run": True}), True),
        (Flasher("live"), Flasher("sandbox").flash, True),
        (Flasher("live"), DryFlasher("live").flash, True),
        (flasher(["a"]), flasher(["a"]), False),
        (flasher({"cached": 1}), flasher({}), False),
    ],
)
def test_classes_containers_and_slots_are_settings_too(open_engine, registered, called, is_blocked):
    @workflow
    async def rollout(ctx):
        return await called()

    handle = open_engine(rollout, registered).start(rollout())
    with pytest.raises(Blocked) if is_blocked else contextlib.nullcontext():
        assert handle.result()
