"""Rotary position embeddings for the queries and the appended keys."""

from typing import Any

import torch

import hal


def tables(rotary_cos: object, rotary_sin: object, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The checked cosines and sines, each `[positions, rotary_dim / 2]`."""
    cos, sin = hal.as_tensor(rotary_cos, "rotary_cos"), hal.as_tensor(rotary_sin, "rotary_sin")
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[3]:
        raise hal.HalError(
            f"rotary_cos has shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}, but both must be "
            f"[positions, rotary_dim / 2], with a rotary_dim of at most {q.shape[3]}."
        )
    if not all(x.is_floating_point() and x.device == q.device for x in (cos, sin)):
        raise hal.HalError(f"rotary_cos and rotary_sin must be floats on {q.device}. Convert them with .to().")
    return cos.detach(), sin.detach()


def rotated(
    rows: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor, interleaved: Any
) -> torch.Tensor:
    """Turns rows `[seqs, tokens, heads, dim]` in float32, at positions `[seqs, tokens or 1]`."""
    half = cos.shape[1]
    cos, sin = cos[positions].float()[:, :, None], sin[positions].float()[:, :, None]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    x, y, turned = rows[..., first], rows[..., second], rows.clone(memory_format=torch.contiguous_format)
    turned[..., first] = torch.addcmul(x * cos, y, sin, value=-1)
    turned[..., second] = torch.addcmul(x * sin, y, cos)
    return turned
