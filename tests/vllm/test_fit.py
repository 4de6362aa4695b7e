"""`python -m hal.vllm`, on a small imitation of vLLM. `official/test_fit.py` runs it on the real one."""

import ast
import re
import zipfile
from pathlib import Path

import pytest

from hal.vllm.__main__ import main
from hal.vllm._fit import KNOWN
from hal.vllm._fit.checks import ADAPTER, misfits
from hal.vllm._fit.source import Package

VLLM = {
    "__init__.py": "raise SystemExit('It was imported.')",
    "envs.py": "",
    "_version.py": "__version__ = version = '0.40.1'",
    "config/__init__.py": "from .engine import *",
    "config/engine.py": """
class Kind(enum.Enum):
    FULL = 1
@dataclass
class Cache:
    block_size: int
    kind: "Kind | None" = field(default=None)
class Config:
    def __init__(self, caches: dict[str, Cache], extra):
        self.caches, self.extra = caches, extra
    @property
    def first(self) -> Cache: ...
    def resize(self, blocks, *, now=False): ...
""",
    "backend.py": """
class Backend(ABC):
    supports_sinks = False
    @abstractmethod
    def build(self, config, fast=False): ...
""",
}
OURS = """
from vllm.backend import Backend
from vllm.config import Cache, Config, Kind

class Ours(Backend):
    supports_sinks = True
    def build(self, config: Config, fast=False, **options):
        self._config = config
        config.resize(4, now=True)
        return [cache.kind.name for name, cache in config.caches.items() if name.strip()], Cache(16, Kind.FULL)
    def _later(self):
        return self._config.first.block_size
"""


@pytest.fixture
def found(tmp_path):
    def run(old="", new="", more="", release=(0, 40)):
        assert old in "".join(VLLM.values())
        files = {f"vllm/{name}": text.replace(old, new) for name, text in VLLM.items()}
        for name, text in (files | {"ours/__init__.py": OURS + more}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return "\n".join(misfits(Package.at(tmp_path), release, tmp_path / "ours"))

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("*, now", "shrink=True, *, now"),
        ("default=None)", "default=None)\n    pinned: bool = False"),
        ("block_size: int", "block_size: Annotated[()]"),
    ],
)
def test_what_does_no_harm_fits(found, old, new):
    assert not found(old, new)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("class Backend", "class Base", "vllm.backend.Backend is gone (hal.vllm, line 2)"),
        ("FULL", "WHOLE", "Kind.FULL is gone"),
        ("block_size", "page_size", "Cache.block_size is gone"),
        ("    kind:", "    sort:", "Cache.kind is gone"),
        ("self.caches,", "self._caches,", "Config.caches is gone"),
        ("def first", "def leading", "Config.first is gone"),
        (" -> Cache", "", "the class of `self._config.first` is not annotated"),
        (" -> Cache", r" -> '\ud800'", "the class of `self._config.first` is not annotated"),
        ("now=", "at_once=", "unexpected keyword argument 'now'"),
        ("blocks,", "blocks, group,", "missing a required argument: 'group'"),
        ("default=None)", "default=None)\n    pinned: bool = field(kw_only=True)", "required argument: 'pinned'"),
        ("supports_sinks", "has_sinks", "Backend.supports_sinks, which we override, is gone"),
        ("def build", "def make", "Backend.build, which we override, is gone"),
        ("fast=False", "fast=False, draft=None", "has the argument `draft`"),
        ("fast=False", "fast=False, *, draft=None", "has the argument `draft`"),
        ("config, fast=False", "fast, config", "has the argument `fast`"),
        ("config, fast=False", "", "has lost the argument `config`"),
        ("    supports_sinks", "    @abstractmethod\n    def warm(self): ...\n    supports_sinks", "warm is abstract"),
    ],
)
def test_a_change_in_vllm_is_named(found, old, new, said):
    assert said in found(old, new)


def test_a_class_that_is_gone_is_not_blamed_on_the_attribute_that_holds_it(found):
    assert found("class Config", "class Settings") == "vllm.config.Config is gone (hal.vllm, line 3)"


