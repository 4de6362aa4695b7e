"""Batches over shuffled blocks, with garbage wherever attention has no business."""

import random
from collections.abc import Sequence

import torch

import hal
from hal_conformance._draw import Setup
from hal_conformance._memory import INDEX_FORMS, indices_on
from hal_conformance._trial import Trial

Lengths = Sequence[tuple[int, int]]
"""Each sequence's kv_len and q_len."""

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


class Batch:
    """tables: [seqs, lists, blocks], and kv_lens: [seqs, lists]. There is a list for each head, or one for all.

    slots[seq][list] holds the slots from the first that a query sees to the last. A `tidy` batch has no garbage.
    """

    def __init__(self, trial: Trial, setup: Setup, lengths: Lengths, tidy: bool = False) -> None:
        spec, rng, window = setup.spec, trial.rng, setup.attention.window
        self.trial, self.per_head, size = trial, spec.per_head, spec.block_size
        self.q_lens = [q_len for _, q_len in lengths]
        lists = spec.num_kv_heads if spec.per_head else 1
        self.kv_lens = [[n, *(rng.randint(min(q, n), n) for _ in range(lists - 1))] for n, q in lengths]
        for heads in self.kv_lens:
            if trial.want.get("empty_head") and lists > 1:
                heads[-1] = 0
            rng.shuffle(heads)
        counts = [[-(-n // size) for n in heads] for heads in self.kv_lens]
        self.blocks = sum(map(sum, counts)) + rng.randint(2, 5)
        free = rng.sample(range(self.blocks), self.blocks)
        if trial.want.get("order") == "rising":  # with gaps, so that first and last alone look like a run
            free.sort(reverse=True)
            free[-3:-1] = free[-3:-1][::-1]
        width = max((max(heads) for heads in counts), default=0) + (0 if tidy else rng.choice([0, 1, 3]))
        filler = [free[0]] if tidy else [*_GARBAGE, free[0], self.blocks]
        rows = [[[free.pop() for _ in range(count)] for count in heads] for heads in counts]
        if trial.want.get("order") == "shared":
            for row in rows[1:]:
                for mine, first in zip(row, rows[0], strict=True):
                    common = min(len(mine), len(first), rng.randint(1, 4))
                    mine[:common] = first[:common]
        self.slots: list[list[torch.Tensor]] = []
        for row, heads, q_len in zip(rows, self.kv_lens, self.q_lens, strict=True):
            self.slots.append([])
            for ids, n in zip(row, heads, strict=True):
                start = max(n - q_len - window + 1, 0) if window and q_len else 0
                every = torch.tensor(ids, dtype=torch.int64)[:, None] * size + torch.arange(size)
                self.slots[-1].append(every.flatten()[start:n])
                if not tidy:
                    ids[: start // size] = rng.choices(filler, k=start // size)
                ids += rng.choices(filler, k=width - len(ids))
        self.tables = torch.tensor(rows, dtype=torch.int64).reshape(len(lengths), lists, width)
        shown = str(list(zip((n if spec.per_head else n[0] for n in self.kv_lens[:8]), self.q_lens, strict=False)))
        trial.notes["(kv_len, q_len)"] = shown + (f" and {len(lengths) - 8} more" if len(lengths) > 8 else "")

    def move(self, blocks: torch.Tensor, size: int, total: int) -> None:
        """Renames block b to blocks[b], in a cache of `total` blocks of `size` slots."""
        real = (self.tables >= 0) & (self.tables < self.blocks)
        self.tables = torch.where(real, blocks[self.tables.clamp(0, self.blocks - 1)], -1)
        self.slots = [[blocks[slots // size] * size + slots % size for slots in row] for row in self.slots]
        self.blocks = total

    def live_slots(self) -> torch.Tensor:
        every = [slots for row in self.slots for slots in row]
        live: torch.Tensor = torch.cat([torch.zeros(0, dtype=torch.int64), *every]).unique()
        return live

    def meta(self, form: str | None = None, seqs: Sequence[int] | None = None) -> hal.ForwardMeta:
        """The batch, or some of its sequences, as an engine would describe it."""
        trial, chosen = self.trial, list(range(len(self.q_lens)) if seqs is None else seqs)
        form = form or trial.option("index_form", *INDEX_FORMS)
        tables = self.tables[chosen]
        kv_lens = torch.tensor(self.kv_lens, dtype=torch.int64).reshape(self.tables.shape[:2])[chosen]
        if not self.per_head:
            tables, kv_lens = tables[:, 0], kv_lens[:, 0]
        elif chosen and (kind := trial.option("lengths_form", "by head", "flat", "cumulative")) != "by head":
            kv_lens = (
                kv_lens.flatten() if kind == "flat" else torch.cat([kv_lens.new_zeros(1), kv_lens.flatten().cumsum(0)])
            )
        q_lens, host = torch.tensor(self.q_lens, dtype=torch.int64)[chosen], torch.device("cpu")
        return hal.ForwardMeta(
            indices_on(trial.device, tables, form), indices_on(host, kv_lens, form), indices_on(host, q_lens, form)
        )
