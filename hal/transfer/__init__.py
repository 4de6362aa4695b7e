"""Moves a sequence's KV cache between any two backends, layouts, block sizes, dtypes and TP degrees."""

from hal.transfer._manifest import SnapshotLayer
from hal.transfer._shard import HeadShard
from hal.transfer._snapshot import Snapshot, export_kv, import_kv

__all__ = ["HeadShard", "Snapshot", "SnapshotLayer", "export_kv", "import_kv"]
