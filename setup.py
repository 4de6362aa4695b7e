from setuptools import find_packages, setup

FOLDERS = {"hal": "hal", "hal_backends": "backends", "hal_conformance": "conformance"}
setup(
    package_dir=FOLDERS,
    packages=[
        name for root, folder in FOLDERS.items() for name in (root, *(f"{root}.{p}" for p in find_packages(folder)))
    ],
)
