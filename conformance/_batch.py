"""Batches whose blocks are shuffled, and whose tables hold garbage wherever attention must not look."""

import copy
import random
from collections.abc import Sequence
from typing import Any

import torch

import hal
from hal_conformance._arithmetic import between, cdiv, offsets
from hal_conformance._draw import Setup
from hal_conformance._memory import INDEX_FORMS, indices_on
from hal_conformance._rules import Queries, draw_ranges
from hal_conformance._trial import Trial

Lengths = Sequence[tuple[int, int]]
"""Each sequence's kv_len and q_len."""

META_FORMS = ("dense", "ragged", "offsets", "bounded")
"""Padded tables with lengths; ragged tables; cumulative offsets; lengths on the device, with a bound on the host."""

_GARBAGE = (-1, -1, -5, 2**31 - 1, 10**6 + 3, -(2**31))


def draw_lengths(rng: random.Random, mode: str, block: int, small: bool) -> Lengths:
    """Lengths around block boundaries, and one that outgrows any window that is drawn."""
    edges = [n for n in (1, 2, block - 1, block, block + 1, 2 * block - 1, 2 * block, 2 * block + 1) if n > 0]
    kv_lens = [*rng.sample(edges, 1 if small else 3), rng.randint(40, 70) if small else rng.randint(70, 200)]
    rng.shuffle(kv_lens)
    if mode == "decode":
        return [(n, 1) for n in kv_lens]
    if mode == "prefill":
        return [(max(n, 2), max(n, 2)) for n in ([min(n, 37) for n in kv_lens] if small else kv_lens)]
    if mode == "speculative":
        count = rng.randint(2, 5)
        return [(n + count, count) for n in kv_lens]
    chunks = [(n + 2, rng.randint(2, min(n + 1, 12 if small else 70))) for n in kv_lens]
    if mode == "mixed":
        for extra in [(rng.randint(35, 90), 1), *([] if small else [(block + 3, block + 3), (rng.choice(edges), 1)])]:
            chunks.insert(rng.randint(0, len(chunks)), extra)
    return chunks


def meta_of(arguments: dict[str, Any]) -> hal.ForwardMeta:
    return hal.ForwardMeta.ragged(**arguments) if "block_ids" in arguments else hal.ForwardMeta(**arguments)


