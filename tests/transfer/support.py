"""Ranks of a small model whose every (layer, token, head) holds known numbers."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import torch.distributed as dist

import hal
from hal._core.arithmetic import cdiv
from hal.transfer import Channel, HeadShard
from hal_backends.reference._backend import ReferenceBackend

DIM = 16


def truth(layer, tokens, heads):
    """Key and value [tokens, heads, DIM]: whole numbers to 7, with a 7 in each row, so every format holds them."""
    generator = torch.Generator().manual_seed(layer)
    rows = torch.randint(-7, 8, (2, tokens, heads, DIM), generator=generator, dtype=torch.float32)
    rows[..., 0] = 7
    return rows


class Scrambled(ReferenceBackend):
    """A vendor's own layout with the standard shapes: a block's slots and each row's numbers are in reverse."""

    name = "scrambled"
    capabilities = dataclasses.replace(
        ReferenceBackend.capabilities, own_layout=True, head_scales=True, value_dtype=True, rotate=True
    )

    def store(self, layer, key, value, slots):
        standard, slots = self._standard(layer, slots)
        super().store(standard, key.flip(-1), None if value is None else value.flip(-1), slots)

    def load(self, layer, slots, key, value):
        super().load(*self._standard(layer, slots), key, value)
        for rows in (key,) if value is None else (key, value):
            rows.copy_(rows.flip(-1))

    @staticmethod
    def _standard(layer, slots):
        size = layer.spec.block_size
        reversed_slots = torch.where(slots < 0, -1, slots // size * size + size - 1 - slots % size)
        return hal.LayerCache(layer.spec, layer.key, layer.value, layer.k_scale, layer.v_scale), reversed_slots


@dataclass
class Rank:
    shard: HeadShard
    tokens: int = 21
    dtype: str = "float32"
    layout: str = "NHD"
    block_size: int = 4
    per_head: bool = False
    scales: str | None = None
    mla: bool = False
    backend_name: str = "reference"
    depth: int = 2
    device: str = "cpu"
    value_dtype: str | None = None
    rotate: bool = False

    def __post_init__(self):
        own_layout = self.backend_name == "scrambled"
        self.backend = Scrambled() if own_layout else hal.get_backend(self.backend_name, device=self.device)
        heads = len(self.shard.heads)
        options = {name: getattr(self, name) for name in ("dtype", "layout", "block_size", "per_head", "scales")}
        options |= {"value_dtype": self.value_dtype, "rotate": self.rotate}
        spec = hal.CacheSpec(num_kv_heads=heads, head_dim=DIM, latent_dim=8 if self.mla else None, **options)
        lists, count = heads if self.per_head else 1, cdiv(self.tokens, self.block_size)
        by_head = 0.5 ** (torch.tensor(self.shard.heads, device=self.device) % 3)
        scales = {"k_scale": by_head, "v_scale": None if self.mla else by_head / 2} if self.scales == "head" else {}
        self.layers = [self.backend.allocate(spec, lists * count + 2, **scales) for _ in range(self.depth)]
        blocks = torch.randperm(lists * count + 2)[2:].view(lists, count, 1)
        slots = (blocks * self.block_size + torch.arange(self.block_size)).flatten(1)[:, : self.tokens]
        self.slots = (slots.T if self.per_head else slots[0]).to(self.device)

    @property
    def cache(self):
        return self.backend, self.layers, self.slots

    def expected(self, index):
        return truth(index, self.tokens, self.shard.total_kv_heads)[: 2 - self.mla, :, list(self.shard.heads)]

    def write(self, index, rows=None):
        layer = self.layers[index]
        rows = self.expected(index) if rows is None else rows
        rows = rows.to(self.device, layer.key.dtype if layer.spec.verbatim else torch.float32)
        self.backend.write(layer, rows[0], None if self.mla else rows[1], self.slots)

    def filled(self):
        for index in range(self.depth):
            self.write(index)
        return self

    def read(self, index):
        found = self.backend.read(self.layers[index], self.slots, dtype="float32")
        return torch.stack(found[: 2 - self.mla]).cpu()

    def check(self):
        for index in range(self.depth):
            torch.testing.assert_close(self.read(index), self.expected(index), rtol=0, atol=1e-6)

    def untouched(self):
        return not any(t.view(torch.uint8).any() for layer in self.layers for t in layer.block_tensors().values())


def group(total, tp_size, **options):
    return [Rank(HeadShard(total, tp_size, rank), **options) for rank in range(tp_size)]


def together(*calls):
    """Runs each call in a thread. Returns what each returned or raised."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [job.exception() or job.result() for job in [pool.submit(call) for call in calls]]


def channels(senders=1, receivers=1, store=None, **options):
    """A channel's ends, all in this process, connected over loopback."""
    store, ranks = store or dist.HashStore(), range(senders + receivers)
    options = {"timeout": 30, "store": store} | options
    return together(
        *(lambda rank=rank: Channel(ranks[:senders], ranks[senders:], rank=rank, **options) for rank in ranks)
    )


def pool(heads=2, windows=(None, None), backend="reference", memory=1 << 18, **options):
    spec = hal.CacheSpec(**{"num_kv_heads": heads, "head_dim": DIM, "block_size": 4, "dtype": "float32"} | options)
    return hal.KVCache([(spec, hal.AttentionSpec(num_heads=heads, window=w)) for w in windows], memory, backend)


def forward(step, layers, start=0, heads=2):
    """Attends the step's one sequence, from token `start`, in each of `layers`. Returns the outputs."""
    rows = [truth(layer, 64, heads)[:, start : start + step.q_lens[0]] for layer in layers]
    return [step.attend(layer, key / 30, key, value) for layer, (key, value) in zip(layers, rows, strict=True)]


def prefilled(cache, request="a", tokens=21, **options):
    cache.add(request, list(range(tokens)), **options)
    with cache.step({request: tokens}) as step:
        forward(step, range(len(cache.layers)))
    return cache


def next_outputs(cache, request="a"):
    start = cache.length(request)
    with cache.step({request: [99]}) as step:
        return forward(step, range(len(cache.layers)), start)
