"""Fills a folder that, on PYTHONPATH, stands for an installed kv-hal. It needs no network, and builds nothing."""

import shutil
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PACKAGES = {"hal": "hal", "hal_backends": "backends", "hal_conformance": "conformance"}


def main(site):
    metadata = site / "kv_hal-0.dist-info"
    shutil.rmtree(metadata, ignore_errors=True)
    metadata.mkdir(parents=True)
    for package, folder in PACKAGES.items():
        (site / package).unlink(missing_ok=True)
        (site / package).symlink_to(ROOT / folder)
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: kv-hal\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
