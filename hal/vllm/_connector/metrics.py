"""The store's counters, on their way from the workers to vLLM's log and `/metrics`."""

import dataclasses
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

import hal


class Growth(KVConnectorStats):
    """Its `data` says by how much each counter of `hal.StoreStats` has grown. Those that have not are left out."""

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: KVConnectorStats) -> "Growth":
        return growth(hal.StoreStats(), hal.StoreStats(**self.data) + hal.StoreStats(**other.data))

    def reduce(self) -> dict[str, int | float]:
        return {name: round(value, 3) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


def growth(then: hal.StoreStats, now: hal.StoreStats) -> Growth:
    before = vars(then)
    return Growth({name: value - before[name] for name, value in vars(now).items() if value > before[name]})


class Counters(KVConnectorPromMetrics):
    """A Prometheus counter for each of the store's, summed over an engine's ranks."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        engines = per_engine_labelvalues
        self._counters = {}
        for name in (field.name for field in dataclasses.fields(hal.StoreStats)):
            about = f"kv-hal's prefix store: {name.replace('_', ' ')}."
            counter = self._counter_cls(name=f"vllm:kv_hal_store_{name}", documentation=about, labelnames=labelnames)
            self._counters[name] = {engine: counter.labels(*values) for engine, values in engines.items()}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[name][engine_idx].inc(value)
