"""AMD's detection, and each architecture's tiles and fp8 formats."""

from dataclasses import replace

import torch

from hal_backends._gpu.backend import TritonBackend
from hal_backends._gpu.tiles import Chip, Setting

_OCP_FP8 = "float8_e4m3fn", "float8_e5m2"

# Waves of 64 lanes, with MFMA instructions.
_CDNA = Chip(
    shared_bytes=64 << 10,
    narrow=Setting(16, 64, 4, 1),
    wide=Setting(128, 64, 8, 1),
    quantised=Setting(128, 32, 8, 1),
    large=Setting(64, 32, 4, 1),
    latent=Setting(16, 32, 4, 1),
    slow_bfloat16=True,
    options={"matrix_instr_nonkdim": 16},
)
# Waves of 32 lanes, with WMMA instructions and a quarter of the registers for each wave.
_RDNA = Chip(
    shared_bytes=64 << 10,
    narrow=Setting(16, 16, 4, 1),
    wide=Setting(64, 16, 4, 1),
    quantised=Setting(32, 16, 4, 1),
    large=Setting(16, 16, 4, 1),
    latent=Setting(16, 16, 4, 1),
    few_registers=True,
    slow_bfloat16=True,
)
_CHIPS = {
    "gfx90a": _CDNA,
    "gfx942": replace(_CDNA, fp8=("float8_e4m3fnuz",)),
    "gfx950": replace(_CDNA, fp8=_OCP_FP8, shared_bytes=160 << 10, slow_bfloat16=False),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"), _RDNA),
    **dict.fromkeys(("gfx1200", "gfx1201"), replace(_RDNA, fp8=_OCP_FP8)),
}


class RocmBackend(TritonBackend):
    """AMD's GPUs, on the Triton kernels. It needs torch's ROCm build.

    Attributes:
        chips: The tile sizes, shared memory and fp8 formats of each known chip, by its name.
        default_arch: The chip that the backend assumes when there is no device.
        triton_fix: A sentence that says how to install Triton for these GPUs.
    """

    name = "rocm"
    device_type = "cuda"  # as torch's ROCm build names it
    chips = _CHIPS
    archs = tuple(_CHIPS)
    default_arch = "gfx942"
    triton_fix = "Install torch 2.10 or newer for ROCm, which brings it."
    capabilities = replace(TritonBackend.capabilities, sends_from_device=True)

    def missing_device(self) -> str | None:
        """Returns why `device` is not an AMD GPU and how to mend that, or None if it is one."""
        if hasattr(torch, "corex") or not torch.version.hip:
            return "This torch is not built for ROCm. Install ROCm, and torch's ROCm build as pytorch.org describes."
        if not torch.cuda.is_available() or self.device.index >= torch.cuda.device_count():
            return f"torch finds no AMD GPU at {self.device}. Check the driver with amd-smi, and HIP_VISIBLE_DEVICES."
        return None

    def device_arch(self) -> str:
        """Returns the name of the device's chip, such as `gfx942`."""
        return str(torch.cuda.get_device_properties(self.device).gcnArchName).partition(":")[0]
