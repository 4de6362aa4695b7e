"""A package's Python files, in a wheel or in a folder."""

import ast
import importlib.util
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import hal

_LARGEST_FILE = 2**23
_GIVE = "Give a wheel of vLLM, or a folder that holds its package."


@dataclass
class Package:
    root: Path | zipfile.Path

    @classmethod
    def at(cls, path: Path) -> Self:
        """vLLM in a wheel, in a folder, or as that folder itself."""
        try:
            top = path if path.is_dir() else zipfile.Path(path) if path.is_file() else None
            for root in (top / "vllm", top) if top else ():
                if (root / "__init__.py").is_file() and (root / "envs.py").is_file():
                    return cls(root)
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise hal.HalError(f"{str(path)!r} cannot be read: {error}. {_GIVE}") from None
        raise hal.HalError(f"{str(path)!r} {'does not hold vLLM' if top else 'is no file or folder'}. {_GIVE}")

    @classmethod
    def installed(cls) -> Self:
        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            raise hal.HalError(f"vLLM is not installed. {_GIVE}")
        return cls.at(Path(spec.origin).parent)

    def version(self) -> str | None:
        """None in a checkout that has not been built."""
        tree, _ = self.parsed(["_version"]) or (ast.Module([], []), False)
        for node in tree.body:
            match node:
                case ast.Assign(targets=[ast.Name("__version__"), *_], value=ast.Constant(str(version))):
                    return repr(version)[1:-1]  # it will be printed
        return None

    def parsed(self, parts: list[str]) -> tuple[ast.Module, bool] | None:
        """A module below the package, and whether it is a package too. None if there is no such module."""
        for names in ([*parts, "__init__"], parts):
            if names and (file := self.root / f"{'/'.join(names)}.py").is_file():
                return _parse(file), names is not parts
        return None


def _parse(file: Path | zipfile.Path) -> ast.Module:
    try:
        with file.open("rb") as opened, warnings.catch_warnings(action="ignore"):
            if len(text := opened.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
                raise ValueError("it is larger than 8 MiB")
            return ast.parse(text)
    except Exception as error:  # each of zipfile's decompressors has errors of its own, and so has the parser
        raise hal.HalError(
            f"{str(file)!r} cannot be read: {error}. Fetch vLLM again, or use a Python that it supports."
        ) from None
