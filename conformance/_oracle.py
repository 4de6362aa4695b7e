"""Attention in float64, and how far a result may lie from it."""

import math
from dataclasses import dataclass

import torch

import hal

# One rounding in the queries' dtype. float32 has room for sums over long contexts, but none for TF32.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
_FLOAT32_SLACK = 2.0**-21
_QUERY_CHUNK = 128


@dataclass(frozen=True)
class Expected:
    """out: [queries, heads, value_dim]. lse: [queries, heads]. scores: [kv_heads, keys]. Each has its tolerance."""

    out: torch.Tensor
    out_tolerance: torch.Tensor
    lse: torch.Tensor
    lse_tolerance: torch.Tensor
    scores: torch.Tensor
    scores_tolerance: torch.Tensor


def attend(
    attention: hal.AttentionSpec,
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    scored: torch.Tensor | None = None,
) -> Expected:
    """One sequence. The last query and the last key are the same token.

    q: [queries, heads, dim], in the dtype that sets the tolerances. keys, values: float64 [keys, kv_heads, dim].
    sinks, slopes: [heads]. scored: bool [queries].
    """
    (count, heads, dim), (length, kv_heads, _) = q.shape, keys.shape
    rounding, group = ROUNDING[q.dtype], heads // kv_heads
    scale = 1 / math.sqrt(dim) if attention.scale is None else attention.scale
    queries = q.double().reshape(count, kv_heads, group, dim).permute(1, 2, 0, 3) * scale
    k, v = keys.permute(1, 2, 0).contiguous(), values.transpose(0, 1).contiguous()
    sink = torch.full((heads,), -math.inf) if sinks is None else sinks
    sink = sink.double().reshape(kv_heads, group, 1, 1)
    # The typical size of a logit's terms, by which the rounding of q and k moves it.
    spread = (queries.square() @ k.square().sum(-1)[:, None, :, None] / max(length, 1)).sqrt()
    floor = rounding / 32 * v.abs().sum(1)[:, None, None] / max(length, 1) + 1e-7
    scores = torch.zeros(kv_heads, length, dtype=torch.float64)
    scores_tolerance, parts = torch.zeros_like(scores), []

    def times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(left.flatten(1, 2) @ right, 1, left.shape[1:3])

    for start in range(0, max(count, 1), _QUERY_CHUNK):
        rows = slice(start, start + _QUERY_CHUNK)
        behind = torch.arange(length - count, length)[rows, None] - torch.arange(length)
        logits = times(queries[:, :, rows], k)
        if attention.softcap is not None:
            logits = (logits / attention.softcap).tanh() * attention.softcap
        if slopes is not None:
            logits -= slopes.double().reshape(kv_heads, group, 1, 1) * behind.abs()
        if attention.causal:
            logits.masked_fill_((behind < 0) | (behind >= (attention.window or length)), -math.inf)
        lse = torch.logaddexp(logits.logsumexp(-1, keepdim=True), sink)
        finite_lse = lse.nan_to_num(neginf=0.0)
        p = logits.sub_(finite_lse).exp_()
        out = times(p, v)
        p.square_()
        # Independent roundings add in quadrature: those of the weights, and those of the logits.
        weight, moment = p.sum(-1, keepdim=True), times(p, v.square())
        deviation = (moment - 2 * out * times(p, v) + out.square() * weight).clamp(min=0).sqrt()
        logit_error = 4 * rounding * spread[:, :, rows] + _FLOAT32_SLACK * finite_lse.abs()
        out_tolerance = rounding * (2.5 * out.abs() + 4 * moment.sqrt()) + logit_error * deviation + floor
        lse_tolerance = 2 * rounding + logit_error * weight.sqrt() + _FLOAT32_SLACK * finite_lse.abs()
        parts.append((out, out_tolerance * (weight > 0), lse, lse_tolerance))
        chosen = torch.ones_like(lse) if scored is None else scored[rows, None].double().expand_as(lse)
        scores += (chosen.flatten(1)[:, None] @ p.flatten(1, 2))[:, 0]
        scores_tolerance += ((chosen * (6 * rounding + 2 * logit_error)).flatten(1)[:, None] @ p.flatten(1, 2))[:, 0]
    out, out_tolerance, lse, lse_tolerance = (
        torch.cat(x, 2).flatten(0, 1).transpose(0, 1) for x in zip(*parts, strict=True)
    )
    return Expected(out, out_tolerance, lse[..., 0], lse_tolerance[..., 0], scores, scores_tolerance)
