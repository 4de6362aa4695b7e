"""Inputs as engines hold them: ragged tables, offsets and bounds, padded rows, packed buffers, and no cache at all."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

import hal
from hal_conformance import _expect as expect
from hal_conformance._arithmetic import offsets
from hal_conformance._batch import META_FORMS, Batch, meta_of
from hal_conformance._cases.attention import FEATURES, case
from hal_conformance._cases.bad_input import refused_index
from hal_conformance._cases.rows import draw_slots, start
from hal_conformance._clauses import Clause
from hal_conformance._formats import FLOATS, QUANTISED, bits
from hal_conformance._memory import ROW_FORMS, blank, rows_on
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_stored, check_write, slot_mapping
from hal_conformance._scene import PLAIN, Scene
from hal_conformance._trial import Recipe, Tier, Trial

META_CLAUSES = {"ragged": Clause.RAGGED, "offsets": Clause.LENGTHS, "bounded": Clause.LENGTHS}
_MODES = ("decode", "mixed")
_BY_POSITION = ("non_causal", "window", "alibi", "per_head", "scores", "chunk", "key_ranges", "mask", "top_k")
_BY_TOKEN = ("mask", "indices", "score_queries")


def _padded(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Appends `count` rows that would spoil the result if a backend used them."""
    filler = math.nan if tensor.is_floating_point() else True if tensor.dtype is torch.bool else 2**31 - 1
    return torch.cat([tensor, tensor.new_full((count, *tensor.shape[1:]), filler)])


def padded_write(trial: Trial) -> None:
    """Rows and slots both go on past the real tokens, by different amounts. The spare slots are valid ones."""
    trial.require_keyword(trial.backend.write, "tokens")
    setup = trial.pick()
    cache, total = start(trial, setup)
    for tokens, spare_rows in ((total - 2, 0), (total - 1, 4), (0, 2)):
        slots, rows = draw_slots(trial, cache, total), cache.draw_rows(tokens, setup.q_dtype)
        key, *value = (_padded(x, spare_rows).to(trial.device) for x in rows.values())
        check_rest = cache.watch()
        trial.backend.write(cache.layer, key, value[0] if value else None, slot_mapping(cache, slots), tokens=tokens)
        for name, x in rows.items():
            check_stored(cache, name, slots[:tokens], x, trial.clause)
        check_rest(slots[:tokens], trial.clause)


def padded_run(trial: Trial) -> None:
    scene = Scene(trial, trial.pick())
    check_padded(scene, scene.plan())


def check_padded(scene: Scene, plan: hal.Plan) -> None:
    trial = scene.trial
    trial.require_keyword(plan.run, "padded")

    def run(q: torch.Tensor, **options: Any) -> Any:
        tokens, shape = len(q), (len(q) + 3, q.shape[1], scene.setup.spec.value_dim)
        options |= {name: _padded(options[name], 2) for name in _BY_TOKEN if name in options}
        if trial.rng.random() < 0.5:
            options["out"] = blank(shape, q.dtype, q.device, "contiguous")[0]
        result = plan.run(_padded(q, 3), scene.cache.layer, padded=True, **options)
        parts = result if options.get("return_lse") else (result,)
        expect.tensor(trial.clause, "the padded output", parts[0], shape, q.dtype, q.device)
        for name, part, filler in zip(("output", "LSE"), parts, (0, -math.inf), strict=False):
            expect.close(trial.clause, f"the {name}'s rows past the step's", filler, part[tokens:])
        return tuple(part[:tokens] for part in parts) if len(parts) == 2 else result[:tokens]

    scene.check_call(run)


def latent_in_parts(trial: Trial) -> None:
    """MLA's latent and rotary parts come from two tensors, with a head axis or without."""
    setup = trial.pick()
    cache, tokens = start(trial, setup)
    trial.require_keyword(trial.backend.write, "tokens")  # the same release added both
    slots, key = draw_slots(trial, cache, tokens), cache.random_rows("key", tokens).to(setup.q_dtype)
    split = setup.spec.value_dim
    latent, rope = (rows_on(trial.device, x, trial.rng.choice(ROW_FORMS)) for x in (key[..., :split], key[..., split:]))
    check_rest = cache.watch()
    trial.backend.write(cache.layer, (latent[:, 0], rope), None, slot_mapping(cache, slots))
    check_stored(cache, "key", slots, key, trial.clause)
    check_rest(slots, Clause.WRITE_ONLY)


