"""The manual's examples run, its commands exist, and its links lead somewhere.

A page's `python` blocks run from top to bottom. A block marked `py` is a fragment, and only its syntax is checked. The
options, files and make targets in `sh` blocks must exist. Under `-m full`, each guide is followed in an empty folder: a
block with a `title` is saved as that file, the `sh` blocks run, and what they print must match the `text` blocks.
"""

import contextlib
import functools
import io
import os
import re
import runpy
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from hal._cli import main as hal_command
from hal_conformance._cli import main as conformance_command

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
COMMAND_LINE = re.compile(r"""(?:#.*|'[^']*'|"[^"]*"|.)+""")  # a quotation may span lines


class Block(NamedTuple):
    language: str
    file: str | None
    code: str
    line: int


def blocks(page, *languages):
    text = page.read_text()
    found = (Block(*fence.groups(), line=text.count("\n", 0, fence.start(3))) for fence in FENCE.finditer(text))
    return [block for block in found if not languages or block.language in languages]


def compiled(page, block):
    """A traceback shows the page's own line numbers."""
    return compile("\n" * block.line + block.code, str(page), "exec")


def each_page(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: str(page.relative_to(ROOT)))


def each_page_with(language):
    return each_page(page for page in PAGES if blocks(page, language))


@each_page(PAGES)
def test_no_block_escapes_these_tests(page):
    assert page.read_text().count("```") == 2 * len(blocks(page))


@each_page_with("python")
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page, "python"):
        exec(compiled(page, block), names)
    assert names.keys() & {"hal", "hal_conformance"}


@pytest.mark.parametrize("fault", ["window=90", "scale=0.24"])
def test_the_engine_guides_own_check_notices_slightly_wrong_attention(fault):
    code = "\n".join(block.code for block in blocks(ROOT / "docs/guides/your-own-engine.md", "python"))
    with pytest.raises(AssertionError):
        exec(code.replace("num_heads=HEADS", f"num_heads=HEADS, {fault}"), {})


@each_page_with("py")
def test_fragments_are_valid_python(page):
    assert all(compiled(page, block) for block in blocks(page, "py"))


@functools.cache
def options_of(command, *subcommand):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        command([*subcommand, "--help"])
    assert shown.getvalue(), f"There is no command {subcommand}."
    return set(re.findall(r"--[\w-]+", shown.getvalue()))


def unknown_names(line):
    """The options, make targets and files of the repository that a command line names, but that do not exist."""
    words = shlex.split(line, comments=True)
    options = {word.partition("=")[0] for word in words if word.startswith("--")}
    match words[len(words) - words[::-1].index("|") :] if "|" in words else words:
        case ["hal", "store", action, *_]:
            return options - options_of(hal_command, "store", action)
        case ["hal", subcommand, *_] if not subcommand.startswith("-"):
            return options - options_of(hal_command, subcommand)
        case ["hal-conformance", *_]:
            return options - options_of(conformance_command)
        case ["make", target, *_]:
            rules = "\n".join(file.read_text() for file in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))
            return {target} - set(re.findall(r"^([\w.-]+):", rules, re.MULTILINE))
    paths = (word for word in words if re.match(r"(\./)?(examples|benchmarks|docs)/", word))
    return {path for path in paths if not (ROOT / path).exists()}


@each_page_with("sh")
def test_shell_commands_name_only_what_exists(page):
    for block in blocks(page, "sh"):
        for line in COMMAND_LINE.findall(block.code.replace("\\\n", " ")):
            assert not unknown_names(line), line


@pytest.mark.parametrize("line", ["hal plan x --gone", "hal-conformance --gone", "make gone", "python examples/gone"])
def test_a_stale_command_is_noticed(line):
    assert unknown_names(line)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """The working folder. Whatever pip installs goes into another one, and not into this environment."""
    folder, installed = tmp_path / "work", tmp_path / "installed"
    folder.mkdir()
    installed.mkdir()
    packages = sysconfig.get_path("purelib", vars={"base": installed})
    (installed / "sitecustomize.py").write_text(f"import site\nsite.addsitedir({packages!r})")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(installed), prepend=os.pathsep)
    monkeypatch.setenv("PIP_PREFIX", str(installed))
    monkeypatch.setenv("PIP_IGNORE_INSTALLED", "1")
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    return folder


def run_commands(script):
    """Returns the exit status. A lone `hal` command runs in this process, which has torch imported already."""
    if re.fullmatch(r"hal [\w ./-]+\n", script):
        return hal_command(script.split()[1:])
    return subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script]).returncode


@pytest.mark.full
@each_page(page for page in PAGES if page.parent.name == "guides" and blocks(page, "sh"))
def test_a_guide_works_word_for_word_and_prints_what_it_shows(page, empty_folder, capfd):
    printed = None
    for block in blocks(page):
        if block.file:
            (empty_folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (empty_folder / block.file).write_text(block.code)
        elif block.language == "sh":
            status = run_commands(block.code)
            printed, errors = capfd.readouterr()
            assert status == 0, block.code + printed[-4000:] + errors[-4000:]
        elif block.language == "text":
            assert printed.split() == block.code.split()


@each_page(PAGES)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/index.md"
    linked = {(index.parent / path).resolve() for path in re.findall(r"\]\(([^)#\s]+\.md)", index.read_text())}
    assert {page.resolve() for page in PAGES} - linked == {index.resolve()}


def test_the_support_table_is_what_the_backends_declare():
    table = runpy.run_path(str(ROOT / "docs/support_table.py"))["table"]()
    assert table in README.read_text(), "Paste in what `python docs/support_table.py` prints."


def test_the_tiny_engine(capsys):
    runpy.run_path(str(ROOT / "examples/tiny_engine.py"), run_name="__main__")
    assert "same tokens" in capsys.readouterr().out
