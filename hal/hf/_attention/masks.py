"""The mask that a model gets with attn_implementation="kv_hal": a formula, until something reads its numbers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from hal._core.errors import UnsupportedError

_MOST_CELLS_AT_ONCE = 1 << 22
FARTHEST = 1 << 20


class Reach(NamedTuple):
    """Causal attention with this window or chunk equals the mask, for sequences of up to `limit` tokens."""

    window: int | None = None
    chunk: int | None = None
    limit: int | None = None


class Formula:
    """Which keys each query sees, as the arguments of transformers' mask functions state it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        self.shape: tuple[int, int, int] = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
        self.device = torch.device(arguments.get("device", "cpu"))
        # A static cache counts in tensors, which it goes on to change in place.
        self.first_query, self.first_key = int(arguments.get("q_offset", 0)), int(arguments.get("kv_offset", 0))
        self._arguments |= {"q_offset": self.first_query, "kv_offset": self.first_key}
        rule = self._rule = arguments.get("mask_function", masking_utils.causal_mask_function)
        ends_together = self.first_query + self.shape[1] == self.first_key + self.shape[2]
        # With this flag, transformers says that the rule is the causal one until the keys fill a window or a chunk.
        local = arguments.get("local_size")
        is_short = local and arguments.get("allow_is_causal_skip") and self.first_key + self.shape[2] < local
        self.is_causal = bool(rule is masking_utils.causal_mask_function or is_short) and ends_together
        """Padding apart, the queries are the last keys, and each sees itself and all before it."""
        self.is_full = rule is masking_utils.bidirectional_mask_function
        """Padding apart, every query sees every key."""
        is_chunked = local and local == getattr(arguments.get("config"), "attention_chunk_size", None)
        self.chunk: int | None = local if is_chunked else None
        self.has_attention_mask = arguments.get("attention_mask") is not None
        self.kept = self._kept(arguments.get("attention_mask"))
        """bool [batch, keys]: the keys that are not padding. It is None if there is no padding."""
        self.memo: dict[object, Any] = {}
        """What the layers of one forward pass work out from it, and share."""
        self.last_call: Any = None
        """The forms and options of the last call with this mask, and its `repeat`, if it can be repeated."""
        self.unread = True
        """Until the mask's numbers are read they cannot have been changed, so the formula is all that it says."""
        self._numbers: torch.Tensor | None = None

    def of_last(self, queries: int) -> "Formula":
        if queries == self.shape[1]:
            return self
        if queries not in self.memo:
            first = self.first_query + self.shape[1] - queries
            self.memo[queries] = Formula(self._arguments | {"q_offset": first, "q_length": queries})
        last: Formula = self.memo[queries]
        return last

    def without_chunks(self) -> "Formula":
        return Formula(self._arguments | {"mask_function": masking_utils.causal_mask_function}) if self.chunk else self

    def _kept(self, attention_mask: torch.Tensor | None) -> torch.Tensor | None:
        if (kept := attention_mask) is None:
            return None
        first, keys = self.first_key, self.shape[2]
        if first or kept.shape[1] != keys:
            kept = masking_utils.prepare_padding_mask(kept, keys, first)[:, first : first + keys]
        kept = kept if kept.dtype is torch.bool else kept.bool()
        return None if kept.all() else kept

    def first_keys(self) -> tuple[int, ...] | None:
        """Where each sequence's keys begin, or () if at 0. It is None if any padding is not on the left."""
        if self.kept is None:
            return ()
        rows, keys = [row.tobytes() for row in self.kept.cpu().numpy()], self.shape[2]
        firsts = tuple([row.count(0) for row in rows])
        return (
            firsts if all(row.rfind(0) + 1 == first < keys for row, first in zip(rows, firsts, strict=True)) else None
        )

    def numbers(self) -> torch.Tensor:
        """[batch, 1, queries, keys], as eager attention takes it."""
        if self._numbers is None:
            self.last_call = None
            self.unread, self._numbers = False, masking_utils.eager_mask(**self._arguments)
        return self._numbers

    def is_unchanged(self) -> bool:
        return self.unread or self.numbers().equal(masking_utils.eager_mask(**self._arguments))

    def in_parts(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of queries, each with its bool [batch, queries, keys], so that a long prompt takes little memory."""
        batch, queries, keys = self.shape
        count = max(1, _MOST_CELLS_AT_ONCE // (batch * keys))
        for start in range(0, queries, count):
            part = {"q_offset": self.first_query + start, "q_length": min(count, queries - start)}
            yield slice(start, start + count), masking_utils.sdpa_mask(**self._arguments | part)[:, 0]

    def key_ranges(self) -> torch.Tensor | None:
        """[batch, queries, 2], or None if some query's keys are not one unbroken run."""
        _, queries, keys = self.shape
        if self.is_causal or self.is_full:
            if (unpadded := _runs(self._real_keys()[:, None])) is None:
                return None
            ranges = unpadded.expand(-1, queries, -1)
            if self.is_causal:
                ranges = ranges.minimum(torch.arange(keys - queries + 1, keys + 1, device=self.device)[:, None])
            return ranges
        parts = []
        for _, seen in self.in_parts():
            if (part := _runs(seen)) is None:
                return None
            parts.append(part)
        return torch.cat(parts, 1)

    def is_causal_within(self, window: int | None, chunk: int | None) -> bool:
        """Whether, with the padding taken out, this is causal attention with that window or chunk."""
        if self.is_causal and (keys := self.shape[2]) <= (window or keys) and keys <= (chunk or keys):
            return True
        kept, queries = self._real_keys(), self.shape[1]
        positions = kept.cumsum(1) - 1
        for part, seen in self.in_parts():
            last = positions[:, -queries:][:, part, None]
            first = last - window + 1 if window else torch.zeros_like(last)
            first = first.maximum(last - last % chunk) if chunk else first
            causal = kept[:, None] & (first <= positions[:, None]) & (positions[:, None] <= last)
            if ((causal != seen) & kept[:, -queries:][:, part, None]).any():
                return False
        return True

    @functools.cached_property
    def reach(self) -> Reach:
        """Asks the rule about positions far beyond any input, since some models state their window nowhere else."""

        def sees(*indices: torch.Tensor) -> torch.Tensor:
            with _EndlessTables():
                seen: torch.Tensor = self._rule(zero, zero, *indices)
            return seen

        zero, positions = (
            torch.zeros((), dtype=torch.int64, device=self.device),
            torch.arange(FARTHEST, device=self.device),
        )

        def is_causal(query: int, window: int) -> bool:
            keys = torch.arange(query + 66, device=self.device)
            return bool((sees(zero + query, keys) == ((keys <= query) & (keys > query - window))).all())

        blind = (~sees(positions, zero).expand(FARTHEST)).nonzero()
        span = int(blind[0]) if len(blind) else FARTHEST
        if not span or not all(is_causal(min(query, span - 1), span) for query in (0, 1, 2, 7, 100, span // 2, span)):
            raise UnsupportedError("its attention mask is not causal")
        if span == FARTHEST:
            return Reach()
        later = span, span + 1, 2 * span - 1, 2 * span, 3 * span + 5
        if all(is_causal(query, span) for query in later):
            return Reach(window=span)
        if all(is_causal(query, query % span + 1) for query in later):
            return Reach(chunk=span)
        return Reach(limit=span)

    def _real_keys(self) -> torch.Tensor:
        return torch.ones(self.shape[::2], dtype=torch.bool, device=self.device) if self.kept is None else self.kept


class _EndlessTables(TorchFunctionMode):
    """Extends the tables in which a rule looks tokens up, such as each token's image, by repeating their last item."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            if all(isinstance(index, torch.Tensor) for index in indices):
                args = (
                    table,
                    tuple(index.clamp_max(size - 1) for index, size in zip(indices, table.shape, strict=False)),
                )
        return function(*args, **(kwargs or {}))


def _runs(seen: torch.Tensor) -> torch.Tensor | None:
    """The begin and end [..., 2] of the one run of True in each of [..., keys], or None if any has several."""
    begins, counts = seen.view(torch.uint8).argmax(-1), seen.sum(-1)
    runs = (seen[..., 1:] & ~seen[..., :-1]).sum(-1) + seen[..., 0]
    return None if (runs > 1).any() else torch.stack([begins, begins + counts], -1)


class LazyMask(torch.Tensor):
    """The last `queries` of a Formula. To the model it is eager attention's mask, which it may read or change."""

    formula: Formula
    sizes: tuple[int, int, int]
    """Its batch, queries and keys. Every layer asks, and a subclass's `shape` is slow."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    def __new__(cls, formula: Formula, queries: int, dtype: torch.dtype) -> Self:
        batch, _, keys = formula.shape
        mask = cls._make_wrapper_subclass(cls, (batch, 1, queries, keys), dtype=dtype, device=formula.device)
        mask.formula, mask.sizes = formula, (batch, queries, keys)
        return mask

    def numbers(self) -> torch.Tensor:
        return self.formula.numbers()[:, :, self.formula.shape[1] - self.shape[2] :]

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if (
            function is torch.ops.aten.cat.default
            and type(args[0][0]) is cls
            and not any(each.numel() for each in args[0][1:])
        ):
            return cls(args[0][0].formula, args[0][0].shape[2], args[0][0].dtype)  # no compressed rows were added
        if not kwargs and (queries := _last_queries(function, *args)):
            return cls(args[0].formula, queries, args[0].dtype)
        args, kwargs = tree_map_only(cls, cls.numbers, (args, kwargs or {}))
        return function(*args, **kwargs)


def _last_queries(function: Any, mask: Any, *args: Any) -> int | None:
    """How many queries an operation keeps, if all that it does is to drop the first ones, as Gemma-4 does."""
    if function is torch.ops.aten.alias.default:
        return int(mask.shape[2])
    if function is not torch.ops.aten.slice.Tensor or len(args) != 3:
        return None
    axis, kept = args[0], range(mask.shape[args[0]])[args[1] : args[2]]
    if len(kept) == mask.shape[axis]:
        return int(mask.shape[2])
    return len(kept) if axis == 2 and kept.stop == mask.shape[2] else None
