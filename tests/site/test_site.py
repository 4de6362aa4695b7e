"""The API reference has every public name, and the site's build fails on what is broken."""

import inspect
import re

import pytest

from docs.site import build
from docs.site.reference import Reference, described_by
from tests.released import surface

NEEDS_VLLM = "hal.vllm.connector.PrefixStoreConnector"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("reference") / "packages")


def test_every_public_name_and_member_has_a_docstring(reference):
    assert reference.undocumented() == []


def test_the_reference_has_the_names_and_members_that_programs_find(reference):
    assert {*surface.public_names(), NEEDS_VLLM} <= reference.items.keys()
    for path in surface.public_names():
        if inspect.isclass(thing := surface.resolve(path)):
            bases = [item for item in reference.items.values() if item.name in {x.__name__ for x in thing.__mro__}]
            explained = {name for item in bases for name in reference.members(item)}
            explained |= {each.name for each in reference.items[path].parameters}  # an InitVar is only an argument
            found = surface.describe(thing)
            members = {name for name in (*found["methods"], *found["attributes"]) if not name.startswith("_")}
            assert members <= explained, path


def test_a_lost_docstring_is_noticed(reference, monkeypatch):
    before = set(reference.undocumented())
    monkeypatch.setattr(reference.items["hal.KVCache"]["add"].final_target, "docstring", None)
    monkeypatch.setattr(reference.items["hal.models.ModelLayer"].final_target, "docstring", None)
    lost = set(reference.undocumented()) - before
    assert {"hal.KVCache.add", "hal.models.ModelLayer", "hal.models.ModelLayer.index"} <= lost


def test_every_page_is_in_the_navigation():
    docs = build.ROOT / "docs"
    pages = {str(page.relative_to(docs)) for page in docs.rglob("*.md")} | {f"reference/{x}.md" for x in build.PAGES}
    assert set(re.findall(r'"([^"]+\.md)"', (docs / "site/zensical.toml").read_text())) == pages


@pytest.mark.full
def test_the_site_shows_every_public_name_and_member_under_its_public_path(reference, tmp_path):
    assert build.build(tmp_path)
    html = "".join(page.read_text() for page in tmp_path.glob("site/reference/*.html"))
    anchors = set(re.findall(r'<h\d id="([^"]+)"', html))
    for path, item in reference.items.items():
        assert {path, *(f"{path}.{name}" for name in reference.members(item).keys() - described_by(item))} <= anchors
    assert [anchor for anchor in anchors if re.search(r"\._[a-z]\w*$", anchor)] == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("text", "sound"),
    [("[a](other.md#other)", True), ("[a](other.md#gone)", False), ("::: sample.stale", False)],
)
def test_a_broken_anchor_or_a_stale_docstring_fails_the_build(tmp_path, text, sound):
    stale = 'def stale(new):\n    """Summary.\n\n    Args:\n        old: It was renamed.\n    """'
    for name, content in {"pages/index.md": text, "pages/other.md": "# Other", "packages/sample.py": stale}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert build.run_zensical(tmp_path) == sound


def test_a_link_outside_the_docs_leads_to_a_page_and_must_exist(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "example.py").write_text("print(1)\n")
    (tmp_path / "docs/index.md").write_text("[a](../example.py)\n\n```py\ncalls[0](gone)\n```")
    build.Pages(tmp_path, tmp_path / "pages").copy_all()
    target = re.match(r"\[a\]\((.+)\)", (tmp_path / "pages/index.md").read_text())[1]
    assert "print(1)" in (tmp_path / "pages" / target).read_text()
    (tmp_path / "example.py").unlink()
    with pytest.raises(SystemExit, match=r"links to \.\./example\.py"):
        build.Pages(tmp_path, tmp_path / "pages").copy_all()