def queries_as_held(trial: Trial) -> None:
    """The queries come in fp8 with a scale, and MLA's in two parts."""
    scene = Scene(trial, trial.pick())
    plan, spec, narrow = scene.plan(), scene.setup.spec, scene.given.q.to(torch.float8_e4m3fn)
    trial.require_keyword(plan.run, "q_scale")
    scene.given.q = narrow.to(scene.given.q.dtype) / 2
    held = narrow.to(trial.device)
    q = held.split([spec.value_dim, spec.head_dim - spec.value_dim], 2) if spec.latent_dim else held
    scene.check_call(lambda _, **options: plan.run(q, scene.cache.layer, q_scale=0.5, **options))


def flat_pool(trial: Trial) -> None:
    trial.require_documented_layout()
    setup = trial.pick()
    scene = Scene(trial, setup)
    tensors = {name: getattr(scene.cache.layer, name) for name in ("k_scale", "v_scale")}
    tensors |= {name: x.flatten(0, 1) for name, x in scene.cache.layer.block_tensors().items()}
    scene.cache.layer = trial.backend.wrap(setup.spec, **tensors)
    scene.check()


def band_and_first_keys(trial: Trial) -> None:
    scene = Scene(trial, trial.pick())
    batch, (before, after) = scene.batch, (trial.rng.randrange(20) for _ in range(2))
    first = (trial.rand(len(batch.q_lens)) * batch.kv_lens[:, 0]).long()
    meta = meta_of(batch.arguments() | {"key_ranges": None, "first_keys": first.to(trial.device)})
    plan = trial.backend.plan(scene.setup.spec, dataclasses.replace(scene.setup.attention, band=(before, after)), meta)
    at = batch.queries.positions
    batch.ranges = torch.stack([(at - before).maximum(first[batch.owners]), at + after + 1], 1)
    scene.check(plan)


def one_buffer(trial: Trial) -> None:
    """Each row holds a key and then a value, and an fp8 cache is held as bytes."""
    trial.require_documented_layout()
    setup = trial.pick()
    batch = Batch(trial, setup, [(21, 1), (9, 3)])
    cache = new_cache(trial, setup.spec, batch.blocks, "interleaved")
    key, value = cache.tensors["key"], cache.tensors["value"]
    buffer = key.as_strided((*key.shape[:-1], key.shape[-1] + value.shape[-1]), key.stride())
    scales = {name: getattr(cache.layer, name) for name in ("k_scale", "v_scale")}
    cache.layer = trial.backend.wrap(setup.spec, bits(buffer) if "float8" in cache.formats["key"] else buffer, **scales)
    cache.scramble()
    slots = batch.slots()[:7]
    check_write(cache, slots, cache.draw_rows(len(slots), setup.q_dtype))
    check_read(cache, slots)
    Scene(trial, setup, batch, cache).check()


def uncached(trial: Trial) -> None:
    """Two layers' keys and values, back to back or in a contiguous cache that has NaN past each length."""
    setup = trial.lean()
    first = Scene(trial, setup)
    batch, kv_lens = first.batch, first.batch.kv_lens[:, 0]
    length = batch.longest + trial.rng.choice([0, 3]) if trial.want["contiguous"] else None
    lengths: dict[str, Any] = {"kv_lens": kv_lens, "q_lens": batch.q_lens}
    if trial.option("as_offsets", False, True):
        lengths = {"cu_seqlens_k": offsets(kv_lens), "cu_seqlens_q": offsets(batch.q_lens)}
    meta = hal.ForwardMeta.contiguous(**lengths, key_ranges=batch.ranges)
    plan = trial.backend.plan_uncached(setup.spec, setup.attention, meta, length=length)
    for scene, clause in ((first, Clause.UNCACHED), (Scene(trial, setup, batch), Clause.PLAN_REUSE)):
        key, *value = (_uncached_rows(scene, name, length) for name in scene.cache.widths)
        with expect.unchanged(Clause.INPUTS, key=key, value=value[0] if value else None):
            scene.check_call(functools.partial(plan.run, key=key, value=value[0] if value else None), clause)


