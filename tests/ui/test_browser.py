"""The real command, and a real browser."""

import os
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.command import Shell
from tests.ui import depot
from tests.ui.shop import CODE, HOSTILE, order
from tests.waiting import waiting_on

PATIENCE_MS = 30_000


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium")) is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("chromium is not on PATH; on Debian, install the package chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium,
            chromium_sandbox=os.geteuid() != 0,  # it cannot start its sandbox as root
            args=["--disable-gpu", "--disable-quic"],
        )
        yield browser.new_page()
        browser.close()


def start_dashboard(shell):
    process = shell.start("ui", "--port", "0")
    address = process.stdout.readline().strip()
    assert address.startswith("http://127.0.0.1:"), process.stderr.read()
    return process, address


def test_a_browser_finds_a_waiting_instance_signals_it_and_sees_it_finish(open_engine, shell, page):
    engine = open_engine(*CODE)
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(start_dashboard(shell)[1])
    assert "token" not in page.url
    page.get_by_label("Workflow").fill("order")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_text("No instances match")).to_be_visible(timeout=PATIENCE_MS)

    handle = engine.start(order(), id=HOSTILE)
    waiting_on(handle, "signal")
    page.get_by_role("link", name=HOSTILE, exact=True).click()
    expect(page.locator("h1 .id")).to_have_text(HOSTILE, timeout=PATIENCE_MS)
    assert page.title().startswith(HOSTILE)
    assert page.locator("main img").count() == 0

    # Held back, so that it finishes only after the page that follows the form has loaded.
    handle.pause()
    page.get_by_label("Value").fill('"<i>ops</i>"')
    page.get_by_role("button", name="Send signal").click()
    expect(page.get_by_text("The signal was sent")).to_be_visible(timeout=PATIENCE_MS)
    page.evaluate("window.isSameLoad = true")
    handle.resume()
    expect(page.locator("h1 .badge")).to_have_text("completed", timeout=PATIENCE_MS)
    expect(page.locator("#result")).to_have_text("'<i>ops</i>'", timeout=PATIENCE_MS)
    assert page.evaluate("window.isSameLoad")
    assert problems == []


def test_a_browser_redrives_a_message_and_focus_stays_with_its_own(open_engine, shell, page):
    engine, shelf = open_engine(*depot.CODE), depot.Shelf.at(HOSTILE)
    engine.tell_many([shelf.take("a"), shelf.take("b"), shelf.take("c"), shelf.open()])
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.goto(start_dashboard(shell)[1])
    page.get_by_role("link", name="Actors", exact=True).click()
    page.get_by_role("link", name=HOSTILE, exact=True).click()
    expect(page.locator("h1 .id")).to_have_text(HOSTILE, timeout=PATIENCE_MS)
    assert page.locator("main img, main summary b").count() == 0

    buttons = page.get_by_role("button", name="Redrive", exact=True)
    buttons.nth(1).focus()
    engine.actor(shelf).discard(1)  # so the third message takes the place of the second
    expect(buttons).to_have_count(2, timeout=PATIENCE_MS)
    page.keyboard.press("Enter")
    expect(page.locator("#state")).to_contain_text("'b'", timeout=PATIENCE_MS)

    page.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name="Yes, delete it").click()
    expect(page.get_by_text("No actors.")).to_be_visible(timeout=PATIENCE_MS)
    assert problems == []


def test_the_command_reads_the_store_until_an_engine_comes(open_engine, shell):
    engine = open_engine(*CODE)
    engine.start(order(), id="order-1")
    engine.close()
    process, address = start_dashboard(shell)
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=30) as client:
        text = client.get(address).text
        assert "order-1" in text and "no engine is running" in text
        open_engine(*CODE)
        assert "Read-only" not in client.get(address).text
    process.terminate()
    assert "Traceback" not in shell.finish(process, 0).stderr


def test_a_mistyped_store_is_an_error_and_creates_nothing(shell, tmp_path):
    assert "does not exist" in shell("ui", "--store", "stat", "--port", "0", code=4).stderr
    assert not list(tmp_path.iterdir())
