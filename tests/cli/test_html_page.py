"""The page of a real mismatch, as headless Chromium shows it."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile

import pytest
from driver import rankwise
from scripts import TRAIN

# A module's name may hold anything but a dot.
NAME = "</script><img src=x onerror=\"window['injected']=true\">"
PROBE = """
<script>
addEventListener("load", () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const column = all("#tensors th").findIndex((heading) => heading.id === "sort-error");
  const errors = () => all("#tensors tbody tr").map((row) => Number(row.cells[column].dataset.key));
  const click = () => (document.querySelector("#sort-error button").click(), errors());
  const seen = {
    injected: "injected" in window,
    scripts: all("script").length,
    loaders: all("img, [onerror], [src], link[href]").length,
    verdict: document.getElementById("verdict").textContent,
    headline: document.querySelector("h1").textContent,
    cells: all("#tensors td").map((cell) => cell.textContent),
    heights: Object.fromEntries(all("[id]").map((node) => [node.id, node.getBoundingClientRect().height])),
    unsorted: errors(),
    clickedOnce: click(),
    clickedTwice: click(),
  };
  document.body.innerHTML = '<pre id="seen"></pre>';
  document.getElementById("seen").textContent = JSON.stringify(seen);
});
</script>
"""


def dump_dom(page):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium: apt-get install chromium"
    # A short path, because Chromium keeps a socket there.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={home}", "--no-first-run"]
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        done = subprocess.run(
            [chromium, *flags, *offline, "--dump-dom", page.as_uri()],
            env=os.environ | {"HOME": home, "TMPDIR": home},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    page, probed = folder / "report.html", folder / "probed.html"
    words = ["-n", 2, "--html", page, TRAIN, "--head", NAME, "--summed", f"{NAME}.weight"]
    outcome = rankwise("check", *words, cwd=folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert (outcome.status, outcome.first["name"]) == (1, f"{NAME}.weight"), outcome.text
    probed.write_text(page.read_text() + PROBE)
    found = re.search(r'<pre id="seen">(.*?)</pre>', dump_dom(probed), re.DOTALL)
    assert found, "the probe stopped early: the page lacks an element that it reads"
    return json.loads(html.unescape(found[1]))


def test_the_page_shows_verdict_chart_heat_map_and_table(seen):
    assert seen["verdict"] == "MISMATCH"
    for name in ("verdict", "chart", "heat-map", "tensors"):
        assert seen["heights"].get(name, 0) > 0, name


def test_a_name_with_markup_stays_text(seen):
    assert f"{NAME}.weight" in seen["headline"] and f"{NAME}.weight" in seen["cells"]
    assert not seen["injected"] and seen["loaders"] == 0
    assert seen["scripts"] == 2, "the page's own and the probe"


def test_clicking_the_error_heading_sorts_largest_first_and_then_smallest(seen):
    ascending = sorted(seen["unsorted"])
    assert seen["unsorted"] not in (ascending, ascending[::-1])
    assert seen["clickedOnce"] == ascending[::-1]
    assert seen["clickedTwice"] == ascending
