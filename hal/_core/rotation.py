"""The fixed orthogonal transform of `CacheSpec(rotate=True)`.

Saved caches depend on it, so it must never change. Clause 5.6 of the contract defines it.
"""

import math

import torch


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Rows [..., width] as a rotated cache stores them, in float32."""
    return _mix(rows.float() * _factors(rows.shape[-1], rows.device))


def unrotate(rows: torch.Tensor) -> torch.Tensor:
    """The inverse of `rotate`."""
    factors = _factors(rows.shape[-1], rows.device)
    return _mix(rows.float() * factors.abs()) * factors.sign()


def _factors(width: int, device: torch.device) -> torch.Tensor:
    """Each channel's sign over the root of `width`. It is not cached, because a tracer would leave a fake tensor."""
    signs = [_sign(channel) for channel in range(width)]
    return torch.tensor(signs, dtype=torch.float32, device=device) * math.pow(width, -0.5)


def _sign(channel: int) -> int:
    """The sign comes from the top bit of MurmurHash3's 32-bit finaliser."""
    bits = channel + 1
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
    return -1 if bits >> 31 else 1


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
