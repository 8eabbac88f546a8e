import asyncio
import html
import re
from functools import partial
from urllib.parse import urlencode

import pytest

from durable_actors import Actor, AsyncEngine, Blocked, Client, NotFound, maintenance
from durable_actors.codecs import Encrypt
from durable_actors.hosts.reader import Reader
from durable_actors.runtime.tables import keys
from durable_actors.runtime.visibility import actor_screens
from durable_actors.store.view import View
from tests.command import Shell
from tests.runtime.actors.test_actor_upkeep import spoil_word
from tests.ui.depot import CODE, Misfit, Shelf, crowd, east, north, south
from tests.ui.shop import HOSTILE
from tests.ui.test_pages import ORIGIN, TOKEN, Visitor, ids, signed_in
from tests.waiting import until, waiting_on


@pytest.fixture
def engine(open_engine):
    return open_engine(*CODE)


def show(visitor, id="north", **query):
    return visitor.get("actor", **{"class": "Shelf"}, id=id, **query)


def words(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.text)).split())


def forms(response, action=None):
    """The fields that each button of a page would send."""
    found = []
    for form in re.findall(r'<form[^>]*method="post".*?</form>', response.text, re.S):
        pairs = re.findall(r'name="(\w+)" value="([^"]*)"', form)
        found.append({name: html.unescape(value) for name, value in pairs})
    return [fields for fields in found if action in (None, fields["action"])]


def press(visitor, fields):
    """Send a form, and confirm it if it asks."""
    post = partial(visitor.ask, "POST", "act", headers={"Origin": ORIGIN})
    response = asyncio.run(post(data=fields))
    if 'name="confirmed"' in response.text:
        response = asyncio.run(post(data=forms(response)[0]))
    return response


def failures(engine):
    return [each.arguments[0][0] for each in engine.actor(north).messages("failed")]


def test_the_list_goes_by_class_prefix_and_trouble(engine):
    visitor = signed_in(engine)
    assert "No actors." in visitor.get("actors").text
    names = [f"n{n}" for n in range(120)]
    engine.tell_many([*(Shelf.at(name).open() for name in names), south.take("x")])
    pages = [ids(page) for page in visitor.walk("next", "actors", id="n")]
    assert [len(page) for page in pages] == [50, 50, 20]
    assert [id for page in pages for id in page] == sorted(names)
    assert "121 Shelf · 1 failed" in words(visitor.get("actors"))
    assert ids(visitor.get("actors", only="failed")) == ["south"]
    assert ids(visitor.get("actors", only="blocked")) == []
    assert ids(visitor.get("actors", **{"class": "Shel"})) == []


def test_a_page_reads_no_more_of_many_than_of_few(engine, monkeypatch):
    monkeypatch.setattr(actor_screens, "MOST_SCANNED", 100)
    visitor, read, scan = signed_in(engine), [], View.scan

    def counted(*arguments, **options):
        for row in scan(*arguments, **options):
            read.append(row)
            yield row

    def cost(count):
        engine.tell_many([Shelf.at(str(n)).open() for n in range(count)])
        engine.tell_many([north.stock(count), *(north.take("x") for _ in range(count))])
        engine.tell_many([north.remind(str(n)) for n in range(count)])
        engine.ask(north.name("last"))
        with monkeypatch.context() as patch:
            patch.setattr(View, "scan", counted)
            read.clear()
            pages = show(visitor), visitor.get("actors"), visitor.get("actors", only="blocked")
        assert [page.status_code for page in pages] == [200] * 3
        return len(read)

    assert cost(110) == cost(1000)


def test_an_actor_shows_all_that_it_keeps(engine):
    engine.tell_many([north.name("tools"), north.stock(2), north.take("saw"), north.remind("tidy")])
    engine.tell(north.name("later"), delay=7200)
    engine.tell_many([north.count(), north.name("queued")])
    text = words(show(signed_in(engine)))
    for part in (
        "label'tools'",
        "0'item-0' 1'item-1'",
        "take('saw')",
        "PermissionError: <b>saw</b> is locked away",
        "alarm tidy name('tidy') to Shelf office",
        "delayed name('later') in 2 h",
        "runs its method count",
        "Inbox name('queued')",
    ):
        assert part in text


def test_rows_and_messages_come_in_pages(engine):
    engine.tell_many([north.stock(45), *(north.take(f"m{n}m") for n in range(45))])
    engine.tell_many([north.remind(f"m{n}m") for n in range(45)])
    engine.tell_many([north.count(), *(north.name(f"m{n}m") for n in range(45))])
    visitor, query = signed_in(engine), {"class": "Shelf", "id": "north"}
    for part in ("rows", "failed", "delayed", "inbox"):
        pages = [page.text for page in visitor.walk(f"next-{part}", "actor", **query)]
        texts = [page.split(f'<div id="{part}"')[1].split("data-live")[1] for page in pages]
        found = [n for text in texts for n in re.findall(r"&#39;(?:m|item-)(\d+)m?&#39;", text)]
        assert (len(pages), found) == (3, [str(n) for n in range(45)])
    assert re.findall(r"item-\d+", show(visitor, key="43").text) == ["item-43", "item-44"]
    assert "('item', 1)'top'" in words(show(visitor, table="places", key="('item',)"))
    assert "No rows from there on" in words(show(visitor, table="places", key="('z',)"))


