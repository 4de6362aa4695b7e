"""Which bytes of the sources' recurrent state make up a rank's own, at any TP degree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hal._core.dtypes import dtype_name
from hal._core.errors import HalError, UnsupportedError
from hal._core.fields import Field
from hal.transfer._manifest import Manifest
from hal.transfer._rows import Rows, as_bytes
from hal.transfer._shard import HeadShard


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
    source: int
    theirs: StateBytes
    ours: StateBytes


def match_states(
    states: Sequence[Sequence[Field]], shard: HeadShard, manifests: Sequence[Manifest]
) -> list[StatePiece]:
    """Raises unless the sources hold all the state of `shard`'s rank. The pieces are in the order of their sources."""
    for manifest in manifests:
        theirs, ours = ([sorted(x.name for x in fields) for fields in each] for each in (manifest.states, states))
        if theirs != ours:
            raise HalError(
                f"Recurrent state differs: the source has {_summary(theirs)}, but this side has {_summary(ours)}. "
                "Use pools that declare the same states on both sides."
            )
    if not states:
        return []
    sizes = sorted({manifest.layers[0].tp_size for manifest in manifests})
    if len(sizes) > 1:
        raise HalError(f"The sources have tp_size {sizes}. Recurrent state must come from the ranks of one group.")
    sources = {manifest.layers[0].tp_rank: source for source, manifest in enumerate(manifests)}
    pieces = []
    for layer, fields in enumerate(states):
        for field in fields:
            offered = {x.field() for manifest in manifests for x in manifest.states[layer] if x.name == field.name}
            if len(offered) > 1:
                raise HalError(f"The sources differ in state {field.name!r}. They must be parts of one sequence.")
            for rank, theirs_start, ours_start, size in state_runs(layer, offered.pop(), sizes[0], field, shard):
                if rank not in sources:
                    raise HalError(
                        f"The recurrent state of rank {rank} of {sizes[0]} is missing. "
                        "Include every rank that holds part of this rank's state."
                    )
                places = (StateBytes(layer, field.name, start, start + size) for start in (theirs_start, ours_start))
                pieces.append(StatePiece(sources[rank], *places))
    return sorted(pieces)


def _summary(names: list[list[str]]) -> str:
    kinds = " or ".join(dict.fromkeys(map(str, names)))
    return f"{len(names)} layers of {kinds}" if names else "none"


def state_runs(
    layer: int, theirs: Field, their_ranks: int, ours: Field, shard: HeadShard
) -> Iterator[tuple[int, int, int, int]]:
    """For each run of bytes of our field: the rank that holds it, its start there, its start here, and its size."""
    same_degree = their_ranks == shard.tp_size
    if same_degree and (theirs.shards is None or ours.shards is None):
        _require_alike(layer, theirs, ours, theirs.shape == ours.shape)
        yield shard.tp_rank, 0, 0, ours.nbytes
        return
    if theirs.shards is None or ours.shards is None:
        raise UnsupportedError(
            f"State {ours.name!r} of recurrent layer {layer} cannot move from tp_size {their_ranks} to "
            f"{shard.tp_size}, because its layout is not known. Give its Field shards=, or use the same TP degree."
        )
    whole_runs = [run * their_ranks for run in theirs.shards] == [run * shard.tp_size for run in ours.shards]
    _require_alike(layer, theirs, ours, whole_runs and theirs.shape[1:] == ours.shape[1:])
    item_bytes = ours.nbytes // ours.shape[0]
    their_base = our_start = 0
    for their_run, our_run in zip(theirs.shards, ours.shards, strict=True):
        position, end = shard.tp_rank * our_run, (shard.tp_rank + 1) * our_run  # in the run of all ranks together
        while position < end:
            rank, within = divmod(position, their_run)
            count = min(their_run - within, end - position)
            yield rank, (their_base + within) * item_bytes, our_start * item_bytes, count * item_bytes
            position, our_start = position + count, our_start + count
        their_base += their_run


def _require_alike(layer: int, theirs: Field, ours: Field, shapes_agree: bool) -> None:
    if theirs.dtype != ours.dtype or not shapes_agree:
        described = (f"{dtype_name(x.dtype)} {list(x.shape)} with shards {x.shards}" for x in (theirs, ours))
        raise HalError(
            f"State {ours.name!r} differs in recurrent layer {layer}: the source has {next(described)}, but this side "
            f"has {next(described)}. Use the same model and dtype on both sides, and pass each rank's shard."
        )
