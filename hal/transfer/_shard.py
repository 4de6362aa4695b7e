"""Which KV heads a tensor-parallel rank owns."""

from dataclasses import dataclass

from hal._core import values
from hal._core.errors import HalError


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
