"""Faults seen in other engines, each alone, on inputs whose right result can be worked out by hand.

q is 0 unless a probe sets logits, so the output is the mean of the visible values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._batch import Batch, Lengths
from hal_conformance._cache import Cache
from hal_conformance._clauses import Clause
from hal_conformance._draw import Setup
from hal_conformance._formats import QUANTISED
from hal_conformance._oracle import ROUNDING
from hal_conformance._scene import Scene
from hal_conformance._trial import Recipe, Trial

_PLAIN = {"q_form": "contiguous", "out_form": None, "index_form": "int64", "lse": False, "storage": "allocated"}


def _stage(trial: Trial, setup: Setup, lengths: Lengths, values: Sequence[float], keys: Sequence[float] = ()) -> Scene:
    """Token j of each sequence has values[j] in every column, and keys[j] in its first; so has q a 1."""
    spec, poisoned = setup.spec, trial.clause is Clause.UNUSED
    batch = Batch(trial, setup, lengths, tidy=not poisoned)
    cache = Cache(trial, spec, batch.blocks, scales=trial.want.get("layer_scales", (1.0, 1.0)))
    if poisoned:
        cache.poison()
    for (slots,), (length, _) in zip(batch.slots, lengths, strict=True):
        seen, shape = slice(length - len(slots), length), (len(slots), spec.num_kv_heads, spec.head_dim)
        key = torch.zeros(shape)
        if keys:
            key[..., 0] = torch.tensor(keys[seen])[:, None]
        cache.put("key", slots, key)
        cache.put("value", slots, torch.tensor(values[seen], dtype=torch.float32)[:, None, None].expand(shape))
    scene = Scene(trial, setup, batch, cache)
    scene.q.zero_()[..., 0] = trial.want.get("q", 1 if keys else 0)
    return scene


def _expect_rows(scene: Scene, rows: Sequence[float]) -> list[torch.Tensor]:
    results, wanted = scene.check(), torch.tensor(rows, dtype=torch.float64)[:, None, None]
    room = wanted.abs() * (3 * ROUNDING[scene.setup.q_dtype] + 1e-4)  # the answers are given to four places
    expect.close(scene.trial.clause, "out[token, head, column]", wanted, results[0], room)
    return results


def _known(
    lengths: Lengths, values: Sequence[float], rows: Sequence[float], keys: Sequence[float] = ()
) -> Callable[[Trial], None]:
    def check(trial: Trial) -> None:
        _expect_rows(_stage(trial, trial.pick(), lengths, values, keys), rows)

    return check


def window_sweep(trial: Trial) -> None:
    """The window's start passes over a whole block. With window 2 and V[j] = j, length 4 gives 2.5."""
    setup = trial.pick(block_size=[4, 8, 16], kv_heads=[1])
    lengths = range(4, 5 + setup.spec.block_size)
    scene = _stage(trial, setup, [(n, 1) for n in lengths], range(lengths[-1]))
    _expect_rows(scene, [n - 1.5 for n in lengths])


def groups(trial: Trial) -> None:
    setup = trial.pick()
    scene, heads = _stage(trial, setup, [(3, trial.want["queries"])], [0] * 3), torch.arange(setup.spec.num_kv_heads)
    scene.cache.put("value", scene.batch.slots[0][0], heads[:, None].expand(3, -1, setup.spec.head_dim).float())
    wanted = heads.repeat_interleave(trial.want["group"])[:, None]
    expect.close(trial.clause, "out[token, head, column]", wanted, scene.check()[0], 0.05)


def sink(trial: Trial) -> None:
    """Three keys and a sink of logit 0 weigh a quarter each."""
    scene = _stage(trial, trial.pick(), [(3, 1), (0, 1)], [4, 4, 4])
    scene.sinks = torch.zeros(scene.q.shape[1])
    _expect_rows(scene, [3, 0])


def alibi(trial: Trial) -> None:
    """A slope of ln 3 gives the key before the query's own a third of its weight."""
    scene = _stage(trial, trial.pick(), [(2, 2)], [0, 4])
    scene.slopes = torch.full(scene.q.shape[1:2], math.log(3))
    _expect_rows(scene, [0, 3])


def merge(trial: Trial) -> None:
    """One key with V = 0 and three with V = 4; then nothing with nothing."""
    setup = trial.pick()
    first = _expect_rows(_stage(trial, setup, [(1, 1), (0, 1)], [0]), [0, 0])
    second = _expect_rows(_stage(trial, setup, [(3, 1), (0, 1)], [4] * 3), [4, 0])
    out, lse = hal.merge_states(*first, *second)
    room = 4 * ROUNDING[setup.q_dtype]
    expect.close(trial.clause, "the merged output", torch.tensor([3.0, 0.0])[:, None, None], out, 3 * room)
    expect.close(trial.clause, "the merged LSE", torch.tensor([math.log(4), -math.inf])[:, None], lse, room)


