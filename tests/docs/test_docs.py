"""The README's and the docs' code runs, their links lead somewhere, and the example engine works."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_CODE = [page for page in PAGES if PYTHON_BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(compile("\n".join(PYTHON_BLOCK.findall(page.read_text())), page.name, "exec"), names)
    assert names.keys() & {"hal", "hal_conformance"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_support_table_is_what_the_backends_declare():
    table = runpy.run_path(str(ROOT / "docs/support_table.py"))["table"]()
    assert table in PAGES[0].read_text(), "Paste in what `python docs/support_table.py` prints."


def test_the_tiny_engine():
    assert "same tokens" in subprocess.check_output([sys.executable, ROOT / "examples/tiny_engine.py"], text=True)
