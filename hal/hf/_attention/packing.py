"""Finds the documents that are packed into one row, from any of the three ways in which transformers states them."""

from typing import Any

import torch

from hal._core.errors import HalError
from hal.hf._attention.call import PACKING, Call


def document_ranges(call: Call) -> torch.Tensor | None:
    """int64 [batch, queries, 2]: for each query, the keys of its own document. It is None if nothing is packed.

    Under chunked attention it is the keys of the query's chunk, because chunks count from each document's start.
    """
    stated: list[Any] = [call.options.get(name) for name in PACKING]
    bounds_q, bounds_k, numbers, positions = stated
    formula, (batch, _, queries, _) = call.formula, call.q.shape
    # In transformers, a mask that the caller passes overrules the positions.
    by_positions = positions is not None and formula is not None and not formula.has_attention_mask
    if bounds_q is bounds_k is numbers is None and not (by_positions and positions.shape[-1] > 1):
        return None
    # Indices count from the row's first token here, even if a sliding cache has dropped that one.
    dropped, end = 0, call.keys
    if formula is not None and call.is_causal:
        dropped, queries, end = formula.first_key, formula.shape[1], formula.first_query + formula.shape[1]
    own = torch.arange(end - queries, end, device=call.q.device)
    if bounds_q is not None or bounds_k is not None:
        ranges = _from_bounds(
            call, _bounds("cu_seq_lens_q", bounds_q, own), _bounds("cu_seq_lens_k", bounds_k, own), own
        )
    elif numbers is not None:
        if not _has_rows(numbers, batch, queries) or not (call.is_causal or queries == end):
            raise HalError(f"seq_idx must be a tensor of shape [{batch}, {queries}], in attention over its own tokens.")
        ranges = _from_starts(numbers.diff(prepend=numbers[:, :1]) != 0, own)
    else:
        starts = positions == positions.amin(-1, keepdim=True)
        if not (_has_rows(starts, batch, queries) and (call.is_causal or queries == end) and starts[:, 1:].any()):
            return None
        ranges = _from_starts(starts, own)
    if ranges[..., 0].eq(0).all() and ranges[..., 1].eq(end).all():
        return None
    if formula is not None and formula.chunk:
        ranges[..., 0] = own - (own - ranges[..., 0]) % formula.chunk
    return (ranges[:, -call.q.shape[2] :] - dropped).clamp_min(0).expand(batch, -1, -1)


def _has_rows(tensor: Any, batch: int, queries: int) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.shape in ((batch, queries), (1, queries))


def _bounds(name: str, given: Any, own: torch.Tensor) -> torch.Tensor:
    is_list = isinstance(given, torch.Tensor) and given.ndim == 1 and given.dtype in (torch.int32, torch.int64)
    if not is_list or len(given) < 2 or (given.diff() < 0).any():
        raise HalError(
            f"{name} must be a flat tensor of ascending integers. Pass both cu_seq_lens_q and cu_seq_lens_k."
        )
    bounds: torch.Tensor = given.to(own)
    return bounds


def _from_starts(starts: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """`starts` is bool [batch, queries]. Tokens before a row's first start continue what the cache holds."""
    starts, end = starts.to(own.device), own[-1] + 1
    ends = torch.where(starts, own, end).roll(-1, 1)
    ends[:, -1] = end
    return torch.stack([torch.where(starts, own, 0).cummax(1).values, ends.flip(1).cummin(1).values.flip(1)], -1)


def _from_bounds(call: Call, bounds_q: torch.Tensor, bounds_k: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """The bounds count through the rows, one after another, either with their padding or without it."""
    batch, queries, keys = len(call.q), len(own), int(own[-1]) + 1
    kept = None if call.formula is None else call.formula.kept
    if kept is not None and queries == keys and bounds_q.equal(bounds_k):
        counts = kept[:, :keys].flatten().cumsum(0).view(batch, keys)
        if bounds_q[-1] == counts[-1, -1] and torch.isin(counts[:, -1], bounds_q).all():
            return _from_starts(kept[:, :keys] & torch.isin(counts - 1, bounds_q), own)
    if len(bounds_q) == len(bounds_k) and bounds_q[[0, -1]].tolist() == [0, batch * queries]:
        flat = torch.arange(batch * queries, device=own.device).view(batch, queries)
        document = torch.searchsorted(bounds_q, flat, right=True)
        ranges = torch.stack([bounds_k[document - 1], bounds_k[document]], -1) - (flat // queries * keys)[..., None]
        ends_together = not call.is_causal or (ranges[..., 1] - own).equal(bounds_q[document] - flat)
        if ends_together and ranges.min() >= 0 and ranges.max() <= keys:
            return ranges
    raise HalError(
        f"cu_seq_lens_q and cu_seq_lens_k do not describe {batch} rows of {queries} queries and {keys} keys. A "
        "document must lie in one row, with its queries as its last keys, and cu_seq_lens_k counts the cached keys too."
    )
