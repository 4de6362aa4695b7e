"""Saves what the installed release offers. It ran on release 0.1.0 (`ea5dc85`); never run it on a later one.

python -m tests.released.record
"""

import json
import tempfile

import safetensors.torch

import hal
from tests.released import exports, surface


def save(name, found):
    """One line for each entry, so that the file stays short and can be searched."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items())
    (surface.HERE / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def main():
    save("names", {path: surface.describe(surface.resolve(path)) for path in surface.public_names()})
    save("flags", surface.flags())
    with tempfile.TemporaryDirectory() as folder:
        surface.model_folder(folder)
        save("objects", {name: surface.describe_object(x) for name, x in surface.live_objects(folder).items()})
        with surface.plugins_installed(folder):
            save("outputs", {command: surface.json_output(command, folder) for command in surface.COMMAND_LINES})
    outputs = {}
    for name in exports.EXPORTS:
        cache = exports.prefilled(name)
        cache.export_sequence("a", model="released").save(surface.HERE / f"{name}.safetensors")
        outputs[name] = exports.decoded(name, cache)
    safetensors.torch.save_file(outputs, surface.HERE / "decoded.safetensors")


if __name__ == "__main__":
    assert hal.__version__ == "0.1.0"
    main()
