"""Every command is safe on any terminal, and ends without a traceback however its output or its run is cut off."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import warnings

import pytest
import transformers
from tokenizers import Tokenizer, models

import hal
from hal._cli import backends, main
from tests.hf.tiny import tiny_model

NASTY = "é\x1b]0;title\x07\x9b2J\r\x08"
SPELLED_OUT = r"é\x1b]0;title\x07\x9b2J\r\x08"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose every word but "w" is nasty."""
    path = tmp_path_factory.mktemp("model")
    words = models.WordLevel({"w" if index == 5 else f"{NASTY}{index}": index for index in range(211)}, "w")
    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(path)
    tiny_model("llama").save_pretrained(path)
    return str(path)


@pytest.fixture(params=["--help", "backends", "backends --json", "plan {}", "generate {} w --max-new-tokens 2 -q"])
def command(request, folder):
    return [word.format(folder) for word in request.param.split()]


def status_with(stdout, command):
    with contextlib.redirect_stdout(stdout):
        try:
            return main(command)
        except SystemExit as stop:
            return stop.code


def test_a_models_escape_codes_are_spelled_out(folder, capsys):
    assert main(["generate", folder, "w", "--max-new-tokens", "2"]) == 0
    shown = capsys.readouterr().out
    assert shown.count(SPELLED_OUT) == 2
    assert shown.removesuffix("\n").isprintable()


def test_so_are_those_of_prints_warnings_and_errors(monkeypatch, capsys):
    def discover():
        print(NASTY)
        warnings.warn(NASTY, stacklevel=1)
        raise hal.HalError(NASTY)

    monkeypatch.setattr(backends, "discover", discover)
    assert main(["backends"]) == 2
    assert capsys.readouterr() == (f"{SPELLED_OUT}\n", f"hal: warning: {SPELLED_OUT}\nhal: error: {SPELLED_OUT}\n")


def test_forced_colour_leaves_no_codes_in_a_table(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["backends"]) == 0
    assert "[0m" not in capsys.readouterr().out


def test_an_ascii_stdout(command):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    assert status_with(stdout, command) == 0
    assert stdout.buffer.getvalue()


def test_a_closed_pipe(command, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stdout:  # closing it flushes, as Python's exit does
        assert status_with(stdout, command) == 141
    assert not capsys.readouterr().err


def test_no_stdout_at_all():
    assert status_with(None, ["backends"]) == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error(capsys):
    with open("/dev/full", "w") as stdout:
        assert status_with(stdout, ["backends"]) == 2
    assert "No space left" in capsys.readouterr().err


def test_ctrl_c_while_torch_is_imported(tmp_path):
    slow_and_deaf = "import time\ntry:\n    print('importing')\n    time.sleep(60)\nexcept BaseException:\n    pass"
    (tmp_path / "torch.py").write_text(slow_and_deaf)
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "hal", "backends"],
        cwd=tmp_path,  # which -m puts first on the path
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        assert process.stdout.readline() == b"importing\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == ((b"", b""), 130)
