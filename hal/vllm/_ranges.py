"""The masks of vLLM that are not plainly causal, as key ranges."""

from collections.abc import Mapping, Sequence

import torch

Spans = Mapping[int, Sequence[tuple[int, int]]]
"""By sequence, the first and last position of each image. An image's tokens all see each other."""


def key_ranges(
    q_lens: torch.Tensor,
    kv_lens: torch.Tensor,
    causal: bool | torch.Tensor,
    window: int | None,
    spans: Spans,
    window_cuts_spans: bool,
) -> torch.Tensor:
    """The keys that each query sees, as [tokens, 2]: begin <= position < end.

    q_lens, kv_lens, and causal if it is a tensor: [seqs], on the host.
    Where attention is not causal, the window reaches as far ahead as it does back.
    """
    sequences = torch.repeat_interleave(q_lens)
    query_ends = q_lens.cumsum(0)
    lengths = kv_lens[sequences].long()
    positions = lengths - (query_ends[sequences] - torch.arange(len(sequences)))

    begin = torch.zeros_like(positions) if window is None else positions - window + 1
    end_if_two_sided = lengths if window is None else positions + window
    is_causal = torch.as_tensor(causal, dtype=torch.bool).expand(len(q_lens))[sequences]
    end = torch.where(is_causal, positions + 1, end_if_two_sided)

    for sequence, images in spans.items():
        own = slice(int(query_ends[sequence] - q_lens[sequence]), int(query_ends[sequence]))
        for first, last in images:
            inside = (first <= positions[own]) & (positions[own] <= last)
            end[own] = torch.where(inside, end[own].clamp(min=last + 1), end[own])
            if not window_cuts_spans:
                begin[own] = torch.where(inside, begin[own].clamp(max=first), begin[own])
    return torch.stack((begin.clamp(min=0), end.minimum(lengths)), dim=1)
