import asyncio
import html
import re
import subprocess
import sys

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from durable_actors import AsyncEngine, Client, NotFound, Worker, workflow
from durable_actors.hosts.reader import Reader
from durable_actors.ui import Dashboard
from tests.command import Shell
from tests.ui.shop import CODE, HOSTILE, order, pack, payment, reserve, wide
from tests.waiting import until, waiting_on

TOKEN = "a-token-that-is-long-enough"
ORIGIN = "http://localhost"


class Visitor:
    """Talks to a dashboard that is mounted in another app, and keeps its cookies."""

    def __init__(self, source, **options):
        self.app = Starlette(routes=[Mount("/deep/ops", Dashboard(source, **options))])
        self.cookies = None

    async def ask(self, method, page, **details):
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(self.app), cookies=self.cookies, follow_redirects=True
        ) as client:
            response = await client.request(method, f"{ORIGIN}/deep/ops/{page}", **details)
            self.cookies = client.cookies
            return response

    def get(self, page="", headers=None, **query):
        return asyncio.run(self.ask("GET", page, params=query or None, headers=headers))

    def act(self, action, id, origin=ORIGIN, **fields):
        if "number" not in fields:
            numbers = re.findall(r'name="number" value="([^"]+)"', self.get("instance", id=id).text)
            fields["number"] = numbers[0] if numbers else "1@0"
        data, headers = {"action": action, "id": id, **fields}, {"Origin": origin} if origin else {}
        return asyncio.run(self.ask("POST", "act", data=data, headers=headers))

    def walk(self, rel, page="", **query):
        response = self.get(page, **query)
        yield response
        while link := re.search(rf'rel="{rel}" href="./([^"]*)"', response.text):
            yield (response := self.get(html.unescape(link[1])))


def signed_in(source, **options):
    visitor = Visitor(source, token=TOKEN, **options)
    assert visitor.get(token=TOKEN).status_code == 200
    return visitor


def ids(response):
    return [html.unescape(id) for id in re.findall(r'<a class="id"[^>]*>([^<]*)', response.text)]


@pytest.fixture
def engine(open_engine):
    return open_engine(*CODE)


@pytest.fixture
def waiting(engine):
    handle = engine.start(order(), id="order-1", tags={"site": "oslo"})
    waiting_on(handle, "signal")
    return handle


def test_the_printed_token_lets_one_in_and_leaves_the_address(engine, capsys):
    visitor = Visitor(engine)
    token = capsys.readouterr().err.split()[-1]
    assert visitor.get().status_code == 401
    assert visitor.get(token="wröng").status_code == 401
    assert visitor.act("pause", "any").status_code == 401
    response = visitor.get("workers", token=token)
    assert (response.status_code, response.url) == (200, f"{ORIGIN}/deep/ops/workers")
    cookie = response.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie and "Path=/deep/ops/" in cookie
    assert token not in cookie + response.text
    assert "default-src 'none'" in response.headers["content-security-policy"]


def test_the_host_app_may_decide_who_comes_in(engine):
    async def is_staff(request):
        return request.headers.get("role") == "staff"

    visitor = Visitor(engine, authorize=is_staff)
    assert visitor.get(token="").status_code == 403
    assert visitor.get(headers={"role": "staff"}).status_code == 200


@pytest.mark.parametrize(
    ("host", "code"),
    [("ops.example:8", 200), ("[::1]:8", 200), ("localhost.example", 403), ("[", 403)],
)
def test_only_known_hosts_are_answered(engine, host, code):
    visitor = Visitor(engine, authorize=lambda request: True, hosts=["ops.example"])
    assert visitor.get(headers={"Host": host}).status_code == code


def test_an_action_from_another_origin_is_refused(engine, waiting):
    visitor = signed_in(engine)
    for origin in (None, "null", "http://localhost:81", "http://other.example"):
        assert visitor.act("pause", "order-1", origin).status_code == 403
    assert waiting.info().status == "running"


def test_the_list_is_filtered(engine, waiting):
    engine.start(pack(), id="other").result()
    visitor = signed_in(engine)
    assert ids(visitor.get(status="running")) == ["order-1"]
    assert ids(visitor.get(workflow="order")) == ["order-1"]
    assert ids(visitor.get(tag="site=oslo")) == ["order-1"]
    assert ids(visitor.get(id="ot")) == ["other"]
    assert ids(visitor.get(id="ot", status="running")) == []
    assert "waits for signal <code>approved" in visitor.get().text


@pytest.mark.parametrize("query", [{}, {"id": "n"}])
def test_the_pages_of_a_list_hold_each_instance_once(engine, query):
    names = [f"n{n}" for n in range(120)]
    engine.start_many({name: pack() for name in names})
    pages = [ids(page) for page in signed_in(engine).walk("next", **query)]
    assert [len(page) for page in pages] == [50, 50, 20]
    assert sorted(id for page in pages for id in page) == sorted(names)


def test_a_long_history_comes_in_pages_from_its_end(engine, store):
    engine.start(wide(300), id="wide").result()
    engine.close()
    visitor = signed_in(lambda: Reader(store))
    pages = [page.text for page in visitor.walk("prev", "instance", id="wide")]
    assert len(pages) == 4
    assert "<code>reserve</code>" in pages[0] and "earlier page" not in pages[0]
    assert sum(page.count("call completed") for page in pages) == 300
    assert sum(page.count("<pre>(&#39;item-") for page in pages) == 300


