"""Indexers and compressors: modules that give their cache one key or row for each token, or each group of tokens.

transformers' cache would hand back all of those so far. Here they stay in the pool, and the module gets a stand-in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from hal._cache.selection import index_scores

Notes = dict[str, torch.Tensor]
"""What such a module leaves for the attention that follows, each [sequences, tokens, ...].

"rows" and "keys" have, at each token that ends a group, that group's compressed row and its index key. "q" and
"weights" are the indexer's.
"""

_TRIAL_ENTRIES = [5 * 4**power for power in range(5, 10)]
"""Far more than the engine's proof runs, so that a rule for distant entries shows."""


class Stream(NamedTuple):
    """What a module adds to its cache under one name."""

    name: str
    tokens_per_entry: int
    width: int
    dtype: torch.dtype


class Choice(NamedTuple):
    """An indexer chooses `top_k` entries, by `select`'s score over so many heads."""

    heads: int
    top_k: int
    adds_unfinished: bool
    """Attention also sees the tokens of the query's unfinished group."""


@dataclass(frozen=True)
class Sparse:
    """A compressor has `rows`, an indexer has `keys` and a `choice`, and a module may be both."""

    rows: Stream | None = None
    keys: Stream | None = None
    choice: Choice | None = None

    def keep(self, notes: Notes, stream: Stream, entries: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Notes a stream's new entries, and gives the stand-in for all. counts: [sequences, tokens + 1], running."""
        ratio = stream.tokens_per_entry
        groups = ((counts[:, 1:] - 1) // ratio - counts[:, :1] // ratio).clamp(0, entries.shape[1] - 1)
        by_token = entries.take_along_dim(groups[..., None], 1)
        if self.rows is not None and stream.name == self.rows.name:
            notes["rows"] = by_token
            return entries[:, :0]
        notes["keys"] = by_token
        stand_in = entries[:, :1].as_subclass(_Probe)
        stand_in.notes = notes
        return stand_in

    def choose_for_zero_queries(self, chosen: torch.Tensor, q: torch.Tensor, positions: torch.Tensor) -> None:
        """A padding token's embedding may be zero. Its scores then all tie, and it gets the pick of a decode step."""
        assert self.keys is not None
        for token in (~q.flatten(1).any(1)).nonzero()[:, 0].tolist():
            complete, unfinished = divmod(int(positions[token]) + 1, self.keys.tokens_per_entry)
            if complete > chosen.shape[1]:
                scores = torch.nn.functional.pad(q.new_zeros(complete), (0, min(unfinished, 1)), value=-torch.inf)
                chosen[token] = scores.topk(chosen.shape[1]).indices

    def tokens_of(self, chosen: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The tokens in the `chosen` [tokens, top_k] groups, with -1 for none."""
        assert self.keys is not None and self.choice is not None
        if (ratio := self.keys.tokens_per_entry) == 1:
            return chosen
        offsets = torch.arange(ratio, dtype=chosen.dtype, device=chosen.device)
        tokens = (chosen[..., None] * ratio + offsets).flatten(1).clamp_min(-1)
        if not self.choice.adds_unfinished:
            return tokens
        unfinished = ((positions + 1) // ratio * ratio)[:, None] + offsets[:-1]
        return torch.cat([tokens, unfinished.masked_fill(unfinished > positions[:, None], -1).to(tokens.dtype)], 1)

    def no_rows(self, tokens: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """A compressor's output, rows and the mask over them, if it had none."""
        assert self.rows is not None
        rows = torch.empty(1, 1, 0, self.rows.width, dtype=self.rows.dtype, device=device)
        return rows, torch.empty(1, tokens, 0, dtype=torch.bool, device=device)


class _Probe(torch.Tensor):
    """Stands in for index keys, and learns the queries and the heads' weights from what the indexer does with it.

    Multiplied by the queries, it gives a key for each head, whose product is 1 with that head and 0 with the others.
    So the scores that the indexer goes on to mask are the weights, however it applies them.
    """

    notes: Notes

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        notes = next((each.notes for each in args if isinstance(each, cls)), None)
        name = getattr(function, "__name__", "")
        if notes is not None and name in ("matmul", "__matmul__") and "q" not in notes:
            q = notes["q"] = args[0]
            result = torch.eye(q.shape[-2], dtype=q.dtype, device=q.device).expand(*q.shape[:-1], -1).as_subclass(cls)
        elif notes is not None and name == "masked_fill":
            notes["weights"] = args[0].as_subclass(torch.Tensor)
            return function(notes["weights"], *args[1:], **kwargs or {})
        else:
            result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        if notes is not None and isinstance(result, cls):
            result.notes = notes
        return result


class TiesToTheFirst(TorchFunctionMode):
    """Makes a model's own `topk` break ties as `select` does, so that the two can be compared."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.topk and len(args) == 2 and kwargs == {"dim": -1}:
            return tuple(each[..., : args[1]] for each in args[0].sort(dim=-1, descending=True, stable=True))
        return function(*args, **kwargs or {})


Keep = Callable[[Stream, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a stream's new entries [sequences, groups, width] and the running count of tokens, and gives all entries."""


def recognise(streams: list[Stream], output: Any, run: Callable[[Keep, int], Any]) -> Sparse | None:
    """What a module is, if the pool can compute its choice. `run` calls it on a few tokens that follow so many others.

    A compressor gives its first stream's rows, and a mask over them. An indexer gives positions.
    """
    compresses = isinstance(output, tuple) and len(output) == 2 and getattr(output[1], "dtype", None) is torch.bool
    rows, others = (streams[0], streams[1:]) if compresses else (None, streams)
    if len(others) > 1 or not (compresses or isinstance(output, torch.Tensor)):
        return None
    if not others:
        return Sparse(rows) if _sees_every_row(run, streams[0], output[1]) else None
    keys, ratio, notes = others[0], others[0].tokens_per_entry, Notes()
    if rows is not None and rows.tokens_per_entry != ratio:
        return None
    run(lambda *added: Sparse(rows, keys).keep(notes, *added), 0)
    if "weights" not in notes or notes["q"].ndim != 4 or notes["weights"].shape != notes["q"].shape[:3]:
        return None
    q, weights = notes["q"][0].to(keys.dtype), notes["weights"][0]
    # Its own choice among random keys shows how many it takes, and whether they are the best by `select`'s score.
    for past in _TRIAL_ENTRIES:
        trial = torch.randn(past + len(q), keys.width, generator=torch.Generator().manual_seed(0), device="cpu")
        trial = trial.to(q.device, keys.dtype)
        seen = _seen(run, keys, trial, past * ratio)
        chosen = seen if compresses else seen[:, ::ratio]
        if chosen.sum(1).max() <= past // 2:
            break
    else:
        return None
    positions = past * ratio + torch.arange(len(q), device=q.device)
    complete = torch.arange(len(trial), device=q.device) < (positions[:, None] + 1) // ratio
    chosen, scores = chosen & complete, index_scores(q, weights, trial)
    worst = scores.where(chosen, torch.inf).amin(1) + 1e-4 * scores.abs().amax(1)
    top_k = int(chosen[0].sum())
    if not top_k or (chosen.sum(1) != top_k).any() or (complete & ~chosen & (scores > worst[:, None])).any():
        return None
    entries = chosen.nonzero()[:, 1].view(len(q), top_k)
    for adds_unfinished in (False, True):
        sparse = Sparse(rows, keys, Choice(q.shape[1], top_k, adds_unfinished))
        if seen.equal(_as_mask(entries if compresses else sparse.tokens_of(entries, positions), seen.shape[1])):
            return sparse
    return None


def _sees_every_row(run: Callable[[Keep, int], Any], rows: Stream, first_mask: torch.Tensor) -> bool:
    (past, *_), ratio, tokens, device = _TRIAL_ENTRIES, rows.tokens_per_entry, first_mask.shape[1], first_mask.device
    trial = torch.zeros(1, rows.width, dtype=rows.dtype, device=device).expand(past + tokens, -1)
    complete = past + torch.arange(1, tokens + 1, device=device)[:, None] // ratio
    return _seen(run, rows, trial, past * ratio).equal(torch.arange(len(trial), device=device) < complete)


def _seen(run: Callable[[Keep, int], Any], keys: Stream, trial: torch.Tensor, past: int) -> torch.Tensor:
    """bool [tokens, a compressor's rows or else tokens]: what the module chooses, if `trial` are its index keys."""
    output = run(lambda stream, new, _: trial[None] if stream == keys else new[:, :1].expand(-1, len(trial), -1), past)
    return output[1][0] if isinstance(output, tuple) else _as_mask(output[0], len(trial) * keys.tokens_per_entry)


def _as_mask(indices: torch.Tensor, count: int) -> torch.Tensor:
    mask = torch.zeros(len(indices), count + 1, dtype=torch.bool, device=indices.device)
    return mask.scatter_(1, indices.long() % (count + 1), True)[:, :count]
