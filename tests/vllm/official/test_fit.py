"""The check of names and signatures, on the installed vLLM."""

import re
from pathlib import Path

import pytest
import vllm

import hal
from hal.vllm import register
from hal.vllm.__main__ import main
from hal.vllm._fit import source

CONNECTORS = "distributed/kv_transfer/kv_connector/v1"
# A file, a change to it, and what must then be said.
PLANTED = [
    ("config/attention.py", r"\buse_non_causal\b", "two_sided", "AttentionConfig.use_non_causal is gone"),
    ("config/parallel.py", r"\benable_ep_weight_filter\b", "x", "ParallelConfig.enable_ep_weight_filter is gone"),
    ("v1/request.py", r"self\.resumable\b", "self.streams", "Request.resumable is gone"),
    ("v1/kv_cache_layout.py", r"\bLBNHC\b", "NHD", "KVCacheLayout.LBNHC is gone"),
    ("v1/attention/backend.py", r"\bmm_req_doc_ranges\b", "spans", "CommonAttentionMetadata.mm_req_doc_ranges is gone"),
    ("v1/attention/backend.py", r"def supports_sink\b", "def has_sinks", "supports_sink, which we override, is gone"),
    ("v1/attention/backend.py", r"def build_for_cudagraph", r"@abstractmethod\n    \g<0>", "capture is abstract"),
    ("v1/attention/backend.py", r"output_block_scale: .*\n", r"\g<0>bias=None,\n", "forward has the argument `bias`"),
    ("v1/attention/backends/registry.py", r"def register_backend\(", r"\g<0>device,", "register_backend does not fit"),
    ("model_executor/models/llama4.py", r"self\.attn_temperature_tuning", "self.x", "attn_temperature_tuning is gone"),
    ("model_executor/layers/sparse_attn_indexer.py", r"indexer\.wk_weights_proj =", "x =", "wk_weights_proj is gone"),
    ("v1/core/sched/output.py", r"\bboundary_state_offloads\b", "x", "BlockState.boundary_state_offloads is gone"),
    ("v1/kv_cache_interface.py", r"\bsliding_window_reach\b", "x", "KVCacheGroup.sliding_window_reach is gone"),
    (f"{CONNECTORS}/base.py", r"\bfailed_recving\b", "x", "KVConnectorTransferResults.failed_recving is gone"),
    (f"{CONNECTORS}/metrics.py", r"\b_counter_cls\b", "x", "_counter_cls is gone"),
    ("lora/worker_manager.py", r"\b_load_adapter\b", "_read", "LoRAManager._load_adapter is gone"),
]


@pytest.mark.every_release
def test_it_fits(capsys):
    """So nothing that the adapter reads from vLLM lacks the annotation by which the check follows it."""
    assert main([]) == 0, capsys.readouterr().err
    assert f"fits vLLM {vllm.__version__}" in capsys.readouterr().out


def test_an_unknown_release_that_fits_gets_a_warning(monkeypatch, caplog):
    register()
    assert "not been tested" not in caplog.text
    monkeypatch.setattr(vllm, "__version__", f"{vllm.__version__}.post7")
    register()
    assert f"not been tested with vLLM {vllm.__version__}" in caplog.text


def test_an_unknown_release_is_refused_with_all_that_changed(monkeypatch, tmp_path):
    root, parse = Path(vllm.__file__).parent, source._parse
    for file, old, new, _ in PLANTED:
        copy = tmp_path / file
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(old, new, (copy if copy.exists() else root / file).read_text()))

    def parse_copy(file):
        copy = tmp_path / file.relative_to(root) if file.is_relative_to(root) else file
        return parse(copy if copy.exists() else file)

    monkeypatch.setattr(source, "_parse", parse_copy)
    monkeypatch.setattr(vllm, "__version__", f"{vllm.__version__}.post7")
    with pytest.raises(hal.UnsupportedError) as refused:
        register()
    assert [said for *_, said in PLANTED if said not in str(refused.value)] == []
