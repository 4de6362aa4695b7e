"""Which KV heads a tensor-parallel rank owns, and which bytes of other ranks' recurrent state make up its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from hal._core import values
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field
from hal._core.formats import dtype_name
from hal.transfer._rows.packed import Rows, as_bytes


@dataclass(frozen=True)
class HeadShard:
    """One rank's share of a layer's KV heads under tensor parallelism.

    Attributes:
        total_kv_heads: The layer's KV heads on all ranks together. An MLA layer has one, which is whole on every rank.
        tp_size: The number of ranks.
        tp_rank: This rank's number among them.

    Raises:
        HalError: If neither of `total_kv_heads` and `tp_size` divides the other, or the rank is out of range.
    """

    total_kv_heads: int
    tp_size: int = 1
    tp_rank: int = 0

    def __post_init__(self) -> None:
        total, size = values.integer("total_kv_heads", self.total_kv_heads), values.integer("tp_size", self.tp_size)
        rank = values.integer("tp_rank", self.tp_rank, least=0, most=size - 1)
        if total % size and size % total:
            raise HalError(f"{total} KV heads cannot be split over tp_size {size}. One must divide the other.")
        for name, value in (("total_kv_heads", total), ("tp_size", size), ("tp_rank", rank)):
            object.__setattr__(self, name, value)

    @property
    def heads(self) -> range:
        """The global numbers of its heads. With more ranks than heads, neighbouring ranks hold the same one."""
        first = self.tp_rank * self.total_kv_heads // self.tp_size
        return range(first, first + max(1, self.total_kv_heads // self.tp_size))


class StateBytes(NamedTuple):
    """Neighbouring bytes of one field of one recurrent layer."""

    layer: int
    name: str
    start: int
    stop: int

    def of(self, states: Sequence[Rows]) -> torch.Tensor:
        """Those bytes of contiguous states, as a view."""
        return as_bytes(states[self.layer][self.name])[self.start : self.stop]

    def cut(self, most_bytes: int) -> Iterator["StateBytes"]:
        for start in range(self.start, self.stop, most_bytes):
            yield self._replace(start=start, stop=min(start + most_bytes, self.stop))


class StatePiece(NamedTuple):
    """Bytes of our state, and where the rank or the snapshot `source` has them."""

    source: int
    theirs: StateBytes
    ours: StateBytes


def state_pieces(layer: int, theirs: Field, their_ranks: int, ours: Field, shard: HeadShard) -> Iterator[StatePiece]:
    """The pieces that make up our field, each from one of their ranks."""
    same_degree = their_ranks == shard.tp_size
    if same_degree and (theirs.shards is None or ours.shards is None):
        _require_alike(layer, theirs, ours, theirs.shape == ours.shape)
        yield StatePiece(shard.tp_rank, whole := StateBytes(layer, ours.name, 0, ours.nbytes), whole)
        return
    if theirs.shards is None or ours.shards is None:
        raise UnsupportedError(
            f"State {ours.name!r} of recurrent layer {layer} cannot move from tp_size {their_ranks} to "
            f"{shard.tp_size}, because its layout is not known. Give its Field shards=, or use the same TP degree."
        )
    whole_runs = [run * their_ranks for run in theirs.shards] == [run * shard.tp_size for run in ours.shards]
    _require_alike(layer, theirs, ours, whole_runs and theirs.shape[1:] == ours.shape[1:])
    size = ours.nbytes // ours.shape[0]
    their_base = our_start = 0
    for their_run, our_run in zip(theirs.shards, ours.shards, strict=True):
        position, end = shard.tp_rank * our_run, (shard.tp_rank + 1) * our_run  # in the run of all ranks together
        while position < end:
            rank, within = divmod(position, their_run)
            count = min(their_run - within, end - position)
            starts = their_base + within, our_start
            yield StatePiece(rank, *(StateBytes(layer, ours.name, x * size, (x + count) * size) for x in starts))
            position, our_start = position + count, our_start + count
        their_base += their_run


def _require_alike(layer: int, theirs: Field, ours: Field, shapes_agree: bool) -> None:
    if theirs.dtype != ours.dtype or not shapes_agree:
        described = (f"{dtype_name(x.dtype)} {list(x.shape)} with shards {x.shards}" for x in (theirs, ours))
        raise HalError(
            f"State {ours.name!r} differs in recurrent layer {layer}: the source has {next(described)}, but this side "
            f"has {next(described)}. Use the same model and dtype on both sides, and pass each rank's shard."
        )
