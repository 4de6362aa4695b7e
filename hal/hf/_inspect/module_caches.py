"""What one module of a model is given as its transformers cache. The model as a whole is given none."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from hal._core.errors import UnsupportedError
from hal.hf._inspect.overrides import Override
from hal.hf._inspect.sparse import Keep, Stream

_CACHE_KEYWORDS = "cache", "past_key_values", "cache_params"
_MOST_STATES = 8

State = dict[str, torch.Tensor]
"""By name, tensors whose first axis is the sequence."""


class Caller:
    """Calls a module's own forward with another cache."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.forward: Callable[..., Any] = module.forward
        self._names = list(inspect.signature(module.forward).parameters)
        self.cache_keyword = next((name for name in _CACHE_KEYWORDS if name in self._names), None)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, without its cache."""
        arguments = dict(zip(self._names[: len(args)], args, strict=True)) | kwargs
        return {name: value for name, value in arguments.items() if name not in _CACHE_KEYWORDS}

    def __call__(self, arguments: Mapping[str, Any], cache: object) -> Any:
        return self.forward(**arguments, **{str(self.cache_keyword): cache})


class StateCache(Cache):  # type: ignore[misc]
    """The memory of one recurrent module, indexer or compressor, for sequences that run equally many tokens.

    state: what `read_state` gave after the tokens so far, or None if there were none. It is changed in place.
    keep: what takes an indexer's keys and a compressor's rows.
    """

    def __init__(self, depth: int, state: State | None = None, keep: Keep | None = None) -> None:
        layer = self._layer = LinearAttentionLayer(number_of_states=_MOST_STATES)
        super().__init__(layers=[layer] * depth)  # the module asks for its own index, whichever that is
        self._others = dict(state or {})
        self._keep = keep
        for index in range(_MOST_STATES if state else 0):
            layer.has_previous_state[index] = True
            if (conv := self._others.pop(f"conv_{index}", None)) is not None:
                layer.conv_states[index], layer.conv_kernel_size[index] = conv, conv.shape[-1]
                layer.is_conv_states_initialized[index] = True
            if (recurrent := self._others.pop(f"recurrent_{index}", None)) is not None:
                layer.recurrent_states[index], layer.is_recurrent_states_initialized[index] = recurrent, True

    def read_state(self) -> State:
        kinds = {"conv": self._layer.conv_states, "recurrent": self._layer.recurrent_states}
        held = {f"{kind}_{index}": each for kind, tensors in kinds.items() for index, each in tensors.items()}
        return {name: each for name, each in held.items() if each is not None} | self._others

    def get_linear_cache(self, _layer: int) -> torch.Tensor | None:
        """Lightning attention's name for its recurrent state."""
        return self._others.get("linear")

    def set_linear_cache(self, _layer: int, state: torch.Tensor) -> None:
        self._others["linear"] = state

    def get_compression_tail(self, _layer: int, name: str = "indexer") -> torch.Tensor | None:
        """The tokens of a stream's last group, until it is full."""
        return self._others.get(_tail(name))

    def update_compressed_states(
        self,
        states: torch.Tensor,
        _layer: int,
        counts: torch.Tensor,
        tokens: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert self._keep is not None
        if tail is not None:
            self._others[_tail(name)] = tail
        return self._keep(Stream(name, group_size, states.shape[2], states.dtype), states, counts[:, -tokens - 1 :])

    def get_seq_length(self, *_: object, **__: object) -> int:
        raise UnsupportedError("a module outside attention counts the tokens in its cache")

    def update(self, *_: object, **__: object) -> tuple[torch.Tensor, torch.Tensor]:
        raise UnsupportedError("a module keeps keys and values, but never calls transformers' attention interface")


class DenseKeys:
    """One sequence's keys, for an indexer that must choose by its own code. A group's key lies at its last token."""

    def __init__(self, keys: torch.Tensor | None = None) -> None:
        self.keys = keys

    def __call__(self, stream: Stream, new: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        past, ratio = new.new_empty(0, stream.width) if self.keys is None else self.keys, stream.tokens_per_entry
        self.keys = torch.cat([past, new.new_zeros(counts.shape[1] - 1, stream.width)])
        by_group, first = self.keys[ratio - 1 :: ratio], len(past) // ratio
        by_group[first:] = new[0, : len(by_group) - first]
        if len(self.keys) % ratio:  # transformers keeps a place for the group that is not full yet
            return torch.nn.functional.pad(by_group, (0, 0, 0, 1))[None]
        return by_group[None]


def _tail(stream: str) -> str:
    return "tail" if stream == "indexer" else f"{stream}_tail"


class _PositionCache:
    """For attention modules that take token i's position to be i plus their cache's length, as Llama-4's do.

    It keeps nothing, and has a "length" for each token that makes that sum the token's position.
    """

    def __init__(self, positions: torch.Tensor) -> None:
        self._lengths = positions - torch.arange(len(positions), device=positions.device)

    def get_seq_length(self, *_: object, **__: object) -> torch.Tensor:
        return self._lengths

    def update(self, key: torch.Tensor, value: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        return key, value


def position_overrides(modules: Iterable[torch.nn.Module], positions: torch.Tensor) -> list[Override]:
    """Gives attention modules a cache that tells them each token's position."""
    cache = _PositionCache(positions)

    def forward(call: Caller, /, *args: Any, **kwargs: Any) -> Any:
        return call(call.named(args, kwargs), cache)

    return [(module, "forward", functools.partial(forward, Caller(module))) for module in dict.fromkeys(modules)]
