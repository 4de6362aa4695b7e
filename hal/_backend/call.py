"""The arguments of one run of a plan, and the checks of its optional tensors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import numpy as np
import torch

from hal._core.dlpack import is_read_only
from hal._core.errors import HalError, UnsupportedError
from hal._core.formats import FLOATS, storage_dtype
from hal._core.layer import LayerCache, Spans, within
from hal._core.ranges import longest_lists
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.step import Step
from hal._core.tensors import (
    INDEX_DTYPES,
    Indices,
    TensorForm,
    overlap,
    require_dense,
    require_made,
    require_tensor,
    require_writable,
)
from hal._core.values import INT32_MAX

_FLOAT_DTYPES = (*map(storage_dtype, FLOATS), torch.float64)


Queries: TypeAlias = torch.Tensor | Sequence[torch.Tensor]
"""Queries, or for MLA also their latent and rotary parts."""

Options: TypeAlias = tuple[Any, Any, Any, Any, Any, Any]
"""What a run was given as sinks, alibi_slopes, scores, score_queries, mask and indices."""

Write: TypeAlias = tuple[Queries, torch.Tensor | None, Indices]
"""A step's keys, values and slots, as `Backend.write` takes them."""


class RunOptions(TypedDict, total=False):
    write: Write | None
    out: torch.Tensor | None
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    scores: torch.Tensor | None
    score_queries: torch.Tensor | None
    mask: torch.Tensor | None
    indices: torch.Tensor | None
    padded: bool
    q_scale: float | torch.Tensor | None


@dataclass(slots=True)
class AttentionCall:
    """The checked arguments of one `run`, all on the backend's device. There is at least one token.

    Attributes:
        q: `[tokens, heads, head_dim]`. Its last axis has stride 1.
        layer: The keys and values to attend over.
        out: `[tokens, heads, value_dim]` in q's dtype. Its last axis has stride 1, and it overlaps no input.
        lse: Contiguous float32 `[tokens, heads]`. It is given if the caller wants it or wants scores.
        sinks: Contiguous float32 `[heads]`.
        alibi_slopes: Contiguous float32 `[heads]`.
        scores: float32 `[seqs, kv_heads, max_kv_len or more]` with any strides. The kernel adds to it.
        score_queries: Contiguous bool `[tokens]`. None means that every query adds to `scores`.
        mask: bool or float32 `[tokens, heads or 1, width]`, with a width of at least 1. Its last column is the
            sequence's last key. Its last axis has stride 1, and the others may have any stride, including 0.
        indices: Contiguous int32 `[tokens, top_k]`. Each is -1, or a distinct position within the sequence's longest
            list. If the plan has `bounds_block_ids`, their values are unchecked. A backend that declares
            `head_indices` may also get `[tokens, kv_heads, top_k]`.
    """

    q: torch.Tensor
    layer: LayerCache
    out: torch.Tensor
    lse: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    scores: torch.Tensor | None = None
    score_queries: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    indices: torch.Tensor | None = None


@dataclass(slots=True)
class SelectCall:
    """The checked arguments of one `select`, all on the backend's device. There is at least one token.

    Attributes:
        q: `[tokens, heads, head_dim]`. Its last axis has stride 1.
        layer: The keys to score. It has one KV head.
        weights: Contiguous float32 `[tokens, heads]`.
        out: Contiguous int32 `[tokens, top_k]`, to be filled with each query's positions and then with -1.
        mask: bool or float32 `[tokens, 1, width]`, as in `AttentionCall`.
    """

    q: torch.Tensor
    layer: LayerCache
    weights: torch.Tensor
    out: torch.Tensor
    mask: torch.Tensor | None = None


