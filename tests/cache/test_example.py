import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.full
def test_draft_trees_give_the_tokens_of_plain_decoding_in_fewer_steps(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["draft_tree.py", "--max-new-tokens", "20"])
    assert runpy.run_path(str(Path(__file__).parents[2] / "examples/draft_tree.py"))["main"]() == 0
    assert int(capsys.readouterr().out.split("20 tokens in ")[1].split()[0]) < 20
