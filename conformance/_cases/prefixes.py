"""Many sequences that share a long prefix, for which a backend may have a path of its own (cascade attention).

Such a path starts at a threshold, so each option is tried with 68 sequences that share 1,072 tokens, 132 that share
2,080, and 260 that share 4,112. Each pair of options is tried in decode.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._batch import META_FORMS
from hal_conformance._cases.attention import EXCLUSIVE, FEATURES
from hal_conformance._cases.inputs import META_CLAUSES, check_padded
from hal_conformance._cases.large import PAST_FLOAT16, VARIANTS
from hal_conformance._cases.remembered import rewrites
from hal_conformance._clauses import Clause, Declined
from hal_conformance._crowd import ODD, ORIGINALS, OWN, Copies, Crowd
from hal_conformance._formats import FLOATS, QUANTISED
from hal_conformance._trial import Recipe, Tier, Trial

_QUERIES = {
    "decode": (1, 1, 1, 1, 1),
    "pairs": (1, 2, 1, 1, 2),
    "drafts": (3, 3, 3, 3, 3),
    "mixed": (1, 4, 2, 1, 3),
    "some rest": (1, 0, 2, 1, 1),
    "chunks": (1, 18, 5, 2, 40),
}
"""Each original's q_len."""


# Each of these starts from one prefix that the whole batch shares.


def one_prefix(crowd: Crowd) -> None:
    """Leaves it so."""


def equal_lengths(crowd: Crowd) -> None:
    """As samples of one prompt have. A window then leaves the same blocks behind in each."""
    crowd.kv_lens[:] = crowd.kv_lens[ODD].clone()


def another_prefix(crowd: Crowd) -> None:
    crowd.sources[..., : crowd.columns] = 1


def no_prefix(crowd: Crowd) -> None:
    crowd.sources[..., : crowd.columns] = 1 + torch.arange(ORIGINALS)[:, None, None] % 2
    crowd.sources[..., [0, crowd.columns - 1]] = OWN


def a_block_less(crowd: Crowd) -> None:
    crowd.sources[..., crowd.columns - 1] = OWN


def two_groups(crowd: Crowd) -> None:
    """Their members take turns in the batch, and one sequence is in neither."""
    crowd.sources[..., : crowd.columns] = torch.tensor([0, 0, 1, 1, 2])[:, None, None]


def groups_side_by_side(crowd: Crowd) -> None:
    two_groups(crowd)
    crowd.members = crowd.kinds.argsort(stable=True)


