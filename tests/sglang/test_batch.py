"""From SGLang's table of slots to plans, against attention written out. It needs no SGLang."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hal
from hal.sglang._batch import Batch

RULES = [{}, {"window": 2}, {"window": 21}, {"chunk": 8}]
TREE = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 1, 0], [1, 1, 0, 0, 1]]).bool()


def table_of(page_size, rows=3, pages=64):
    order = torch.randperm(rows * pages, generator=torch.Generator().manual_seed(0)).view(rows, pages, 1)
    return (order * page_size + torch.arange(page_size)).flatten(1).int()


def assert_attends(batch, page_size, rule, paths):
    """paths: for each query, the slots of the keys from position 0 to its own. The pool has its pages in reverse."""
    torch.manual_seed(0)
    size, backend = batch.req_to_token.numel(), hal.get_backend("reference")
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, block_size=page_size, dtype="float32", layout="NHD")
    (keys, values), q = torch.randn(2, size, 1, 8), torch.randn(len(paths), 1, 8)

    def translate(slots):
        return size - page_size - slots // page_size * page_size + slots % page_size

    attention, meta, mask = batch.describe(hal.AttentionSpec(num_heads=1, scale=1.0, **rule), page_size, translate)
    out = backend.plan(spec, attention, meta).run(q, backend.wrap(spec, keys, values), mask=mask)
    for query, path, found in zip(q, paths, out, strict=True):
        seen = (len(path) - 1) % rule["chunk"] + 1 if "chunk" in rule else rule.get("window", len(path))
        slots = translate(path[-seen:])
        torch.testing.assert_close(found, (query @ keys[slots, 0].T).softmax(-1) @ values[slots, 0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_a_mixed_step(page_size, rule):
    table, requests, kv_lens, q_lens = table_of(page_size), [2, 0, 1], [60, 1, 33], [11, 1, 1]
    sequences = zip(requests, kv_lens, q_lens, strict=True)
    paths = [table[row, : end + 1] for row, keys, queries in sequences for end in range(keys - queries, keys)]
    assert_attends(Batch(table, requests, kv_lens, q_lens), page_size, rule, paths)


@pytest.mark.parametrize("rule", RULES)
def test_the_branches_of_a_draft(rule):
    table, branches = table_of(1), [(30, 0), (30, 4), (1, 0), (1, 4)]
    requests, own = [1, 1, 0, 0], 3
    paths = [
        torch.cat((table[row, :prefix], table[row, prefix + gap : prefix + gap + own]))
        for row, (prefix, gap) in zip(requests, branches, strict=True)
    ]
    assert_attends(Batch(table, requests, [len(path) for path in paths], [1] * 4, branches), 1, rule, paths)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("with_prefix", [False, True])
def test_a_tree_is_verified_at_its_nodes_depths(page_size, rule, with_prefix):
    table, prefixes, trees = table_of(page_size), [38, 1], [TREE, torch.ones(5, 5).tril().bool()]
    rows = [torch.cat((torch.ones(5, prefix).bool(), tree), 1) for prefix, tree in zip(prefixes, trees, strict=True)]
    paths = [table[request, : len(row)][row] for request, mask in enumerate(rows) for row in mask]
    flat = torch.cat([mask.flatten() for mask in (rows if with_prefix else trees)])
    assert_attends(Batch(table, [0, 1], [43, 6], [5, 5], tree_mask=flat), page_size, rule, paths)


class LargestCopy(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("page_size", "window", "ids"), [(1, None, 64_000 + 63 * 16), (16, None, 4_000 + 63), (1, 32, 32 + 63 * 16)]
)
def test_planning_copies_only_the_ids_that_attention_reads(page_size, window, ids):
    batch = Batch(torch.zeros(64, 64_000, dtype=torch.int32), list(range(64)), [64_000] + [16] * 63, [1] * 64)
    spec = hal.CacheSpec(num_kv_heads=1, head_dim=8, block_size=page_size, dtype="float32")
    with LargestCopy() as copies:
        attention, meta, _ = batch.describe(hal.AttentionSpec(num_heads=1, window=window), page_size, torch.clone)
    step = hal.get_backend("cpu").plan(spec, attention, meta).step
    assert copies.largest == len(step.block_ids) == ids
    assert "block_tables" not in vars(meta) | vars(step)  # the dense form is made only on demand