def _probe(name: str, feature: str, clause: Clause, check: Callable[[Trial], None], **want: Any) -> Recipe:
    return Recipe(f"probe/{name}", feature, clause, check, "small", _PLAIN | want)


def recipes() -> Iterator[Recipe]:
    ramp, feature = range(7), "attention"
    want: dict[str, Any]
    yield _probe("mean", feature, Clause.ATTENTION, _known([(5, 1)], ramp, [2]))
    for form in ("contiguous", "fused"):
        yield _probe(f"out-{form}", feature, Clause.OUTPUT, _known([(5, 1)], ramp, [2]), out_form=form)
    yield _probe("bottom-right", feature, Clause.CAUSAL, _known([(5, 2)], ramp, [1.5, 2]))
    yield _probe("non-causal", "non_causal", Clause.CAUSAL, _known([(5, 2)], ramp, [2, 2]), non_causal=True)
    for group, head_dim, queries in ((5, 64, 1), (6, 80, 2), (7, 96, 1), (16, 64, 2), (71, 64, 1)):
        want = {"group": group, "head_dim": head_dim, "kv_heads": [2, 3], "queries": queries}
        yield _probe(f"group-{group}", "query groups", Clause.GROUPS, groups, **want)
    yield _probe("scale", feature, Clause.SCALE, _known([(2, 1)], [0, 1], [0.7311], [0, 4]), scale=0.25)
    check = _known([(2, 1)], [0, 1], [0.7311], [0, 8])
    yield _probe("default-scale", feature, Clause.SCALE, check, scale=None, head_dim=64)
    yield _probe("zero-scale", feature, Clause.SCALE, _known([(2, 1)], [0, 1], [0.5], [0, 8]), scale=0.0)
    yield _probe("empty-sequence", feature, Clause.EMPTY, _known([(1, 1), (0, 1), (1, 1)], [7], [7, 0, 7]))
    yield _probe("no-query", feature, Clause.EMPTY, _known([(1, 1), (3, 0), (2, 1)], [7, 9, 2], [7, 8]))
    yield _probe("window-sweep", "window", Clause.WINDOW, window_sweep, window=2)
    yield _probe("window-chunk", "window", Clause.WINDOW, _known([(7, 3)], ramp, [3.5, 4.5, 5.5]), window=2)
    yield _probe("sink", "sinks", Clause.SINKS, sink, sinks=True)
    yield _probe("alibi", "alibi", Clause.ALIBI, alibi, alibi=True)
    yield _probe("merge", "lse", Clause.LSE, merge, lse=True)
    for mode, queries in (("decode", 1), ("prefill", 2)):

        def both(
            values: Sequence[float], keys: Sequence[float], row: float, count: int = queries
        ) -> Callable[[Trial], None]:
            return _known([(2, count)], values, [values[0], row][-count:], keys)

        yield _probe(f"stale-slot-{mode}", feature, Clause.UNUSED, _known([(queries, queries)], [7, 7], [7] * queries))
        expired = _known([(7, queries)], ramp, [4.5, 5.5][-queries:])
        yield _probe(f"expired-slot-{mode}", "window", Clause.UNUSED, expired, window=2)
        expired = _known([(7, queries)], [7] * 7, [7] * queries)
        yield _probe(
            f"expired-scale-{mode}", "window", Clause.UNUSED, expired, window=2, dtype=[*QUANTISED], scales="token"
        )
        yield _probe(f"low-logits-{mode}", feature, Clause.RANGE, both([1, 3], [-256, -256], 2), scale=1.0, q=256)
        yield _probe(f"high-logits-{mode}", feature, Clause.RANGE, both([1, 3], [256, 256], 2), scale=1.0, q=256)
        lowest = both([1, 3], [-32768, -32768], 2)
        yield _probe(f"lowest-logits-{mode}", feature, Clause.RANGE, lowest, scale=1024.0, q=32768)
        yield _probe(f"logits-near-the-limit-{mode}", feature, Clause.RANGE, lowest, scale=2.0**90, q=32768)
        beyond_float16 = both([0, 2**20], [0, 2**20], 0.7311 * 2**20)
        want = {"dtype": ["bfloat16"], "scale": 1.0, "q": 2.0**-20}
        yield _probe(f"bfloat16-range-{mode}", "bfloat16", Clause.ATTENTION, beyond_float16, **want)
        saturated = both([0, 1], [-4096, 4096], 0.8808)
        yield _probe(f"softcap-saturated-{mode}", "softcap", Clause.SOFTCAP, saturated, scale=1.0, softcap=1.0)
        yield _probe(
            f"softcap-{mode}", "softcap", Clause.SOFTCAP, both([0, 1], [100, 110], 0.6424), scale=1.0, softcap=50.0
        )
        for dtype in QUANTISED:
            want = {"dtype": dtype, "scales": "layer", "layer_scales": (0.25, 0.5), "scale": 1.0}
            yield _probe(f"scales-{dtype}-{mode}", dtype, Clause.DEQUANTISE, both([0, 2], [0, 1], 1.4621), **want)
