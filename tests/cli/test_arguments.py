"""Help and usage errors import nothing slow."""

import json
import subprocess
import sys

import hal
from hal._cli import arguments, main

ANSWER_AT_ONCE = """
import sys
from hal._cli import main as hal
from hal_conformance._cli import main as conformance

def status(command, line):
    try:
        return command(line.split())
    except SystemExit as stop:
        return stop.code

for line in ("--help", "--version", "backends --help", "generate --help", "plan --help"):
    assert status(hal, line) == 0, line
for line in ("", "nonsense", "backends --nonsense", "plan", "plan m --tp x", "plan m --tp 0", "plan m --memory lots"):
    assert status(hal, line) == 2, line
for line in ("", "m", "m p --dtype int8", "m p --memory lots", "m p --max-new-tokens -1", "m --prompt-file gone"):
    assert status(hal, f"generate {line}") == 2, line
assert [status(conformance, line) for line in ("--help", "--version", "--nonsense", "--jobs x")] == [0, 0, 2, 2]
assert [status(conformance, line) for line in ("--jobs 0", "--emulate --speed")] == [2, 2]
assert not {"torch", "numpy", "transformers", "rich"} & sys.modules.keys()
"""


def test_help_and_usage_errors_import_no_torch():
    command = [sys.executable, "-c", ANSWER_AT_ONCE]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_prompts_may_follow_flags():
    assert arguments.build_parser().parse_args(["generate", "m", "--chat", "a", "b"]).prompts == ["a", "b"]


def test_backends_say_whether_they_serve_two_formats_and_rotation(capsys):
    assert main(["backends", "--json"]) == 0
    claims = {row["name"]: row["capabilities"] for row in json.loads(capsys.readouterr().out)["backends"]}
    assert (claims["reference"]["value_dtype"], claims["reference"]["rotate"]) == (True, True)
    assert (claims["iluvatar"]["value_dtype"], claims["iluvatar"]["rotate"]) == (False, False)
    assert main(["backends"]) == 0
    assert {"value_dtype", "rotate"} <= set(capsys.readouterr().out.replace(",", " ").split())


def test_backends_give_the_version(capsys):
    assert main(["backends", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["version"] == hal.__version__
    assert main(["backends"]) == 0
    assert f"kv-hal: version {hal.__version__}" in capsys.readouterr().out
