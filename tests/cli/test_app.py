import pytest

SEVEN = """
from durable_actors import workflow

@workflow
def seven(ctx):
    return 7
"""


@pytest.mark.parametrize("name", ["json", "queue", "wave", "broker", "click", "my-app.v2"])
def test_a_file_may_have_any_name(cli, name):
    cli.write(f"{name}.py", f"import json, wave\njson.loads, wave.open\n{SEVEN}")
    assert cli("run", f"{name}.py", "seven").stdout == "7\n"


def test_a_file_imports_its_neighbours(cli):
    cli.write("jobs/broker.py", SEVEN)
    cli.write("jobs/main.py", "import code\nfrom broker import seven")
    assert cli("run", "jobs/main.py", "seven").stdout == "7\n"


def test_code_and_settings_reach_the_engine(cli):
    cli.write(
        "shop.py",
        """
        from durable_actors import activity, workflow

        class Prices:
            @activity
            def of(self, item: str) -> int:
                return len(item)

        @workflow
        async def price(ctx, item: str):
            return await Prices.of(item)

        code = [price, Prices()]
        settings = {"max_value_size": 100}
        """,
    )
    assert "max_value_size" in cli("run", "shop", "price", "x" * 200, code=2).stderr
    assert not (cli.folder / "state").exists()
    assert cli("run", "shop", "price", "tea").stdout == "3\n"


def test_a_wrong_setting_is_named(cli):
    cli.write("odd.py", f"{SEVEN}\nsettings = dict(treads=2)")
    assert "no setting 'treads'" in cli("run", "odd", "seven", code=9).stderr


@pytest.mark.parametrize("app", ["broken", "broken.py"])
@pytest.mark.parametrize("line", ["import not_installed", "def oops(:", "raise SystemExit(0)"])
def test_an_error_in_the_import_shows_only_the_users_frames(cli, app, line):
    cli.write("broken.py", f"\n{line}\n")
    stderr = cli("run", app, "seven", code=9).stderr
    [frame] = [text for text in stderr.splitlines() if text.startswith("  File")]
    assert 'broken.py", line 2' in frame
    assert not (cli.folder / "state").exists()


def test_every_version_of_a_workflow_reaches_the_engine(cli):
    old = """
        from durable_actors import workflow

        @workflow(name="greet")
        def first(ctx):
            return "one"
        """
    new = """
        @workflow(name="greet", version=2)
        def second(ctx):
            return "two"
        """
    cli.write("old.py", old)
    cli.write("both.py", old + new)
    cli("run", "old.py", "greet")
    cli("start", "old.py", "greet", "--id", "a")
    cli.serve("both.py")
    assert "one" in cli("result", "a").stdout
