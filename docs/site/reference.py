"""Finds the public names in the sources, and writes the pages from which mkdocstrings makes the API reference."""

import json
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = {"hal": "hal", "hal_backends": "backends", "hal_conformance": "conformance"}
# The pages of the reference. In the site, a link to one of these files leads to its package's page.
PAGES = {
    "hal": "hal/_public.py",
    "hal.flash_attn": "hal/flash_attn/__init__.py",
    "hal.hf": "hal/hf/__init__.py",
    "hal.models": "hal/models/__init__.py",
    "hal.transfer": "hal/transfer/__init__.py",
    "hal.vllm": "hal/vllm/__init__.py",
    "hal_backends": "backends/__init__.py",
    "hal_conformance": "conformance/__init__.py",
}
# Programs are handed instances of these classes, but never need to name them.
UNEXPORTED_CLASSES = ("hal._cache.questions.CacheStats", "hal._cache.host.LayerCounter")
_OPENING = "[The overview](../reference.md) lists the packages, and explains the types in these signatures."
_EXTENSIONS = [str(ROOT / "docs/site/overloads.py")]

Item = griffe.Object | griffe.Alias


class Reference:
    """The public names, read without importing anything. `packages` gets a link to each package's sources."""

    def __init__(self, packages: Path) -> None:
        packages.mkdir(parents=True)
        for package, folder in FOLDERS.items():
            (packages / package).symlink_to(ROOT / folder)
        loader = griffe.GriffeLoader(
            search_paths=[packages],
            extensions=griffe.load_extensions(*_EXTENSIONS),
            allow_inspection=False,
            docstring_parser="google",
        )
        roots = [loader.load(package) for package in FOLDERS]
        loader.resolve_aliases()
        found = loader.modules_collection
        found["hal"].exports = found["hal._public"].exports  # hal loads its `__all__` on first use
        modules = [module for root in roots for module in _public_modules(root)]
        paths = [f"{module.path}.{name}" for module in modules for name in module.exports or ()]
        self.items: dict[str, Item] = {path: found[path] for path in (*paths, *UNEXPORTED_CLASSES)}

    def members(self, item: Item) -> dict[str, Item]:
        """A class's public members, less those that a public base class explains."""
        if not item.is_class:
            return {}
        public = {each.canonical_path for each in self.items.values()}
        explained = {name for base in item.mro() if base.path in public for name in base.all_members}
        return {
            name: member
            for name, member in item.all_members.items()
            if not name.startswith("_") or (name != "__init__" and member.is_special and member.docstring)
            if name not in explained or (member.docstring and not member.inherited)
        }

    def undocumented(self) -> list[str]:
        """The public names and members that neither a docstring of their own nor their class's describes."""
        missing = []
        for path, item in self.items.items():
            described = described_by(item)
            members = {f"{path}.{name}": each for name, each in self.members(item).items() if name not in described}
            missing += [name for name, each in {path: item, **members}.items() if not each.docstring]
        return missing

    def write(self, folder: Path) -> None:
        """Writes the pages. A name goes to the innermost package that holds it."""
        blocks = {package: [f"# {package}", _OPENING] for package in PAGES}
        for path, item in self.items.items():
            described = described_by(item)
            shown = [name for name, each in self.members(item).items() if each.docstring or name not in described]
            exported = path not in UNEXPORTED_CLASSES
            options = {"members": shown, "show_root_full_path": exported, "extensions": _EXTENSIONS}
            options["inherited_members"] = bool(shown)  # with no members, it would show all inherited ones
            package = max((package for package in PAGES if path.startswith(f"{package}.")), key=len)
            blocks[package].append(f"::: {path}\n    options: {json.dumps(options)}")
        folder.mkdir(parents=True)
        for package, texts in blocks.items():
            (folder / f"{package}.md").write_text("\n\n".join(texts) + "\n", "utf-8")


def described_by(item: Item) -> set[str]:
    """The names under Attributes and Args in a docstring."""
    sections = item.docstring.parse(warnings=False) if item.docstring else []
    listing = (griffe.DocstringSectionAttributes, griffe.DocstringSectionParameters)
    return {entry.name for section in sections if isinstance(section, listing) for entry in section.value}


def _public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for name, member in sorted(module.members.items()):
        if isinstance(member, griffe.Module) and not name.startswith("_"):
            yield from _public_modules(member)
