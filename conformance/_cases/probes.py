"""Faults seen in other engines, each alone, on inputs whose right result can be worked out by hand.

q is 0 unless a probe sets logits, so the output is the mean of the visible values.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._batch import Batch, Lengths
from hal_conformance._clauses import Clause
from hal_conformance._draw import Setup
from hal_conformance._formats import FLOATS, QUANTISED
from hal_conformance._oracle import ROUNDING
from hal_conformance._own_cache import new_cache
from hal_conformance._scene import PLAIN, Scene
from hal_conformance._trial import Recipe, Tier, Trial


def stage(trial: Trial, setup: Setup, lengths: Lengths, values: Sequence[float], keys: Sequence[float] = ()) -> Scene:
    """Makes a scene in which token j has values[j] in every column, and keys[j] in its first, where q has a 1."""
    spec, poisoned = setup.spec, trial.clause is Clause.UNUSED
    batch = Batch(trial, setup, lengths, tidy=not poisoned)
    cache = new_cache(trial, spec, batch.blocks, scales=trial.want.get("layer_scales", (1.0, 1.0)))
    if poisoned:
        cache.poison()
    for seq, (length, _) in enumerate(lengths):
        slots = batch.slots(seq)
        seen, shape = slice(length - len(slots), length), (len(slots), spec.num_kv_heads, spec.head_dim)
        key = torch.zeros(shape)
        if keys:
            key[..., 0] = torch.tensor(keys[seen])[:, None]
        cache.put(slots, key=key, value=torch.tensor(values[seen], dtype=torch.float32)[:, None, None].expand(shape))
    scene = Scene(trial, setup, batch, cache)
    scene.given.q.zero_()[..., 0] = trial.want.get("q", 1 if keys else 0)
    return scene


def expect_rows(scene: Scene, rows: Sequence[float]) -> list[torch.Tensor]:
    results, wanted = scene.check(), torch.tensor(rows, dtype=torch.float64)[:, None, None]
    room = wanted.abs() * (3 * ROUNDING[scene.setup.q_dtype] + 1e-4)  # the answers are given to four places
    expect.close(scene.trial.clause, "out[token, head, column]", wanted, results[0], room)
    return results


def known(
    lengths: Lengths, values: Sequence[float], rows: Sequence[float], keys: Sequence[float] = ()
) -> Callable[[Trial], None]:
    def check(trial: Trial) -> None:
        expect_rows(stage(trial, trial.pick(), lengths, values, keys), rows)

    return check


def window_sweep(trial: Trial) -> None:
    """The window's start passes over a whole block. With window 2 and V[j] = j, length 4 gives 2.5."""
    setup = trial.pick(block_size=[4, 8, 16], kv_heads=[1])
    lengths = range(4, 5 + setup.spec.block_size)
    scene = stage(trial, setup, [(n, 1) for n in lengths], range(lengths[-1]))
    expect_rows(scene, [n - 1.5 for n in lengths])


def groups(trial: Trial) -> None:
    setup = trial.pick()
    scene, heads = stage(trial, setup, [(3, trial.want["queries"])], [0] * 3), torch.arange(setup.spec.num_kv_heads)
    scene.cache.put(scene.batch.slots(), value=heads[:, None].expand(3, -1, setup.spec.head_dim).float())
    wanted = heads.repeat_interleave(trial.want["group"])[:, None]
    expect.close(trial.clause, "out[token, head, column]", wanted, scene.check()[0], 0.05)


def sink(trial: Trial) -> None:
    """Three keys and a sink of logit 0 weigh a quarter each."""
    scene = stage(trial, trial.pick(), [(3, 1), (0, 1)], [4, 4, 4])
    scene.given.sinks = torch.zeros(scene.given.q.shape[1])
    expect_rows(scene, [3, 0])


def alibi(trial: Trial) -> None:
    """A slope of ln 3 gives the key before the query's own a third of its weight."""
    scene = stage(trial, trial.pick(), [(2, 2)], [0, 4])
    scene.given.slopes = torch.full(scene.given.q.shape[1:2], math.log(3))
    expect_rows(scene, [0, 3])