class Batch:
    """One step's tables `[seqs, lists, blocks]`, kv_lens `[seqs, lists]`, q_lens `[seqs]` and key ranges.

    All are int64. There is a list for each head, or one for all. A `tidy` batch has no garbage in its tables.
    """

    def __init__(self, trial: Trial, setup: Setup, lengths: Lengths, tidy: bool = False) -> None:
        self.trial, self.spec, self.attention = trial, setup.spec, setup.attention
        kv_lens, q_lens = torch.tensor(lengths, dtype=torch.int64).reshape(-1, 2).T.contiguous()
        self.resize(self._by_list(kv_lens, q_lens), q_lens)
        counts = cdiv(self.kv_lens, self.spec.block_size)
        self.blocks = int(counts.sum()) + trial.rng.randint(2, 5)
        width = cdiv(self.longest, self.spec.block_size) + (0 if tidy else trial.rng.choice([0, 1, 3]))
        self.tables, spare = self._deal(counts, width)
        filler = torch.tensor([spare] if tidy else [*_GARBAGE, spare, self.blocks])
        kept = between(self.first // self.spec.block_size * (not tidy), counts, width)
        self.tables = self.tables.where(kept, filler[trial.randint(len(filler), *kept.shape)])

    def _by_list(self, kv_lens: torch.Tensor, q_lens: torch.Tensor) -> torch.Tensor:
        """With per-head paging, one head has all the keys, and the others have been evicted from."""
        lists = self.spec.num_kv_heads if self.spec.per_head else 1
        if lists == 1:
            return kv_lens[:, None]
        spare = (kv_lens - q_lens).clamp(min=0)[:, None]
        by_list = kv_lens[:, None] - (self.trial.rand(len(spare), lists) * (spare + 1)).long().minimum(spare)
        by_list[:, 0] = kv_lens
        if self.trial.want.get("empty_head"):
            by_list[:, -1] = 0
        return by_list.gather(1, self.trial.rand(*by_list.shape).argsort())

    def _deal(self, counts: torch.Tensor, width: int) -> tuple[torch.Tensor, int]:
        """Tables with `counts` blocks in each list, and a block that is in none."""
        trial, order = self.trial, self.trial.want.get("order")
        ids = torch.arange(self.blocks) if order == "rising" else trial.shuffled(self.blocks)
        if order == "rising":  # but for one pair, so that first and last alone look like a run
            ids[1:3] = ids[1:3].flip(0)
        tables = torch.zeros(*counts.shape, width, dtype=torch.int64)
        tables.masked_scatter_(torch.arange(width) < counts[..., None], ids)
        if order == "shared":
            common = counts.minimum(counts[:1]).minimum(1 + trial.randint(4, *counts.shape))
            tables = tables.where(torch.arange(width) >= common[..., None], tables[:1])
        return tables, int(ids[-1])

    def resize(self, kv_lens: torch.Tensor, q_lens: torch.Tensor) -> None:
        """Gives the batch other lengths over the same tables, and key ranges that fit them."""
        self.kv_lens, self.q_lens = kv_lens, q_lens
        self.ranges = draw_ranges(self.trial, self.queries) if self.attention.key_ranges else None
        shown = str(list(zip(kv_lens[:8, :8].squeeze(1).tolist(), q_lens[:8].tolist(), strict=True)))
        self.trial.notes["(kv_len, q_len)"] = shown + (f" and {len(q_lens) - 8} more" if len(q_lens) > 8 else "")

    def under(self, setup: Setup) -> "Batch":
        """Returns a batch with the same tables and lengths, for other specs."""
        other = copy.copy(self)
        other.spec, other.attention = setup.spec, setup.attention
        return other

    def move(self, blocks: torch.Tensor, total: int) -> None:
        """Renames block b to blocks[b], in a cache of `total` blocks."""
        real = (self.tables >= 0) & (self.tables < self.blocks)
        self.tables = torch.where(real, blocks[self.tables.clamp(0, self.blocks - 1)], -1)
        self.blocks = total

    @property
    def tokens(self) -> int:
        return int(self.q_lens.sum())

    @property
    def longest(self) -> int:
        return int(self.kv_lens.max()) if len(self.kv_lens) else 0

    @property
    def owners(self) -> torch.Tensor:
        """[tokens]: each query's sequence."""
        return torch.repeat_interleave(self.q_lens)

    @property
    def queries(self) -> Queries:
        owners = self.owners
        kv_lens = self.kv_lens.amax(1)[owners]
        return Queries(kv_lens - (self.q_lens.cumsum(0)[owners] - torch.arange(len(owners))), kv_lens)

    @property
    def first(self) -> torch.Tensor:
        """[seqs, lists]: the first position that has not expired, which a window or a chunk lets some query see."""
        window, chunk = self.attention.window, self.attention.chunk
        position = (self.kv_lens - self.q_lens[:, None]).clamp(min=0) * (self.q_lens[:, None] > 0)
        first = (position - window + 1).clamp(min=0) if window else torch.zeros_like(position)
        return first.maximum(position // chunk * chunk) if chunk else first

    def slots_at(self, lists: torch.Tensor | int, positions: torch.Tensor) -> torch.Tensor:
        """The slots of positions in lists, which are numbered `seq * lists + list`."""
        size = self.spec.block_size
        return self.tables.flatten(0, 1)[lists, positions // size] * size + positions % size

    def slots(self, seqs: torch.Tensor | int | None = None) -> torch.Tensor:
        """The slots that have not expired, of one sequence, some or all, list after list."""
        first, lists = self.first.flatten(), torch.arange(self.kv_lens.numel()).view(self.kv_lens.shape)
        lists = (lists if seqs is None else lists[seqs]).flatten()
        counts = (self.kv_lens.flatten() - first)[lists]
        owner = torch.repeat_interleave(counts)
        return self.slots_at(lists[owner], torch.arange(len(owner)) + (first[lists] - offsets(counts)[:-1])[owner])

    def select(self, seqs: Sequence[int]) -> torch.Tensor:
        """The tokens of these sequences, in their order."""
        by_sequence = torch.arange(self.tokens).split(self.q_lens.tolist())
        return torch.cat([by_sequence[seq] for seq in seqs])

    def meta(self, form: str | None = None, seqs: Sequence[int] | None = None) -> hal.ForwardMeta:
        return meta_of(self.arguments(form, seqs))

    def arguments(self, form: str | None = None, seqs: Sequence[int] | None = None) -> dict[str, Any]:
        """For `meta_of`: the batch, or some of its sequences, as an engine would describe it in one of INDEX_FORMS."""
        trial, chosen = self.trial, slice(None) if seqs is None else list(seqs)
        form = form or trial.option("index_form", *INDEX_FORMS)
        tables, kv_lens, q_lens = self.tables[chosen], self.kv_lens[chosen], self.q_lens[chosen]
        if not self.spec.per_head:
            tables, kv_lens = tables[:, 0], kv_lens[:, 0]
        on_host, on_device, numbers = {"kv_lens": kv_lens, "q_lens": q_lens}, {"block_tables": tables}, {}
        kind = trial.option("meta_form", "dense") if len(q_lens) else "dense"
        if kind == "ragged":
            on_device, numbers = {}, {"block_size": self.spec.block_size}
            on_device["block_ids"], on_host["table_offsets"] = self._ragged(chosen)
        elif kind == "offsets":
            on_host = {"cu_seqlens_k": offsets(kv_lens), "cu_seqlens_q": offsets(q_lens)}
        elif kind == "bounded":
            on_device["kv_lens"], room = on_host.pop("kv_lens"), tables.shape[-1] * self.spec.block_size
            bounds = (self.kv_lens[chosen].amax(1) + trial.randint(20, len(q_lens))).clamp(max=room)
            if trial.rng.random() < 0.5:
                on_host["max_kv_len"] = bounds
            else:
                numbers["max_kv_len"] = int(bounds.max())
        elif self.spec.per_head and len(q_lens):
            lengths = {"by head": kv_lens, "flat": kv_lens.flatten(), "cumulative": offsets(kv_lens)}
            on_host["kv_lens"] = lengths[trial.option("lengths_form", *lengths)]
        if self.ranges is not None:
            on_host["key_ranges"] = self.ranges if seqs is None else self.ranges[self.select(seqs)]
        places = (torch.device("cpu"), on_host), (trial.device, on_device)
        given = {name: indices_on(place, x, form) for place, named in places for name, x in named.items()}
        return {name: trial.place(name, x) for name, x in given.items()} | numbers

    def _ragged(self, chosen: slice | list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The block ids and their offsets. Most lists leave out their expired blocks, and the others only some."""
        expired, end = self.first[chosen] // self.spec.block_size, cdiv(self.kv_lens[chosen], self.spec.block_size)
        begin = (expired * 3 * self.trial.rand(*expired.shape)).long().minimum(expired)
        return self.tables[chosen][between(begin, end, self.tables.shape[2])], offsets(end - begin)