def test_who_holds_and_who_waits_is_linked_both_ways(engine):
    method_id, visitor = crowd(engine), signed_in(engine)
    text = words(page := show(visitor))
    assert set(ids(page)) == {"audit", "restock", "visit", method_id}
    assert "audit holds its lock" in text and "audit holds the lock of Shelf south" in text
    assert "restock waits for an atomic with it" in text and "visit waits for it" in text
    assert f"{method_id} has asked Shelf north" in words(show(visitor, "east"))
    for id, tie in {
        "audit": "It holds the lock of Shelf north",
        "restock": "It waits for an atomic with Shelf north",
        "visit": "It has asked Shelf north",
        method_id: "Method ofShelf east",
    }.items():
        page = visitor.get("instance", id=id)
        assert tie in words(page) and 'href="./actor?class=Shelf&amp;id=north"' in page.text
    assert "north locked by audit 2" in words(visitor.get("actors"))


def test_the_timeline_has_asks_tells_atomics_and_locks(engine):
    crowd(engine)
    visitor = signed_in(engine)

    def rows():
        page = visitor.get("instance", id="audit").text
        return re.findall(r'class="([\w ]+)">\s*<summary>\s*<span class="what"><[^>]*>(\w+)', page)

    kinds = "ask", "tell", "tell", "lock", "atomic"
    assert rows()[2:-1] == [*(("completed", kind) for kind in kinds), ("held", "lock")]
    page = visitor.get("instance", id="audit")
    assert "Actor Shelf east stock(1)" in words(page) and "restock" in ids(page)
    assert "<pre>None\nNone</pre>" in page.text
    engine.get("audit").terminate()
    assert rows()[7] == ("completed", "lock")


def test_a_failed_message_is_named_by_identity_and_not_by_place(engine):
    engine.tell_many([north.take("a"), north.take("b"), north.take("c"), north.open()])
    page = show(visitor := signed_in(engine))
    first, second, _ = forms(page, "discard-message")
    assert "was discarded" in press(visitor, first).text
    assert press(visitor, first).status_code == 404
    assert failures(engine) == ["b", "c"]
    press(visitor, forms(page, "redrive-message")[2])
    assert (failures(engine), engine.actor(north).info().state["label"]) == (["b"], "c")
    engine.actor(north).delete()
    engine.tell_many([north.take("x"), north.take("y")])  # which have the same numbers
    for fields in (second, *forms(page, "discard-messages"), *forms(page, "delete-actor")):
        assert "has been deleted since" in press(visitor, fields).text
    assert failures(engine) == ["x", "y"]


def test_a_message_from_before_a_restore_is_not_taken_for_another(open_engine, store, tmp_path):
    (engine := open_engine(*CODE)).ask(north.name("tools"))
    maintenance.backup(store, tmp_path / "copy")
    engine.tell(north.take("a"))
    [old] = forms(show(signed_in(engine)), "discard-message")
    engine.close()
    maintenance.restore(tmp_path / "copy", store)
    (engine := open_engine(*CODE)).tell(north.take("b"))
    assert (press(signed_in(engine), old).status_code, failures(engine)) == (404, ["b"])


def test_all_means_those_that_had_failed_when_the_page_was_shown(engine):
    engine.tell_many([north.take("old") for _ in range(150)])
    page = show(visitor := signed_in(engine))
    engine.tell(north.take("new"))
    press(visitor, *forms(page, "discard-messages"))
    assert failures(engine) == ["new"]
    press(visitor, *forms(show(visitor), "redrive-messages"))
    assert [each.number for each in engine.actor(north).info().failed] == [152]
    gone = press(visitor, *forms(show(visitor), "discard-messages"))
    assert "were discarded" in gone.text and "No actors." in gone.text


def test_terminate_ends_only_the_method_that_was_shown(engine):
    engine.tell_many([north.count(), north.count(), north.name("tools")])
    [shown] = forms(page := show(visitor := signed_in(engine)), "terminate-method")
    assert forms(page, "delete-actor") == []
    waiting_on(first := engine.get(engine.actor(north).info().instance_id), "signal")
    first.send("go")
    assert press(visitor, shown).status_code == 404
    assert engine.actor(north).info().running == "count"
    assert "was terminated" in press(visitor, *forms(show(visitor), "terminate-method")).text
    until(lambda: engine.actor(north).info().state["label"] == "tools")


