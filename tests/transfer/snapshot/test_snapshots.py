import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal.transfer import HeadShard, attach, export_kv, import_kv, share
from hal.transfer._rows.packed import allocate
from tests.transfer.support import DIM, Rank, channels, group, together

FORMATS = [(dtype, None) for dtype in ("float32", "float16", "bfloat16", "int4")] + [
    (dtype, scales) for dtype in ("float8_e4m3fn", "float8_e4m3fnuz", "int8") for scales in ("layer", "head", "token")
]
REFERENCE = hal.get_backend("reference")


@st.composite
def deployments(draw, total, **common):
    dtype, scales = draw(st.sampled_from(FORMATS))
    options = {
        "layout": draw(st.sampled_from(["NHD", "HND"])),
        "block_size": draw(st.sampled_from([1, 2, 3, 4, 16])),
        "per_head": draw(st.booleans()),
        "backend_name": draw(st.sampled_from(["reference", "cpu", "scrambled"])),
    }
    tp_size = draw(st.sampled_from([n for n in (1, 2, 3, 4, 6) if total % n == 0 or n % total == 0]))
    return group(total, tp_size, dtype=dtype, scales=scales, **options, **common)


@st.composite
def pairs(draw):
    total = draw(st.sampled_from([1, 2, 4, 6]))
    common = {"tokens": draw(st.integers(0, 40)), "mla": total == 1 and draw(st.booleans())}
    return [rank.filled() for rank in draw(deployments(total, **common))], draw(deployments(total, **common))


def check_arrival(source, targets):
    """A move is exact within a dtype, and else gives what reading the source and writing the target would."""
    whole = dataclasses.replace(source, shard=HeadShard(source.shard.total_kv_heads)).filled()
    for rank, index in itertools.product(targets, range(source.depth)):
        expected = whole.read(index)[:, :, list(rank.shard.heads)]
        # Token scales can take a fixed scale as it is, unless the backend's own store has to compute them.
        exact = (source.scales,) if rank.backend.capabilities.own_layout else (source.scales, "token")
        if source.dtype != rank.dtype or rank.scales not in exact:
            twin = dataclasses.replace(rank)
            twin.write(index, expected)
            expected = twin.read(index)
        assert torch.equal(rank.read(index), expected)


@settings(max_examples=120)
@given(pairs(), st.randoms())
def test_any_pair_by_snapshots(pair, rng):
    sources, targets = pair
    snapshots = [export_kv(*rank.cache, rank.shard) for rank in sources]
    rng.shuffle(snapshots)
    for rank in targets:
        import_kv(*rank.cache, snapshots, rank.shard)
    check_arrival(sources[0], targets)


@settings(max_examples=15)
@given(pairs(), st.sampled_from([1024, 9000, 1 << 20]))
def test_any_pair_by_channel(pair, staging_bytes):
    sources, targets = pair
    ends = channels(len(sources), len(targets), staging_bytes=staging_bytes)
    calls = [end.send for end in ends[: len(sources)]] + [end.receive for end in ends[len(sources) :]]
    jobs = (lambda c=call, r=rank: c(*r.cache, r.shard) for call, rank in zip(calls, sources + targets, strict=True))
    assert together(*jobs) == [None] * len(ends)
    check_arrival(sources[0], targets)


def moved(numbers, old, new, old_scale=None, new_scale=None):
    """`numbers` as one token's key, after a move from one dtype to another."""
    row = torch.tensor(numbers + [0.0] * (DIM - len(numbers))).view(1, 1, DIM)
    source, target = (
        REFERENCE.allocate(hal.CacheSpec(num_kv_heads=1, head_dim=DIM, dtype=dtype), 1, k_scale=scale)
        for dtype, scale in ((old, old_scale), (new, new_scale))
    )
    row = row if source.spec.scale_kind else row.to(source.key.dtype)
    REFERENCE.write(source, row, row, [3])
    import_kv(REFERENCE, [target], [5], export_kv(REFERENCE, [source], [3]))
    return REFERENCE.read(target, [5])[0].flatten()[: len(numbers)].tolist()


