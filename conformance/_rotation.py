"""The rotation of clause 5.6 as a float64 matrix, worked out element by element from its definition."""

import functools
import math

import torch

import hal

_FLOAT32_ERROR = 2.0**-19


def _sign(channel: int) -> int:
    bits = channel + 1
    bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
    return -1 if bits >> 31 else 1


@functools.lru_cache(maxsize=32)
def matrix(width: int) -> torch.Tensor:
    """[width, width]. A stored row is the written row times this."""
    power = width & -width
    odd = width // power
    angles = 2 * math.pi / odd * torch.outer(*[torch.arange(odd, dtype=torch.float64)] * 2)
    by_parity, columns = torch.tensor([(-1.0) ** bits.bit_count() for bits in range(power)]), torch.arange(power)
    hadamard = by_parity[columns[:, None] & columns]
    signs = torch.tensor([_sign(channel) for channel in range(width)])
    return signs[:, None] * torch.kron(angles.cos() + angles.sin(), hadamard.double()) / math.sqrt(width)


def _matrix_of(spec: hal.CacheSpec, width: int) -> torch.Tensor:
    if spec.latent_dim in (None, width):
        return matrix(width)
    return torch.block_diag(matrix(spec.value_dim), matrix(width - spec.value_dim))  # type: ignore[no-any-return]


def turned(spec: hal.CacheSpec, rows: torch.Tensor) -> torch.Tensor:
    """Rows [..., dim] as the cache holds them, which is as they are unless it is rotated."""
    return rows.double() @ _matrix_of(spec, rows.shape[-1]) if spec.rotate else rows


def turned_back(spec: hal.CacheSpec, rows: torch.Tensor) -> torch.Tensor:
    return rows.double() @ _matrix_of(spec, rows.shape[-1]).T if spec.rotate else rows


def slack(spec: hal.CacheSpec, rows: torch.Tensor) -> torch.Tensor | float:
    """How far a backend that turns the rows in float32 may be off in each of their elements."""
    return rows.square().sum(-1, keepdim=True).sqrt() * _FLOAT32_ERROR if spec.rotate else 0.0
