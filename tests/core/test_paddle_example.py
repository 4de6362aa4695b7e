import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_example_on_paddle_agrees_with_dense_attention_on_numpy(dtype, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/paddle_attention.py"))
    assert example["main"](["--numpy", "--dtype", dtype]) == 0
    assert "holds 137 of 137 tokens" in capsys.readouterr().out
