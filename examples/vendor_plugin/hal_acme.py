"""A vendor's first backend: its chip's limits, a write of its own, and the reference for the rest."""

import torch

import hal
from hal_backends.reference import ReferenceBackend


class AcmeBackend(ReferenceBackend):
    name = "acme"
    priority = 1  # raise it above the cpu backend's 10 once it is the faster choice
    device_type = "cpu"  # your torch device type
    capabilities = hal.Capabilities(
        dtypes=("bfloat16", "float16"),
        layouts=("HND",),
        block_sizes=(16, 32),
        head_dim_multiple=16,
        window=True,
        lse=True,
    )

    def describe(self) -> dict[str, str]:
        return {**super().describe(), "driver": "acme 1.0"}

    @torch.inference_mode()
    def store(self, layer: hal.LayerCache, key: torch.Tensor, value: torch.Tensor | None, slots: torch.Tensor) -> None:
        assert value is not None and layer.value is not None  # only MLA has none, and it is not declared
        real = slots >= 0
        blocks, offsets = slots[real] // layer.spec.block_size, slots[real] % layer.spec.block_size
        layer.key[blocks, :, offsets] = key[real]
        layer.value[blocks, :, offsets] = value[real]


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [AcmeBackend]
