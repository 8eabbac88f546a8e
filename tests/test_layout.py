"""What keeps the source easy to find one's way in."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = [*ROOT.glob("durable_actors/**/*.py"), *ROOT.glob("broker/**/*.py")]


def test_no_folder_has_more_than_a_screenful_of_files():
    counts = Counter(file.parent for file in FILES if file.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > 20] == []


def test_no_two_classes_that_other_files_may_use_share_a_name():
    names = Counter(
        node.name
        for file in FILES
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_file_that_the_manual_names_exists():
    places = [str(file) for file in (*FILES, *ROOT.glob("tests/**/*.py"))]
    for page in ("architecture.md", "store-format.md"):
        named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / page).read_text())
        sources = [name for name in named if name.endswith(".py") or page == "architecture.md"]
        assert sources
        assert [name for name in sources if not any(f"/{name}" in p for p in places)] == []