def nested_groups(crowd: Crowd) -> None:
    crowd.sources[2:, :, crowd.columns // 2 : crowd.columns] = 1
    crowd.sources[3, :, crowd.columns - 2 : crowd.columns] = 2
    crowd.members = crowd.kinds.argsort(stable=True)


def _inner_column(crowd: Crowd) -> int:
    """A column that a comparison of only some is the least likely to include."""
    return crowd.trial.rng.randrange(crowd.columns // 2, crowd.columns - 2) | 1


def one_block_differs_in_one(crowd: Crowd) -> None:
    crowd.sources[ODD, -1, _inner_column(crowd)] = 2


def one_block_differs_in_the_last(crowd: Crowd) -> None:
    one_block_differs_in_one(crowd)
    crowd.members = crowd.members.roll(2)


def one_block_differs_in_the_first(crowd: Crowd) -> None:
    one_block_differs_in_one(crowd)
    crowd.members = crowd.members.roll(3)


def the_first_block_differs_in_one(crowd: Crowd) -> None:
    crowd.sources[ODD, :, 0] = OWN


def two_blocks_swap_in_one(crowd: Crowd) -> None:
    """This shows only under an option that goes by position."""
    crowd.places[ODD, :, [1, crowd.columns - 2]] = torch.tensor([crowd.columns - 2, 1])


def one_block_changes_for_all(crowd: Crowd) -> None:
    crowd.sources[..., _inner_column(crowd)] = 2


def only_the_ends_are_shared(crowd: Crowd) -> None:
    crowd.sources[..., 1 : crowd.columns - 1] = torch.arange(ORIGINALS)[:, None, None] % 3


def one_has_another_prefix(crowd: Crowd) -> None:
    crowd.sources[ODD, :, : crowd.columns] = 2


def one_is_cut_back_into_it(crowd: Crowd) -> None:
    crowd.kv_lens[ODD] = crowd.kv_lens[ODD] * 2 // 3


def queries_in_shared_blocks(crowd: Crowd) -> None:
    """All tables are the same. The shortest sequences end with a block, and so have no key past the full ones."""
    crowd.sources[:] = 0
    crowd.kv_lens[:2] = crowd.columns * crowd.setup.spec.block_size


def other_places(crowd: Crowd) -> None:
    crowd.members = crowd.members.roll(1)


def one_has_more_queries(crowd: Crowd) -> None:
    crowd.q_lens[ODD] += 1


def one_joins_the_first_group(crowd: Crowd) -> None:
    crowd.sources[ODD] = crowd.sources[0]


def few_stay(crowd: Crowd) -> None:
    crowd.members = crowd.members[-3:]


def half_stay(crowd: Crowd) -> None:
    crowd.members = crowd.members[len(crowd.members) // 2 :]


def all_join(crowd: Crowd) -> None:
    crowd.members = torch.arange(len(crowd.kinds))


_Sharing = Callable[[Crowd], None]
_SHARINGS: tuple[_Sharing, ...] = (
    one_prefix,
    equal_lengths,
    two_groups,
    groups_side_by_side,
    nested_groups,
    only_the_ends_are_shared,
    one_block_differs_in_one,
    one_block_differs_in_the_first,
    one_block_differs_in_the_last,
    the_first_block_differs_in_one,
    one_has_another_prefix,
    one_is_cut_back_into_it,
    queries_in_shared_blocks,
)
_FEW_CHANGES: tuple[_Sharing, ...] = no_prefix, another_prefix, one_block_changes_for_all, one_block_differs_in_one
_CHANGES = (
    *_FEW_CHANGES,
    one_has_another_prefix,
    one_is_cut_back_into_it,
    one_has_more_queries,
    a_block_less,
    nested_groups,
    two_groups,
    other_places,
    few_stay,
)

# The large crowd passes higher thresholds, where float32 and the LSE show the least error. The usual one has the dtypes
# and the heads of a model, which a path may also ask for. The largest is for a path that asks for size and 16 bits.
_LARGE: dict[str, Any] = {
    "crowd": (132, 2080),
    "heads": (1, 2, 16),
    "dtypes": FLOATS[:1],
    "with_lse": True,
    "batches": (
        (one_prefix, "decode"),
        (equal_lengths, "drafts"),
        (two_groups, "decode"),
        (nested_groups, "mixed"),
        (queries_in_shared_blocks, "mixed"),
        (one_block_differs_in_one, "decode"),
    ),
}
_USUAL: dict[str, Any] = {
    "crowd": (68, 1072),
    "heads": (2, 4, 32),
    "dtypes": FLOATS[1:],
    "batches": ((equal_lengths, "decode"), (one_prefix, "mixed"), (groups_side_by_side, "drafts")),
}
_LARGEST: dict[str, Any] = {
    "crowd": (260, 4112),
    "heads": (1, 2, 16),
    "dtypes": FLOATS[1:],
    "with_lse": True,
    "batches": ((equal_lengths, "decode"), (one_prefix, "pairs")),
}


_ON: dict[str, dict[str, Any]] = {
    "window": {"window": 1056, "unused_ids": "kept"},
    "chunk": {"chunk": 1056, "unused_ids": "kept"},
    "top_k": {"top_k": 300},
    "key_ranges": {"range_kind": "any"},
    "mask": {"mask_kind": "float", "mask_width": "whole", "mask_by_head": True},
    "scores": {"chosen_queries": False},
    "value_head_dim": {"value_head_dim": (64, 32)},
    "mla": VARIANTS["mla"],
    "per_head": VARIANTS["per_head"],
}


def _on(*features: str) -> dict[str, Any]:
    """Switches features on in such a way that they act within the prefix, and cost little."""
    return {field: x for name in features for field, x in ({name: True} | _ON.get(name, {})).items()}


def _crowd(trial: Trial, growth: int = 0) -> Crowd:
    """The case's `heads`, `dtypes` and `with_lse` give way to what the backend serves."""
    offer, (kv_heads, group, head_dim) = trial.offer, trial.want["heads"]
    trial.want = {"lse": offer.lse and trial.want.get("with_lse", False), **trial.want}
    preferred = {"kv_heads": kv_heads, "group": group, "block_size": [16], "head_dim": [head_dim]}
    preferred |= {"dtype": [*trial.want["dtypes"]], "q_dtype": [*trial.want["dtypes"]]}
    count, prefix = trial.want["crowd"]
    return Crowd(trial, trial.prefer_each(**preferred), count, prefix, growth)


def _arranged(crowd: Crowd, queries: str, *sharings: _Sharing, grown: int = 0) -> Copies:
    crowd.trial.notes["sharing"] = ", but ".join(sharing.__name__.replace("_", " ") for sharing in sharings)
    crowd.gather(torch.tensor(_QUERIES[queries]))
    crowd.kv_lens += grown
    for sharing in sharings:
        sharing(crowd)
    return crowd.scene()


def _plan(scene: Copies) -> hal.Plan:
    if not scene.trial.want.get("capacity"):
        return scene.plan()
    seqs, _, width = scene.batch.tables.shape
    longest = width * scene.setup.spec.block_size
    return scene.plan(capacity=hal.Capacity(seqs=seqs + 5, tokens=scene.batch.tokens + 9, kv_len=longest))


def attend(trial: Trial) -> None:
    crowd = _crowd(trial)
    for sharing, queries in trial.want["batches"]:
        scene = _arranged(crowd, queries, sharing)
        (check_padded if trial.clause is Clause.PADDED else Copies.check)(scene, _plan(scene))


def far_biases(trial: Trial) -> None:
    """Sinks past float16's range or of -inf, and slopes that favour the start of the prefix."""
    crowd = _crowd(trial)
    for sharing, queries in trial.want["batches"]:
        scene = _arranged(crowd, queries, sharing)
        if (sinks := scene.given.sinks) is not None:
            sinks[::4], sinks[1::4] = 70_000.4, -math.inf
        if (slopes := scene.given.slopes) is not None:
            slopes[::2] *= -1
        scene.check()


def anything(trial: Trial) -> None:
    """Some of the declared features together, over any kind of cache and of sharing."""
    rng = trial.rng
    want = _on(*(name for name in FEATURES if getattr(trial.offer, name) and rng.random() < 0.25))
    for pair in EXCLUSIVE:
        if pair <= want.keys():
            del want[rng.choice(sorted(pair))]
    want |= {"dtypes": FLOATS, "dtype": [*FLOATS, *FLOATS, *QUANTISED], "scales": [None, "layer", "token", "head"]}
    batches = [(rng.choice(_SHARINGS), rng.choice([*_QUERIES][:-1])) for _ in range(2)]
    trial.want = {**trial.want, **want, "meta_form": [*META_FORMS], "batches": batches}
    attend(trial)


def changes(trial: Trial) -> None:
    """Makes each change to the `start` and undoes it, while the lengths grow by `pace` in each step."""
    start, queries, pace, chosen = (trial.want[name] for name in ("start", "queries", "pace", "changes"))
    crowd = _crowd(trial, growth=pace * 2 * len(chosen))
    scene = _arranged(crowd, queries, start)
    plan = _plan(scene)
    scene.check(plan, Clause.ATTENTION)
    for step, sharings in enumerate((x for change in chosen for x in ((start, change), (start,))), 1):
        trial.notes["the step before"] = trial.notes["sharing"]
        scene = _arranged(crowd, queries, *sharings, grown=step * pace)
        if trial.clause is Clause.PLAN_UPDATE:
            plan.update(scene.batch.meta())
        else:
            plan = _plan(scene)
        scene.check(plan)


def runs_again(trial: Trial) -> None:
    crowd = _crowd(trial)
    scene = _arranged(crowd, trial.want["queries"], one_prefix)
    plan = _plan(scene)
    scene.check(plan, Clause.ATTENTION)
    inner = crowd.cache.by_token(crowd.slots(crowd.prompts[0, :, 1 : crowd.columns - 1]))
    for change in rewrites(crowd.cache, inner, crowd.setup.q_dtype):
        trial.notes["changed"] = f"in the shared blocks, {change}"
        scene.check(plan)
    trial.notes["changed"] = "another layer"
    scene.cache = scene.originals.cache = crowd.cache = crowd.new_layer()
    scene.check(plan)
    trial.notes["changed"] = "the operands"
    crowd.scene().check(plan)
    trial.notes["changed"] = "the shared rows, before an update to the same tables"
    crowd.cache.fill(crowd.cache.by_token(crowd.slots(crowd.prompts[0])))
    plan.update(scene.batch.meta())
    scene.check(plan, Clause.PLAN_UPDATE)


def other_operands(trial: Trial) -> None:
    """As the next layer of a step has them, and then the next step."""
    crowd = _crowd(trial, growth=1)
    scene = _arranged(crowd, "decode", equal_lengths)
    plan = _plan(scene)
    scene.run(plan)
    trial.notes["changed"] = "the operands"
    scene.redrawn().check(plan)
    for grown, change in enumerate(("an update to the same lengths", "an update to one more key")):
        trial.notes["changed"] = f"the operands, after {change}"
        scene = _arranged(crowd, "decode", equal_lengths, grown=grown)
        plan.update(scene.batch.meta())
        scene.check(plan, Clause.PLAN_UPDATE)


def isolated(trial: Trial) -> None:
    """The first sequence and some others have NaN in their queries, and then also in their own last rows."""
    crowd = _crowd(trial)
    scene = _arranged(crowd, trial.want["queries"], one_prefix)
    plan, batch, scene.spoilt = scene.plan(), scene.batch, range(0, len(crowd.members), 7)
    scene.given.q[batch.select(scene.spoilt), :, 0] = math.nan
    scene.check(plan)
    spoilt = torch.tensor(scene.spoilt)
    for name in crowd.cache.widths:
        crowd.cache.spoil(name, batch.slots_at(spoilt, batch.kv_lens[spoilt, 0] - 1), math.nan)
    scene.check(plan)


def invariant(trial: Trial) -> None:
    if not trial.offer.batch_invariant:
        raise Declined("It does not declare batch invariance.")
    crowd = _crowd(trial)
    for sharing, queries in trial.want["batches"]:
        scene = _arranged(crowd, queries, sharing)
        tokens = scene.originals.batch.select(crowd.kinds[crowd.members].tolist())
        results = (x.check(clause=Clause.ATTENTION) for x in (scene.originals, scene))
        for name, few, many in zip(("out", "lse"), *results, strict=False):
            expect.same_bits(trial.clause, f"{name}, among {len(crowd.members)} sequences,", few.cpu()[tokens], many)


def _options() -> Iterator[tuple[str, Clause, dict[str, Any]]]:
    yield "scale", Clause.SCALE, {"scale": 0.3}
    for name, clause in FEATURES.items():
        yield name, clause, _on(name)
    for kind in ("layer", "token", "head"):
        want = {"dtype": [*QUANTISED], "scales": kind} | ({"kv_heads": 2} if kind == "head" else {})
        yield f"{kind}-scales", Clause.DEQUANTISE, want
    yield "value_dtype", Clause.VALUE_DTYPE, {"dtype": ["int8", "float8_e4m3fn"], "value_dtype": ["int4", "bfloat16"]}
    yield "rotate", Clause.ROTATE, {"rotate": True, "dtype": ["int4", "int8"]}
    yield "padded-rows", Clause.PADDED, {"out_form": None}
    yield "capacity", Clause.PLAN_UPDATE, {"capacity": True}
    yield "sharp", Clause.RANGE, {"spread": 60.0}
    yield "ragged", Clause.RAGGED, {"meta_form": "ragged"}


def _details() -> Iterator[tuple[str, Clause, dict[str, Any]]]:
    for form in META_FORMS[2:]:
        yield form, META_CLAUSES[form], {"meta_form": form}
    yield "ragged-window", Clause.RAGGED, {"meta_form": "ragged", "window": 700}
    yield "window-short", Clause.WINDOW, {"window": 12, "unused_ids": "kept"}
    yield "window-long", Clause.WINDOW, {"window": 1080, "dtypes": FLOATS[:1]}
    yield "window-expired", Clause.WINDOW, {"window": 600, "unused_ids": "-1"}
    yield "chunk-ends", Clause.CHUNK, {"chunk": 1084, "unused_ids": "kept"}
    for kind in ("around", "most"):
        yield f"key_ranges-{kind}", Clause.KEY_RANGES, {"key_ranges": True, "range_kind": kind}
    for kind, width in (("bool", "whole"), ("bool", "tree"), ("float", 70), ("far", "wider")):
        yield f"mask-{kind}-{width}", Clause.MASK, {"mask": True, "mask_kind": kind, "mask_width": width}
    for dtype in FLOATS[1:]:
        far = {"mask_kind": "far", "bias_dtype": torch.float32, "dtype": dtype, "batches": _USUAL["batches"][:2]}
        yield f"mask-far-{dtype}", Clause.MASK, _on("mask") | far
    yield "past-float16", Clause.ATTENTION, PAST_FLOAT16
    high = {"first_block": 2**16 - 200, "heads": (1, 2, 16), "batches": _USUAL["batches"][:1]}
    yield "high-block-ids", Clause.OFFSETS, high | {"block_size": [2, 4, 8, 16], "dtypes": FLOATS[1:]}
    for group, head_dim in ((7, 80), (16, 96), (3, 256), (48, 32)):
        sizes = {"heads": (1, group, head_dim), "dtypes": FLOATS[1:], "batches": _USUAL["batches"][:2]}
        yield f"group-{group}-head_dim-{head_dim}", Clause.ATTENTION, sizes
    yield "top_k-few", Clause.TOP_K, {"top_k": 3}
    yield "scores-some", Clause.SCORES, {"scores": True, "chosen_queries": True}
    several = {"softcap": 3.0, "sinks": True, "scores": True}
    yield "quantised-options", Clause.ATTENTION, {"dtype": [*QUANTISED], **several}
    yield "quantised-mla", Clause.MLA, {"dtype": [*QUANTISED], **_on("mla")}
    yield "mla-512", Clause.MLA, {"mla": (512, 64), "dtypes": FLOATS[2:], "batches": ((one_prefix, "decode"),)}
    for dtype in QUANTISED:
        yield dtype, Clause.DEQUANTISE, {"dtype": dtype}
    for size in (1, 5, 64, 256):
        yield f"block_size-{size}", Clause.ATTENTION, {"block_size": size}


def _case(name: str, clause: Clause, check: Callable[[Trial], None], **want: Any) -> Recipe:
    tier: Tier = "full" if want.get("full") else "default"
    return Recipe(f"prefix/{name}", "shared prefixes", clause, check, tier, _USUAL | {"heavy": True} | want)


def _one_run() -> Iterator[Recipe]:
    want: dict[str, Any]
    for sharing in _SHARINGS:
        batches = (sharing, "decode"), (sharing, "drafts")
        name = sharing.__name__.replace("_", "-")
        yield _case(name, Clause.ATTENTION, attend, **_LARGE | {"batches": batches, "with_lse": False})
    others = (one_prefix, "some rest"), (two_groups, "some rest"), (queries_in_shared_blocks, "decode")
    yield _case("no-queries-or-no-own-keys", Clause.ATTENTION, attend, batches=others)
    yield _case(
        "chunks", Clause.ATTENTION, attend, batches=[(x, "chunks") for x in (one_prefix, queries_in_shared_blocks)]
    )
    for dtype, heads in zip(FLOATS, ((3, 1, 32), (1, 8, 64), (2, 4, 128)), strict=True):
        yield _case(dtype, Clause.ATTENTION, attend, dtype=dtype, heads=heads, batches=_LARGE["batches"][:2])
    for name, clause, want in _options():
        yield _case(f"{name}-usual", clause, attend, **want)
        yield _case(f"{name}-large", clause, attend, **_LARGE | want)
        yield _case(f"{name}-largest", clause, attend, **_LARGEST | want)
    for name, clause, want in _details():
        yield _case(name, clause, attend, **{"dtypes": FLOATS, "with_lse": True} | want)
    for name in ("alibi", "window"):
        want = _on(name) | {"batches": ((two_blocks_swap_in_one, "decode"),)}
        yield _case(f"{name}-swapped-blocks", FEATURES[name], attend, **_LARGE | want)
    for name in ("alibi", "sinks"):
        yield _case(f"{name}-far", FEATURES[name], far_biases, **_on(name), with_lse=True, bias_dtype=torch.float32)
    for pair in itertools.combinations([name for name in FEATURES if name != "lse"], 2):
        want = _LARGE | {"crowd": _USUAL["crowd"], "batches": _USUAL["batches"][:1], **_on(*pair)}
        if set(pair) not in EXCLUSIVE:
            yield _case("-".join(pair), FEATURES[pair[1]], attend, **want)
    simple = {"softcap": 3.0, "sinks": True, "with_lse": True}
    batches = (one_prefix, "decode"), (one_block_differs_in_one, "decode")
    for count, prefix in ((9, 256), (64, 1024), (260, 4200), (1030, 300), (34, 16_500)):
        want = _LARGE | {"crowd": (count, prefix), "batches": batches}
        yield _case(f"{count}-share-{prefix}", Clause.ATTENTION, attend, **want)
        yield _case(
            f"{count}-share-{prefix}-options", Clause.ATTENTION, attend, **want | simple | {"batches": batches[:1]}
        )
    for index in range(200):
        yield _case(f"sweep-{index}", Clause.ATTENTION, anything, full=index >= 12)
    for queries in ("decode", "mixed"):
        yield _case(f"isolation-{queries}", Clause.ATTENTION, isolated, queries=queries)
    yield _case("invariance", Clause.INVARIANCE, invariant, with_lse=True)


def _many_runs() -> Iterator[Recipe]:
    in_place = {"in_place": True, "index_form": "int32 on device", "lengths_form": "by head"}
    kinds: dict[str, dict[str, Any]] = {
        "plain": {},
        "token-scales": VARIANTS["token-scales"] | {"queries": "drafts"},
        "layer-scales": VARIANTS["layer-scales"] | {"capacity": True},
        "sinks": {"sinks": True, **_LARGE},
    }
    for name, want in kinds.items():
        yield _case(f"again-{name}", Clause.PLAN_REUSE, runs_again, **{"queries": "decode"} | in_place | want)
    for name in ("sinks", "alibi", "key_ranges", "mask", "top_k", "scores"):
        for size, want in (("usual", _USUAL), ("large", _LARGE)):
            yield _case(f"operands-{name}-{size}", Clause.PLAN_REUSE, other_operands, **want | _on(name) | in_place)
    every = _LARGE | {"start": one_prefix, "queries": "decode", "pace": 1, "changes": _CHANGES, "unused_ids": "kept"}
    some = every | {"crowd": _USUAL["crowd"], "changes": _FEW_CHANGES}
    kinds = {
        "going-on": every,
        "same-lengths": every | {"pace": 0},
        "capacity": every | {"crowd": _USUAL["crowd"], "capacity": True, **in_place},
        "from-none": some | {"start": no_prefix, "changes": (another_prefix,)},
        "from-few": some | {"start": few_stay, "changes": (all_join,)},
        "from-half": every | {"start": half_stay, "changes": (all_join,)},
        "after-a-while": some | {"changes": (*[one_prefix] * 8, one_block_differs_in_one)},
        "groups": every
        | {"start": two_groups, "changes": (other_places, one_joins_the_first_group, *_FEW_CHANGES[:3])},
        "drafts": some | {"queries": "drafts", "pace": 3},
        "16-bit": some | _USUAL,
        "ragged": some | {"meta_form": "ragged", "pace": 0},
        "bounded": some | {"meta_form": "bounded"},
        "window": some | _on("window") | {"start": equal_lengths},
        "per_head": some | VARIANTS["per_head"],
        **{name: some | VARIANTS[name] | {"changes": _FEW_CHANGES[1:3]} for name in ("token-scales", "mla")},
    }
    for name, want in kinds.items():
        yield _case(f"update-{name}", Clause.PLAN_UPDATE, changes, **want)
    yield _case("new-plans", Clause.PLAN_REUSE, changes, **some | in_place | {"pace": 0})


def recipes() -> Iterator[Recipe]:
    return itertools.chain(_one_run(), _many_runs())
