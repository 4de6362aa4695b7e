"""Attention in float64, and how far a result may lie from it.

The tolerances are tight enough to refuse TF32, or an output that is 2% off in bfloat16. Over a rotated cache, keys with
a common bias all share the error of a query that was rounded to 16 bits after its rotation, and the LSE shows that.
"""

import math
from dataclasses import dataclass

import torch

import hal
from hal_conformance import _rotation as rotation

# One rounding in the queries' dtype. float32 has room for sums over long contexts, but none for TF32.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2.0**-11, torch.bfloat16: 2.0**-8}
_FLOAT32_SLACK = 2.0**-21
_LOGITS_AT_ONCE = 2**17
_FEWEST_QUERIES_AT_ONCE = 16


@dataclass(frozen=True)
class Expected:
    """out: [queries, heads, value_dim]. lse: [queries, heads]. scores: [kv_heads, keys]. Each has its tolerance."""

    out: torch.Tensor
    out_tolerance: torch.Tensor
    lse: torch.Tensor
    lse_tolerance: torch.Tensor
    scores: torch.Tensor
    scores_tolerance: torch.Tensor


@dataclass(frozen=True)
class Rules:
    """What decides, besides the AttentionSpec, which keys a query sees.

    positions: [keys], rising by one. held: bool [keys]; the others are padding, and hold zeros.
    ranges: [queries, 2]. mask: [queries, heads or 1, width]. indices: [queries, top_k].
    """

    positions: torch.Tensor
    held: torch.Tensor
    ranges: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    indices: torch.Tensor | None = None


