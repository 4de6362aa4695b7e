"""What transformers calls for attn_implementation="kv_hal".

A call goes to the first that takes it: an interception by our own code, the route of a cache, or attention in place.
"""

import threading
import weakref
from collections.abc import Callable, Container
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, AttentionMaskInterface

from hal._backend.backend import Backend
from hal._core.errors import UnsupportedError
from hal._core.memory import OUT_OF_MEMORY_TYPES, raise_if_out_of_memory
from hal._core.tracing import untraced
from hal.hf._attention.call import IMPLEMENTATION, USUAL_OPTIONS, Call, check_formula
from hal.hf._attention.in_place import HONOURED, attend_in_place
from hal.hf._attention.masks import Formula, LazyMask


class Interception(NamedTuple):
    """Takes all attention of a model that we run ourselves, as the engine does."""

    parts: Container[int]
    """The ids of the model's modules and configs. A hook may run another model meanwhile."""
    attend: Callable[[Call], torch.Tensor]
    has_masks: bool


interception: ContextVar[Interception | None] = ContextVar("hal.hf interception", default=None)


@dataclass(eq=False)
class Route:
    """Where the attention of one forward pass goes, instead of over the keys that it is given."""

    serves: Callable[[torch.nn.Module], bool]
    attend: Callable[[Call], torch.Tensor]
    abandon: Callable[[], None]
    ended: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.route: Callable[[], Route | None] = type(None)
        """transformers does not pass its cache to attention, so a cache's `update` leaves a weak reference here."""
        self.previous = 0
        """The id of the module that last attended in this forward pass."""
        self.backends: set[Backend] = set()
        """Those that have attended in place since their last check."""


running = _Thread()

_checked: dict[int, int] = {}
"""For the id of each living module whose own attention function matches its arguments, the id of its config."""
_last: set[int] = set()
"""transformers does not say when a forward pass ends. So a module counts as its last until a new one follows it."""


def forget_running() -> None:
    """Ends the step of a forward pass that failed."""
    if (route := running.route()) is not None and not route.ended:
        route.abandon()


@untraced("a mask")
def _mask(dtype: torch.dtype = torch.float32, **arguments: Any) -> torch.Tensor | None:
    if (ours := interception.get()) is None or id(arguments.get("config")) not in ours.parts:
        forget_running()  # a forward pass makes its masks first, so any earlier one is over
        running.previous = 0
    elif not ours.has_masks:
        return None
    return LazyMask(Formula({"dtype": dtype, **arguments}), arguments["q_length"], dtype)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The weights flush the processor's caches between layers, so every line costs here, and `untraced` would too."""
    if is_dynamo_compiling():
        return torch.compiler.disable(_attention)(module, query, key, value, attention_mask, **options)  # type: ignore[no-any-return]
    route = running.route()
    forms = query.shape, key.shape, value.shape, query.dtype, key.dtype, value.dtype, query.device, route
    try:
        if type(attention_mask) is LazyMask and (last := attention_mask.formula.last_call) and last[0] == forms:
            try:
                is_alike = last[1] == options and id(module) in _checked and (route or id(module) not in _last)
            except (RuntimeError, ValueError):  # an option is another tensor, which has no single truth value
                is_alike = False
            if is_alike and not torch.is_grad_enabled() and (out := last[2](module, query, key, value)) is not None:
                return out, None
        call = Call(module, query, key, value, attention_mask, options)
        out = _attend(call, route)
        if call.repeat is not None and query.dtype is key.dtype is value.dtype and options.get("s_aux") is None:
            attention_mask.formula.last_call = forms, options, call.repeat
        return out, None
    except OUT_OF_MEMORY_TYPES as error:
        raise_if_out_of_memory(error, "attention")
        raise


def _attend(call: Call, route: Route | None) -> torch.Tensor:
    module, options, inputs = call.module, call.options, (call.q, call.key, call.value)
    if (ours := interception.get()) is not None and id(module) in ours.parts:
        return ours.attend(call)
    is_usual = USUAL_OPTIONS.issuperset(options) and not (options.get("dropout") or options.get("output_attentions"))
    if id(module) not in _checked or not is_usual:
        _require_honoured(call)
    running.previous = id(module)
    attend = route.attend if route is not None and not route.ended and route.serves(module) else _attend_and_check
    if not torch.is_grad_enabled():
        return attend(call)
    with torch.no_grad():
        out = attend(call)
    return _NoGradient.apply(out, *inputs)  # type: ignore[no-untyped-call,no-any-return]


def _attend_and_check(call: Call) -> torch.Tensor:
    out, used = attend_in_place(call, may_repeat=running.route() is None)  # a route may take the next call
    running.backends.add(used)
    if running.previous in _last:
        capturing = getattr(torch.get_device_module(out.device), "is_current_stream_capturing", bool)
        while running.backends and not capturing():
            running.backends.pop().check_errors()
    return out


def _require_honoured(call: Call) -> None:
    name = type(call.module).__name__
    try:
        if call.options.get("dropout"):
            raise UnsupportedError("it has no dropout, so call model.eval() first")
        if call.options.get("output_attentions"):
            raise UnsupportedError("it does not give attention weights")
        if unknown := call.unknown_option(*HONOURED):
            raise UnsupportedError(f"{name} passes {unknown}= to attention, which the contract does not have")
        if id(call.module) not in _checked:
            with torch.no_grad(), torch.autocast(call.q.device.type, enabled=False):
                check_formula(call, name)
            _checked[id(call.module)] = config = id(getattr(call.module, "config", None))
            weakref.finalize(call.module, _checked.pop, id(call.module), None)
            weakref.finalize(call.module, _last.discard, id(call.module))
            if _checked.get(running.previous) == config:
                _last.discard(running.previous)
            _last.add(id(call.module))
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


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
