"""Every size, offset, window and count, just past what 8 bits and 16 bits can hold.

A failure cites the clause about that number. Three counts pass 16 bits only with `--full`: KV heads, sequences that all
have a query, and runs of one plan.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import hal
from hal_conformance import _expect as expect
from hal_conformance._batch import META_FORMS
from hal_conformance._cases.attention import FEATURES
from hal_conformance._cases.inputs import META_CLAUSES
from hal_conformance._cases.large import VARIANTS, lean, needles
from hal_conformance._cases.rows import draw_slots, read, write
from hal_conformance._clauses import Clause, Declined
from hal_conformance._formats import FLOATS
from hal_conformance._memory import FAR_APART
from hal_conformance._own_cache import new_cache
from hal_conformance._rows import check_read, check_write
from hal_conformance._scene import PLAIN, Scene
from hal_conformance._trial import Recipe, Tier, Trial

BEYOND = {8: 2**8 + 48, 16: 2**16 + 48}
"""By bits. Each is a multiple of 16, as many kernels ask of a size."""

_LONG = 2**16 + 2000
_BY_HEAD = ("sinks", "alibi", "lse", "scores", "mask")


def _slim(check: Callable[[Trial], None]) -> Callable[[Trial], None]:
    """Wraps a check so that every size that its case does not name is the smallest that the backend serves."""

    def slimmed(trial: Trial) -> None:
        spec = trial.lean().spec
        trial.want = {
            "kv_heads": spec.num_kv_heads,
            "head_dim": spec.head_dim,
            "block_size": spec.block_size,
            **trial.want,
        }
        check(trial)

    return slimmed


def whole_blocks(trial: Trial) -> None:
    """Writes or reads more than one block's worth of slots, so that every offset is met."""
    setup = trial.lean()
    cache = new_cache(trial, setup.spec, 3 * setup.spec.num_kv_heads if setup.spec.per_head else 3)
    cache.scramble()
    tokens = setup.spec.block_size + 9
    slots = draw_slots(trial, cache, tokens)
    if trial.clause is Clause.WRITE:
        check_write(cache, slots, cache.draw_rows(tokens, setup.q_dtype))
    else:
        check_read(cache, slots)


