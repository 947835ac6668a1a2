"""The examples in the README and under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", PAGES[page], re.M | re.S)


def pages_with(language):
    return {page: len(blocks(page, language)) for page in PAGES if blocks(page, language)}