class QueryChecks:
    """Checks a plan's `q` and `out`, and keeps their forms, so that later layers need only be compared with them."""

    def __init__(self, spec: CacheSpec, attention: AttentionSpec, dtypes: Collection[torch.dtype]) -> None:
        self._heads, self._head_dim, self._value_dim = attention.num_heads, spec.head_dim, spec.value_dim
        self._dtypes = dtypes
        self._forms: tuple[TensorForm | None, TensorForm | None] = None, None

    def readable(self, tokens: int, q: torch.Tensor, layer: LayerCache) -> torch.Tensor:
        q = require_tensor("q", q, (tokens, self._heads, self._head_dim), self._dtypes, layer.device)
        return q if q.stride(2) == 1 else require_made(q.clone(memory_format=torch.contiguous_format))

    def call(
        self, tokens: int, q: torch.Tensor, layer: LayerCache, spans: Spans, out: torch.Tensor | None
    ) -> AttentionCall:
        """The call for a kernel. Its `out` is a new tensor, unless a kernel can fill the given one directly."""
        q_form, out_form = self._forms
        if q_form is None or q_form.shape[0] != tokens or not (q_address := q_form.address_of(q)):
            q = self.readable(tokens, q, layer)
            q_form, out_form, q_address = TensorForm(q), None, q.data_ptr()
            self._forms = q_form, None
        if out is not None:
            if out_form is None or not (address := out_form.address_of(out)) or is_read_only(out):
                out = require_tensor("out", out, (tokens, self._heads, self._value_dim), (q.dtype,), layer.device)
                require_writable("out", out)
                out_form, address = TensorForm(out), out.data_ptr()
                self._forms = q_form, out_form
            overlaps_q = -out_form.extent < address - q_address < q_form.extent and overlap(out, q)
            if out_form.strides[2] == 1 and not overlaps_q and not within(address, spans):
                return AttentionCall(q, layer, out)
        return AttentionCall(q, layer, require_made(q.new_empty(tokens, self._heads, self._value_dim)))


def add_options(call: AttentionCall, attention: AttentionSpec, step: Step, options: Options, on_host: bool) -> None:
    """With `on_host`, the values of indices are checked too. Otherwise the kernels bound them."""
    sinks, slopes, _, _, mask, indices = options
    if attention.sinks or sinks is not None:
        _require_option("sinks", sinks, "sinks", attention.sinks, "with one number for each query head")
        call.sinks = _checked_per_head("sinks", sinks, call)
    if attention.alibi or slopes is not None:
        _require_option("alibi_slopes", slopes, "alibi", attention.alibi, "with one number for each query head")
        call.alibi_slopes = _checked_per_head("alibi_slopes", slopes, call)
    if attention.mask or mask is not None:
        _require_option("mask", mask, "mask", attention.mask, "of shape [tokens, heads or 1, width]")
        call.mask = _checked_mask(mask, call.q.shape[1], call)
    if attention.top_k or indices is not None:
        _require_option("indices", indices, "top_k", attention.top_k, "of shape [tokens, top_k]")
        call.indices = _checked_indices(indices, attention.top_k or 0, call, step, on_host)


def select_call(
    attention: AttentionSpec, q: torch.Tensor, layer: LayerCache, weights: object, mask: object
) -> SelectCall:
    if attention.top_k is None:
        raise HalError("select gives each query its best top_k keys. Plan AttentionSpec(top_k=...).")
    if layer.spec.num_kv_heads != 1:
        raise UnsupportedError(
            f"select scores one key for each token, but the layer has {layer.spec.num_kv_heads} KV heads. "
            "Describe an indexer's keys with CacheSpec.mla(latent_dim=, rope_dim=0)."
        )
    if unused := [name for name in ("softcap", "sinks", "alibi") if getattr(attention, name)]:
        raise UnsupportedError(f"select takes no softmax, so {' and '.join(unused)} cannot apply. Plan without.")
    weights = require_tensor("weights", weights, tuple(q.shape[:2]), _FLOAT_DTYPES, layer.device)
    out = q.new_empty(len(q), attention.top_k, dtype=torch.int32)
    call = SelectCall(q, layer, require_made(weights.detach().float().contiguous()), require_made(out))
    if attention.mask or mask is not None:
        _require_option("mask", mask, "mask", attention.mask, "of shape [tokens, 1, width]")
        call.mask = _checked_mask(mask, 1, call)
    return call


def _require_option(name: str, given: object, option: str, planned: object, needs: str) -> None:
    if not planned:
        fix = f"Plan AttentionSpec({option}={'...' if planned is None else True})."
        raise HalError(f"{name} was passed, but the plan has {option}={planned}. {fix}")
    if given is None:
        raise HalError(f"The plan has {option}={planned}, so the call needs {name}= {needs}.")


