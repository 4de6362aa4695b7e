"""A plan's work lists, key ranges and block ids on the device."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

import hal
from hal_backends._arithmetic import round_up
from hal_backends._gpu.layouts import HEADER_WORDS, Header, Item, Merge
from hal_backends._gpu.runtime import Runtime, StreamOrder
from hal_backends._gpu.schedule import Sizes, Work

_COLUMNS = len(Item), len(Item), len(Merge), len(Item)


class Lists(NamedTuple):
    """Flat views of one int32 buffer. The first four are work lists: a `Header`, and then records."""

    narrow: torch.Tensor
    wide: torch.Tensor
    merges: torch.Tensor
    spans: torch.Tensor
    key_ranges: torch.Tensor
    block_ids: torch.Tensor


class Buffers:
    """A plan's device memory. It never moves, so a graph that was captured over it sees every later upload."""

    def __init__(self, runtime: Runtime, sizes: Sizes, key_ranges: int, block_ids: int) -> None:
        self._runtime, self._order = runtime, StreamOrder(runtime)
        words = [HEADER_WORDS + count * columns for count, columns in zip(sizes, _COLUMNS, strict=False)]
        # Each list starts on 16 bytes, or Triton would compile again for each alignment that it met.
        lengths = [round_up(length, 4) for length in (*words, max(2 * key_ranges, 1))] + [max(block_ids, 1)]
        *self._starts, total = np.cumsum([0, *lengths]).tolist()
        if total >= 2**31:
            raise hal.HalError(f"This plan needs {total:,} table entries, over 2**31. Plan a smaller step or capacity.")
        try:
            with torch.inference_mode(False):
                self._whole = torch.empty(total, dtype=torch.int32, device=runtime.device)
                self.lists = Lists(*self._whole.split_with_sizes(lengths))
        except RuntimeError as error:
            raise hal.HalError(f"Cannot allocate {4 * total:,} bytes for a plan. Plan a smaller capacity.") from error

    @contextlib.contextmanager
    def uploading(self, work: Work, step: hal.Step) -> Iterator[None]:
        """Queues one copy from the host, and one more for ids on the device. Readers wait for the body's work too."""
        block_ids, (*list_starts, ranges_start, ids_start) = step.block_ids, self._starts
        staged = self._runtime.staging(ids_start + len(block_ids) * block_ids.is_cpu, torch.int32)
        host = staged.numpy()
        for records, start in zip(work[:4], list_starts, strict=True):
            host[start + Header.RECORDS], host[start + Header.TOKENS] = len(records), step.tokens
            host[start + HEADER_WORDS :][: records.size] = records.ravel()
        if step.key_ranges is not None:
            host[ranges_start:][: 2 * step.tokens] = step.key_ranges.numpy().ravel()
        if block_ids.is_cpu:
            host[ids_start:] = block_ids.numpy()
        self._order.before_write(self._whole)
        self._whole[: len(staged)].copy_(staged, non_blocking=True)
        if not block_ids.is_cpu:
            self.lists.block_ids[: len(block_ids)].copy_(block_ids)
        yield
        self._order.after_write()

    def await_upload(self) -> None:
        """Makes the current stream wait for the last upload, if that was on another."""
        self._order.before_read(self._whole)
