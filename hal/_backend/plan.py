"""Plans: checked and scheduled once a step, run once a layer."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, TypedDict, Unpack, overload, runtime_checkable

import torch

from hal._backend.capabilities import input_dtypes, missing_feature
from hal._core.dtypes import FLOATS, storage_dtype
from hal._core.errors import HalError, UnsupportedError
from hal._core.layer import LayerCache, require_layer
from hal._core.meta import Capacity, ForwardMeta
from hal._core.specs import AttentionSpec, CacheSpec
from hal._core.step import Step, check_capacity, make_step
from hal._core.tensors import overlap, require_dense, require_tensor, require_writable
from hal._core.values import flag, instance

if TYPE_CHECKING:
    from hal._backend.backend import Backend

_FLOAT_DTYPES = (*map(storage_dtype, FLOATS), torch.float64)


class _RunOptions(TypedDict, total=False):
    out: torch.Tensor | None
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    scores: torch.Tensor | None
    score_queries: torch.Tensor | None


@runtime_checkable
class Plan(Protocol):
    """One step's attention, for any layer of the spec that it was planned for."""

    @overload
    def run(
        self, q: torch.Tensor, layer: LayerCache, *, return_lse: Literal[False] = False, **options: Unpack[_RunOptions]
    ) -> torch.Tensor: ...

    @overload
    def run(
        self, q: torch.Tensor, layer: LayerCache, *, return_lse: Literal[True], **options: Unpack[_RunOptions]
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def update(self, meta: ForwardMeta) -> None:
        """Moves to the next step. A refused update leaves the plan as it was."""


@dataclass(slots=True)
class AttentionCall:
    """The checked arguments of one `run`, all on the backend's device. There is at least one token.

    q: [tokens, heads, head_dim], and out: [tokens, heads, value_dim] in q's dtype. Their last axes have
        stride 1, and `out` overlaps no input.
    lse: float32 [tokens, heads], contiguous. It is there if the caller wants it or wants scores.
    sinks, alibi_slopes: float32 [heads], contiguous.
    scores: float32 [seqs, kv_heads, max_kv_len or more], any strides. To be added to.
    score_queries: bool [tokens], contiguous. None is all of them.
    """

    q: torch.Tensor
    layer: LayerCache
    out: torch.Tensor
    lse: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    scores: torch.Tensor | None = None
    score_queries: torch.Tensor | None = None


class BasePlan:
    """A `Plan` that makes every check. A backend adds `attend`, and `schedule` if it prepares anything."""

    bounds_block_ids: ClassVar[bool] = False
    """The kernels bound and flag block ids, so tables on the device may stay there unchecked."""

    def __init__(
        self, backend: "Backend", spec: CacheSpec, attention: AttentionSpec, capacity: Capacity | None = None
    ) -> None:
        self.backend = backend
        self.spec = spec
        self.attention = attention
        self.capacity = None if capacity is None else instance("capacity", capacity, Capacity)
        self.scale: float = spec.head_dim**-0.5 if attention.scale is None else attention.scale
        self.step: Step
        names = input_dtypes(backend.capabilities, spec) if attention.dtype is None else (str(attention.dtype),)
        self._q_dtypes: Collection[torch.dtype] = tuple(map(storage_dtype, names))

    def schedule(self, step: Step) -> None:
        """Prepares what every layer of `step` shares. If it raises, the last step must still run."""

    def attend(self, call: AttentionCall) -> None:
        """Fills `call.out`, and `call.lse` and `call.scores` if they are given, for `self.step`."""
        raise UnsupportedError(f"{type(self).__name__} has no kernel. Override BasePlan.attend.")

    def update(self, meta: ForwardMeta) -> None:
        """Moves to the next step. A refused update leaves the plan as it was."""
        step = make_step(self.spec, self.attention, meta, self.backend.device if self.bounds_block_ids else None)
        if self.capacity is not None:
            check_capacity(step, self.capacity)
        self.schedule(step)
        self.step = step

    def run(
        self,
        q: torch.Tensor,
        layer: LayerCache,
        *,
        return_lse: bool = False,
        out: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        scores: torch.Tensor | None = None,
        score_queries: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor | None]:
        """Attends q [tokens, heads, head_dim], sequences back to back, over the layer.

        Returns out [tokens, heads, value_dim], and with `return_lse` also float32 lse [tokens, heads].
        sinks, alibi_slopes: [heads], given exactly when the AttentionSpec turns them on.
        scores: float32 [seqs, kv_heads, longest or more]. Each key's squared attention probability is
            added to it, summed over the key's query group and over the queries where `score_queries`
            (bool [tokens], by default all) is true.
        """
        attention, device, tokens = self.attention, self.backend.device, self.step.tokens
        self._check_layer(layer)
        require_tensor("q", q, (tokens, attention.num_heads, self.spec.head_dim), self._q_dtypes, device)
        shape = tokens, attention.num_heads, self.spec.value_dim
        if out is not None:
            require_writable("out", require_tensor("out", out, shape, (q.dtype,), device))
        if q.stride(2) != 1:
            q = q.contiguous()
        direct = out is not None and out.stride(2) == 1 and not (layer._holds(out) or overlap(out, q))
        call = AttentionCall(q, layer, out if direct and out is not None else q.new_empty(shape))
        if attention.sinks or sinks is not None:
            call.sinks = self._per_head("sinks", sinks, "sinks")
        if attention.alibi or alibi_slopes is not None:
            call.alibi_slopes = self._per_head("alibi_slopes", alibi_slopes, "alibi")
        if scores is not None or score_queries is not None:
            self._add_scores(call, scores, score_queries)
        if return_lse is not False and flag("return_lse", return_lse):
            self._require("lse")
        if return_lse or scores is not None:
            call.lse = q.new_empty(shape[:2], dtype=torch.float32)
        if tokens:
            self.attend(call)
        if out is None:
            out = call.out
        elif not direct:
            with torch.inference_mode():
                out.copy_(call.out)
        return (out, call.lse) if return_lse else out

    def _check_layer(self, layer: LayerCache) -> None:
        require_layer(layer, self.backend.device)
        spec = self.spec
        if layer.spec._geometry != spec._geometry:
            raise HalError(f"This plan is for {spec}, but the layer is {layer.spec}. Plan for the layer's spec.")
        self.backend._accept(layer)
        if self.step.blocks_needed > layer.num_blocks:
            raise HalError(
                f"block_tables holds block id {self.step.blocks_needed - 1}, but the layer has "
                f"{layer.num_blocks} blocks. Block ids must be from 0 to {layer.num_blocks - 1}."
            )

    def _require(self, feature: str) -> None:
        if not getattr(self.backend.capabilities, feature):
            raise UnsupportedError(missing_feature(self.backend.name, self.backend.capabilities, feature))

    def _per_head(self, name: str, tensor: torch.Tensor | None, option: str) -> torch.Tensor:
        if not getattr(self.attention, option):
            raise HalError(f"{name} was passed, but the plan has {option}=False. Plan AttentionSpec({option}=True).")
        if tensor is None:
            raise HalError(f"The plan has {option}=True, so run needs {name}= with one number for each query head.")
        require_tensor(name, tensor, (self.attention.num_heads,), _FLOAT_DTYPES, self.backend.device)
        return tensor.detach().float().contiguous()

    def _add_scores(self, call: AttentionCall, scores: torch.Tensor | None, chosen: torch.Tensor | None) -> None:
        self._require("scores")
        if scores is None:
            raise HalError("score_queries was passed without scores. Pass the tensor to add the scores to.")
        step, device = self.step, self.backend.device
        width = max((step.max_kv_len, *require_dense("scores", scores).shape[-1:]))
        require_tensor("scores", scores, (len(step.q_lens), self.spec.num_kv_heads, width), (torch.float32,), device)
        require_writable("scores", scores)
        if any(overlap(scores, other) for other in (call.q, call.out, *call.layer.block_tensors().values())):
            raise HalError("scores overlaps q, out or the cache in memory. Give it a tensor of its own.")
        call.scores = scores
        if chosen is not None:
            require_tensor("score_queries", chosen, (step.tokens,), (torch.bool,), device)
            call.score_queries = chosen.contiguous()
