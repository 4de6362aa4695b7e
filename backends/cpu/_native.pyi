import enum
from collections.abc import Sequence

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 3
    float8_e5m2 = 4
    float8_e4m3fnuz = 5
    int8 = 6
    int4 = 7

class Scales(enum.Enum):
    none = 0
    layer = 1
    token = 2

def supported_isas() -> list[str]: ...

class Layer:
    def __init__(
        self,
        isa_index: int,
        format: Format,
        scales: Scales,
        per_head: bool,
        has_value: bool,
        sizes: Sequence[int],
        byte_strides: Sequence[Sequence[int]],
        /,
    ) -> None: ...
    def copy_rows(
        self,
        inward: bool,
        addresses: Sequence[int],
        slots: int,
        is_int64: bool,
        count: int,
        dtype: Format,
        key: int,
        key_strides: Sequence[int],
        value: int,
        value_strides: Sequence[int],
        threads: int,
        /,
    ) -> None: ...

class Plan:
    def __init__(
        self,
        kv_heads: int,
        group: int,
        scale: float,
        causal: bool,
        window: int,
        softcap: float,
        block_size: int,
        blocks_needed: int,
        sizes: Sequence[int],
        block_ids: int,
        table_starts: int,
        kv_lens: int,
        q_lens: int,
        /,
    ) -> None: ...
    def run(
        self,
        layer: Layer,
        addresses: Sequence[int],
        dtype: Format,
        q: int,
        q_strides: Sequence[int],
        out: int,
        out_strides: Sequence[int],
        lse: int,
        sinks: int,
        slopes: int,
        scores: int,
        score_strides: Sequence[int],
        chosen: int,
        threads: int,
        /,
    ) -> None: ...