def test_a_blocked_actor_is_found_resumed_and_deleted(open_engine, caplog):
    open_engine(*CODE).ask(north.name("tools"))
    engine = open_engine(Misfit)
    with pytest.raises(Blocked):
        engine.ask(Misfit.at("north").open())
    visitor = signed_in(engine)
    assert ids(visitor.get("actors", only="blocked")) == ["north"]
    page = press(visitor, *forms(show(visitor), "resume-actor"))
    assert "tried again" in page.text and engine.actor(north).info().reason in words(page)
    assert "was deleted" in press(visitor, *forms(page, "delete-actor")).text
    with pytest.raises(NotFound):
        engine.actor(north).info()


@pytest.mark.parametrize("id", [HOSTILE, "..", " spaced ", "é" * 127])
def test_any_id_and_value_stays_text_through_a_client(engine, store, id):
    actor = Shelf.at(id)
    engine.tell_many([actor.name(id), actor.stock(1, id), actor.take(id), actor.remind(id)])
    with Client(store) as client:
        visitor = signed_in(client)
        assert ids(listed := visitor.get("actors", id=id)) == [id]
        assert f"./actor?{html.escape(urlencode({'class': 'Shelf', 'id': id}))}" in listed.text
        page = show(visitor, id, table="places", key=id)
        [delete] = forms(page, "delete-actor")
        asked = asyncio.run(visitor.ask("POST", "act", data=delete, headers={"Origin": ORIGIN}))
        assert all("<img src=x" not in each.text for each in (listed, page, asked))
        assert "was discarded" in press(visitor, *forms(page, "discard-message")).text
        assert "was deleted" in press(visitor, delete).text
    assert list(engine.actors(Actor.named("Shelf"))) == []


def test_read_only_dashboards_show_all_and_change_nothing(open_engine, store, tmp_path):
    engine = open_engine(*CODE, listen="tcp://127.0.0.1:0")
    engine.tell(north.take("saw"))
    crowd(engine)
    [discard] = forms(show(signed_in(engine)), "discard-message")

    def check(visitor):
        assert ids(visitor.get("actors")) == ["east", "north", "south"]
        page = show(visitor)
        assert "audit holds its lock" in words(page) and "take('saw')" in words(page)
        assert "It holds the lock of" in words(visitor.get("instance", id="audit"))
        assert (forms(page), press(visitor, discard).status_code) == ([], 403)

    check(signed_in(engine, read_only=True))
    Shell(tmp_path)("key", "add", "viewer", "--role", "reader", "--out", "viewer.key")
    with Client(engine.address, tmp_path / "viewer.key") as client:
        check(signed_in(client))
    engine.close()
    check(signed_in(lambda: Reader(store)))


def test_an_async_engine_takes_an_action_of_several_requests(store):
    async def main():
        async with AsyncEngine(store, CODE) as engine:
            await engine.tell_many([east.name("tools"), east.take("saw")])
            visitor = Visitor(engine, token=TOKEN)
            page = await visitor.ask("GET", f"actor?class=Shelf&id=east&token={TOKEN}")
            fields = forms(page, "delete-actor")[0] | {"confirmed": "yes"}
            return await visitor.ask("POST", "act", data=fields, headers={"Origin": ORIGIN})

    assert "No actors." in asyncio.run(main()).text


def test_what_is_encrypted_shows_only_with_its_key(open_engine, store):
    engine = open_engine(*CODE, codec=Encrypt({"k": bytes(32)}, "k"))
    engine.tell_many([north.name("xyzzy"), north.stock(1, "a"), north.take("xyzzy")])
    crowd(engine)
    assert "label'xyzzy'" in words(show(visitor := signed_in(engine)))
    assert "name('first')" in words(visitor.get("instance", id="audit"))
    engine.close()
    visitor = signed_in(lambda: Reader(store))
    page = show(visitor)
    assert "audit holds its lock" in words(page) and "xyzzy" not in page.text


@pytest.mark.no_audit
def test_a_damaged_row_hides_only_its_table(open_engine, store):
    (engine := open_engine(*CODE)).tell_many([north.name("tools"), north.stock(3)])
    engine.close()
    spoil_word(store, keys.ROWS, b"item-1")
    text = words(show(signed_in(open_engine(*CODE))))
    assert "label'tools'" in text and "is damaged" in text


def test_bad_input_gets_a_page_that_explains(engine):
    engine.tell_many([north.stock(1), north.take("saw"), north.remind("a")])
    visitor = signed_in(engine)
    for query in ({"only": "nope"}, {"id": "x" * 999}, {"class": "\0"}, {"from": "\n"}):
        assert visitor.get("actors", **query).status_code == 400
    for query in ({"rows": "zz"}, {"failed": "00" * 99}, {"key": "x" * 999}, {"table": "\0"}):
        assert show(visitor, **query).status_code == 400
    for query in ({"key": "(" * 300}, {"key": "1.5"}, {"table": "none"}, {"delayed": "ff"}):
        assert show(visitor, **query).status_code == 200
    assert (show(visitor, "nobody").status_code, visitor.get("actor").status_code) == (404, 400)
    [good] = forms(show(visitor), "redrive-message")
    for bad in ({"message": "1"}, {"message": "1@2030-01-01"}, {"number": ""}, {"class": ""}):
        assert press(visitor, good | bad).status_code == 400