def merge(trial: Trial) -> None:
    """Merges one key of value 0 with three of value 4, and two parts that both saw no key."""
    setup = trial.pick()
    first = expect_rows(stage(trial, setup, [(1, 1), (0, 1)], [0]), [0, 0])
    second = expect_rows(stage(trial, setup, [(3, 1), (0, 1)], [4] * 3), [4, 0])
    out, lse = hal.merge_states(*first, *second)
    room = 4 * ROUNDING[setup.q_dtype]
    expect.close(trial.clause, "the merged output", torch.tensor([3.0, 0.0])[:, None, None], out, 3 * room)
    expect.close(trial.clause, "the merged LSE", torch.tensor([math.log(4), -math.inf])[:, None], lse, room)


def rounded_logits(trial: Trial) -> None:
    """Huge logits that no power of two divides, over values that are all 3: any weights at all give 3.

    A kernel that rounds a logit for the maximum, but fuses the same multiply into the exponent, is left with the
    rounding error there. That overflows or underflows, and powers of two would leave no error.
    """
    (length, queries), *_ = lengths = trial.want["lengths"]
    setup = trial.lean(kv_heads=1, group=[8 if queries == 1 else 2])
    for sign in (1, -1):
        scene = stage(trial, setup, lengths, [3] * length, [sign * 29_984] * length)
        scene.given.q[..., 0] = 10_000 + 20_000 * trial.rand(*scene.given.q.shape[:2])
        expect_rows(scene, [3] * queries * len(lengths))


def common_bias(trial: Trial) -> None:
    """Keys with a common bias all share the rounding error of a rotated query, so it does not average out."""
    setup = trial.lean(kv_heads=1, group=4)
    scene = stage(trial, setup, [(1024, trial.want["queries"])], [1] * 1024)
    slots, width = scene.batch.slots(), setup.spec.head_dim
    scene.cache.put(slots, key=40 * (trial.rand(width) - 0.5) + trial.rand(len(slots), 1, width) / 4)
    scene.given.q.copy_(4 * trial.rand(*scene.given.q.shape) - 2)
    scene.check()


def probe(name: str, feature: str, clause: Clause, check: Callable[[Trial], None], **want: Any) -> Recipe:
    return Recipe(f"probe/{name}", feature, clause, check, "small", PLAIN | want)


