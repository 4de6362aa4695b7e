"""A plan's work lists and block tables on the device."""

from typing import NamedTuple

import torch

import hal
from hal_backends._gpu.layouts import Item, Merge, Span
from hal_backends._gpu.runtime import Runtime, StreamOrder
from hal_backends._gpu.schedule import Sizes, Work

_COLUMNS = len(Item), len(Item), len(Merge), len(Span)


class Lists(NamedTuple):
    """Views of one int32 buffer. The records are [count, columns], and the tables flat."""

    narrow: torch.Tensor
    wide: torch.Tensor
    merges: torch.Tensor
    spans: torch.Tensor
    tables: torch.Tensor


class Buffers:
    """Their addresses and sizes never change, so a graph that was captured over them sees every later upload."""

    def __init__(self, runtime: Runtime, sizes: Sizes, table_entries: int) -> None:
        self.sizes = sizes
        self._runtime, self._order = runtime, StreamOrder(runtime)
        # Each list starts on 16 bytes, or Triton would compile again for each alignment that it met.
        self._lengths = [-(-count * columns // 4) * 4 for count, columns in zip(sizes, _COLUMNS, strict=False)]
        total = sum(self._lengths) + max(table_entries, 1)
        if total >= 2**31:
            raise hal.HalError(f"This plan needs {total:,} table entries, over 2**31. Plan a smaller step or capacity.")
        try:
            with torch.inference_mode(False):
                self.whole = torch.empty(total, dtype=torch.int32, device=runtime.device)
                self.lists = self.views(self.whole)
        except RuntimeError as error:
            raise hal.HalError(f"Cannot allocate {4 * total:,} bytes for a plan. Plan a smaller capacity.") from error

    def views(self, whole: torch.Tensor) -> Lists:
        start, lists = 0, []
        for count, columns, length in zip(self.sizes, _COLUMNS, self._lengths, strict=False):
            lists.append(whole[start : start + count * columns].view(count, columns))
            start += length
        return Lists(*lists, whole[start:])  # type: ignore[call-arg]

    def upload(self, work: Work, tables: torch.Tensor) -> None:
        """Queues one copy from the host, and one more for tables that are on the device already."""
        records, on_host = sum(self._lengths), tables.is_cpu
        staged = self._runtime.staging(records + tables.numel() * on_host, torch.int32)
        host, start = staged.numpy(), 0
        host[:records] = 0
        for listed, length in zip(work[:4], self._lengths, strict=True):
            host[start : start + listed.size] = listed.ravel()
            start += length
        if on_host:
            host[records:] = tables.numpy().ravel()
        self._order.before_write(self.whole)
        self.whole[: len(staged)].copy_(staged, non_blocking=True)
        if not on_host:
            self.lists.tables[: tables.numel()].copy_(tables.flatten())
        self._order.after_write()

    def await_upload(self) -> None:
        """Makes the current stream wait for the last upload, if that was on another."""
        self._order.before_read(self.whole)
