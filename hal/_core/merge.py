"""Joins attention over two sets of keys."""

import math

import torch
from torch.compiler import is_dynamo_compiling

from hal._core.errors import HalError
from hal._core.memory import allocating
from hal._core.tensors import require_dense, require_tensor
from hal._core.tracing import graph_tensors

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def merge_states(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Combines the results of attention over two disjoint sets of keys into the result over all of them.

    A part whose LSE is -inf saw no key, and its output is ignored. If the model has attention sinks, give them to the
    run of only one part.

    Args:
        out_a: The output over the first set, `[tokens, heads, dim]`.
        lse_a: Its LSE from `run(return_lse=True)`, float32 `[tokens, heads]`.
        out_b: The output over the second set, with the shape and dtype of `out_a`.
        lse_b: Its LSE, with the shape and dtype of `lse_a`.

    Returns:
        The output and the LSE over both sets, in the shapes and dtypes of the arguments.

    Raises:
        HalError: If the tensors' shapes, dtypes or devices do not agree.
    """
    if is_dynamo_compiling():  # a graph's tensors have no memory to check
        out_a, lse_a, out_b, lse_b = graph_tensors((out_a, lse_a, out_b, lse_b))
        if out_a.shape == out_b.shape and lse_a.shape == lse_b.shape == out_a.shape[:-1]:
            return _merge(out_a, lse_a, out_b, lse_b)
    out_a = require_dense("out_a", out_a)
    shape, device = tuple(out_a.shape), out_a.device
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
