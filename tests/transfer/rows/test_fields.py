"""Recurrent state and fields for each token, through snapshots, files and channels."""

import contextlib
import dataclasses
from pathlib import Path

import pytest
import torch

import hal
from hal._core.fields import Field
from hal.transfer import HeadShard, Snapshot, import_kv
from hal.transfer._channel.channel import endpoint_of
from hal.transfer._rows.match import match
from hal.transfer._rows.side import Side
from hal.transfer._rows.source import Source
from hal.transfer._rows.target import Target
from hal.transfer._snapshot.snapshot import fill, take
from tests.transfer.support import DIM, Rank, channels, together

VERSION_2 = Path(__file__).parents[1] / "version-2.safetensors"
INDEXER = Field("indexer_key", torch.bfloat16, (5,), per="token")
RUNS = 12, 6, 6
CONV = torch.arange(2 * 24 * 4, dtype=torch.float16).view(2, 24, 4)
RECURRENT = -torch.arange(2 * 6 * 100, dtype=torch.float32).view(2, 6, 100)
INDEXER_KEYS = torch.arange(21 * 5, dtype=torch.bfloat16).view(21, 5)


class Hybrid:
    """A rank with two attention layers, of which the second has an indexer, and two recurrent layers."""

    def __init__(self, tp_size, tp_rank, known_layout=True, indexer=INDEXER, **options):
        self.rank = Rank(HeadShard(6, tp_size, tp_rank), **options)
        conv = torch.cat([run.chunk(tp_size, 1)[tp_rank] for run in CONV.split(RUNS, 1)], 1)
        recurrent = RECURRENT.chunk(tp_size, 1)[tp_rank]
        self.states = [{"conv": conv[layer], "recurrent": recurrent[layer]} for layer in range(2)]
        shards = {"conv": tuple(run // tp_size for run in RUNS), "recurrent": (6 // tp_size,)}
        self.fields = [
            Field(name, x.dtype, tuple(x.shape), per="sequence", shards=shards[name] if known_layout else None)
            for name, x in self.states[0].items()
        ]
        self.indexer, layer = indexer, self.rank.layers[1]
        self.keys = torch.zeros(layer.num_blocks, layer.spec.block_size, *indexer.shape, dtype=indexer.dtype)

    def side(self):
        extras = [{}, {self.indexer: self.keys}]
        return Side(self.rank.backend, self.rank.layers, self.rank.shard, extras, [self.fields] * 2)

    def source(self):
        self.keys.flatten(0, 1)[self.rank.filled().slots] = INDEXER_KEYS
        return Source(self.side(), self.rank.slots, None, None, read_states=lambda: self.states)

    def open_target(self, manifests):
        side = self.side()
        self.target = Target(side, manifests, match(side, manifests, None), self.rank.slots)
        return self.target

    def load(self, snapshots):
        fill(self.open_target([snapshot.manifest for snapshot in snapshots]), snapshots)
        return self

    def check(self):
        self.rank.check()
        assert torch.equal(self.keys.flatten(0, 1)[self.rank.slots], INDEXER_KEYS)
        torch.testing.assert_close(self.target.states, self.states, rtol=0, atol=0)


def hybrids(tp_size, **options):
    return [Hybrid(tp_size, rank, **options) for rank in range(tp_size)]


@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (1, 3), (2, 3), (6, 2), (3, 1)])
def test_files_reshard_state_and_carry_token_fields(tmp_path, senders, receivers):
    for rank, sender in enumerate(hybrids(senders)):
        take(sender.source()).save(tmp_path / str(rank))
    snapshots = [Snapshot.load(tmp_path / str(rank)) for rank in reversed(range(senders))]
    for receiver in hybrids(receivers, layout="HND", block_size=3, backend_name="cpu"):
        receiver.load(snapshots).check()