def _checked_per_head(name: str, given: object, call: AttentionCall) -> torch.Tensor:
    tensor = require_tensor(name, given, (call.q.shape[1],), _FLOAT_DTYPES, call.layer.device)
    return require_made(tensor.detach().float().contiguous())


def _checked_mask(given: object, heads: int, call: AttentionCall | SelectCall) -> torch.Tensor:
    mask, tokens = require_dense("mask", given), len(call.q)
    if mask.ndim != 3 or mask.shape[0] != tokens or mask.shape[1] not in (1, heads):
        wanted = f"[{tokens}, {f'{heads} or ' if heads > 1 else ''}1, width]"
        raise HalError(f"mask has shape {tuple(mask.shape)}, but must be {wanted}.")
    require_tensor("mask", mask, mask.shape, (torch.bool, *_FLOAT_DTYPES), call.layer.device)
    if not mask.shape[2]:  # every key is before its first column
        return require_made(mask.new_ones(tokens, 1, 1, dtype=torch.bool))
    dtype = torch.bool if mask.dtype is torch.bool else torch.float32
    if mask.dtype is dtype and mask.stride(2) == 1 and not overlap(mask, call.out):
        return mask.detach()
    # An axis that was only expanded stays so, and costs no memory.
    distinct = mask.detach()[: tokens if mask.stride(0) else 1, : heads if mask.stride(1) else 1]
    return require_made(distinct.new_empty(distinct.shape, dtype=dtype).copy_(distinct)).expand(mask.shape)


def _checked_indices(given: object, top_k: int, call: AttentionCall, step: Step, on_host: bool) -> torch.Tensor:
    indices, kv_heads = require_dense("indices", given), call.layer.spec.num_kv_heads
    shape = (step.tokens, kv_heads, top_k) if indices.ndim == 3 else (step.tokens, top_k)
    indices = require_tensor("indices", indices, shape, INDEX_DTYPES, call.layer.device)
    if kv_heads == 1:
        indices = indices.reshape(step.tokens, top_k)
    if not on_host:
        bounded = indices if indices.dtype is torch.int32 else indices.clamp(-2, INT32_MAX).int()
        return require_made(bounded.detach().contiguous())
    numbers, lists = indices.cpu().numpy().reshape(-1, top_k), kv_heads if indices.ndim == 3 else 1
    # Sorted as unsigned numbers, equal positions are neighbours and -1 comes last.
    ordered = np.sort(numbers.view(f"u{numbers.itemsize}"), axis=1).view(numbers.dtype)
    keys = longest_lists(step.kv_lens.numpy(), step.q_lens.numpy()).repeat(lists)
    if (wild := (ordered < -1) | (ordered >= keys[:, None])).any():
        row, column = np.argwhere(wild)[0]
        raise HalError(
            f"indices holds {ordered[row, column]} for query {row // lists}, whose sequence has {keys[row]} keys. "
            "Use positions within the sequence, or -1 for none."
        )
    if (repeated := (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
        row, column = np.argwhere(repeated)[0]
        raise HalError(f"indices holds {ordered[row, column]} twice for query {row // lists}. Replace repeats with -1.")
    copied = np.ascontiguousarray(ordered, dtype=np.int32).reshape(indices.shape)
    return require_made(torch.from_numpy(copied).to(indices.device))


def add_scores(call: AttentionCall, step: Step, scores: torch.Tensor | None, chosen: torch.Tensor | None) -> None:
    if scores is None:
        raise HalError("score_queries was passed without scores. Pass the tensor to add the scores to.")
    layer, width = call.layer, max((step.max_kv_len, *require_dense("scores", scores).shape[-1:]))
    shape = len(step.q_lens), layer.spec.num_kv_heads, width
    call.scores = require_tensor("scores", scores, shape, (torch.float32,), layer.device)
    require_writable("scores", call.scores)
    others = call.q, call.out, *layer.block_tensors().values()
    if any(overlap(call.scores, other) for other in others):
        raise HalError("scores overlaps q, out or the cache in memory. Give it a tensor of its own.")
    if call.mask is not None and overlap(call.scores, call.mask):
        raise HalError("scores overlaps mask in memory. Give it a tensor of its own.")
    if chosen is not None:
        chosen = require_tensor("score_queries", chosen, (step.tokens,), (torch.bool,), layer.device)
        call.score_queries = require_made(chosen.detach().contiguous())