@pytest.mark.parametrize(
    "code",
    [
        "def f(config: Config): return config.first.novel",
        "def f(config: Config): config.novel = 1",
        "def f(config: 'list[Config] | None'): return sorted(config)[0].novel",
        "def f(config: Config): return [each.novel for _, each in zip([], config.caches.values())]",
        "def f(thing: object): return isinstance(thing, Cache) and thing.novel",
        "def f(config: Config): return getattr(config, 'novel')",
        "def f(config: Config): return config.extra.novel",
        "def f(config: Any): return config.novel",
        "def f(config): return config.novel",
        "def f():\n    from vllm.config import novel",
        "class More(Ours):\n    def novel(self): ...",
    ],
)
def test_the_check_cannot_fall_behind_the_adapter(found, code):
    """New code is either checked, or reported as code that cannot be."""
    assert "novel" in found(more=code)


def test_only_a_releases_own_branch_is_read(found):
    code = "def f(config: Config):\n    if RELEASE >= (0, 41):\n        return config.later\n    return config.earlier"
    assert re.findall(r"\w+ is gone", found(more=code, release=(0, 40))) == ["earlier is gone"]
    assert re.findall(r"\w+ is gone", found(more=code, release=(0, 41))) == ["later is gone"]


def wheel(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(f"vllm/{name}", text)
    return path


def test_a_wheel_and_its_folders_give_the_same_report(tmp_path, capsys):
    zipfile.ZipFile(wheel(tmp_path / "any name", VLLM)).extractall(tmp_path)
    reports = {(main([str(tmp_path / path)]), capsys.readouterr().err) for path in ("any name", ".", "vllm")}
    [(status, report)] = reports
    assert status == 1
    assert "does not fit vLLM 0.40.1:" in report
    assert "vllm.v1.request.Request is gone" in report


BAD = {
    "is no file or folder": lambda path: None,
    "does not hold vLLM": Path.mkdir,
    "does not hold vLLM. Give": lambda path: wheel(path, {"other.py": ""}),
    "not a zip file": lambda path: path.write_bytes(wheel(path, VLLM).read_bytes()[:200]),
    "invalid syntax": lambda path: wheel(path, VLLM | {"config/engine.py": "def ("}),
    "nested too deeply": lambda path: wheel(path, VLLM | {"config/engine.py": "from . import *"}),
    "larger than 8 MiB": lambda path: wheel(path, VLLM | {"_version.py": " " * 2**24}),
    "Bad CRC": lambda path: path.write_bytes(
        wheel(path, VLLM)
        .read_bytes()
        .replace(zipfile.ZipFile(path).getinfo("vllm/_version.py").CRC.to_bytes(4, "little"), b"oops")
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_a_message(tmp_path, capsys, cause):
    BAD[cause](tmp_path / "vllm.whl")
    assert main([str(tmp_path / "vllm.whl")]) == 2
    assert cause in capsys.readouterr().err


def test_without_vllm(capsys):
    assert main([]) == 2
    assert "vLLM is not installed" in capsys.readouterr().err


def adapter_nodes():
    files = [path for path in ADAPTER.rglob("*.py") if "_fit" not in path.parts]
    return [(path.name, node) for path in files for node in ast.walk(ast.parse(path.read_bytes()))]


def test_no_attribute_is_read_with_a_default():
    """A renamed one would switch a check off."""
    forgiving = {
        ast.Call: r"hasattr\(.*|getattr\(.+, .+, .+\)|(vars\(.+\)|.*__dict__)\.get\(.*",
        ast.Compare: r".* in (vars\(.+\)|.*__dict__)",
    }
    texts = [(forgiving[type(node)], ast.unparse(node)) for _, node in adapter_nodes() if type(node) in forgiving]
    assert [text for pattern, text in texts if re.fullmatch(pattern, text)] == []


def test_one_module_knows_the_release():
    assert {file for file, node in adapter_nodes() if isinstance(node, ast.Name) and node.id == "RELEASE"} == {
        "_releases.py"
    }


def test_ci_runs_both_ends():
    recipe = (Path(__file__).parents[2] / "make/vllm.mk").read_text()
    assert re.findall(r"VLLM_(?:OLD|NEW)EST := (.*)", recipe) == [KNOWN[0], KNOWN[-1]]
