"""Compares an instruction set's kernels with plain torch, for one kind of work. A verdict lasts for the process."""

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import torch

import hal
from hal_backends._proof import attempt, samples
from hal_backends._proof.samples import Variant
from hal_backends._proof.selection_samples import selections

# Samples are a few times this long, so that both kernels go through several tiles and the narrow one folds splits.
_KEYS = 128
_MOST_HEADS = 3  # more KV heads run no other code

Job = Literal["rows", "attention", "select"]

_logger = logging.getLogger(__name__)
_lock = threading.Lock()
_verdicts: dict[tuple[str, "Work"], str | None] = {}


class Work(NamedTuple):
    """What one verdict is about. "rows" are writes and reads."""

    job: Job
    spec: hal.CacheSpec
    attention: hal.AttentionSpec | None = None

    def kind(self) -> "Work":
        """Without the numbers that may change from step to step, so that a request keeps its path and its bits."""
        heads = min(self.spec.num_kv_heads, _MOST_HEADS)
        spec = dataclasses.replace(self.spec, num_kv_heads=heads, block_size=16, layout=None, tokens_per_entry=1)
        if (rules := self.attention) is not None:
            heads *= rules.num_heads // self.spec.num_kv_heads
            names = "window", "chunk", "top_k", "softcap"
            reaches: dict[str, Any] = {name: getattr(rules, name) and 1 << 20 for name in names}
            rules = dataclasses.replace(rules, num_heads=heads, scale=spec.head_dim**-0.5, band=None, **reaches)
        return Work(self.job, spec, rules)

    def __str__(self) -> str:
        return f"{'writes and reads' if self.job == 'rows' else self.job} in {self.spec.dtype}"


def fault_of(isa: str, work: Work, backend_for: Callable[[str], hal.Backend]) -> str | None:
    """What the set gets wrong in this kind of work, or None. Attention needs right rows too, as a run may write."""
    if work.job == "attention" and (fault := fault_of(isa, Work("rows", work.spec), backend_for)):
        return fault
    work = work.kind()
    with _lock:
        if (isa, work) not in _verdicts:
            fault = _on_new_thread(lambda: next(filter(None, _faults(backend_for(isa), work)), None))
            _verdicts[isa, work] = fault
            if fault:
                _logger.warning(
                    "The cpu backend does not use its %s kernels for %s. %s Report this, with the output of "
                    "hal-conformance. The specs were %r and %r.",
                    *(isa, work, fault, work.spec, work.attention),
                )
        return _verdicts[isa, work]


def _on_new_thread(compare: Callable[[], str | None]) -> str | None:
    """Torch keeps its modes, autocast, default device and tracers by thread, so the caller's then see nothing."""
    result: Future[str | None] = Future()

    def run() -> None:
        try:
            result.set_result(compare())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="hal-cpu-proof")
    thread.start()
    thread.join()
    return result.result()


def _faults(backend: hal.Backend, work: Work) -> Iterator[str | None]:
    job, spec, attention = work
    dtypes = [spec.dtype] if spec.verbatim else backend.capabilities.query_dtypes
    for name in [attention.dtype] if attention and attention.dtype else dtypes:
        dtype = getattr(torch, str(name))
        if attention is None:
            rows = samples.Rows(backend.device, spec, dtype, torch.int64, 0)
            yield attempt(backend, "a write", functools.partial(rows.write_fault, backend))
            yield attempt(backend, "a read", functools.partial(rows.read_fault, backend))
            continue
        for batch in _batches(job, spec, attention, dtype):
            plan = backend.plan(batch.spec, batch.attention, batch.meta)
            yield attempt(backend, batch.name, functools.partial(batch.fault, plan))


def _batches(
    job: Job, spec: hal.CacheSpec, attention: hal.AttentionSpec, dtype: torch.dtype
) -> Iterator[samples.Batch]:
    """Whatever a run may ask for, since a plan's path must not change between two runs."""
    device, mask = torch.device("cpu"), torch.bool if attention.mask else None
    first = Variant(dtype, "HND", False, mask, lse=True, scores=True)
    other = first._replace(layout="NHD", mask=mask and torch.float32, head_indices=bool(attention.top_k))
    if job == "select":
        for variant in (first, other) if mask else (first,):
            yield from selections(device, spec, attention, variant, _KEYS // 2)
        return
    yield from samples.batches(device, spec, attention, first, _KEYS)
    many = 6 if attention.top_k else 128 * spec.num_kv_heads // attention.num_heads + 2
    spec = dataclasses.replace(spec, layout=other.layout, block_size=7)
    lengths = [(2 * _KEYS + 41, many), (_KEYS + 13, 1)]
    yield samples.Batch("a later chunk", device, spec, samples.sample_attention(attention, _KEYS + 9), other, lengths)
