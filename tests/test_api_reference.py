"""CI runs this on its oldest and newest Python, so the page must be the same on both."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text()


def test_the_page_is_current():
    built = subprocess.check_output([sys.executable, ROOT / "scripts/api_reference.py"], text=True)
    assert built == PAGE, "run `make api-docs`"


def test_every_public_name_is_described():
    assert not re.findall(r"^### (\w+)\n\n(?:`.*\) -> .*`\n\n)?(?=#|- `|Derives from)", PAGE, re.M)
