"""The GPU benchmark's workloads agree with their peers, so that its first run on a GPU is not its first run."""

import pytest
from torch.nn.attention.flex_attention import flex_attention

from benchmarks import gpu
from tests.gpu.support import emulator


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("prefill", "dtype"), [(False, "int8"), (True, "bfloat16")])
def test_a_row_is_judged_by_its_own_target(monkeypatch, capsys, prefill, dtype):
    monkeypatch.setattr(gpu, "WORKING_SET", 1)
    monkeypatch.setattr(gpu, "seconds", lambda calls: 1.0)
    work = gpu.Workload(2, 32, prefill, dtype)
    assert gpu.report(emulator("cuda"), work, flex_attention, bandwidth=1e9) == prefill
    assert str(work) in capsys.readouterr().out
