"""Iluvatar's GPUs. This backend is a stub, which detects the device and computes with the reference's torch code."""

import dataclasses
from typing import Self

import torch

import hal
from hal_backends.reference import ReferenceBackend

__all__ = ["IluvatarBackend"]


class IluvatarBackend(ReferenceBackend):
    """A stub for Iluvatar's GPUs. With `device="cpu"`, its declarations can be checked without the device."""

    name = "iluvatar"
    priority = 90  # its torch presents the device as CUDA
    capabilities = dataclasses.replace(
        ReferenceBackend.capabilities,
        dtypes=("float16", "bfloat16"),
        query_dtypes=("float16", "bfloat16"),
        layouts=("HND",),
        block_sizes=(16,),
        mla=False,
        value_head_dim=False,
        per_head=False,
        strided=False,
    )

    def __init__(self, device: str | torch.device | None = None, arch: str | None = None) -> None:
        super().__init__("cuda" if device is None else device, arch)
        self.emulated = self.device.type == "cpu"

    def unavailable(self) -> str | None:
        if self.emulated:
            return None
        if self.device.type != "cuda":
            return f"Iluvatar's torch names its devices cuda, not {self.device}."
        if not hasattr(torch, "corex"):
            return "This torch is not Iluvatar's build. Install the CoreX SDK, and the torch that comes with it."
        if not torch.cuda.is_available() or self.device.index >= torch.cuda.device_count():
            return f"torch finds no Iluvatar GPU at {self.device}. Check the CoreX driver with ixsmi."
        return None

    def describe(self) -> dict[str, str]:
        return super().describe() | {"kernels": "plain torch (a stub)"}

    @classmethod
    def emulator(cls, arch: str | None = None) -> Self:
        return cls("cpu", arch)


@hal.hookimpl
def hal_backends() -> list[type[hal.Backend]]:
    return [IluvatarBackend]