def _uncached_rows(scene: Scene, name: str, length: int | None) -> torch.Tensor:
    """[keys, kv_heads, dim], or with a `length` [seqs, kv_heads, length, dim]."""
    trial, batch = scene.trial, scene.batch
    positions = torch.arange(length or batch.longest)
    live, spec = (positions >= batch.first) & (positions < batch.kv_lens), scene.setup.spec
    rows = torch.full((*live.shape, spec.num_kv_heads, scene.cache.widths[name]), math.nan, dtype=scene.setup.q_dtype)
    rows[positions < batch.first] = 1  # an engine holds numbers there, whatever window it has
    rows[live] = scene.cache.get(name, batch.slots()).to(rows.dtype)
    if length is None:
        return rows_on(trial.device, rows[positions < batch.kv_lens], trial.option("key_form", *ROW_FORMS))
    by_head = rows.to(trial.device).transpose(1, 2)
    return by_head.contiguous() if trial.option("heads_first", False, True) else by_head


def bad_batches(trial: Trial) -> None:
    setup = trial.pick()
    size = setup.spec.block_size
    scene = Scene(trial, setup, Batch(trial, setup, [(3, 1), (2 * size + 1, 2)], tidy=True))
    plan, good = scene.plan(), scene.batch.arguments("int64 on device")
    wrong: dict[str, dict[str, Any]]
    if "block_ids" in good:
        ids, starts = good["block_ids"], good["table_offsets"]
        wrong = {
            "an id past the cache": {"block_ids": ids.where(ids != ids[-1], scene.batch.blocks)},
            "a negative id": {"block_ids": ids.where(ids != ids[1], -1)},
            "a list that is too short": {"block_ids": ids[:-1], "table_offsets": starts.clamp(max=len(ids) - 1)},
            "offsets past the ids": {"block_ids": ids[:-1]},
            "offsets that fall": {"table_offsets": starts[[0, 2, 1]]},
        }
    elif "cu_seqlens_q" in good:
        wrong = {f"{name} that fall": {name: good[name][[0, 2, 1]]} for name in ("cu_seqlens_q", "cu_seqlens_k")}
        wrong["offsets that do not start at 0"] = {"cu_seqlens_q": good["cu_seqlens_q"] + 1}
    else:
        wrong = {
            "a length past its bound": {"max_kv_len": 2 * size},
            "a length past its table": {"kv_lens": good["kv_lens"] + 2**16},
            "a negative length": {"kv_lens": good["kv_lens"] - 4},
        }

    def run(change: dict[str, Any]) -> None:
        scene.run(trial.backend.plan(setup.spec, setup.attention, meta_of(good | change)))

    for what, change in wrong.items():
        with expect.unchanged(Clause.NO_HARM, **scene.cache.contents()):
            refused_index(trial, f"attention with {what}", functools.partial(run, change))
    scene.check(plan, Clause.NO_HARM)


def longest_query(trial: Trial) -> None:
    """A capacity may bound each sequence's queries."""
    setup = trial.pick()
    capacity = hal.Capacity(seqs=3, tokens=12, kv_len=40, q_len=trial.want["q_len"])
    scene = Scene(trial, setup, Batch(trial, setup, [(33, capacity.q_len or 1), (9, 1)]))
    plan = scene.plan(capacity=capacity)
    meta = Batch(trial, setup, [(20, trial.want["q_len"] + 1)]).meta()
    expect.refused(trial.clause, "update beyond the capacity's q_len", lambda: plan.update(meta))
    scene.check(plan)


