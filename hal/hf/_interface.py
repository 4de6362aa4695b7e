"""What transformers calls for attn_implementation="kv_hal"."""

import weakref
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from hal._core.errors import UnsupportedError
from hal._core.tracing import untraced
from hal.hf._call import IMPLEMENTATION, USUAL_OPTIONS, Call, check_formula
from hal.hf._in_place import HONOURED, attend_in_place
from hal.hf._lazy_mask import LazyMask, Visibility
from hal.hf._paged_batch import forget_running, running

_checked_modules: set[int] = set()
"""The ids of the living modules whose own attention function is known to match its arguments."""


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)


@untraced("a mask")
def _mask(dtype: torch.dtype = torch.float32, **arguments: Any) -> torch.Tensor:
    forget_running()  # a forward pass makes its masks first, so any earlier one is over
    return LazyMask(Visibility({"dtype": dtype, **arguments}), arguments["q_length"], dtype)


@untraced("attention")
def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    call = Call(0, module, query, key, value, attention_mask, options)
    if not query.dtype is key.dtype is value.dtype:  # under autocast, RoPE leaves the first two in float32
        call.q, call.key = query.to(value.dtype), key.to(value.dtype)
    is_usual = USUAL_OPTIONS.issuperset(options) and not (options.get("dropout") or options.get("output_attentions"))
    if not is_usual or id(module) not in _checked_modules:
        _require_honoured(call)
    batch = None if running.batch is None else running.batch()
    attend = batch.attend if batch is not None and batch.serves(module) else attend_in_place
    if not torch.is_grad_enabled():
        return attend(call), None
    with torch.no_grad():
        out = attend(call)
    return _NoGradient.apply(out, query, key, value), None  # type: ignore[no-untyped-call]


def _require_honoured(call: Call) -> None:
    name = type(call.module).__name__
    try:
        if call.options.get("dropout"):
            raise UnsupportedError("it has no dropout, so call model.eval() first")
        if call.options.get("output_attentions"):
            raise UnsupportedError("it does not give attention weights")
        if unknown := call.unknown_option(*HONOURED):
            raise UnsupportedError(f"{name} passes {unknown}= to attention, which the contract does not have")
        if id(call.module) not in _checked_modules:
            with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
                check_formula(call, name)
            weakref.finalize(call.module, _checked_modules.discard, id(call.module))
            _checked_modules.add(id(call.module))
    except UnsupportedError as error:
        raise UnsupportedError(f"kv_hal cannot run this call: {error}. Use another attn_implementation.") from None


class _NoGradient(torch.autograd.Function):
    """Without it, training would leave out attention's gradients in silence."""

    @staticmethod
    def forward(_context: Any, out: torch.Tensor, *_inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise UnsupportedError("kv_hal has no backward pass. To train, use another attn_implementation.")
