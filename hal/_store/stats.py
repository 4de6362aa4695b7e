"""The counters of a prefix store's client."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StoreStats:
    """What one client has done with its prefix store so far. Every counter only grows, and `+` adds two clients'."""

    records_written: int = 0
    """The records that reached the store."""
    bytes_written: int = 0
    """Their size."""
    records_read: int = 0
    """The sound records that came from the store."""
    bytes_read: int = 0
    """Their size."""
    records_dropped: int = 0
    """Those left unwritten, as the queue or the store had no room, the store was slow, or their start was gone."""
    bytes_dropped: int = 0
    """Their size."""
    records_failed: int = 0
    """Those whose write or read failed, or that were damaged."""
    bytes_failed: int = 0
    """Their size."""
    records_evicted: int = 0
    """The old records that this client deleted, to keep the store within its limit."""
    bytes_evicted: int = 0
    """Their size."""
    errors: int = 0
    """The calls of any kind that failed or timed out."""
    wait_seconds: float = 0.0
    """The time that callers spent waiting for the store."""

    def __add__(self, other: "StoreStats") -> "StoreStats":
        return StoreStats(**{name: value + getattr(other, name) for name, value in vars(self).items()})