def _batches() -> Iterator[Recipe]:
    empty = (0, 0), (0, 3), (9, 0), (21, 4), (2, 5), (40, 1), (7, 0)
    for form in META_FORMS[1:]:
        wants: dict[str, dict[str, Any]] = {
            mode: PLAIN | {"mode": mode, "index_form": "int32 on device"} for mode in _MODES
        }
        wants |= {x: {"index_form": x} for x in ("list", "int64", "strided")} | {"empty": {"lengths": empty}}
        wants |= {name: {name: True} for name in _BY_POSITION}
        wants |= {"window-per_head": {"window": True, "per_head": True}, "split": {"lengths": ((2100, 1), (70, 1))}}
        for name, want in wants.items():
            tier: Tier = "small" if name in (*_MODES, "window") else "default"
            yield case(
                f"{form}-{name}", "batch forms", META_CLAUSES[form], tier, **want | {"meta_form": form, "lean": True}
            )
        yield Recipe(f"bad/{form}", "bad input", Clause.BAD_INDEX, bad_batches, "small", {"meta_form": form})
    for q_len in (1, 4):
        yield Recipe(f"plan/q_len-{q_len}", "plans", Clause.PLAN_UPDATE, longest_query, "default", {"q_len": q_len})


def _uncached() -> Iterator[Recipe]:
    encoder = {"non_causal": True, "lengths": ((33, 33), (5, 5), (18, 18))}
    cross = {"non_causal": True, "lengths": ((33, 2), (0, 3), (5, 21))}
    wants: dict[str, dict[str, Any]] = {"encoder": encoder, "cross": cross, "spans": encoder | {"key_ranges": True}}
    wants |= {dtype: {"dtype": dtype} for dtype in FLOATS}
    wants |= {name: {name: True} for name in FEATURES if name != "per_head"}
    for (name, want), contiguous in itertools.product(wants.items(), (False, True)):
        tier: Tier = "small" if name == "cross" else "default"
        label, want = "contiguous" if contiguous else "ragged", want | {"contiguous": contiguous, "lean": True}
        yield Recipe(f"uncached/{label}-{name}", "no cache", Clause.UNCACHED, uncached, tier, want)


def recipes() -> Iterator[Recipe]:
    want: dict[str, Any]
    yield from _batches()
    kinds: dict[str, dict[str, Any]] = {"float": {}, "quantised": {"dtype": [*QUANTISED]}}
    for name, want in (kinds | {"per_head": {"per_head": True}}).items():
        yield Recipe(f"write/padded-rows-{name}", "input forms", Clause.PADDED, padded_write, "default", want)
    for name in ("plain", "lse", "scores", "key_ranges", "mask", "top_k"):
        want = {name: True, "out_form": None, "chosen_queries": True}
        yield Recipe(f"attend/padded-rows-{name}", "input forms", Clause.PADDED, padded_run, "default", want)
    for name, want in kinds.items():
        yield Recipe(
            f"write/latent-in-parts-{name}", "mla", Clause.MLA, latent_in_parts, "default", want | {"mla": True}
        )
    kinds = {"float": {}, "fp8": {"dtype": [*QUANTISED[:3]]}, "narrow-value": {"value_head_dim": True}}
    for name, want in kinds.items():
        yield Recipe(f"wrap/one-buffer-{name}", "strided caches", Clause.WRAP, one_buffer, "default", want)
    for name, want in {"plain": {}, "mla": {"mla": True, "dtype": [*QUANTISED[:3]]}}.items():
        want = want | {"lean": True, "storage": "allocated"}
        yield Recipe(f"attend/fp8-queries-{name}", "input forms", Clause.FORMS, queries_as_held, "default", want)
        yield Recipe(
            f"wrap/flat-pool-{name}", "input forms", Clause.WRAP, flat_pool, "default", want | {"layout": "NHD"}
        )
    for form in ("dense", "bounded"):
        want = {"key_ranges": True, "non_causal": True, "meta_form": form, "lean": True}
        yield Recipe(f"attend/band-{form}", "key_ranges", Clause.KEY_RANGES, band_and_first_keys, "default", want)
    yield from _uncached()
