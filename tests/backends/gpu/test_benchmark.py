"""The GPU benchmark's workloads agree with their peers, so that its first run on a GPU is not its first run."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from benchmarks import gpu, gpu_select, gpu_tiles
from hal_backends._gpu.tiles import Setting
from tests.backends.gpu.support import emulator, fresh_emulator


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("prefill", "dtype"), [(False, "int8"), (True, "bfloat16")])
def test_a_row_is_judged_by_its_own_target(monkeypatch, capsys, prefill, dtype):
    monkeypatch.setattr(gpu, "seconds", lambda calls: 1.0)
    work = gpu.Workload(2, 32, prefill, dtype)
    assert gpu.report(emulator("cuda"), work, flex_attention, bandwidth=1e9) == prefill
    assert str(work) in capsys.readouterr().out


def test_select_is_timed_only_while_it_agrees_with_torch(monkeypatch):
    monkeypatch.setattr(gpu, "seconds", lambda calls: 1.0)
    work = gpu_select.Workload(2, 32, 2, top_k=8)
    assert "1.00 times" in gpu_select.row(emulator("rocm"), work)
    monkeypatch.setattr(torch.Tensor, "relu_", torch.Tensor.neg_)
    with pytest.raises(SystemExit, match="torch"):
        gpu_select.row(emulator("rocm"), work)


@pytest.mark.parametrize("field", ["wide", "latent"])
def test_the_sweep_prints_a_line_of_the_tile_table(monkeypatch, field):
    backend, times = fresh_emulator("cuda"), iter([3.0, 2.0])
    monkeypatch.setattr(gpu, "seconds", lambda calls: next(times))
    timed = gpu_tiles.sweep(backend, field)
    present, faster = timed
    line = gpu_tiles.table_line(field, timed, present)
    assert present == getattr(backend.chip, field) != faster
    assert eval(f"dict({line}\n)", {"Setting": Setting}) == {field: faster}
    assert "1.50 times" in line
