"""Describes what programs can depend on, as plain data. The JSON files hold the same for release 0.1.0."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import sys
from pathlib import Path
from unittest import mock

import torch

import hal

HERE = Path(__file__).parent
BACKENDS = "reference", "cpu", "cuda", "rocm", "xpu", "iluvatar"
PACKAGES = "hal", "hal.hf", "hal.models", "hal.transfer", "hal_conformance", *(f"hal_backends.{x}" for x in BACKENDS)
PROTOCOL_METHODS = "__contains__", "__enter__", "__exit__", "__iter__", "__len__"
CONFIG = {
    "model_type": "mistral",
    "vocab_size": 8,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "sliding_window": 32,
    "max_position_embeddings": 64,
}


def recorded(name):
    return json.loads((HERE / f"{name}.json").read_text())


def resolve(path):
    package, _, name = path.rpartition(".")
    return getattr(importlib.import_module(package), name)


def parameters(function):
    """Each as "KIND name" or "KIND name=default". Those that start with an underscore were never public."""
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_")
    ]


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)} if inspect.isfunction(thing) else {}
    owners = [owner for owner in thing.__mro__ if owner.__module__.startswith("hal")]
    names = {name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner))}
    members = sorted(name for name in names if not name.startswith("_") or name in PROTOCOL_METHODS)
    methods = [
        name for name in members if inspect.isroutine(getattr(thing, name, None)) and not _is_property(thing, name)
    ]
    constructed = inspect.isfunction(thing.__init__) and not getattr(thing, "_is_protocol", False)
    return {
        "parameters": parameters(thing) if constructed else [],
        "bases": [x.__name__ for x in thing.__mro__[1:] if x.__name__ in hal.__all__ or issubclass(x, Exception)],
        "methods": {name: parameters(getattr(thing, name)) for name in methods},
        "attributes": [name for name in members if name not in methods],
        "dataclass": dataclasses.is_dataclass(thing),
    }


def _is_property(owner, name):
    return not callable(getattr(owner, name))


def public_names():
    return [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]


def model_folder(path):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(8)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG)).save_pretrained(path)
    return str(path)


def commands():
    """Each command's `main`, as its console script finds it."""
    from hal._cli import main as hal_main
    from hal_conformance._cli import main as conformance_main

    return {"hal": hal_main, "hal-conformance": conformance_main}


def flags():
    """By command and flag: how many values it takes, which ones, and whether it is required."""
    found = {}

    def collect(command, parser):
        found[command] = {}
        for place, action in enumerate(x for x in parser._actions if not x.option_strings):
            if isinstance(action, argparse._SubParsersAction):
                for name, subparser in action.choices.items():
                    collect(f"{command} {name}", subparser)
            else:
                found[command][f"positional {place}"] = _describe_flag(action)
        found[command] |= {flag: _describe_flag(action) for action in parser._actions for flag in action.option_strings}

    for command, main in commands().items():
        spy = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
        with spy as parse, contextlib.suppress(SystemExit):
            main([])
        collect(command, parse.call_args.args[0])
    return found


def _describe_flag(action):
    return {"nargs": action.nargs, "choices": action.choices and list(action.choices), "required": action.required}


COMMAND_LINES = {
    "hal backends": "",
    "hal plan": "{folder} --dtype bf16 --tp 1 --block-size 16 --memory 1GiB --context 100",
    "hal generate": "{folder} w3 w4 --max-new-tokens 2 --dtype float32 --backend cpu --device cpu --kv-dtype int8 "
    "--kv-scales token --block-size 16 --memory 1MiB --max-batch-tokens 64 --temperature 1 --top-k 4 --top-p 0.9 "
    "--min-p 0.01 --repetition-penalty 1.1 --seed 1",
    "hal-conformance": "--backend released_wrong --device cpu --seed 1 --jobs 1 --timeout 60 "
    "--case probe/mean --case write/bfloat16 --case write/float16",
}


@contextlib.contextmanager
def plugins_installed(site):
    """Processes that start meanwhile find a plugin that gives a conformance report a case of each status."""
    record = Path(site, "released-1.dist-info")
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: released\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[hal]\nreleased = tests.released.plugin\n")
    with mock.patch.object(sys, "path", [*sys.path, str(site), str(HERE.parents[1])]):
        yield


def json_output(command, folder):
    """The exit status, and the path and type of each key that the command prints."""
    program, *words = command.split()
    words += [word.format(folder=folder) for word in COMMAND_LINES[command].split()]
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as printed:
        status = commands()[program]([*words, "--json"])
    printed.seek(0)
    return {"status": status, "keys": sorted(set(_keys(json.load(printed), "")))}


def _keys(value, path):
    if isinstance(value, dict):
        # What these hold differs with the machine.
        for key, inner in () if path.endswith((".details", ".notes", ".inputs")) else value.items():
            yield f"{path}.{key}"
            yield from _keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner, f"{path}[]")
    elif value is not None:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
