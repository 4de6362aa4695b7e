"""Where a page shows a `hal plan` command and its output, that is what the command prints."""

import json
import re
import shlex
from pathlib import Path

import pytest

from hal._cli import main
from tests.models.configs import CONFIGS

DOCS = Path(__file__).parents[2] / "docs"
SAVED_FILE = re.compile(r'^```json title="(.+?)"\n(.*?)^```', re.MULTILINE | re.DOTALL)
COMMAND_AND_OUTPUT = re.compile(r"^```sh\nhal (.*)\n```\n\n```text\n((?s:.*?))^```", re.MULTILINE)


def lines(text):
    return [line.rstrip() for line in text.splitlines() if line.strip()]


@pytest.mark.parametrize("page", ["planning.md", "guides/size-a-deployment.md"])
def test_the_figures_are_those_that_the_commands_print(page, tmp_path, monkeypatch, capsys):
    text = (DOCS / page).read_text()
    monkeypatch.chdir(tmp_path)
    stand_in_for_the_hub = "openai/gpt-oss-20b/config.json", json.dumps(CONFIGS["gpt-oss-20b"])
    for name, content in [stand_in_for_the_hub, *SAVED_FILE.findall(text)]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    shown = COMMAND_AND_OUTPUT.findall(text)
    assert len(shown) == text.count("```sh") > 0
    for command, output in shown:
        assert main(shlex.split(command)) == 0
        assert lines(capsys.readouterr().out) == lines(output)
