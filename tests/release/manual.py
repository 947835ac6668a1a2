"""The examples in the README, CONTRIBUTING.md and docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = {path.stem: path.read_text() for path in FILES}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", PAGES[page], re.M | re.S)


def pages_with(language):
    return {page: len(blocks(page, language)) for page in PAGES if blocks(page, language)}
