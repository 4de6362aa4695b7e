import enum
from collections.abc import Sequence

import torch

import hal

has_shortcut: bool

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 3
    float8_e5m2 = 4
    float8_e4m3fnuz = 5
    int8 = 6
    int4 = 7
    nvfp4 = 8
    mxfp4 = 9
    fp8_ds_mla = 10

class Scales(enum.Enum):
    none = 0
    fixed = 1
    token = 2

def supported_isas(wanted: str = "") -> list[str]: ...

class Isa:
    @staticmethod
    def named(name: str, /) -> Isa: ...

class Layer:
    def __init__(
        self,
        isa: Isa,
        formats: Sequence[Format],
        scales: Scales,
        per_head: bool,
        mla: bool,
        rotate: bool,
        sizes: Sequence[int],
        byte_strides: Sequence[Sequence[int]],
        /,
    ) -> None: ...
    def stand_for(self, layer: hal.LayerCache, /) -> None: ...
    def copy_rows(
        self,
        inward: bool,
        addresses: Sequence[int | None],
        slots: int,
        is_int64: bool,
        count: int,
        dtype: Format,
        key: int,
        key_strides: Sequence[int],
        value: int | None,
        value_strides: Sequence[int],
        threads: int,
        /,
    ) -> None: ...

class Options:
    def __init__(
        self,
        kv_heads: int,
        group: int,
        scale: float,
        softcap: float,
        causal: bool,
        window: int,
        chunk: int,
        top_k: int,
        mask: bool,
    ) -> None: ...

class Mask:
    def __init__(self, data: int, is_bool: bool, shape: Sequence[int], strides: Sequence[int], /) -> None: ...

class Scores:
    def __init__(self, data: int, strides: Sequence[int], chosen: int | None, /) -> None: ...

class Plan:
    def __init__(
        self,
        options: Options,
        block_size: int,
        blocks_needed: int,
        sizes: Sequence[int],
        block_ids: int,
        table_starts: int,
        kv_lens: int,
        q_lens: int,
        key_ranges: int | None,
        /,
    ) -> None: ...
    def select(
        self,
        layer: Layer,
        addresses: Sequence[int | None],
        dtype: Format,
        q: int,
        q_strides: Sequence[int],
        weights: int,
        mask: Mask | None,
        out: int,
        threads: int,
        /,
    ) -> None: ...
    def run(
        self,
        layer: Layer,
        addresses: Sequence[int | None],
        dtype: Format,
        q: int,
        q_strides: Sequence[int],
        out: int,
        out_strides: Sequence[int],
        lse: int | None,
        sinks: int | None,
        slopes: int | None,
        mask: Mask | None,
        indices: int | None,
        indices_by_head: bool,
        scores: Scores | None,
        threads: int,
        /,
    ) -> None: ...

class Shortcut:
    def __init__(
        self,
        plan: Plan,
        isa: Isa,
        layer_class: type[hal.LayerCache],
        layers: dict[str, Layer],
        geometry: object,
        head_dim: int,
        value_dim: int,
        query_dtypes: Sequence[Format],
        /,
    ) -> None: ...
    def run(self, q: object, layer: object, out: object, write: object, /) -> torch.Tensor | None: ...
    def run_uncached(self, q: object, key: object, value: object, /) -> torch.Tensor | None: ...
    def advanced(self, longer_blocks: bool, /) -> Shortcut | None: ...
