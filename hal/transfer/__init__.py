"""Moves a sequence's KV cache between any two backends, layouts, block sizes, dtypes and TP degrees."""

from hal.transfer._channel.channel import Channel, LayerStream
from hal.transfer._rows.manifest import SnapshotLayer
from hal.transfer._rows.shards import HeadShard
from hal.transfer._shared import attach, share
from hal.transfer._snapshot.snapshot import Snapshot, export_kv, import_kv
from hal.transfer._transports.distributed import TransferError

__all__ = [
    "Channel",
    "HeadShard",
    "LayerStream",
    "Snapshot",
    "SnapshotLayer",
    "TransferError",
    "attach",
    "export_kv",
    "import_kv",
    "share",
]