def across_blocks(trial: Trial) -> None:
    """A decode that ends at a block's last offset, and a chunk that runs from one block into the next."""
    size = trial.want["block_size"]
    for lengths in ((size, 1), (size // 2 + 3, 1)), ((size + 2, 5),):
        trial.want = {**trial.want, "lengths": lengths}
        needles(trial)


def _declared_sizes(check: Callable[[Trial], None]) -> Callable[[Trial], None]:
    def each_size(trial: Trial) -> None:
        if trial.offer.block_sizes is None:
            raise Declined("It declares no list of block sizes.")
        served = 0
        for size in trial.offer.block_sizes:
            trial.want = {**trial.want, "block_size": size}
            try:
                check(trial)
                served += 1
            except Declined:
                if size == trial.offer.block_sizes[-1] and not served:
                    raise

    return each_size


def large_capacity(trial: Trial) -> None:
    scene = Scene(trial, trial.lean())
    scene.check(scene.plan(capacity=hal.Capacity(**dict(trial.want["capacity"]))))


def many_blocks(trial: Trial) -> None:
    spec = trial.lean().spec
    expect.equal(
        trial.clause, "layer.num_blocks", BEYOND[16], new_cache(trial, spec, BEYOND[16], "allocated").layer.num_blocks
    )


def _limit(name: str, clause: Clause, check: Callable[[Trial], None], tier: Tier = "default", **want: Any) -> Recipe:
    return Recipe(f"limit/{name}", "8 and 16 bits", clause, check, tier, {"slim": True, "heavy": True, **want})


def _rows(name: str, **want: Any) -> Iterator[Recipe]:
    yield _limit(f"write-{name}", Clause.WRITE, _slim(write), **want)
    yield _limit(f"read-{name}", Clause.READ, _slim(read), **want)


def _both_modes(
    name: str, clause: Clause, length: int, check: Callable[[Trial], None], **want: Any
) -> Iterator[Recipe]:
    for mode, queries in (("decode", 1), ("chunk", 3)):
        yield _limit(f"{name}-{mode}", clause, check, lengths=((length, queries),), **want)


def _block_sizes() -> Iterator[Recipe]:
    checks = {"write": (Clause.WRITE, whole_blocks), "read": (Clause.READ, whole_blocks)}
    checks["attend"] = Clause.ATTENTION, across_blocks
    # Engines use 512, 528 and 1,024, and a contiguous cache is one block as long as its context.
    sizes: dict[str, dict[str, Any]] = {f"528-{name}": {"block_size": 528, **want} for name, want in VARIANTS.items()}
    for size, layout in itertools.product((512, 1024), ("NHD", "HND")):
        sizes[f"{size}-{layout}"] = {"block_size": size, "layout": layout}
    sizes[str(BEYOND[16])] = {"block_size": BEYOND[16]}
    for call, (clause, check) in checks.items():
        for name, want in sizes.items():
            yield _limit(f"{call}-block_size-{name}", clause, check, **want)
        yield _limit(f"{call}-declared-block-sizes", clause, _declared_sizes(check))


def _heads() -> Iterator[Recipe]:
    few: dict[str, Any] = {"short_blocks": True}
    for bits, count in BEYOND.items():
        # So many KV heads take gigabytes where blocks are long, and a kernel may loop over them in Python.
        tier: Tier = "default" if bits == 8 else "full"
        yield from _rows(f"{count}-heads", tier=tier, kv_heads=count, tokens=2, storage="allocated", **few)
        for mode, queries in (("decode", 1), ("chunk", 2)):
            want = {"lengths": ((3, queries),), "kv_heads": count, **few}
            yield _limit(f"{count}-kv_heads-{mode}", Clause.GROUPS, lean, tier, **want)
        yield from _both_modes(f"group-{count}", Clause.GROUPS, 5, lean, group=count, **few)
        for feature in _BY_HEAD:
            want = {feature: True, "group": count // 2, "kv_heads": 2, "mask_by_head": True, "lengths": ((4, 1),)}
            yield _limit(f"{count}-heads-{feature}", FEATURES[feature], lean, **few, **want)
        widths = {"head_dim": count, "value_head_dim": (64, count), "mla": (count, 64)}
        for field, width in widths.items():
            clause = FEATURES.get(field, Clause.ATTENTION)
            yield from _rows(f"{field}-{count}", tokens=2, **few, **{field: width})
            yield from _both_modes(f"{field}-{count}", clause, 3, lean, **few, **{field: width})
    yield from _both_modes("rope-width", Clause.MLA, 20, lean, mla=(64, BEYOND[8]))
    for name in ("per_head", "token-scales"):
        want = VARIANTS[name] | {"kv_heads": BEYOND[8]} | few
        yield from _rows(f"{BEYOND[8]}-heads-{name}", tokens=3, **want)
        yield _limit(f"{BEYOND[8]}-kv_heads-{name}", Clause.GROUPS, lean, lengths=((9, 1),), **want)


def _positions() -> Iterator[Recipe]:
    want: dict[str, Any]
    calm: dict[str, Any] = {"spread": 0.5}
    for name, want in VARIANTS.items():
        clause = FEATURES.get(name, Clause.ATTENTION)
        if name in FLOATS:
            yield from _both_modes(f"length-{name}", clause, _LONG, needles, **calm, **want)
        else:
            yield _limit(f"length-{name}", clause, needles, lengths=((_LONG, 1),), **calm, **want)
    for feature in ("non_causal", "softcap", "alibi", "sinks", "lse", "scores"):
        want = {feature: True, "lengths": ((_LONG, 2), (300, 1))}
        yield _limit(f"length-{feature}", FEATURES[feature], needles, **calm, **want)
    yield from _both_modes("table-width", Clause.ATTENTION, _LONG, needles, block_size=1, **calm)
    for form in META_FORMS[1:]:
        want = {"lengths": ((_LONG, 1), (9, 2)), "meta_form": form, "block_size": 1 if form == "ragged" else 16}
        yield _limit(f"length-{form}", META_CLAUSES[form], needles, **calm, **want)
    for field, count in itertools.product(("window", "chunk", "top_k"), BEYOND.values()):
        want = calm | {field: count}
        yield from _both_modes(f"{field}-{count}", FEATURES[field], count + 900, needles, **want)
    yield _limit("top_k-positions", Clause.TOP_K, lean, lengths=((_LONG, 2),), top_k=40)
    for field in ("window", "chunk"):  # its start, and not its size, is what passes 16 bits
        want = {field: 40, "lengths": ((_LONG, 2),), "block_size": 1}
        yield _limit(f"{field}-start", FEATURES[field], needles, **want)
    for kind in ("around", "most"):
        want = {"key_ranges": True, "range_kind": kind}
        yield from _both_modes(f"key_ranges-{kind}", Clause.KEY_RANGES, _LONG, needles, **calm, **want)
    for width, kind in ((BEYOND[8], "float"), (BEYOND[16], "bool"), ("whole", "float")):
        want = {"mask": True, "mask_width": width, "mask_kind": kind}
        yield from _both_modes(
            f"mask-{width}", Clause.MASK, 900 if width == BEYOND[8] else _LONG, needles, **calm, **want
        )


def _counts() -> Iterator[Recipe]:
    want: dict[str, Any]
    most = BEYOND[16]
    # A query that comes before the first key sees nothing, so most of these cost little.
    long_prompt = (24, most), (9, 1), (30, 4)
    # Most of these sequences have no key and no query, so they take no blocks. They still have their places.
    crowd = tuple((2 + seq % 3, 1) if seq % 997 == 0 or abs(seq - 2**16) < 48 else (0, 0) for seq in range(most))
    tiny: dict[str, Any] = {"short_blocks": True}
    yield _limit("queries", Clause.ATTENTION, lean, lengths=long_prompt)
    yield _limit("tokens", Clause.ATTENTION, lean, lengths=((64, 64),) * (most // 64 + 2))
    for feature in ("non_causal", "lse", "scores", "key_ranges", "mask", "top_k"):
        want = {feature: 3 if feature == "top_k" else True, "mask_width": 4, "chosen_queries": True}
        yield _limit(f"queries-{feature}", FEATURES[feature], lean, lengths=long_prompt, **want)
    yield _limit("sequences-decode", Clause.ATTENTION, lean, lengths=crowd, **tiny)
    yield _limit("sequences-mixed", Clause.ATTENTION, lean, lengths=(*crowd, (4, 3)), **tiny)
    yield _limit("sequences-scores", Clause.SCORES, lean, lengths=crowd, scores=True, **tiny)
    yield _limit("sequences-ragged", Clause.RAGGED, lean, "full", lengths=crowd, meta_form="ragged", **tiny)
    want = {"per_head": True, "kv_heads": 2, "lengths_form": "cumulative"}
    yield _limit("lists", Clause.PER_HEAD, lean, lengths=crowd[most // 2 - 99 :], **tiny, **want)
    yield _limit("sequences-all-asking", Clause.ATTENTION, lean, "full", lengths=((2, 1),) * most, **tiny)
    for name in ("per_head", "token-scales"):
        tokens = most // VARIANTS[name].get("kv_heads", 1)
        yield from _rows(f"tokens-{name}", tokens=tokens, padding=0.001, **VARIANTS[name])
    yield _limit("blocks", Clause.ALLOCATE, many_blocks, **tiny)
    for name, (seqs, kv_len) in {"seqs": (2**16, 64), "kv_len": (2**8, 2**8), "long": (4, 2**16)}.items():
        want = {"capacity": (("seqs", seqs), ("tokens", max(seqs, 2**8)), ("kv_len", kv_len))}
        yield _limit(f"capacity-{name}", Clause.PLAN_UPDATE, large_capacity, lengths=((40, 1), (30, 5)), **want)


def _strides() -> Iterator[Recipe]:
    want: dict[str, Any]
    few: dict[str, Any] = PLAIN | {"kv_heads": 2, "short_blocks": True}
    for form in ("key_form", "value_form"):
        want = few | {form: FAR_APART}
        yield _limit(f"write-{form}-strides", Clause.FORMS, _slim(write), tokens=3, **want)
    for name, want in {"plain": {}, "token-scales": VARIANTS["token-scales"]}.items():
        far: dict[str, Any] = few | want | {"storage": FAR_APART}
        for call, check in (("write", write), ("read", read)):
            yield _limit(f"{call}-cache-strides-{name}", Clause.WRAP, _slim(check), tokens=3, **far)
        yield from _both_modes(f"cache-strides-{name}", Clause.WRAP, 5, lean, **far)
    for name, clause in (("q", Clause.FORMS), ("out", Clause.OUTPUT)):
        want = few | {f"{name}_form": FAR_APART}
        yield from _both_modes(f"{name}-strides", clause, 5, lean, **want)
    want = few | {"q_form": FAR_APART, "mask": True, "mask_by_head": True}
    yield from _both_modes("mask-strides", Clause.MASK, 5, lean, **want)
    want = few | {"scores": True, "scores_form": FAR_APART, "lengths": ((5, 1), (4, 2))}
    yield _limit("scores-strides", Clause.SCORES, lean, **want)


def recipes() -> Iterator[Recipe]:
    return itertools.chain(_block_sizes(), _strides(), _heads(), _positions(), _counts())