def test_other_dtypes_convert_by_value_and_saturate():
    assert moved([1.0, -0.0, 448.0, -448.0], "float8_e4m3fn", "float8_e4m3fnuz") == [1, 0, 240, -240]
    assert moved([0.5, 240.0], "float8_e4m3fnuz", "float8_e4m3fn") == [0.5, 240]
    assert moved([1e6, -1e6, math.inf], "bfloat16", "float16") == [65504, -65504, math.inf]
    assert moved([1e6, -math.inf], "float32", "float8_e5m2") == [57344, -57344]
    assert moved([1.0, 96.0], "float8_e4m3fn", "float8_e4m3fn", 0.25, 2.0) == [1, 96]


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_equal_dtypes_keep_every_bit_in_strided_caches(name, dtype):
    backend, slots = hal.get_backend(name), list(range(600))
    spec = hal.CacheSpec(num_kv_heads=2, head_dim=8, block_size=2, dtype=dtype, layout="HND")
    first = torch.randint(-(2**15), 2**15, (300, 2, 2, 2, 9), dtype=torch.int16)
    second = torch.zeros_like(first)
    source, target = (backend.wrap(spec, *x.view(dtype)[..., 1:].unbind(1)) for x in (first, second))
    import_kv(backend, target, slots, export_kv(backend, source, slots))
    assert torch.equal(second[..., 1:], first[..., 1:]) and not second[..., 0].any()


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "int8", "int4"])
def test_any_numbers_pass_through_a_backends_own_layout_bit_for_bit(dtype):
    scales = None if dtype == "float16" else "token"
    first, last = (Rank(HeadShard(4), dtype=dtype, scales=scales, depth=1) for _ in range(2))
    first.write(0, torch.randn(2, 21, 4, DIM, generator=torch.Generator().manual_seed(0)) * 30)
    halves = group(4, 2, dtype=dtype, scales=scales, depth=1, backend_name="scrambled", block_size=3)
    for half in halves:
        import_kv(*half.cache, export_kv(*first.cache), half.shard)
    import_kv(*last.cache, [export_kv(*half.cache, half.shard) for half in halves])
    sent, arrived = (export_kv(*rank.cache).rows[0] for rank in (first, last))
    assert all(torch.equal(sent[name], arrived[name]) for name in sent)


def test_shared_memory_is_not_read_in_another_byte_order():
    owner = Rank(HeadShard(2), backend_name="scrambled")
    with pytest.raises(hal.UnsupportedError, match="own layout of 'scrambled'"):
        attach(REFERENCE, share(owner.layers))


@pytest.mark.parametrize("failing", [1, 4])
def test_running_out_of_memory_in_an_import_writes_nothing(monkeypatch, failing):
    snapshot, target = export_kv(*Rank(HeadShard(2)).filled().cache), Rank(HeadShard(2), dtype="int8")
    calls, decode = itertools.count(1), hal.Format.decode
    monkeypatch.setattr(hal.Format, "decode", lambda *a: torch.empty(2**60) if next(calls) == failing else decode(*a))
    with pytest.raises(hal.HalError, match="Cannot allocate memory for an import"):
        import_kv(*target.cache, snapshot)
    assert target.untouched()


def test_running_out_of_memory_in_an_export_is_an_error_of_ours(monkeypatch):
    source = Rank(HeadShard(2))
    monkeypatch.setattr(torch, "index_select", lambda *_, **__: torch.empty(2**60))
    with pytest.raises(hal.HalError, match="Cannot allocate memory for an export"):
        export_kv(*source.cache)


def test_tensors_without_their_numbers_are_refused():
    source = Rank(HeadShard(2)).filled()
    snapshot, slots = export_kv(*source.cache), source.slots.clone()
    slots.untyped_storage().resize_(0)
    with pytest.raises(hal.HalError, match="freed"):
        export_kv(source.backend, source.layers, slots)
    source.layers[1].value.untyped_storage().resize_(0)
    for call in (
        lambda: export_kv(*source.cache),
        lambda: import_kv(*source.cache, snapshot),
        lambda: share(source.layers),
    ):
        with pytest.raises(hal.HalError, match="resized"):
            call()


def test_host_copies_for_a_device_are_pinned(monkeypatch):
    """No device is needed to see what torch is asked for."""
    asked, device, snapshot = [], torch.device("cuda", 0), export_kv(*Rank(HeadShard(2)).cache)
    transport = channels()[0].endpoint.transport
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "empty", lambda size, dtype, **at: asked.append(at) or torch.zeros(size, dtype=dtype))
    allocate(snapshot.manifest.tensor_counts(), device)
    for direct in (False, True):
        transport.buffer(0, 64, device, direct)
    assert [(at["device"].type, at["pin_memory"]) for at in asked] == [
        ("cpu", True),
        ("cpu", True),
        ("cuda", False),
    ]