def attend(
    attention: hal.AttentionSpec,
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None = None,
    slopes: torch.Tensor | None = None,
    scored: torch.Tensor | None = None,
    rules: Rules | None = None,
    spec: hal.CacheSpec | None = None,
) -> Expected:
    """Computes attention for one sequence, or for several of one size if every tensor has a leading axis for them.

    The last query and the last key are the same token.
    q: [queries, heads, dim], in the dtype that sets the tolerances. keys, values: float64 [keys, kv_heads, dim].
    sinks, slopes: [heads]. scored: bool [queries], or None for no scores.
    spec: the cache's, whose rotation moves rounding errors about.
    """
    (count, heads, dim), (length, kv_heads, _) = q.shape[-3:], keys.shape[-3:]
    rules = rules or Rules(torch.arange(length), torch.ones(length, dtype=torch.bool))
    rounding = ROUNDING[q.dtype]
    scale = 1 / math.sqrt(dim) if attention.scale is None else attention.scale

    # From here on, the last axes are [kv_heads, queries, group, keys or dim].
    queries = _grouped(q.double() * scale, kv_heads)
    k, v = keys.transpose(-3, -2).contiguous().mT, values.transpose(-3, -2).contiguous()
    squared_v = v.square()
    sink = torch.tensor(-math.inf) if sinks is None else _grouped(sinks.double()[..., None, :, None], kv_heads)
    held = rules.held.sum(-1).clamp(min=1)[..., None, None, None, None]
    # The typical size of a logit's terms, by which the rounding of q and k moves it.
    spread = _spread(queries, k, held)
    if spec is not None and spec.rotate:
        spread = spread.maximum(_spread(rotation.turned(spec, queries), rotation.turned(spec, k.mT).mT, held))
    floor = rounding / 32 * v.abs().sum(-2)[..., None, None, :] / held + 1e-7

    scores, parts = v.new_zeros(*v.shape[:-2], 2, 0 if scored is None else length), []
    at_once = max(_FEWEST_QUERIES_AT_ONCE, _LOGITS_AT_ONCE // max(1, math.prod(q.shape[:-3]) * heads * length))
    for start in range(0, count, at_once):
        chosen = slice(start, min(count, start + at_once))
        reach = max(0, length - count + chosen.stop) if attention.causal else length
        logits = _times(queries[..., chosen, :, :], k[..., :reach])
        behind = torch.arange(length - count + start, length - count + chosen.stop)[:, None] - torch.arange(reach)
        logits = _biased(attention, logits, behind, slopes, rules, chosen)
        logits.masked_fill_(~_seen(attention, behind, rules, chosen)[..., None, :, None, :], -math.inf)
        p, lse, sees = _softmax(logits, sink)
        out = _times(p, v[..., :reach, :])
        p.square_()
        # Independent roundings add in quadrature: those of the weights, and those of the logits.
        weight, moment = p.sum(-1, keepdim=True), _times(p, squared_v[..., :reach, :])
        deviation = (moment + out * (out * weight - 2 * _times(p, v[..., :reach, :]))).clamp_(min=0).sqrt_()
        slack = _FLOAT32_SLACK * lse.nan_to_num(neginf=0.0).abs()
        logit_error = 4 * rounding * spread[..., chosen, :, :] + slack
        out_tolerance = rounding * (2.5 * out.abs() + 4 * moment.sqrt()) + logit_error * deviation + floor
        if spec is not None and spec.rotate:  # turning the output back shares its errors among the columns
            out_tolerance = out_tolerance.maximum(out_tolerance.square().mean(-1, keepdim=True).sqrt())
        parts.append((out, out_tolerance * sees, lse, 2 * rounding + logit_error * weight.sqrt() + slack))
        if scored is not None:
            shares = torch.cat([torch.ones_like(lse), 6 * rounding + 2 * logit_error], -1)
            shares *= scored[..., None, chosen, None, None]
            scores[..., :reach] += shares.flatten(-3, -2).mT @ p.flatten(-3, -2)
    out, out_tolerance, lse, lse_tolerance = (
        torch.cat([part.transpose(-4, -3) for part in each], -4).flatten(-3, -2) for each in zip(*parts, strict=True)
    )
    return Expected(out, out_tolerance, lse[..., 0], lse_tolerance[..., 0], *scores.unbind(-2))


def key_scores(
    attention: hal.AttentionSpec,
    q: torch.Tensor,
    keys: torch.Tensor,
    weights: torch.Tensor,
    rules: Rules,
    spec: hal.CacheSpec,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For `select` in one sequence: the scores, their tolerances, and which keys are seen, each [queries, keys].

    q: [queries, heads, dim]. keys: float64 [keys, dim]. weights: [queries, heads].
    """
    (count, _, dim), length, everyone = q.shape, len(keys), slice(None)
    scale = 1 / math.sqrt(dim) if attention.scale is None else attention.scale
    weights, queries = weights.double()[:, None] * scale, q.double()
    dots, spread = (queries @ keys.T).relu_(), queries.square() @ keys.square().T
    if spec.rotate:
        spread = spread.maximum(rotation.turned(spec, queries).square() @ rotation.turned(spec, keys).square().T)
    behind = torch.arange(length - count, length)[:, None] - torch.arange(length)
    scores = _biased(attention, (weights @ dots)[None], behind, None, rules, everyone)[0, :, 0]
    # The rounding of a key is shared by all heads, so their errors may add up.
    room = weights.abs() @ (2 * ROUNDING[q.dtype] * spread.sqrt_() + _FLOAT32_SLACK * dots)
    seen = _seen(attention, behind, rules, everyone) & (scores != -math.inf)
    return scores, room[:, 0] + _FLOAT32_SLACK * scores.nan_to_num(neginf=0.0).abs(), seen


def _spread(queries: torch.Tensor, k: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    """[kv_heads, queries, group, 1]: the root of the sum of a logit's squared terms, on average over `held` keys."""
    return (_times(queries.square(), k.square().sum(-1, keepdim=True)) / held).sqrt()


def _grouped(tensor: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """[queries, heads or 1, n] as [kv_heads or 1, queries, group or 1, n]."""
    return torch.unflatten(tensor, -2, (min(kv_heads, tensor.shape[-2]), -1)).transpose(-4, -3)


def _times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """[kv_heads, queries, group, n] times [kv_heads, n, m]."""
    return torch.unflatten(left.flatten(-3, -2) @ right, -2, left.shape[-3:-1])


def _softmax(logits: torch.Tensor, sink: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The probabilities, in place, the LSE, and whether each query sees any key."""
    top = logits.amax(-1, keepdim=True) if logits.shape[-1] else logits.new_full((*logits.shape[:-1], 1), -math.inf)
    sees = top != -math.inf
    top = torch.maximum(top, sink).nan_to_num_(neginf=0.0)
    p = logits.sub_(top).exp_()
    total = p.sum(-1, keepdim=True) + (sink - top).exp()
    return p.div_(total.clamp(min=1e-300)), top + total.log(), sees


def _biased(
    attention: hal.AttentionSpec,
    logits: torch.Tensor,
    behind: torch.Tensor,
    slopes: torch.Tensor | None,
    rules: Rules,
    chosen: slice,
) -> torch.Tensor:
    """The scaled logits of the `chosen` queries, after the softcap, ALiBi and the mask."""
    kv_heads, reach = logits.shape[-4], logits.shape[-1]
    if attention.softcap is not None:
        logits = (logits / attention.softcap).tanh() * attention.softcap
    if slopes is not None:
        logits -= _grouped(slopes.double()[..., None, :, None], kv_heads) * behind.abs()[:, None]
    if rules.mask is not None:
        mask = rules.mask[..., chosen, :, :]
        bias = mask.double().log() if mask.dtype is torch.bool else mask.double()
        # Its last column is the last key. This adds zeros at the left, or cuts columns off there.
        bias = torch.nn.functional.pad(bias, (rules.held.shape[-1] - mask.shape[-1], 0))
        logits += _grouped(bias[..., :reach], kv_heads)
    return logits


def _seen(attention: hal.AttentionSpec, behind: torch.Tensor, rules: Rules, chosen: slice) -> torch.Tensor:
    """bool [queries, keys]. behind: how far each key lies before each of the `chosen` queries."""
    reach = behind.shape[-1]
    positions, seen = rules.positions[..., None, :reach], rules.held[..., None, :reach]
    if attention.causal:
        seen = seen & (behind >= 0)
    if attention.window is not None:
        seen = seen & (behind < attention.window)
    if attention.chunk is not None:
        seen = seen & (positions // attention.chunk == (positions + behind) // attention.chunk)
    if rules.ranges is not None:
        seen = seen & (positions >= rules.ranges[..., chosen, :1]) & (positions < rules.ranges[..., chosen, 1:])
    if rules.indices is not None:
        columns = rules.indices[..., chosen, :] - positions[..., :1] if reach else rules.indices[..., chosen, :0]
        listed = torch.zeros(*columns.shape[:-1], reach + 2, dtype=torch.bool)  # with a spare column at each end
        seen = seen & listed.scatter_(-1, columns.clamp(-1, reach) + 1, True)[..., 1:-1]
    return seen
