"""The oracle's answer for a whole batch. Lists of similar sizes are padded at their start and computed together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hal_conformance import _oracle as oracle
from hal_conformance._batch import Batch
from hal_conformance._cache import Cache

_WASTE = 200_000  # multiplications on padding that cost about as much as one more call
_MOST_WORK = 50_000_000
_KEY_WORK = 16  # gathering a key costs about as much as this many queries


@dataclass
class Operands:
    """What `run` is given, on the host. Any may be replaced between runs."""

    q: torch.Tensor
    sinks: torch.Tensor | None = None
    slopes: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    indices: torch.Tensor | None = None


@torch.inference_mode()
def expected(batch: Batch, cache: Cache, given: Operands, scored: torch.Tensor | None = None) -> oracle.Expected:
    """Computes a batch's right results. out and lse are by token, and any scores are [seqs, kv_heads, longest]."""
    spec, (seqs, lists), (tokens, heads, _) = batch.spec, batch.kv_lens.shape, given.q.shape
    longest = 0 if scored is None else batch.longest
    # Each list's own heads come after the list's axis.
    shapes = (
        (tokens, lists, heads // lists, spec.value_dim),
        (tokens, lists, heads // lists),
        (seqs * lists, longest, spec.num_kv_heads // lists),
    )
    whole = oracle.Expected(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes for _ in range(2)))
    kv_lens, first, q_lens = batch.kv_lens.flatten(), batch.first.flatten(), batch.q_lens.repeat_interleave(lists)
    for members, count, length in _alike(q_lens, kv_lens - first, heads // lists * spec.head_dim):
        seq, index = members // lists, members[:, None] % lists
        positions = kv_lens[members, None] + torch.arange(-length, 0)
        held = positions >= first[members, None]
        asked = torch.arange(-count, 0) >= -q_lens[members, None]
        # The padding repeats a list's first query, so that no other sequence's numbers come into it.
        token = batch.q_lens.cumsum(0)[seq, None] + torch.arange(-count, 0).maximum(-q_lens[members, None])
        keys, values = _gathered(cache, batch.slots_at(members[:, None], positions.clamp(min=0)), held, index)
        mask = given.mask if given.mask is None else _by_list(given.mask, 1, lists)[token, index]
        ranges, indices = (None if x is None else x[token] for x in (batch.ranges, given.indices))
        sinks, slopes = (None if x is None else _by_list(x, 0, lists)[index[:, 0]] for x in (given.sinks, given.slopes))
        part = oracle.attend(
            batch.attention,
            _by_list(given.q, 1, lists)[token, index],
            keys,
            values,
            sinks,
            slopes,
            None if scored is None else asked & scored[token],
            oracle.Rules(positions, held, ranges, mask, indices),
            spec,
        )
        by_query = token[asked], index.expand_as(token)[asked]
        by_key = members[:, None].expand_as(held)[held], positions[held]
        for name, found in vars(part).items():
            if not name.startswith("scores"):
                getattr(whole, name)[by_query] = found[asked]
            elif scored is not None:
                getattr(whole, name)[by_key] = found.mT[held]
    by_token = (x.flatten(1, 2) for x in (whole.out, whole.out_tolerance, whole.lse, whole.lse_tolerance))
    by_sequence = (x.mT.reshape(seqs, spec.num_kv_heads, longest) for x in (whole.scores, whole.scores_tolerance))
    return oracle.Expected(*by_token, *by_sequence)


def _by_list(tensor: torch.Tensor, axis: int, lists: int) -> torch.Tensor:
    """Splits the heads' axis into each list's heads. A mask that has one head gives it to every list."""
    if tensor.shape[axis] == 1:
        tensor = tensor.expand(*tensor.shape[:axis], lists, *tensor.shape[axis + 1 :])
    return torch.unflatten(tensor, axis, (lists, -1))


def _gathered(cache: Cache, slots: torch.Tensor, held: torch.Tensor, index: torch.Tensor) -> list[torch.Tensor]:
    """The keys and the values, [lists, keys, kv_heads or 1, dim], with zeros where they are not `held`."""
    slots, heads = slots.where(held, 0).flatten(), None
    if cache.spec.per_head:
        slots, heads = slots[:, None], index.expand_as(held).reshape(-1, 1)
    padding = (~held).flatten().nonzero()[:, 0]
    found = [cache.get(name, slots, heads).index_fill_(0, padding, 0) for name in cache.widths]
    found = [rows.view(*held.shape, *rows.shape[1:]) for rows in found]
    return [found[0], found[-1][..., : cache.spec.value_dim]]  # MLA's value is within its key


def _alike(q_lens: torch.Tensor, lengths: torch.Tensor, width: int) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Groups of the lists that have queries, each with its most queries and its most keys."""
    asking = q_lens.nonzero()[:, 0]
    members: list[int] = []
    count = length = work = 0
    for queries, keys, member in sorted(
        zip(q_lens[asking].tolist(), lengths[asking].tolist(), asking.tolist(), strict=True)
    ):
        own = (queries + _KEY_WORK) * keys * width
        padded = math.prod((len(members) + 1, queries + _KEY_WORK, max(length, keys), width))
        if members and (padded > 1.3 * (work + own) + _WASTE or padded > _MOST_WORK):
            yield torch.tensor(members), count, length
            members, length, work = [], 0, 0
        members.append(member)
        count, length, work = queries, max(length, keys), work + own
    if members:
        yield torch.tensor(members), count, length
