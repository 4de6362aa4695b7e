"""Builds the manual as a site: `python -m docs.site.build FOLDER` writes FOLDER/site.

The pages are written to be read in the repository. This adds what only a site needs, and then runs Zensical strictly:
the API reference, and a page for each file outside docs/ that a page links to.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from docs.site.reference import PAGES, ROOT, Reference

_FENCE_OR_LINK = re.compile(r"^ *```.*?^ *```|\]\((?![a-z]+:)([^)#\s]+)(#[^)\s]*)?\)", re.MULTILINE | re.DOTALL)


class Pages:
    """Copies the manual's pages from the repository at `root` into `folder`, with all that they link to."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root, self._docs, self._folder = root, root / "docs", folder
        self._copies = {root / file: folder / "reference" / f"{name}.md" for name, file in PAGES.items()}

    def copy_all(self) -> None:
        for page in sorted(self._docs.rglob("*.md")):
            self._copy(page)

    def _copy(self, source: Path) -> Path:
        """Copies a file or a folder once, as a page unless it is a picture, and gives the copy's path."""
        if source in self._copies:
            return self._copies[source]
        name, kept_as_is = source.relative_to(self._root), source.suffix in (".md", ".svg", ".png")
        if kept_as_is and source.is_relative_to(self._docs):
            copy = self._folder / source.relative_to(self._docs)
        else:  # one flat name, since Zensical skips hidden folders and takes a README.md for its folder's index
            copy = self._folder / "source" / f"file-{'-'.join(name.parts)}{'' if kept_as_is else '.md'}"
        self._copies[source] = copy
        if source.suffix == ".md":
            _write(copy, _FENCE_OR_LINK.sub(lambda match: self._relink(match, source), source.read_text("utf-8")))
        elif kept_as_is:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        else:
            _write(copy, _listing(name, source))
        return copy

    def _relink(self, match: re.Match[str], page: Path) -> str:
        path, anchor = match.groups()
        if path is None:  # code, in which nothing is a link
            return match[0]
        target = (page.parent / path).resolve()
        if not target.exists() or not target.is_relative_to(self._root):
            sys.exit(f"{page.relative_to(self._root)} links to {path}, which is not in the repository.")
        return f"]({os.path.relpath(self._copy(target), self._copies[page].parent)}{anchor or ''})"


def _listing(name: Path, source: Path) -> str:
    """A page that shows a source file, or the Python and TOML files of a folder."""
    blocks = [f"# `{name}`"]
    if source.is_file():
        blocks.append(_fenced(source))
    for file in sorted([*source.glob("*.py"), *source.glob("*.toml")]):
        blocks += [f"## `{file.name}`", _fenced(file)]
    return "\n\n".join(blocks)


def _fenced(file: Path) -> str:
    return f"````{file.suffix.removeprefix('.')}\n{file.read_text('utf-8')}````"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", "utf-8")


def run_zensical(folder: Path) -> bool:
    """Builds the site from `folder`/pages, and says whether it is sound."""
    shutil.copyfile(Path(__file__).with_name("zensical.toml"), folder / "zensical.toml")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
    print(done.stdout, end="")
    # Even in strict mode, Zensical only passes on the complaints about a docstring that disagrees with its signature.
    return done.returncode == 0 and not re.search(r"^(griffe|mkdocstrings\w*):", done.stdout, re.MULTILINE)


def build(folder: Path) -> bool:
    for made_before in ("pages", "packages"):
        shutil.rmtree(folder / made_before, ignore_errors=True)
    Pages(ROOT, folder / "pages").copy_all()
    Reference(folder / "packages").write(folder / "pages/reference")
    return run_zensical(folder)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(0 if build(Path(sys.argv[1]).resolve()) else "The site has faults, which are listed above.")
