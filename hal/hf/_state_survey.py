"""Finds the modules that keep something in a cache outside attention, by handing each a cache of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hal._core.errors import UnsupportedError
from hal._core.fields import Field
from hal.hf._call import Call, token_local
from hal.hf._hooks import HookedModel
from hal.hf._module_caches import Caller, State, StateCache
from hal.hf._stateful import Stateful

_TOKENS = 7  # other axes seldom have this size, so the token axis can be recognised by it


def find_stateful(hooked: HookedModel, attention: Sequence[tuple[Any, int]]) -> list[Stateful]:
    """`attention` has, for each call of attention, its module and the pool's layer that holds its keys."""
    attending = {module for module, _ in attention}
    candidates = [
        module
        for module in hooked.model.modules()
        if attending.isdisjoint(module.modules()) and _takes_cache(module)  # the cheaper test comes first
    ]
    found = _watch(hooked, candidates, attention) if candidates else []
    inner = {child for part in found for child in part.module.modules() if child is not part.module}
    if any(part.module in inner for part in found):  # the outer module's cache then serves those inside it too
        found = _watch(hooked, [part.module for part in found if part.module not in inner], attention)
    return found


def _takes_cache(module: torch.nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.") and Caller(module).cache_keyword is not None


def _watch(hooked: HookedModel, modules: list[Any], attention: Sequence[tuple[Any, int]]) -> list[Stateful]:
    found: list[Stateful] = []
    depth, attended = hooked.config.num_hidden_layers, 0

    def attend(call: Call) -> torch.Tensor:
        nonlocal attended
        attended += 1
        return token_local(call)

    def forward(module: Any, call: Caller, /, *args: Any, **kwargs: Any) -> Any:
        arguments, cache = call.named(args, kwargs), StateCache(depth)
        output = call(arguments, cache)
        state, keys = cache.read_state(), cache.keys
        if not state and keys is None:
            return output
        if any(part.module is module for part in found):
            raise UnsupportedError("a module with recurrent state runs twice in one forward pass")
        # An indexer's keys go with those of the attention that it chooses for.
        keys_layer = attention[min(attended, len(attention) - 1)][1]
        earlier = sum(part.keys is not None and part.keys_layer == keys_layer for part in found)
        name = f"indexer_{earlier}" if earlier else "indexer"
        part = Stateful(
            module,
            call,
            depth,
            per_token=None if isinstance(output, torch.Tensor) else tuple(map(_is_per_token, output)),
            state=tuple(Field(name, each.dtype, tuple(each.shape[1:]), per="sequence") for name, each in state.items()),
            state_layer=sum(bool(part.state) for part in found),
            keys=None if keys is None else Field(name, keys.dtype, tuple(keys.shape[1:]), per="token"),
            keys_layer=keys_layer,
            resumes_singly=keys is None and _ignores_state(call, arguments, depth, state),
        )
        found.append(part)
        return output

    overrides = [(module, "forward", functools.partial(forward, module, Caller(module))) for module in modules]
    hooked.logits(hooked.trial_tokens(_TOKENS), range(_TOKENS), attend, only=[0], overrides=overrides)
    return found


def _is_per_token(output: object) -> bool:
    return isinstance(output, torch.Tensor) and output.shape[:2] == (1, _TOKENS)


def _ignores_state(call: Caller, arguments: dict[str, Any], depth: int, state: State) -> bool:
    """A NaN in any part of the state must reach the output of the tokens that follow, however faint the state is."""
    for spoilt in (name for name, tensor in state.items() if tensor.is_floating_point()):
        copy = {
            name: torch.full_like(each, torch.nan) if name == spoilt else each.clone() for name, each in state.items()
        }
        output = call(arguments, StateCache(depth, copy))
        outputs = [output] if isinstance(output, torch.Tensor) else filter(_is_per_token, output)
        if not any(each.isnan().any() for each in outputs):
            return True
    return False
