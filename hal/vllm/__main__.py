"""Checks every name and signature that kv-hal's adapter relies on against vLLM's source, without running vLLM.

It covers imports, attributes, fields, enum members, calls and overrides, including new arguments and abstract methods.
It cannot see a change of meaning. The status is 0 if all fit, 1 if one does not, and 2 if one cannot be read.
"""

import argparse
import sys
from pathlib import Path

import hal
from hal.vllm._fit import KNOWN, require_fit
from hal.vllm._fit.source import Package


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hal.vllm", description=__doc__)
    parser.add_argument("vllm", nargs="*", type=Path, help="a wheel or a folder (default: the installed vLLM)")
    status = 0
    for path in parser.parse_args(arguments).vllm or [None]:
        try:
            package = Package.at(path) if path else Package.installed()
            version = package.version() or f"{KNOWN[-1]} or later"
            require_fit(package, version)
            print(f"kv-hal's adapter fits vLLM {version}.")
        except hal.HalError as error:
            print(error, file=sys.stderr)
            status = max(status, 1 if isinstance(error, hal.UnsupportedError) else 2)
    return status


if __name__ == "__main__":
    sys.exit(main())