def recipes() -> Iterator[Recipe]:
    ramp, feature = range(7), "attention"
    want: dict[str, Any]
    yield probe("mean", feature, Clause.ATTENTION, known([(5, 1)], ramp, [2]))
    for form in ("contiguous", "fused"):
        yield probe(f"out-{form}", feature, Clause.OUTPUT, known([(5, 1)], ramp, [2]), out_form=form)
    yield probe("bottom-right", feature, Clause.CAUSAL, known([(5, 2)], ramp, [1.5, 2]))
    yield probe("non-causal", "non_causal", Clause.CAUSAL, known([(5, 2)], ramp, [2, 2]), non_causal=True)
    for group, head_dim, queries in ((5, 64, 1), (6, 80, 2), (7, 96, 1), (16, 64, 2), (71, 64, 1)):
        want = {"group": group, "head_dim": head_dim, "kv_heads": [2, 3], "queries": queries}
        yield probe(f"group-{group}", "query groups", Clause.GROUPS, groups, **want)
    yield probe("scale", feature, Clause.SCALE, known([(2, 1)], [0, 1], [0.7311], [0, 4]), scale=0.25)
    check = known([(2, 1)], [0, 1], [0.7311], [0, 8])
    yield probe("default-scale", feature, Clause.SCALE, check, scale=None, head_dim=64)
    yield probe("zero-scale", feature, Clause.SCALE, known([(2, 1)], [0, 1], [0.5], [0, 8]), scale=0.0)
    yield probe("empty-sequence", feature, Clause.EMPTY, known([(1, 1), (0, 1), (1, 1)], [7], [7, 0, 7]))
    yield probe("no-query", feature, Clause.EMPTY, known([(1, 1), (3, 0), (2, 1)], [7, 9, 2], [7, 8]))
    yield probe("window-sweep", "window", Clause.WINDOW, window_sweep, window=2)
    yield probe("window-chunk", "window", Clause.WINDOW, known([(7, 3)], ramp, [3.5, 4.5, 5.5]), window=2)
    yield probe("sink", "sinks", Clause.SINKS, sink, sinks=True)
    yield probe("alibi", "alibi", Clause.ALIBI, alibi, alibi=True)
    yield probe("merge", "lse", Clause.LSE, merge, lse=True)
    for mode, queries in (("decode", 1), ("prefill", 2)):

        def both(
            values: Sequence[float], keys: Sequence[float], row: float, count: int = queries
        ) -> Callable[[Trial], None]:
            return known([(2, count)], values, [values[0], row][-count:], keys)

        yield probe(f"stale-slot-{mode}", feature, Clause.UNUSED, known([(queries, queries)], [7, 7], [7] * queries))
        expired = known([(7, queries)], ramp, [4.5, 5.5][-queries:])
        yield probe(f"expired-slot-{mode}", "window", Clause.UNUSED, expired, window=2)
        expired = known([(7, queries)], [7] * 7, [7] * queries)
        yield probe(
            f"expired-scale-{mode}", "window", Clause.UNUSED, expired, window=2, dtype=[*QUANTISED], scales="token"
        )
        yield probe(f"low-logits-{mode}", feature, Clause.RANGE, both([1, 3], [-256, -256], 2), scale=1.0, q=256)
        yield probe(f"high-logits-{mode}", feature, Clause.RANGE, both([1, 3], [256, 256], 2), scale=1.0, q=256)
        lowest = both([1, 3], [-32768, -32768], 2)
        yield probe(f"lowest-logits-{mode}", feature, Clause.RANGE, lowest, scale=1024.0, q=32768)
        yield probe(f"logits-near-the-limit-{mode}", feature, Clause.RANGE, lowest, scale=2.0**90, q=32768)
        beyond_float16 = both([0, 2**20], [0, 2**20], 0.7311 * 2**20)
        want = {"dtype": ["bfloat16"], "scale": 1.0, "q": 2.0**-20}
        yield probe(f"bfloat16-range-{mode}", "bfloat16", Clause.ATTENTION, beyond_float16, **want)
        saturated = both([0, 1], [-4096, 4096], 0.8808)
        yield probe(f"softcap-saturated-{mode}", "softcap", Clause.SOFTCAP, saturated, scale=1.0, softcap=1.0)
        yield probe(
            f"softcap-{mode}", "softcap", Clause.SOFTCAP, both([0, 1], [100, 110], 0.6424), scale=1.0, softcap=50.0
        )
        want = {"dtype": "int8", "rotate": True, "q_dtype": ["bfloat16"], "head_dim": 128, "lse": True}
        yield probe(f"rotated-common-bias-{mode}", "rotate", Clause.LSE, common_bias, queries=queries**4, **want)
        for dtype in QUANTISED:
            want = {"dtype": dtype, "scales": "layer", "layer_scales": (0.25, 0.5), "scale": 1.0}
            yield probe(f"scales-{dtype}-{mode}", dtype, Clause.DEQUANTISE, both([0, 2], [0, 1], 1.4621), **want)


def range_recipes() -> Iterator[Recipe]:
    """These need scales or long contexts, so they are listed after the cases that test those themselves."""
    want: dict[str, Any]
    for mode, queries in (("decode", 1), ("prefill", 2)):
        wide, two_keys = {"q_dtype": ["bfloat16", "float32"]}, [(2, queries)]
        check = known(two_keys, [0, 1], [0, 0.7311][-queries:], [0, 2.0**-48])
        for kind in ("layer", "token"):
            want = wide | {"dtype": [*QUANTISED], "scales": kind, "layer_scales": (2.0**-50, 1.0)}
            want |= {"q": 2.0**127, "scale": 2.0**-79}
            yield probe(f"huge-query-{kind}-scales-{mode}", "attention", Clause.RANGE, check, **want)
        want = wide | {"dtype": ["bfloat16", "float32"]}
        check = known(two_keys, [2.0**127] * 2, [2.0**127] * queries)
        yield probe(f"huge-values-{mode}", "attention", Clause.RANGE, check, **want)
        check = known(two_keys, [1, 3], [1, 3][-queries:], [2.0**63, 1.5 * 2.0**63])  # it overflows in base 2
        yield probe(f"highest-logits-{mode}", "attention", Clause.RANGE, check, scale=2.0**62, q=4, **want)
    shapes = {"decode": ((300, 1),) * 4, "chunk": ((300, 20),), "prefill": ((330, 330),)}
    for (mode, lengths), dtype, scale in itertools.product(shapes.items(), FLOATS, (1.7, 1.3e5, 1.1e25)):
        want = PLAIN | {"lengths": lengths, "dtype": dtype, "scale": scale}
        tier: Tier = "small" if (mode, dtype, scale) == ("chunk", "float16", 1.7) else "default"
        yield Recipe(f"probe/rounded-logits-{scale:g}-{dtype}-{mode}", dtype, Clause.RANGE, rounded_logits, tier, want)
