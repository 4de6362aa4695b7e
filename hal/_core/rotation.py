"""The fixed orthogonal transform of `CacheSpec(rotate=True)`.

Saved caches depend on it, so it must never change. Clause 5.6 of the contract defines it.
"""

import functools

import numpy as np
import torch


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Rows [..., width] as a rotated cache stores them, in float32."""
    return _mix(rows.float() * _factors(rows.shape[-1]).to(rows.device))


def unrotate(rows: torch.Tensor) -> torch.Tensor:
    """The inverse of `rotate`."""
    factors = _factors(rows.shape[-1]).to(rows.device)
    return _mix(rows.float() * factors.abs()) * factors.sign()


@functools.lru_cache(maxsize=64)
def _factors(width: int) -> torch.Tensor:
    """Each channel's sign over the root of `width`. The sign is the top bit of MurmurHash3's 32-bit finaliser."""
    bits = np.arange(1, width + 1, dtype=np.uint32)
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    with torch.inference_mode(False):
        return torch.from_numpy(np.where(bits >> 31, -(width**-0.5), width**-0.5).astype(np.float32))


def _mix(rows: torch.Tensor) -> torch.Tensor:
    """Views each row as [odd, power of two], and gives it a Hartley and a Walsh-Hadamard transform, unscaled."""
    width = rows.shape[-1]
    power = width & -width
    if power < width and rows.numel():
        spectrum = torch.fft.fft(rows.unflatten(-1, (-1, power)), dim=-2)
        rows = (spectrum.real - spectrum.imag).flatten(-2)
    for level in range(power.bit_length() - 1):
        low, high = rows.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        rows = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return rows