@pytest.mark.parametrize(("senders", "receivers"), [(2, 3), (3, 1)])
def test_channels_reshard_state_and_carry_token_fields(senders, receivers, transport):
    ends = [endpoint_of(channel) for channel in channels(senders, receivers, staging_bytes=2400, transport=transport)]
    sources, targets = hybrids(senders), hybrids(receivers, backend_name="scrambled", block_size=3)
    sends = (
        lambda end=end, rank=rank: end.send(lambda: contextlib.nullcontext(rank.source()))
        for end, rank in zip(ends, sources, strict=False)
    )
    receives = (
        lambda end=end, rank=rank: end.receive(lambda offered: contextlib.nullcontext(rank.open_target(offered)))
        for end, rank in zip(ends[senders:], targets, strict=True)
    )
    assert together(*sends, *receives) == [None] * len(ends)
    for target in targets:
        target.check()


def test_state_of_an_unknown_layout_moves_only_within_its_tp_degree():
    snapshots = [take(sender.source()) for sender in hybrids(2, known_layout=False)]
    Hybrid(2, 1).load(snapshots).check()
    with pytest.raises(hal.UnsupportedError, match="tp_size 2 to 1, because its layout is not known"):
        Hybrid(1, 0).load(snapshots)


def test_state_and_token_fields_are_never_dropped_or_made_up():
    snapshot, bare, other_dtype = take(Hybrid(1, 0).source()), Rank(HeadShard(6)), Hybrid(1, 0)
    other_dtype.fields[0] = dataclasses.replace(other_dtype.fields[0], dtype=torch.bfloat16)
    wider = Hybrid(1, 0, indexer=dataclasses.replace(INDEXER, shape=(6,)))
    stateless = take(Source(Side(bare.backend, bare.layers, None), bare.slots, None, None))
    for cause, call in {
        "state differs: the source has 2 layers": lambda: import_kv(*bare.cache, snapshot),
        "state differs: the source has none": lambda: Hybrid(1, 0).load([stateless]),
        "'conv' differs in recurrent layer 0": lambda: other_dtype.load([snapshot]),
        "token fields differ in layer 1": lambda: wider.load([snapshot]),
        "state of rank 1 of 2 is missing": lambda: Hybrid(1, 0).load([take(Hybrid(2, 0).source())]),
    }.items():
        with pytest.raises(hal.HalError, match=cause):
            call()
    assert bare.untouched() and other_dtype.rank.untouched() and wider.rank.untouched()


def test_version_2_opens():
    """The file is never regenerated. It is rank 1 of 2, in fp8 with head scales."""
    snapshot = Snapshot.load(VERSION_2)
    assert (snapshot.layers[0].scales, snapshot.layers[0].k_scale) == ("head", (1, 0.5, 0.25))
    Hybrid(6, 4).load([snapshot]).check()


def test_pools_hand_a_hybrids_state_from_two_ranks_to_one():
    def pool_of(rank):
        layers = [(rank.rank.layers[0].spec, hal.AttentionSpec(num_heads=6))]
        return hal.KVCache(layers, "256KiB", "reference", states=[rank.fields] * 2)

    def prefill(rank, channel):
        cache, rows = pool_of(rank), torch.ones(5, 3, DIM)
        cache.add("a", range(5))
        with cache.stream_sequence("a", channel, rank.rank.shard), cache.step({"a": 5}) as step:
            step.attend(0, torch.ones(5, 6, DIM), rows, rows)
            for layer, state in enumerate(rank.states):  # after the last attention layer has left
                step.set_state(layer, "a", state)

    whole, ends = Hybrid(1, 0), channels(2, 1)
    cache = pool_of(whole)
    sends = (lambda rank=rank, end=end: prefill(rank, end) for rank, end in zip(hybrids(2), ends, strict=False))
    assert together(*sends, lambda: cache.receive_sequence("a", ends[2])) == [None, None, 5]
    step = cache.step({"a": [5]})
    torch.testing.assert_close([step.get_state(layer, "a") for layer in range(2)], whole.states, rtol=0, atol=0)