def test_ranks_own_neighbouring_heads():
    assert [list(HeadShard(2, 4, rank).heads) for rank in range(4)] == [[0], [0], [1], [1]]
    assert [list(HeadShard(6, 3, rank).heads) for rank in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(hal.HalError, match="divide"):
        HeadShard(6, 4, 0)


def test_a_snapshot_is_a_copy_and_mla_has_no_value():
    source, target = Rank(HeadShard(1), mla=True).filled(), Rank(HeadShard(1, 2, 1), mla=True)
    snapshot = export_kv(*source.cache)
    source.layers[0].key.zero_()
    assert snapshot.nbytes == 2 * 21 * DIM * 4
    import_kv(*target.cache, snapshot, target.shard)
    target.check()


def test_layers_may_differ_in_heads_dtype_and_window():
    def model(tp_size, rank, layout):
        return [
            Rank(HeadShard(4, tp_size, rank), depth=1, layout=layout),
            Rank(HeadShard(1, tp_size, rank), depth=1, layout=layout, mla=True, dtype="int4"),
        ]

    def arguments(parts):
        return REFERENCE, [part.layers[0] for part in parts], [parts[0].slots, parts[1].slots[13:]]

    sources = [[part.filled() for part in model(2, rank, "HND")] for rank in range(2)]
    snapshots = [export_kv(*arguments(parts), [part.shard for part in parts]) for parts in sources]
    assert [(x.heads, x.lengths, x.first_position) for x in snapshots[1].layers] == [
        ((2, 3), (21, 21), 0),
        ((0,), (8,), 13),
    ]
    full, window = model(1, 0, "NHD")
    import_kv(*arguments([full, window]), snapshots, [full.shard, window.shard])
    full.check()
    assert torch.equal(window.read(0)[:, 13:], window.expected(0)[:, 13:]) and not window.read(0)[:, :13].any()


def test_heads_may_be_ragged():
    source, target = (Rank(HeadShard(2), per_head=True, block_size=size) for size in (4, 3))
    source.filled().slots[9:, 0] = target.slots[9:, 0] = -1
    snapshot = export_kv(*source.cache)
    assert snapshot.layers[0].lengths == (9, 21)
    import_kv(*target.cache, snapshot)
    assert torch.equal(target.read(1), source.read(1))
    with pytest.raises(hal.HalError, match="per_head=True"):
        import_kv(*Rank(HeadShard(2)).cache, snapshot)


def _last_layer_wider(target):
    target.layers[1] = REFERENCE.allocate(dataclasses.replace(target.layers[1].spec, head_dim=32), 8)


@pytest.mark.parametrize(
    ("field", "spoil", "options"),
    [
        ("head_dim", _last_layer_wider, {}),
        ("number of layers", lambda target: target.layers.pop(), {}),
        ("token count", lambda target: setattr(target, "slots", [target.slots, target.slots[1:]]), {}),
        ("twice", lambda target: target.slots[:2].fill_(0), {}),
        ("slot 999", lambda target: target.slots[-1:].fill_(999), {}),
        ("model", None, {"model": "other"}),
        ("total_kv_heads", None, {"shard": HeadShard(8, 2, 0)}),
        ("missing head 2, 3", None, {"ranks": 1}),
    ],
)
def test_a_mismatch_names_its_field_and_writes_nothing(field, spoil, options):
    snapshots = [export_kv(*rank.filled().cache, rank.shard, model="m") for rank in group(4, 2)]
    target, options = Rank(HeadShard(4)), dict(options)
    if spoil:
        spoil(target)
    with pytest.raises(hal.HalError, match=field):
        import_kv(*target.cache, snapshots[: options.pop("ranks", 2)], **options)
    assert target.untouched()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("old", "new"), [("bfloat16", "bfloat16"), ("float8_e4m3fn", "int4"), ("int4", "float16")])
def test_to_and_from_a_gpu(old, new):
    first = Rank(HeadShard(2), dtype=old, device="cuda", layout="HND").filled()
    second, third, fourth = (Rank(HeadShard(2), dtype=new, device=device) for device in ("cpu", "cuda", "cuda"))
    import_kv(*second.cache, export_kv(*first.cache))
    import_kv(*third.cache, export_kv(*second.cache))
    sender, receiver = channels()
    assert together(lambda: sender.send(*third.cache), lambda: receiver.receive(*fourth.cache)) == [None, None]
    fourth.check()


def test_a_freed_snapshots_memory_is_reused_and_a_live_ones_never():
    cpu = hal.get_backend("cpu")
    layer, slots = cpu.allocate(hal.CacheSpec(num_kv_heads=4, head_dim=128, dtype="float32"), 64), range(1024)

    def exported_keys(number):
        layer.key.fill_(number)
        return export_kv(cpu, [layer], slots).rows[0]["key"][3:]

    first, second = exported_keys(1), exported_keys(2)
    freed = second.data_ptr()
    del second
    third, fourth = exported_keys(3), exported_keys(4)
    assert third.data_ptr() == freed
    assert [keys.unique().tolist() for keys in (first, third, fourth)] == [[1], [3], [4]]
