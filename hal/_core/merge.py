"""Joins attention over two sets of keys."""

import math

import torch
from torch.compiler import is_dynamo_compiling

from hal._core.errors import HalError
from hal._core.memory import allocating
from hal._core.tensors import require_dense, require_tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def merge_states(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The attention over two disjoint sets of keys, from each set's result.

    out_a, out_b: [tokens, heads, dim]. lse_a, lse_b: float32 [tokens, heads], natural logarithms.
    A part whose LSE is -inf saw no key, and what its output holds is ignored.
    """
    # A graph's tensors have no memory to check.
    if is_dynamo_compiling() and out_a.shape == out_b.shape and lse_a.shape == lse_b.shape == out_a.shape[:-1]:
        return _merge(out_a, lse_a, out_b, lse_b)
    shape, device = tuple(require_dense("out_a", out_a).shape), out_a.device
    if not shape:
        raise HalError("out_a is a single number, but must be [tokens, heads, dim].")
    out_a = require_tensor("out_a", out_a, shape, _FLOATS, device)
    out_b = require_tensor("out_b", out_b, shape, (out_a.dtype,), device)
    lse_a = require_tensor("lse_a", lse_a, shape[:-1], (torch.float32, torch.float64), device)
    lse_b = require_tensor("lse_b", lse_b, shape[:-1], (lse_a.dtype,), device)
    with allocating("merge_states"):
        return _merge(out_a, lse_a, out_b, lse_b)


def _merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def share(out: torch.Tensor, lse: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        # The difference of two large LSEs is exact, where subtracting their rounded sum is not.
        weight = torch.sigmoid(lse - other)[..., None]
        return torch.where((lse == -math.inf)[..., None], 0.0, weight * out)

    out = share(out_a, lse_a, lse_b) + share(out_b, lse_b, lse_a)
    return out.to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