@pytest.mark.parametrize("id", [HOSTILE, "..", " spaced ", "a+b?c"])
def test_any_id_stays_text_and_can_be_steered(engine, id):
    handle, visitor = engine.start(order(), id=id), signed_in(engine)
    assert id in ids(visitor.get(id=id))
    assert "<img src=x" not in visitor.act("send", id, signal="approved", value='"ops"').text
    assert handle.result() == "ops"


@pytest.mark.parametrize("action", ["cancel", "terminate"])
def test_destructive_actions_are_confirmed_first(engine, waiting, action):
    visitor = signed_in(engine)
    assert f"Yes, {action} it" in visitor.act(action, "order-1").text
    assert waiting.info().status == "running"
    visitor.act(action, "order-1", confirmed="yes")
    until(lambda: waiting.info().status.startswith(action))
    assert "Yes, purge it" in visitor.act("purge", "order-1").text
    visitor.act("purge", "order-1", confirmed="yes")
    with pytest.raises(NotFound):
        waiting.info()


def test_an_old_page_does_not_reach_a_later_instance_with_the_same_id(engine):
    engine.start(pack(), id="same").result()
    visitor = signed_in(engine)
    old = re.findall(r'name="number" value="([^"]+)"', visitor.get("instance", id="same").text)[0]
    later = engine.start(order(), id="same", if_exists="replace")
    response = visitor.act("terminate", "same", number=old, confirmed="yes")
    assert (response.status_code, later.info().status) == (404, "running")


def test_a_retrying_instance_is_paused_resumed_retried_and_redriven(engine):
    handle, visitor = engine.start(payment(), id="pay"), signed_in(engine)
    until(lambda: waiting_on(handle, "activity").next_attempt)
    page = visitor.get("instance", id="pay").text
    assert "attempt 2" in page and "&lt;b&gt;the bank" in page and "Retry now" in page
    visitor.act("pause", "pay")
    assert handle.info().status == "paused"
    visitor.act("resume", "pay")
    visitor.act("retry", "pay")
    until(lambda: handle.info().status == "failed")
    assert "failed, attempt 2" in visitor.get("instance", id="pay").text
    visitor.act("redrive", "pay")
    assert handle.info().status == "running"


def test_a_schedule_is_paused_resumed_and_triggered(engine):
    engine.schedules.create("nightly", pack(), every=86_400)
    visitor = signed_in(engine)
    assert "resume-schedule" in visitor.act("pause-schedule", "nightly").text
    assert "pause-schedule" in visitor.act("resume-schedule", "nightly").text
    assert ">started</a>" in visitor.act("trigger", "nightly").text


def test_a_queue_without_a_worker_is_pointed_out_and_a_worker_is_drained(open_engine, store):
    engine = open_engine(*CODE, threads=0)
    visitor = signed_in(engine)
    engine.start(order())
    until(lambda: "no worker offers it" in visitor.get("workers").text)
    with Worker(store, [reserve]):
        [worker] = until(engine.workers)
        assert "Drain…" in visitor.get("workers").text
        assert visitor.act("drain", worker.id, confirmed="yes").status_code == 200
        until(lambda: all(each.state != "ready" for each in engine.workers()))


def test_a_reader_key_gets_no_buttons_and_is_refused(open_engine, tmp_path):
    engine = open_engine(*CODE, listen="tcp://127.0.0.1:0")
    handle = engine.start(order(), id="order-1")
    Shell(tmp_path)("key", "add", "viewer", "--role", "reader", "--out", "viewer.key")
    with Client(engine.address, tmp_path / "viewer.key") as client:
        visitor = signed_in(client)
        assert "order-1" in ids(visitor.get())
        page = visitor.get("instance", id="order-1").text
        assert "Read-only" in page and "<button" not in page
        assert visitor.act("pause", "order-1").status_code == 403
    assert handle.info().status == "running"


def test_an_async_engine_is_served_on_its_own_loop(store):
    async def main():
        async with AsyncEngine(store, CODE) as engine:
            await engine.start(order(), id="order-1")
            return await Visitor(engine, token=TOKEN).ask("GET", f"?token={TOKEN}")

    assert "order-1" in ids(asyncio.run(main()))


def test_bad_input_gets_a_page_that_explains(engine, waiting):
    visitor = signed_in(engine)
    for query in ({"status": "nope"}, {"tag": "site"}, {"from": "-1"}, {"id": "x" * 999}):
        assert visitor.get(**query).status_code == 400
    assert visitor.get("instance", id="order-1", before="x").status_code == 400
    assert visitor.get("instance", id="order-1", before="99999-99999").status_code == 200
    assert visitor.get("instance", id="order-1", run="9").status_code == 404
    assert visitor.get("instance", id="nobody").status_code == 404
    assert "not JSON" in visitor.act("send", "order-1", signal="approved", value="ops").text
    assert visitor.act("send", "order-1", value="1" * 2**21).status_code == 413


def test_the_command_line_does_not_import_the_extra():
    code = "import sys, durable_actors.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"starlette", "jinja2", "uvicorn"} & set(modules)


def test_an_instance_shows_its_own_timeout(open_engine):
    @workflow(total_timeout=3 * 86400)
    async def limited(ctx):
        await ctx.receive("go")

    engine = open_engine(limited)
    engine.start(limited(), id="a")
    assert re.search("Times out.*in 3 d", signed_in(engine).get("instance", id="a").text)
