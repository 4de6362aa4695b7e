"""One step's sequences, turned from SGLang's table of slots into ragged block tables. It needs no SGLang."""

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

import hal

Positions = TypeVar("Positions", int, torch.Tensor)
Translate = Callable[[torch.Tensor], torch.Tensor]
"""From the slots of SGLang's table to those of the pool that a layer is in."""


@dataclass
class Batch:
    req_to_token: torch.Tensor
    """[requests, longest possible], the slot of each token."""
    requests: list[int]
    """Each sequence's row of `req_to_token`."""
    kv_lens: list[int]
    q_lens: list[int]
    branches: list[tuple[int, int]] | None = None
    """While a tree is drafted, each branch is a sequence: `(prefix, gap)` has its own slots `gap` after the prefix."""
    tree_mask: torch.Tensor | None = None
    """While a tree is verified, SGLang's flat mask."""
    plans: dict[Any, Any] = field(default_factory=dict)
    """What the first layer of each kind has made for the others."""

    def describe(
        self, attention: hal.AttentionSpec, page_size: int, translate: Translate
    ) -> tuple[hal.AttentionSpec, hal.ForwardMeta, torch.Tensor | None]:
        """What to plan, and the mask to run with. Only the pages that `attention` can reach are listed."""
        starts = [
            max(_first_key(attention, keys - queries), 0) // page_size * page_size
            for keys, queries in zip(self.kv_lens, self.q_lens, strict=True)
        ]
        slots = translate(torch.cat(self._first_slots(starts, page_size)))
        listed = [keys - start for keys, start in zip(self.kv_lens, starts, strict=True)]
        offsets = [0, *itertools.accumulate(-(-keys // page_size) for keys in listed)]
        pages = slots if page_size == 1 else slots // page_size
        if self.tree_mask is None:
            meta = hal.ForwardMeta.ragged(pages, offsets, self.kv_lens, self.q_lens, block_size=page_size)
            return attention, meta, None
        # A node's position follows from its depth and not from its place, so a window or a chunk goes into the mask.
        mask = self._tree
        if attention.window or attention.chunk:
            mask = self._tree_within_reach(attention, max(listed))
        attention = dataclasses.replace(attention, window=None, chunk=None, mask=True)
        return attention, hal.ForwardMeta.ragged(pages, offsets, listed, self.q_lens), mask.flatten(0, 1)[:, None]

    def _first_slots(self, starts: list[int], page_size: int) -> list[torch.Tensor]:
        """Views of the first slot of each page, in order. SGLang drafts branches only with pages of 1."""
        runs = []
        for index, (request, start, end) in enumerate(zip(self.requests, starts, self.kv_lens, strict=True)):
            if self.branches is None:
                runs.append(self.req_to_token[request, start:end:page_size])
            else:
                prefix, gap = self.branches[index]
                row = self.req_to_token[request]
                runs += row[start:prefix], row[max(start, prefix) + gap : end + gap]
        return runs

    @cached_property
    def _tree(self) -> torch.Tensor:
        """bool [seqs, nodes, nodes]. On a GPU, each row of SGLang's mask also has a column for each earlier key."""
        assert self.tree_mask is not None
        seqs, nodes = len(self.q_lens), self.q_lens[0]
        if len(self.tree_mask) == seqs * nodes * nodes:
            return self.tree_mask.view(seqs, nodes, nodes)
        sizes = [nodes * keys for keys in self.kv_lens]
        return torch.stack([rows.view(nodes, -1)[:, -nodes:] for rows in self.tree_mask[: sum(sizes)].split(sizes)])

    def _tree_within_reach(self, attention: hal.AttentionSpec, width: int) -> torch.Tensor:
        """bool [seqs, nodes, width], over the last `width` keys."""
        tree = self._tree
        earlier = width - tree.shape[1]
        roots = torch.tensor(self.kv_lens, device=tree.device)[:, None] - tree.shape[1]
        queries = roots + tree.sum(-1) - 1
        keys = torch.cat((roots + torch.arange(-earlier, 0, device=tree.device), queries), dim=1)
        reached = keys[:, None, :] >= _first_key(attention, queries)[:, :, None]
        reached[:, :, earlier:] &= tree
        return reached


def _first_key(attention: hal.AttentionSpec, query: Positions) -> Positions:
    """The position of the first key that a query sees, which may be negative. No layer has both rules."""
    if attention.window:
        return query - attention.window + 1
    return query - query % attention.chunk if attention.chunk else query * 0
