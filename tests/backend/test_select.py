"""`select`, and indices for each KV head, in the base classes. The conformance suite checks the kernels."""

import dataclasses

import pytest
import torch

import hal
from hal_backends.reference import ReferenceBackend

KEYS = hal.CacheSpec.mla(latent_dim=8, rope_dim=0, block_size=2, dtype="float32")
INDEXER = hal.AttentionSpec(num_heads=2, top_k=3, scale=0.5)
META = hal.ForwardMeta([[2, 0, 1]], [5], [4])


@pytest.fixture
def layer():
    """Key j is (a[j], b[j], 0, ...), and query head h reads column h."""
    layer, rows = hal.get_backend("reference").allocate(KEYS, 3), torch.zeros(5, 1, 8)
    rows[:, 0, :2] = torch.tensor([[1.0, 3], [-4, -4], [2, 0], [0, 0], [5, 1]])
    hal.get_backend("reference").write(layer, rows, None, [4, 5, 0, 1, 2])
    return layer


def chosen(indices):
    return [sorted(row, key=lambda x: (x < 0, x)) for row in indices.tolist()]


@pytest.mark.parametrize("how", ["eager", "compiled", "fp8", "numpy"])
def test_the_best_keys_are_chosen(layer, how):
    plan = hal.get_backend("reference").plan(KEYS, INDEXER, META)
    q, weights = torch.eye(2, 8).expand(4, 2, 8), torch.tensor([[1.0, -1]] * 4)  # the scores are -2, 0, 2, 0 and 4
    select = torch.compile(plan.select, backend="aot_eager", fullgraph=True) if how == "compiled" else plan.select
    q, weights = {"fp8": (q.to(torch.float8_e4m3fn), weights), "numpy": (q.numpy(), weights.numpy())}.get(
        how, (q, weights)
    )
    assert chosen(select(q, layer, weights)) == [[0, 1, -1], [0, 1, 2], [1, 2, 3], [1, 2, 4]]


def test_select_needs_one_kv_head():
    backend, spec = (
        hal.get_backend("reference"),
        hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=2, dtype="float32"),
    )
    with pytest.raises(hal.UnsupportedError, match="2 KV heads"):
        backend.plan(spec, INDEXER, META).select(torch.ones(4, 2, 8), backend.allocate(spec, 3), torch.ones(4, 2))


def test_a_plugin_with_top_k_gains_neither_claim(layer):
    class Plugin(ReferenceBackend):
        capabilities = dataclasses.replace(ReferenceBackend.capabilities, top_k=True)

    backend, q, indices = Plugin(), torch.ones(4, 2, 8), torch.tensor([0, 1, -1]).expand(4, 2, 3)
    plan = backend.plan(KEYS, INDEXER, META)
    with pytest.raises(hal.UnsupportedError, match="select"):
        plan.select(q, layer, torch.ones(4, 2))
    assert torch.equal(plan.run(q, layer, indices=indices[:, :1]), plan.run(q, layer, indices=indices[:, 0]))
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=2, dtype="float32")
    with pytest.raises(hal.UnsupportedError, match="head_indices"):
        backend.plan(spec, INDEXER, META).run(q, backend.allocate(spec, 3), indices=indices)


def test_a_bad_index_of_one_head_names_its_query():
    backend, spec = (
        hal.get_backend("reference"),
        hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=2, dtype="float32"),
    )
    for bad, reason in ((5, "holds 5 for query 2"), (1, "holds 1 twice for query 2")):
        indices = torch.tensor([0, 1, -1]).repeat(4, 2, 1)
        indices[2, 1, 2] = bad
        with pytest.raises(hal.HalError, match=reason):
            backend.plan(spec, INDEXER, META).run(torch.ones(4, 2, 8), backend.allocate(spec, 3), indices=indices)
